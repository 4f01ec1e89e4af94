"""Jobs whose host chooses the node of each rank that starts, as Kueue's topology-aware scheduling does."""

import pytest

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.jobs import Terms
from rackward.state.fences import fence_of
from support.scenario import Scenario, span


def test_a_drain_stops_only_the_rank_on_that_node():
    s = Scenario("a")
    s.running("llm", 16, "a", restart_safe=True)
    s.set_terms("llm", Terms(host_chooses=True))

    decided = s.drain("a03")

    assert (decided.one(d.NodeSwapped).rank, decided.of(d.StopOrdered)) == (2, [])
    assert s.nodes("llm") == ["a01", "a02", "a17", *span("a", 4, 16)]


def test_with_no_spare_it_runs_on_where_it_is_drained():
    s = Scenario("a")
    s.running("llm", 16, "a", restart_safe=True)
    s.set_terms("llm", Terms(host_chooses=True))
    s.fail("a17", "a18")

    assert not s.drain("a03").of(d.RankLost)
    assert s.state("llm") == "running"


@pytest.mark.parametrize(("host_chooses", "stopped"), [(False, ["eval"]), (True, [])])
def test_no_defrag_moves_it(host_chooses, stopped):
    s = Scenario("a b")
    s.running("fixed", 6, "a")
    s.running("eval", 4, "b", restart_safe=True)
    s.set_terms("eval", Terms(host_chooses=host_chooses))
    s.submit("llm", 16)

    assert s.wait(600).jobs(d.StopOrdered) == stopped


@pytest.mark.parametrize(("host_chooses", "kept"), [(False, []), (True, span("a", 1, 16))])
def test_its_nodes_are_kept_when_its_host_stops_it_though_it_is_not_restart_safe(host_chooses, kept):
    s = Scenario("a")
    s.hosted("llm", span("a", 1, 16))
    s.set_terms("llm", Terms(host_chooses=host_chooses, blocked_by="Kueue"))
    job = s.cluster.jobs["llm"]

    s.tell(f.JobStopped("llm", job.intent.generation, job.observed.revision + 1))

    assert sorted(fence_of(s.cluster, "a").held) == kept


@pytest.mark.parametrize("act", [Scenario.fail, Scenario.drain])
def test_where_its_host_has_mixed_the_ranks_of_slices_a_node_is_still_replaced_in_its_rack(act):
    s = Scenario("a b")
    mixed = [name for pair in zip(span("a", 1, 16), span("b", 1, 16), strict=True) for name in pair]
    s.hosted("llm", mixed, slice=16, restart_safe=True)
    s.set_terms("llm", Terms(host_chooses=True))

    swap = act(s, "b03").one(d.NodeSwapped)

    assert (swap.rank, swap.new) == (5, "b17")
