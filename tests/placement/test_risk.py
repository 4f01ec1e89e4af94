"""Which nodes and racks a job gets, once some have a history of faults."""

from collections.abc import Iterable

from hypothesis import given, settings
from hypothesis import strategies as st

from rackward.events import decisions as d
from rackward.events.jobs import Terms
from rackward.state.fences import fence_of
from rackward.state.snapshot import dump, restore
from support.scenario import Scenario, span

HOUR, DAY = 3600, 86_400


def failed_once(s: Scenario, *nodes: str) -> Scenario:
    """An hour apart, so the last is the riskiest."""
    for node in nodes:
        s.fail(node)
        s.wait(HOUR)
        s.bring_back(node)
    return s


def all_but(rack: str, *left: str) -> list[str]:
    return [node for node in span(rack, 1, 18) if node not in left]


def causes(events: Iterable[d.JobPlaced | d.PlanStarted]) -> list[tuple[tuple[str, ...], str]]:
    return [(lost.names, lost.why) for event in events for lost in event.alternatives if lost.why]


def test_the_riskiest_nodes_are_the_spares_and_ranks_stay_in_name_order():
    s = failed_once(Scenario("a"), "a01", "a05", "a03")
    s.submit("llm", 16)
    assert s.nodes("llm") == all_but("a", "a03", "a05")
    assert fence_of(s.cluster, "a").spares == ("a03", "a05")


def test_without_prefer_reliable_names_decide_and_turning_it_on_uses_the_history():
    s = failed_once(Scenario("a b", prefer_reliable=False), "a01", "b01")
    s.submit("first", 16)
    assert s.nodes("first") == span("a", 1, 16)
    s.set_policy(prefer_reliable=True)
    s.submit("second", 16)
    assert s.nodes("second") == span("b", 2, 17)


def test_two_faults_of_last_week_outweigh_one_of_today_and_two_of_last_month_do_not():
    for days, riskiest in ((7, "a02"), (30, "a01")):
        s = failed_once(Scenario("a"), "a02", "a02")
        s.wait(days * DAY)
        failed_once(s, "a01").submit("eval", 1, restart_safe=True)
        assert s.nodes("eval") == [riskiest]


def test_a_borrower_takes_the_riskiest_spare_and_another_small_job_the_riskiest_node_that_is_none():
    s = failed_once(Scenario("a"), "a04", "a03", "a02", "a01")
    s.submit("llm", 8)
    s.submit("notebook", 1)
    s.submit("eval", 1, restart_safe=True)
    assert (s.nodes("llm"), s.nodes("notebook"), s.nodes("eval")) == (span("a", 5, 12), ["a03"], ["a01"])
    assert fence_of(s.cluster, "a").spares == ("a01", "a02")


def test_a_large_job_in_small_slices_gets_reliable_nodes():
    s = failed_once(Scenario("a"), "a01", "a02")
    s.submit("sweep", 8, slice=2)
    assert s.nodes("sweep") == span("a", 3, 10)


def test_a_large_job_gets_the_most_reliable_rack_and_says_why():
    s = failed_once(Scenario("a b"), "a01", "a02", "a03", "b01", "b02")  # those of b would be its spares
    placed = s.submit("llm", 16).of(d.JobPlaced)
    assert s.racks("llm") == {"b": 16}
    assert causes(placed) == [(("a",), "riskier")]


def test_a_small_job_takes_the_riskiest_rack_and_says_why():
    s = failed_once(Scenario("a b c"), "b01", "b02", "b03")
    placed = s.submit("tune", 2).of(d.JobPlaced)
    assert s.nodes("tune") == ["b02", "b03"]
    assert causes(placed) == [(("a",), "safer")]


def test_a_fuller_rack_wins_whatever_its_risk():
    s = failed_once(Scenario("a b"), *span("b", 1, 14))
    s.running("first", 8, "b")
    assert causes(s.submit("second", 8).of(d.JobPlaced)) == [(("a",), "emptier")]
    assert s.racks("second") == {"b": 8}


def test_a_job_that_is_kept_off_a_node_still_gets_the_most_reliable_rack():
    s = failed_once(Scenario("a b"), "a01", "a02", "a03")
    s.submit("llm", 16, Terms(excluded=("a10", "b10")))
    assert s.racks("llm") == {"b": 16}


def test_a_swap_takes_the_more_reliable_spare():
    s = failed_once(Scenario("a"), "a02", "a01")
    s.submit("llm", 16)
    assert s.fail("a09").one(d.NodeSwapped).new == "a02"


def test_a_reclaim_stops_the_borrower_on_the_more_reliable_spare_if_both_cost_the_same():
    s = failed_once(Scenario("a"), "a02", "a01")
    s.submit("llm", 16)
    s.submit("older", 1, Terms(excluded=("a01",)), restart_safe=True)
    s.submit("newer", 1, restart_safe=True)
    plan = s.fail("a09").one(d.PlanStarted)
    assert (plan.stops, plan.moves[0].nodes) == (("older",), ("a02",))
    assert causes([plan]) == [(("newer",), "on_riskier_nodes")]


def test_a_slice_moves_to_the_most_reliable_rack_and_nodes():
    s = failed_once(Scenario("a b c"), "b01", "b02", "b03", "c01")
    s.submit("llm", 16)
    s.fail("a01", "a02", "a03")
    assert s.nodes("llm") == span("c", 2, 17)


def test_a_defrag_leaves_the_riskiest_nodes_as_spares():
    s = failed_once(Scenario("a b"), "a07", "a08", "b07", "b08")
    s.running("small", 4, "a", restart_safe=True)
    s.running("fixed", 4, "b")
    s.submit("llm", 16, priority=1)
    s.wait(HOUR)
    assert s.log.one(d.PlanStarted).purpose == "defrag"
    assert s.nodes("llm") == all_but("a", "a07", "a08")


def test_the_fence_keeps_the_scheduler_off_the_riskiest_nodes_and_stays_as_borrowers_come_and_go():
    s = failed_once(Scenario("a"), "a10", "a11")
    s.hosted("llm", span("a", 1, 8))
    fence = s.host.fences["a"]
    assert fence.spares == ("a10", "a11")
    writes = s.host.writes
    s.foreign("other", 4)
    s.hosted("eval", ["a10"], restart_safe=True)
    s.finish("eval")
    s.finish("other")
    assert (s.host.fences["a"], s.host.writes) == (fence, writes)


def test_a_hold_keeps_the_most_reliable_idle_nodes():
    s = failed_once(Scenario("a", defrag=False), "a09")
    s.foreign("other", span("a", 1, 4))
    s.submit("llm", 16)
    s.wait(HOUR)
    assert s.held()[-1] == "a09"
    s.finish("other")
    assert s.nodes("llm") == all_but("a", "a09", "a18")


NODES = [*span("a", 1, 18), *span("b", 1, 18), *span("c", 1, 18)]


@settings(max_examples=15, deadline=None)
@given(st.lists(st.sampled_from(NODES), max_size=12), st.lists(st.sampled_from([1, 2, 4, 8, 16]), max_size=6))
def test_a_snapshot_restores_the_same_order_of_nodes_and_racks_years_later(faulty, sizes):
    s = failed_once(Scenario("a b c"), *faulty)
    for number, size in enumerate(sizes):
        s.submit(f"j{number}", size, restart_safe=number % 2 == 0)
    s.fail(*faulty[:1])
    s.cancel("j0")
    s.wait(2 * HOUR)
    live = s.cluster.rooms["default"]
    s.cluster.ledger.time += 3650 * DAY
    restored = restore(dump(s.cluster)).rooms["default"]
    assert (restored.by_rack, restored.by_shape.by_free) == (live.by_rack, live.by_shape.by_free)
