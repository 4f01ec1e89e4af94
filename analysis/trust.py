"""How a node stands with the site's test and with quarantine, and what would bring it back."""

from collections.abc import Iterator
from itertools import takewhile

from rackward.analysis.text import counted, to_the_second
from rackward.events.validation import Occasion
from rackward.state.cluster import Cluster
from rackward.state.records import Node, Tested
from rackward.state.risk import own_faults
from rackward.state.validation import awaits_rack_test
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
    if not node.quarantined:
        return None
    last = max((fault.at for fault in own_faults(node)), default=node.out_since)
    return last + cluster.pool_at(node).policy.quarantine_for


def is_stuck(cluster: Cluster, node: Node) -> bool:
    """Whether it is proving, and is likely to stay so until an operator acts."""
    return node.health == "proving" and (len(_fruitless(node)) >= _TRIES or bool(_rack_stuck(cluster, node)))


def what_keeps_out(cluster: Cluster, node: Node) -> str:
    """It names no node, so that those which are alike can share a line."""
    if until := quarantined_until(cluster, node):
        return f"the quarantine ends at {to_the_second(until)}, and `node history` has its faults"
    if node.health != "proving" or not node.rack:
        return ""
    state = _state_of_test(cluster, node)
    if stuck := _rack_stuck(cluster, node):
        state = f"{stuck}; {state}"
    elif fruitless := _fruitless(node):
        tests = counted(len(fruitless), "test") if len(fruitless) > 1 else "test"
        state = f"its last {tests} proved nothing ({fruitless[0].detail}); {state}"
    else:
        return state
    return f"{state}, and `node return --untested` skips it"


def ways_back(cluster: Cluster, node: Node) -> Iterator[str]:
    if until := quarantined_until(cluster, node):
        yield f"the end of its quarantine, at {to_the_second(until)}"
        yield f"`rackward node return {node.name}`, once it is repaired"
    elif node.health == "proving":
        if _rack_stuck(cluster, node):
            yield f"a repair of the switch trays of {node.rack}, or of `rack_command`"
        elif _fruitless(node):
            yield "a fix of what keeps its test from running"
        yield "a pass of its test"
        yield f"`rackward node return --untested {node.name}`, which skips the test"
    elif node.test:
        yield "a failure of the test that runs on it, which gives way to any job"


def _state_of_test(cluster: Cluster, node: Node) -> str:
    test = f"the test of {node.rack}" if awaits_rack_test(cluster, node) else "the test"
    if node.test:
        return f"{test} is running"
    waits = (
        (node.tenant, "its job has left"),
        (node.signals, "its signals have cleared"),
        (cluster.racks[node.rack].out_of_service, f"{node.rack} is back in service"),
        (not cluster.pool_at(node).acts, "`rackward resume`"),
        (not cluster.ready, f"{host_name(cluster)} answers"),
    )
    if until := next((words for applies, words in waits if applies), ""):
        return f"{test} waits until {until}"
    again = _fruitless(node) or _rack_stuck(cluster, node)
    return f"{test} will be run again" if again else f"{test} waits its turn"


def _fruitless(node: Node) -> list[Tested]:
    """Its latest tests since it left service that were inconclusive, the newest first."""
    since_out = (test for test in reversed(node.tests) if test.at >= node.out_since)
    return list(takewhile(lambda test: test.result == "inconclusive", since_out))


def _rack_stuck(cluster: Cluster, node: Node) -> str:
    test = cluster.racks[node.rack].test if awaits_rack_test(cluster, node) else None
    return test.stuck if test else ""
