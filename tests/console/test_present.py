"""What the Fleet view says of the present: what needs a person, and the pools."""

import pytest

from rackward.analysis.attention import DEGRADED_AFTER, attention
from rackward.events import facts as f
from rackward.events.progress import Culprit, Evidence, StepAt
from support.recording import Recording, exported
from support.scenario import span
from support.surveyed import Surveyed, surveyed


def needs(fleet, kind):
    return [need for need in surveyed(fleet)["now"]["attention"]["rows"] if need["kind"] == kind]


def notified(fleet):
    return [item.kind for item in attention(fleet.cluster, fleet.world.now)]


def test_a_job_with_no_repair_is_listed_at_once_with_its_deadline_and_notified_later():
    fleet = Recording("a")
    fleet.submit("llm", 16, slice=16)
    fleet.fail("a01", "a02", "a03")
    [need] = needs(fleet, "job_degraded")
    assert need["title"].endswith("llm is degraded") and "job_degraded" not in notified(fleet)
    assert need["deadline"].startswith("Unless it is repaired by ")
    fleet.wait(DEGRADED_AFTER)
    assert "for over 10 min" in needs(fleet, "job_degraded")[0]["title"] and "job_degraded" in notified(fleet)


@pytest.mark.parametrize("halt", [Recording.pause, lambda fleet: fleet.set_mode("observe")])
def test_so_is_one_that_rackward_may_not_repair(halt):
    fleet = Recording("a")
    fleet.submit("llm", 16, slice=16)
    halt(fleet)
    fleet.fail("a01")
    assert [need["deadline"] for need in needs(fleet, "job_degraded")] == [""]


def test_so_is_a_backend_that_does_not_answer():
    fleet = Recording("a")
    fleet.lose_source()
    assert len(needs(fleet, "backend_silent")) == 1 and notified(fleet) == []


@pytest.mark.parametrize("failed", [["a01"], ["a01", "a02", "a03"]])
def test_a_swap_or_a_move_is_listed_at_no_commit(failed):
    fleet, found = Recording("a b"), Surveyed()
    fleet.running("llm", 16, "a")
    fleet.fail(*failed)
    fleet.wait(300)
    assert fleet.state("llm") == "running"
    for entry in fleet.entries:
        found.apply(entry)
        assert "job_degraded" not in [need["kind"] for need in found["now"]["attention"]["rows"]], entry.seq


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_a_hang_is_mended_once_the_job_runs_again_and_then_comes_last(mode):
    fleet = Recording("a b", mode=mode)
    fleet.break_nodes("b01")
    fleet.wait(7200)
    fleet.hosted("llm#1", span("a", 1, 16), restart_safe=True)
    fleet.tell(f.ProgressSeen("llm#1", StepAt(5, 0.0), saved=StepAt(4, 1.0)))
    fleet.wait(100)
    fleet.tell(f.JobStalled("llm#1", 100.0, "training", "learned", Evidence(Culprit(1, "a02", "behind"))))
    fleet.wait(120)
    now = surveyed(fleet)["now"]
    listed = [
        (need["kind"], need["mended"], "has hung" in need["title"]) for need in now["attention"]["rows"]
    ]
    if mode == "enforce":
        assert (listed, now["acute"]) == ([("node_down", False, False), ("job_hung", True, False)], 1)
    else:
        assert listed[0] == ("job_hung", False, True) and now["acute"] == len(listed)


def test_a_pool_has_the_warnings_and_the_pause_that_status_gives(cli):
    fleet = Recording("a b c")
    fleet.running("llm", 16, "a")
    fleet.fail("a17", "a18")
    fleet.hosted("wide", ["b17", "c17"], slice=2)
    fleet.tell(f.PauseRequested(""), by="ada")
    [pool] = surveyed(fleet)["now"]["pools"]
    status = cli.run("replay", "--log", exported(cli.home / "log.jsonl", fleet.entries)).stdout
    assert pool["warnings"] == [
        "1 slice split over racks: wide",
        "1 rack with a protected slice and no spare: a",
    ]
    assert all(warning in status for warning in pool["warnings"])
    assert "is paused" in pool["note"] and "ada" in pool["note"]
