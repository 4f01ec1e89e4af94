"""Observe mode: the same faults give advice, once, and the host records no write."""

import pytest

from rackward.analysis.status import status_of
from rackward.events import decisions as d
from rackward.events.settings import Rule, Settings
from support.scenario import Scenario, pool, span


def only_advice(s: Scenario) -> list[d.ActionAdvised]:
    """All the advice, once time and a restart have had their chance to repeat it."""
    s.wait(7200)
    s.restart()
    s.wait(7200)
    assert (s.host.writes, s.host.calls, s.host.fences) == (0, [], {})
    for action in (d.NodeSwapped, d.SliceMoved, d.PlanStarted, d.JobRestarted, d.JobPlaced, d.NodesHeld):
        assert not s.log.of(action)
    return s.log.of(d.ActionAdvised)


def test_a_swap_is_advised():
    s = Scenario("a b", mode="observe")
    s.hosted("llm", 32)

    s.break_nodes("b03")

    [advice] = only_advice(s)
    assert (advice.action, advice.stops) == ("swap", ())
    assert advice.moves == (d.Move("swap", "llm", 18, ("b17",)),)
    assert s.health("b03") == "failed"
    assert status_of(s.cluster).totals["advised_swap"] == 1


def test_a_reclaim_is_advised_and_names_the_borrower():
    s = Scenario("a", mode="observe")
    s.hosted("llm", 16)
    s.hosted("high", 1, restart_safe=True, priority=5)
    s.hosted("low", 1, restart_safe=True)

    s.break_nodes("a01")

    assert [(advice.action, advice.stops) for advice in only_advice(s)] == [("reclaim", ("low",))]


def test_a_slice_move_is_advised():
    s = Scenario("a b", mode="observe")
    s.hosted("llm", 16)

    s.break_nodes("a01", "a02", "a03")

    [advice] = only_advice(s)
    assert (advice.action, advice.moves) == ("move", (d.Move("slice", "llm", 0, tuple(span("b", 1, 16))),))


def test_a_drain_is_advised_and_names_the_job_that_would_stop():
    s = Scenario("a", mode="observe")
    s.hosted("llm", 16, restart_safe=True)

    s.drain("a01")

    assert [(advice.action, advice.stops) for advice in only_advice(s)] == [("drain", ("llm",))]


def test_a_defrag_is_advised_and_names_whom_it_would_move():
    s = Scenario("a b", mode="observe")
    s.foreign("fixed", span("a", 1, 6))
    s.hosted("eval", span("b", 1, 3), restart_safe=True)

    s.hosted("llm", 16)

    assert [(a.job, a.action, a.stops) for a in only_advice(s)] == [("llm", "defrag", ("eval",))]


def test_each_fault_gets_its_own_advice_and_its_own_spare():
    s = Scenario("a", mode="observe")
    s.hosted("llm", 16)

    s.break_nodes("a09")
    s.wait(120)
    s.break_nodes("a01")

    first, second = only_advice(s)
    assert [move.rank for move in (*first.moves, *second.moves)] == [8, 0]
    assert first.moves[0].nodes != second.moves[0].nodes


def test_a_node_that_fails_again_after_its_repair_is_advised_on_again():
    s = Scenario("a", mode="observe")
    s.hosted("llm", 16)

    s.break_nodes("a01")
    s.wait(120)
    s.mend("a01")
    assert s.state("llm") == "running"
    s.break_nodes("a01")

    assert [advice.action for advice in only_advice(s)] == ["swap", "swap"]


def test_a_job_that_crashes_before_the_verdict_gets_advice_and_stays_failed():
    s = Scenario("a", mode="observe")
    s.hosted("llm", 16, restart_safe=True)

    s.crash("llm")
    s.wait(20)
    s.break_nodes("a01")

    assert [advice.action for advice in only_advice(s)] == ["swap"]
    assert s.cluster.jobs["llm"].outcome == "failed"


def test_a_rule_brings_advice_for_jobs_whose_owners_changed_nothing():
    rules = (
        Rule(match={"partition": ("train",)}, slice=16),
        Rule(match={"qos": ("low",)}, restart_safe=True),
    )
    s = Scenario("a b", mode="observe", settings=Settings(rules=rules))
    s.foreign("llm", span("a", 1, 16), labels={"partition": "train"})
    s.foreign("small", ["a17", "a18"], labels={"qos": "low"})
    s.foreign("unmatched", span("b", 1, 16), labels={"partition": "debug"})

    s.break_nodes("a01", "b01")

    assert [(a.job, a.action, a.stops) for a in only_advice(s)] == [("llm", "reclaim", ("small",))]


def test_a_second_reclaim_names_only_the_second_borrower():
    s = Scenario("a", mode="observe")
    s.hosted("llm", 16)
    s.hosted("high", 1, restart_safe=True, priority=5)
    s.hosted("low", 1, restart_safe=True)

    s.break_nodes("a09")
    s.break_nodes("a01")

    assert [advice.stops for advice in only_advice(s)] == [("low",), ("high",)]


def test_nothing_is_placed_and_pause_and_release_write_nothing():
    s = Scenario("a", mode="observe")

    s.submit("llm", 16)
    s.release()
    s.resume()

    assert only_advice(s) == []
    assert s.state("llm") == "queued"


def test_turning_to_enforce_carries_out_what_was_advised():
    s = Scenario("a", mode="observe")
    s.hosted("llm", 16)
    advised = s.break_nodes("a01").one(d.ActionAdvised).moves[0]

    assert s.set_mode("enforce").one(d.NodeSwapped).new == advised.nodes[0]
    assert s.state("llm") == "running"


def test_turning_to_enforce_carries_out_an_advised_defrag():
    s = Scenario("a b", mode="observe")
    s.foreign("fixed", span("a", 1, 6))
    s.hosted("eval", span("b", 1, 3), restart_safe=True)
    s.hosted("llm", 16)
    assert s.wait(120).one(d.ActionAdvised).action == "defrag"

    s.set_mode("enforce")
    s.wait(120)

    assert s.racks("llm") == {"b": 16}


def test_turning_to_observe_takes_the_fences_back_and_then_writes_nothing():
    s = Scenario("a")
    s.hosted("llm", 16)

    s.set_mode("observe")
    writes = s.host.writes
    s.break_nodes("a01")
    s.wait(3600)

    assert (s.host.writes, s.host.fences) == (writes, {})
    assert s.log.one(d.ActionAdvised).action == "swap"


def test_one_pool_is_repaired_while_another_is_observed():
    s = Scenario("a b", mode="observe", settings=Settings(pools={"trial": pool("b")}))
    s.hosted("watched", span("a", 1, 16))
    s.hosted("served", span("b", 1, 16))

    decided = s.break_nodes("a01", "b01")

    assert (decided.jobs(d.ActionAdvised), decided.jobs(d.NodeSwapped)) == (["watched"], ["served"])
    assert list(s.host.fences) == ["b"]
    assert not s.host.asked_about("watched")


@pytest.mark.parametrize("stop", [Scenario.pause, Scenario.release])
def test_one_pool_is_repaired_while_another_is_stopped(stop):
    s = Scenario("a b", settings=Settings(pools={"trial": pool("b")}))
    s.hosted("served", span("a", 1, 16))
    s.hosted("left", span("b", 1, 16), pool="trial")

    stop(s, "trial")

    assert s.break_nodes("a01", "b01").jobs(d.NodeSwapped) == ["served"]
    assert s.host.fences["a"].spares == ("a18",)
    assert s.resume("trial").jobs(d.NodeSwapped) == ["left"]


def test_a_new_rule_opts_in_a_running_job_and_its_removal_opts_it_out():
    rule = Rule(match={"partition": ("train",)}, slice=16, restart_safe=True)
    s = Scenario("a")
    s.foreign("llm", span("a", 1, 16), labels={"partition": "train"})
    job = s.cluster.jobs["llm"]

    s.apply(Settings(mode="enforce", rules=(rule,)))
    assert (job.spec.kind, job.spec.restart_safe, s.spares()) == ("hosted", True, ["a17", "a18"])
    assert s.break_nodes("a01").jobs(d.NodeSwapped) == ["llm"]

    s.apply(Settings(mode="enforce"))
    assert (job.spec.kind, job.spec.restart_safe, s.spares()) == ("foreign", False, [])
    assert s.state("llm") == "running"
    assert s.break_nodes("a02").of(d.NodeSwapped) == []
