"""How a node stands with the site's test and with quarantine, and what would bring it back."""

from collections.abc import Iterator

from rackward.analysis.text import counted, to_the_second
from rackward.controllers.health.proving.due import inconclusive_in_a_row, retry_at
from rackward.events.validation import Occasion
from rackward.state.cluster import Cluster
from rackward.state.faults import incident_ends
from rackward.state.quarantine import quarantine_ends
from rackward.state.records import Node, Pool, Tested
from rackward.state.validation import awaits_rack_test, tests_since_out
from rackward.state.views import host_name

PROVING = "proving: a node takes work once its test has passed, which `rackward status` shows"
OCCASIONS: dict[Occasion, str] = {
    "proving": "before it returns",
    "spare": "as an idle spare",
    "asked": "on request",
    "rack": "together, after maintenance",
    "control": "to check the test itself",
}

_TRIES = 2  # one test that proves nothing may be bad luck


def quarantined_until(cluster: Cluster, node: Node) -> float | None:
    return quarantine_ends(node, cluster.pool_at(node).policy) if node.quarantined else None


def why_test_is_broken(pool: Pool) -> str:
    """That of a node, or else that of a rack. It is empty if both are believed."""
    return pool.testing.why if pool.testing.breaker else pool.testing.rack_broken


def is_stuck(cluster: Cluster, node: Node) -> bool:
    """Whether it is proving, and is likely to stay so until an operator acts."""
    proving = node.health == "proving" and bool(node.rack)
    return proving and (len(_fruitless(cluster, node)) >= _TRIES or bool(_rack_stuck(cluster, node)))


def what_keeps_out(cluster: Cluster, node: Node) -> str:
    """It names no node, so that those which are alike can share a line."""
    if until := quarantined_until(cluster, node):
        return f"the quarantine ends at {to_the_second(until)}, and `node history` has its faults"
    if node.health != "proving" or not node.rack:
        return ""
    state = _state_of_test(cluster, node)
    if stuck := _rack_stuck(cluster, node):
        state = f"{stuck}; {state}"
    elif fruitless := _fruitless(cluster, node):
        tests = counted(len(fruitless), "test") if len(fruitless) > 1 else "test"
        state = f"its last {tests} proved nothing ({fruitless[0].detail}); {state}"
    elif _awaits_mended_test(cluster, node):
        state = f"it failed the test before that broke; {state}"
    else:
        return state
    return f"{state}, and `node return --untested` skips it"


def ways_back(cluster: Cluster, node: Node) -> Iterator[str]:
    if until := quarantined_until(cluster, node):
        yield f"the end of its quarantine, at {to_the_second(until)}"
        yield f"`rackward node return {node.name}`, once it is repaired"
    elif node.health == "proving":
        if _awaits_mended_test(cluster, node):
            yield "a fix of the pool's broken test, and then a pass on a node in service or `rackward resume`"
        elif _rack_stuck(cluster, node):
            yield f"a repair of the switch trays of {node.rack}, or of `rack_command`"
        elif _fruitless(cluster, node):
            yield "a fix of what keeps its test from running"
        can_start = not (node.test or awaits_rack_test(cluster, node) or _wait(cluster, node))
        if can_start and _fruitless(cluster, node):
            yield f"`rackward node test {node.name}`, which runs its test now"
        yield "a pass of its test"
        yield f"`rackward node return --untested {node.name}`, which skips the test"
    elif node.test:
        yield "a failure of the test that runs on it, which gives way to any job"


def _state_of_test(cluster: Cluster, node: Node) -> str:
    test = f"the test of {node.rack}" if awaits_rack_test(cluster, node) else "the test"
    if node.test:
        return f"{test} is running"
    if until := _wait(cluster, node):
        return f"{test} waits until {until}"
    if not (_fruitless(cluster, node) or _rack_stuck(cluster, node)):
        return f"{test} waits its turn"
    if awaits_rack_test(cluster, node) and (own := cluster.racks[node.rack].test):
        due, sooner = max(own.not_before, retry_at(own.tests)), ""
    else:
        due, sooner = retry_at(tests_since_out(node)), ", or now with `node test`"
    return f"{test} will be run again" + (f" at {to_the_second(due)}{sooner}" if due > cluster.time else "")


def _wait(cluster: Cluster, node: Node) -> str:
    """What must happen before a proving node is tested."""
    rack = cluster.racks[node.rack]
    closes = rack.incident and to_the_second(incident_ends(cluster, rack))
    waits = (
        (node.tenant, "its job has left"),
        (node.signals, "its signals have cleared"),
        (rack.incident, f"the incident of {rack.name} closes, at {closes} if no other node fails"),
        (rack.out_of_service, f"`rackward rack resume {rack.name}`"),
        (not cluster.pool_at(node).acts, "`rackward resume`"),
        (not cluster.ready, f"{host_name(cluster)} answers"),
        (_awaits_mended_test(cluster, node), "it works again"),
    )
    return next((words for applies, words in waits if applies), "")


def _awaits_mended_test(cluster: Cluster, node: Node) -> bool:
    return node.condemned and bool(cluster.pool_at(node).testing.breaker)


def _fruitless(cluster: Cluster, node: Node) -> list[Tested]:
    """The latest runs of the test that it waits for that were inconclusive, the newest first."""
    of_rack = cluster.racks[node.rack].test if awaits_rack_test(cluster, node) else None
    since_out = [t for t in of_rack.tests if t.at >= node.out_since] if of_rack else tests_since_out(node)
    return since_out[::-1][: inconclusive_in_a_row(since_out)]


def _rack_stuck(cluster: Cluster, node: Node) -> str:
    test = cluster.racks[node.rack].test if awaits_rack_test(cluster, node) else None
    return test.stuck if test else ""
