"""A node takes work again once the site's test has passed on it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from rackward.controllers.health.proving.halving import next_step
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.settings import Settings, ValidationSettings
from rackward.operations.validation_checks import stuck_test_checks
from rackward.state.fences import fence_of
from rackward.state.risk import risk
from rackward.state.snapshot import dump, restore
from rackward.state.validation import is_wanted
from support.scenario import Decisions, Scenario, span

HOUR, DAY = 3600, 86_400


def fleet(racks="a b", *, policy=None, **validation):
    return Scenario(racks, settings=Settings(validation=ValidationSettings(**validation)), **policy or {})


def under_test(s):
    return {test.nodes: test for test in s.cluster.ledger.tests.values()}


def report(s, nodes, result, detail=""):
    nodes = (nodes,) if isinstance(nodes, str) else nodes
    return s.tell(f.ValidationFinished(under_test(s)[nodes].id, result, detail), by="validation")


def play(s, result_of):
    """Answers every test until none is ordered."""
    decisions = Decisions()
    while tests := [*under_test(s)]:
        decisions += report(s, tests[0], result_of(tests[0]))
    return decisions


def cycle(s, *nodes):
    for node in nodes:
        s.fail(node)
        s.wait(120)
    return s.bring_back(*nodes)


def maintain(s, rack):
    s.tell(f.MaintenanceRequested(rack))
    s.wait(HOUR)
    return s.tell(f.RackResumeRequested(rack))


def out_of_service(s):
    return {name: s.health(name) for name in s.cluster.nodes if s.health(name) != "healthy"}


def test_a_returned_node_takes_no_work_until_its_test_passes():
    s = fleet({"a": 2}, policy={"spares": 0})
    cycle(s, "a01")
    s.submit("job", 2)
    assert (s.health("a01"), s.state("job")) == ("proving", "queued")
    fence = fence_of(s.cluster, "a")
    assert ("a01" in fence.barred, fence.proving, fence.faulty) == (True, ("a01",), ())
    assert report(s, "a01", "passed").one(d.NodeProved).node == "a01"
    assert s.state("job") == "running"


def test_with_no_test_or_in_observe_mode_a_node_returns_at_once():
    for s in (Scenario("a"), fleet(policy={"mode": "observe"})):
        cycle(s, "a01")
        assert (s.health("a01"), under_test(s)) == ("healthy", {})


def test_a_node_whose_signal_clears_is_proved_but_one_that_was_only_suspect_is_not():
    s = fleet()
    s.signal("a01", "fatal")
    s.signal("a02", "watch")
    s.clear("a01")
    s.clear("a02")
    assert out_of_service(s) == {"a01": "proving"}


def test_a_node_is_tested_only_when_its_remedy_is_over():
    s = fleet(policy={"remediation": "rackward"})
    s.signal("a01", "fatal")
    order = s.cluster.nodes["a01"].remedy.order
    s.tell(f.RemedyStarted("a01", order, "me"))
    s.clear("a01")
    assert (s.health("a01"), under_test(s)) == ("proving", {})
    s.tell(f.RemedyFinished("a01", order, True))
    assert [*under_test(s)] == [("a01",)]


def test_a_failed_test_keeps_the_node_out_and_is_a_new_fault_only_if_it_had_served():
    s = fleet()
    cycle(s, "a01")
    report(s, "a01", "failed", "memory test failed on GPU 2")
    s.wait(2 * DAY)
    node = s.cluster.nodes["a01"]
    assert (node.health, node.reason) == ("failed", "its test failed: memory test failed on GPU 2")
    assert len(node.faults) == 1
    s.tell(f.ValidationRequested("b01"))
    report(s, "b01", "failed")
    assert len(s.cluster.nodes["b01"].faults) == 1
    play(s, lambda _: "passed")
    s.bring_back("a01")
    assert [*under_test(s)] == [("a01",)]


def test_a_test_that_proves_nothing_blames_nobody_and_is_tried_again_ever_later():
    s = fleet()
    cycle(s, "a01")
    for wait in (60, 120, 240):
        report(s, "a01", "inconclusive")
        assert not s.wait(wait - 1)
        assert s.wait(1).one(d.ValidationOrdered)
    assert (s.health("a01"), len(s.cluster.nodes["a01"].faults)) == ("proving", 1)
    assert ["a01 proved nothing" in check.found for check in stuck_test_checks(s.cluster)] == [True]


def test_a_node_that_is_returned_afresh_does_not_wait_for_an_old_retry():
    s = fleet()
    cycle(s, "a01")
    report(s, "a01", "inconclusive")
    s.wait(1)
    s.fail("a01")
    assert s.bring_back("a01").one(d.ValidationOrdered)


def test_a_test_that_is_never_reported_proves_nothing():
    s = fleet(timeout=100)
    cycle(s, "a01")
    assert s.wait(100 + 300 + 60).one(d.ValidationEnded).result == "inconclusive"
    assert s.health("a01") == "proving"


def test_a_pass_from_before_the_nodes_next_fault_does_not_prove_it():
    s = fleet()
    cycle(s, "a01")
    old = under_test(s)["a01",].id
    s.tell(f.ValidationFinished(old, "passed"), f.SignalRaised("a01", "xid", "fatal"))
    s.clear("a01", "xid")
    s.tell(f.ValidationFinished(old, "passed"))
    assert s.health("a01") == "proving"


def test_a_mild_signal_that_the_test_raises_does_not_end_it():
    s = fleet()
    cycle(s, "a01")
    s.signal("a01", "watch")
    report(s, "a01", "passed")
    assert s.health("a01") == "suspect"
    s.clear("a01")
    assert (s.health("a01"), under_test(s)) == ("healthy", {})


def test_a_proving_node_whose_agent_is_silent_stays_barred():
    s = fleet()
    cycle(s, "a01")
    s.signal("a01", "silent")
    assert "a01" in fence_of(s.cluster, "a").barred


def test_only_an_untested_return_skips_the_test():
    s = fleet()
    cycle(s, "a01")
    assert "--untested" in s.bring_back("a01").one(d.RequestDeclined).reason.text
    s.tell(f.VerdictRequested("a01", "return", untested=True))
    assert (s.health("a01"), under_test(s)) == ("healthy", {})


@pytest.mark.parametrize("how", ["release", "observe", "no test"])
def test_proving_nodes_return_when_tests_are_no_longer_run(how):
    s = fleet()
    cycle(s, "a01")
    {"release": s.release, "observe": lambda: s.set_mode("observe")}.get(
        how, lambda: s.apply(replace(s.cluster.settings, validation=None))
    )()
    assert (s.health("a01"), under_test(s)) == ("healthy", {})


def test_a_node_whose_job_never_left_it_returns_at_once():
    s = fleet()
    s.running("job", 16, "a")
    s.drain(node := s.nodes("job")[0])
    s.bring_back(node)
    assert s.health(node) == "healthy"


def test_few_tests_run_at_once_and_a_rack_with_a_degraded_job_goes_first():
    s = fleet({"a": 4, "b": 2}, max_at_once=1, policy={"spares": 0})
    s.running("job", 2, "b")
    s.set_terms("job", replace(s.cluster.jobs["job"].terms, racks=("b",)))
    cycle(s, "a01", "a02")
    cycle(s, "b01")
    assert ([*under_test(s)], s.state("job")) == ([("a01",)], "degraded")
    report(s, "a01", "passed")
    assert [*under_test(s)] == [("b01",)]


def test_idle_spares_are_tested_now_and_then_and_other_idle_nodes_are_not():
    s = fleet()
    s.running("job", 16, "a")
    assert not s.wait(DAY - 1)
    s.wait(1)
    assert [*under_test(s)] == [("a17",), ("a18",)]
    assert len(play(s, lambda _: "passed").of(d.NodeProved)) == 2
    assert not s.wait(DAY - 1)
    assert len(s.wait(1).of(d.ValidationOrdered)) == 2


def test_a_spares_test_gives_way_to_a_repair_and_its_killing_blames_nobody():
    s = fleet()
    s.running("job", 16, "a")
    s.wait(DAY)
    tests = under_test(s)
    s.run_only("hotswap", "health")
    new = s.fail("a01").one(d.NodeSwapped).new
    assert not is_wanted(s.cluster, tests[new,])
    s.tell(f.ValidationFinished(tests[new,].id, "failed"))
    assert (s.state("job"), s.health(new), s.cluster.nodes[new].tests) == ("running", "healthy", ())


def test_a_spare_that_has_failed_its_test_is_not_swapped_in_before_its_verdict():
    s = fleet()
    s.running("job", 16, "a")
    s.wait(DAY)
    s.run_only("health")
    s.fail("a01")
    s.run_only("hotswap")
    s.tell(f.ValidationFinished(under_test(s)["a17",].id, "failed"))
    assert s.nodes("job")[0] == "a18"


def test_a_spares_test_gives_its_turn_to_a_proving_node():
    s = fleet(max_at_once=2)
    s.running("job", 16, "a")
    s.wait(DAY)
    cycle(s, "b01")
    assert sorted(test.occasion for test in under_test(s).values()) == ["proving", "spare"]


def test_an_operator_can_have_an_idle_node_tested_and_is_told_why_not_another():
    s = fleet()
    s.running("job", 1, "a")
    s.fail("b02")
    asked = s.tell(*map(f.ValidationRequested, ("b01", s.nodes("job")[0], "b02", "c01")))
    assert [each.reason.code for each in asked.of(d.RequestDeclined)] == [
        "not_idle",
        "return_first",
        "unknown_node",
    ]
    assert report(s, "b01", "passed").one(d.NodeProved)
    assert not under_test(s)
    assert Scenario("a").tell(f.ValidationRequested("a01")).one(d.RequestDeclined).reason.code == "no_test"


def test_a_test_that_fails_everywhere_trips_its_breaker_and_takes_no_node_out():
    s = fleet()
    maintain(s, "a")
    decisions = play(s, lambda _: "failed")
    assert decisions.one(d.ValidationBreakerTripped)
    assert len(decisions.of(d.NodeFailed)) <= 5
    assert not out_of_service(s)
    assert not any(risk(node, s.world.now) for node in s.cluster.nodes.values())
    cycle(s, "b05")
    assert s.health("b05") == "healthy"


def test_the_breaker_trips_with_no_node_in_service_to_try_the_test_on():
    s = fleet("a")
    maintain(s, "a")
    assert len(play(s, lambda _: "failed").of(d.NodeFailed)) == 8
    assert not out_of_service(s)


def test_bad_nodes_in_a_row_stay_out_when_the_test_passes_on_a_good_one():
    s = fleet(max_at_once=1)
    bad = span("a", 1, 8)
    cycle(s, *bad)
    assert not play(s, lambda nodes: "failed" if nodes[0] in bad else "passed").of(d.ValidationBreakerTripped)
    assert out_of_service(s) == dict.fromkeys(bad, "failed")


@pytest.mark.parametrize("how", ["a pass", "resume"])
def test_nodes_are_proved_again_after(how):
    s = fleet()
    cycle(s, "a01", "a02")
    play(s, lambda _: "failed")
    if how == "resume":
        s.resume()
    else:
        s.wait(HOUR)
        assert not play(s, lambda _: "failed").of(d.NodeFailed)
        s.wait(HOUR)
        assert play(s, lambda _: "passed").one(d.ValidationBreakerReset)
    cycle(s, "a03")
    assert s.health("a03") == "proving"


def test_a_test_that_runs_nowhere_keeps_out_a_racks_worth_at_most():
    s = fleet()
    maintain(s, "a")
    play(s, lambda _: "inconclusive")
    assert len(out_of_service(s)) == 18
    cycle(s, "b01")
    assert play(s, lambda _: "inconclusive").one(d.ValidationBreakerTripped)
    assert not out_of_service(s)


def test_a_window_that_is_called_off_before_it_opens_needs_no_test():
    s = fleet()
    s.tell(f.MaintenanceRequested("a", s.world.now + DAY))
    s.tell(f.RackResumeRequested("a"))
    assert not out_of_service(s)


def test_after_maintenance_a_rack_is_tested_whole_and_then_node_by_node():
    s = fleet("a", tests_racks=True)
    s.tell(f.MaintenanceRequested("a"))
    s.submit("job", 16)
    s.tell(f.RackResumeRequested("a"))
    assert ([*under_test(s)], s.state("job")) == ([tuple(span("a", 1, 18))], "queued")
    assert len(play(s, lambda _: "passed").of(d.NodeProved)) == 18
    assert (s.state("job"), s.cluster.racks["a"].test) == ("running", None)


@pytest.mark.parametrize("bad", [["a01"], ["a09"], ["a18"], ["a03", "a04"], ["a02", "a11", "a17"]])
def test_a_failing_rack_is_halved_to_find_its_bad_nodes(bad):
    s = fleet(tests_racks=True)
    maintain(s, "a")
    decisions = play(s, lambda nodes: "failed" if len(nodes) > 1 and set(nodes) & set(bad) else "passed")
    assert out_of_service(s) == dict.fromkeys(bad, "failed")
    assert sum(order.occasion == "rack" for order in decisions.of(d.ValidationOrdered)) <= 13 * len(bad)
    s.wait(1)
    s.bring_back(bad[0])
    (pair,) = under_test(s)
    assert len(pair) == 2 and bad[0] in pair
    play(s, lambda _: "passed")
    assert s.health(bad[0]) == "healthy"


@pytest.mark.parametrize("first", [9, 10, 4])
def test_a_rack_that_is_two_domains_stays_out_and_no_node_is_blamed(first):
    s = fleet(tests_racks=True)
    maintain(s, "a")
    domain = set(span("a", 1, first))
    play(s, lambda nodes: "passed" if len({node in domain for node in nodes}) == 1 else "failed")
    assert out_of_service(s) == dict.fromkeys(span("a", 1, 18), "proving")
    assert "one NVLink domain" in s.cluster.racks["a"].test.stuck
    s.wait(HOUR)
    play(s, lambda _: "passed")
    assert not out_of_service(s)


def test_a_rack_test_that_fails_on_nodes_in_service_too_is_skipped_but_each_nodes_own_is_not():
    s = fleet(tests_racks=True)
    maintain(s, "a")
    decisions = play(s, lambda nodes: "failed" if len(nodes) > 1 or nodes == ("a05",) else "passed")
    assert decisions.one(d.RackTested).broken
    assert out_of_service(s) == {"a05": "failed"}
    assert "rack_command" in s.cluster.pools["default"].testing.rack_broken


def test_racks_that_are_really_slow_stay_out_however_many_they_are():
    s = fleet("a b c", tests_racks=True)
    s.tell(f.MaintenanceRequested("a"), f.MaintenanceRequested("b"))
    s.tell(f.RackResumeRequested("a"), f.RackResumeRequested("b"))
    play(s, lambda nodes: "passed" if nodes[0].startswith("c") else "failed")
    assert out_of_service(s) == dict.fromkeys(span("a", 1, 18) + span("b", 1, 18), "proving")


def test_a_rack_test_that_never_runs_keeps_out_one_rack_at_most():
    s = fleet("a b c", tests_racks=True)
    s.tell(f.MaintenanceRequested("a"), f.MaintenanceRequested("b"))
    s.tell(f.RackResumeRequested("a"), f.RackResumeRequested("b"))
    for _ in range(5):
        play(s, lambda nodes: "inconclusive" if len(nodes) > 1 else "passed")
        s.wait(250)
    assert len(s.log.of(d.NodeProved)) >= 18


def test_a_batch_of_bad_repairs_stays_out_on_a_full_fleet():
    s = fleet("a")
    s.running("job", 12, "a", slice=4)
    bad = sorted(set(span("a", 1, 18)) - set(s.nodes("job")))
    cycle(s, *bad)
    play(s, lambda _: "failed")
    assert out_of_service(s) == dict.fromkeys(bad, "failed")


def test_a_node_that_failed_a_working_test_stays_out_when_the_test_breaks():
    s = fleet()
    cycle(s, "a01", "a02")
    report(s, "a01", "failed")
    report(s, "a02", "passed")
    cycle(s, "a01", "a03")
    assert "a01" not in play(s, lambda _: "failed").one(d.ValidationBreakerTripped).nodes
    s.bring_back("a01")
    assert (out_of_service(s), under_test(s)) == ({"a01": "proving"}, {})
    s.wait(HOUR)
    play(s, lambda _: "passed")
    assert not out_of_service(s)


def test_a_racks_test_waits_for_nodes_that_are_still_booting():
    s = fleet(tests_racks=True)
    s.tell(f.MaintenanceRequested("a"))
    s.signal("a05", "fatal")
    s.tell(f.RackResumeRequested("a"))
    assert not under_test(s)
    s.clear("a05")
    assert [*under_test(s)] == [tuple(span("a", 1, 18))]


def test_a_search_goes_on_from_a_snapshot():
    s = fleet(tests_racks=True)
    maintain(s, "a")
    report(s, tuple(span("a", 1, 18)), "failed")
    again = restore(dump(s.cluster))
    assert (again.ledger, again.to_test) == (s.cluster.ledger, s.cluster.to_test)
    assert not s.restart().of(d.ValidationOrdered)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2), min_size=2, max_size=24))
def test_the_search_ends_and_never_blames_a_node_that_is_good(kinds):
    members = tuple(span("a", 1, len(kinds)))
    bad, passed = {name for name, kind in zip(members, kinds, strict=True) if kind == 2}, {}
    while members and (step := next_step(members, [], passed)).what in ("test", "blame"):
        if step.what == "test":
            assert step.nodes not in passed
            passed[step.nodes] = bad.isdisjoint(step.nodes)
        else:
            assert step.nodes[0] in bad
            members = tuple(name for name in members if name != step.nodes[0])
    assert step.what == "stuck" or bad.isdisjoint(members)
