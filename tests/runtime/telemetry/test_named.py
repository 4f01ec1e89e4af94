"""The series that name a job or a node: which there are, how many, and that they go."""

from rackward.analysis.goodput.account import Goodput
from rackward.events import facts as f
from rackward.events.jobs import Terms
from rackward.events.progress import StepAt
from rackward.runtime.telemetry import named
from rackward.runtime.telemetry.named import NAMED, read_named
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from support.recording import Recording
from support.troubles import ODD, troubled


def read(s):
    """By metric, the value of each job or node, and under `unnamed` the counts that are not 0."""
    goodput, folded = Goodput(), Cluster()
    for entry in s.entries:
        fold(folded, entry)
        goodput.after(folded, entry)
    found = {}
    for name, labels, value in read_named(s.cluster, goodput, s.world.now):
        if name != "pool.unnamed":
            found.setdefault(name, {})[labels.get("job_id") or labels["node_name"]] = value
        elif value:
            found.setdefault("unnamed", {})[labels["metric"]] = value
    return found


def test_each_trouble_is_named_until_it_is_over():
    s = troubled()
    found = read(s)
    assert set(found) == set(NAMED) - {"pool.unnamed"}
    assert 0 < found.pop("job.goodput")["silent"] <= 1
    assert found == {
        "job.degraded": {"broken": 1},
        "job.stalled": {"silent": 1},
        "job.missing_nodes": {"elastic": 16},
        "job.waiting_seconds": {ODD: s.world.now - s.cluster.jobs[ODD].submitted_at},
        "node.failed": dict.fromkeys(("b01", "b02", "b03", "d01", "d02", "d03"), 1),
        "node.quarantined": {"e01": 1},
        "node.stuck": {"e02": 1},
    }

    s.cancel(ODD, "broken", "silent", "elastic", "filler")
    out = [name for metric in found if metric.startswith("node.") for name in found[metric]]
    s.tell(*(f.VerdictRequested(name, "return", untested=True) for name in out))
    s.wait(600)
    assert read(s) == {}


def test_a_wait_counts_after_an_hour_and_not_while_the_scheduler_keeps_the_job_back():
    s = Recording("a")
    s.running("first", 16, "a")
    s.submit("next", 16)
    s.submit("held", 16, Terms(blocked_by="hold"))
    s.wait(3599)
    assert "job.waiting_seconds" not in read(s)
    s.wait(1)
    assert read(s)["job.waiting_seconds"] == {"next": 3600}


def test_the_longest_waits_are_named_and_a_newcomer_displaces_none():
    s = Recording("a")
    s.running("first", 16, "a")
    names = [f"job-{number}" for number in range(named.MAX_JOBS + 5, 0, -1)]
    for name in names:
        s.submit(name, 16)
    s.wait(3600)
    found = read(s)
    assert list(found["job.waiting_seconds"]) == names[:-5]
    assert found["unnamed"] == {"job_waiting_seconds": 5}

    s.cancel(names[0])
    assert list(read(s)["job.waiting_seconds"]) == names[1:-4]


def test_the_largest_jobs_are_named():
    s = Recording("a b c d e f")
    small = [f"small-{number}" for number in range(named.MAX_JOBS + 1)]
    for name in small:
        s.submit(name, 1)
    s.submit("large", 16)
    s.wait(60)
    s.tell(*(f.ProgressSeen(name, StepAt(9, 0), StepAt(1, 8)) for name in (*small, "large")))
    s.run_only()
    s.tell(*(f.JobStalled(name, 60) for name in (*small, "large")))
    found = read(s)
    assert list(found["job.stalled"]) == ["large", *small[:-2]]
    assert list(found["job.goodput"]) == ["large", *small[: named.MAX_GOODPUTS - 1]]
    assert found["unnamed"] == {"job_stalled": 2, "job_goodput": len(small) + 1 - named.MAX_GOODPUTS}


def test_the_nodes_that_have_been_out_longest_are_named():
    s = Recording({"a": 18, "b": 18} | {f"c{number}-": 18 for number in range(12)})
    *later, first = sorted(s.cluster.nodes)
    s.fail(first)
    s.wait(1)
    s.fail(*later)
    found = read(s)
    assert list(found["node.failed"]) == [first, *later[: named.MAX_NODES - 1]]
    assert found["unnamed"] == {"node_failed": len(s.cluster.nodes) - named.MAX_NODES}
