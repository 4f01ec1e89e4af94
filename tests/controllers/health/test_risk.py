"""Which faults count against a node, and when one that keeps failing is quarantined."""

import pytest

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.settings import Settings, ValidationSettings
from rackward.state.fences import fence_of
from rackward.state.risk import own_faults
from support.scenario import Scenario, span

DAY = 86_400


def counted(s):
    return {name: len(own_faults(node)) for name, node in s.cluster.nodes.items() if own_faults(node)}


def quarantined(s):
    return sorted(name for name, node in s.cluster.nodes.items() if node.quarantined)


def keep_failing(s, *nodes, times=4, apart=5 * DAY):
    for _ in range(times):
        s.wait(apart)
        for node in nodes:
            s.signal(node, "fatal")
            s.wait(120)
            s.clear(node)


def port_down(s, nodes, fabric="network", severity="flaky"):
    for node in nodes:
        s.tell(f.SignalRaised(node, "agent:port", severity, fabric=fabric), by="agent")
        s.wait(1)


def test_signals_operators_and_drains_for_a_fault_count_once_each():
    s = Scenario("a")
    s.signal("a01", "fatal")
    s.fail("a01", "a02")
    s.signal("a03", "drain", "agent:remap")
    s.signal("a03", "fatal")
    assert counted(s) == {"a01": 1, "a02": 1, "a03": 1}


def test_what_is_planned_or_mild_does_not_count():
    s = Scenario("a b")
    s.drain("a01")
    s.signal("a02", "cordon")
    s.signal("a03", "watch")
    s.tell(f.SignalRaised("a04", "aws:retirement", "drain", due=s.world.now + 60))
    s.tell(f.MaintenanceRequested("b"))
    s.signal("b01", "fatal")
    assert not counted(s)


def test_a_racks_incident_and_a_burst_count_against_no_node():
    s = Scenario("a b c d e f g h")
    for node in span("a", 1, 7):
        s.signal(node, "fatal")
    s.wait(DAY)
    burst = [node for rack in "bcdefgh" for node in span(rack, 1, 6)]
    assert s.tell(*(f.SignalRaised(node, "x:y", "fatal") for node in burst)).of(d.BreakerTripped)
    assert not counted(s)


def test_a_node_that_keeps_failing_over_weeks_is_quarantined_for_a_time():
    s = Scenario("a")
    keep_failing(s, "a01", times=3)
    assert s.health("a01") == "healthy"
    keep_failing(s, "a01", times=1)
    assert (quarantined(s), fence_of(s.cluster, "a").faulty) == (["a01"], ("a01",))
    assert "4 faults in 15" in s.cluster.nodes["a01"].reason
    s.signal("a01", "silent")
    s.clear("a01")
    assert not s.wait(13 * DAY)
    assert s.wait(DAY).one(d.NodeReturned).reason.code == "quarantine_over"


@pytest.mark.parametrize("apart", [1.5 * DAY, 10 * DAY])
def test_faults_of_a_few_days_or_far_apart_quarantine_nobody(apart):
    s = Scenario("a")
    keep_failing(s, "a01", apart=apart)
    assert s.health("a01") == "healthy"


@pytest.mark.parametrize("policy", [{"prefer_reliable": False}, {"max_quarantined": 0}])
def test_quarantine_can_be_turned_off(policy):
    s = Scenario("a", **policy)
    keep_failing(s, "a01")
    assert s.health("a01") == "healthy"


def test_an_operators_return_ends_a_quarantine_through_the_test():
    s = Scenario("a", settings=Settings(validation=ValidationSettings(spares_every=0)))
    keep_failing(s, "a01")
    s.bring_back("a01")
    s.signal("a01", "watch")
    s.clear("a01")
    assert s.health("a01") == "proving"


def test_the_end_of_a_played_fault_overrules_no_quarantine():
    s = Scenario("a")
    for _ in range(4):
        s.wait(5 * DAY)
        s.fail("a01")
        s.tell(f.VerdictRequested("a01", "return", repaired=True))
    assert quarantined(s) == ["a01"]


def test_quarantine_stays_within_its_cap_even_for_nodes_that_return_together():
    s = Scenario("a b c d", max_quarantined=0.03)
    nodes = ["a01", "b01", "c01", "d01"]
    keep_failing(s, *nodes, times=3)
    s.wait(DAY)
    s.tell(*(f.SignalRaised(node, "x", "fatal") for node in nodes))
    s.tell(*(f.SignalCleared(node, "x") for node in nodes))
    assert len(quarantined(s)) == 2


def test_a_rack_is_not_left_too_small_for_a_slice():
    s = Scenario("a", max_quarantined=1)
    keep_failing(s, *span("a", 1, 4))
    assert len(quarantined(s)) == 2


def test_a_failed_network_switch_is_one_incident_with_no_risk_no_pin_and_no_reboot():
    s = Scenario("a b c d", remediation="rackward")
    nodes = [node for rack in "abcd" for node in span(rack, 1, 2)]
    for _ in range(3):
        port_down(s, nodes)
        s.wait(600)
        assert {s.health(node) for node in nodes} == {"failed"}
        s.tell(*(f.SignalCleared(node, "agent:port") for node in nodes))
    blames = s.log.of(d.SwitchBlamed)
    assert [len(each.nodes) for each in blames if not each.incident] == [5, 5, 5]
    assert sum(len(each.nodes) for each in blames) == 3 * len(nodes)
    assert not counted(s) and not s.log.of(d.RemedyOrdered)
    assert {s.health(node) for node in nodes} == {"healthy"}


def test_nvlink_errors_across_a_rack_excuse_the_nodes_that_failed_first_too():
    s = Scenario("a b")
    port_down(s, span("a", 1, 6), "nvlink", "fatal")
    assert {fault.shared for node in span("a", 1, 6) for fault in s.cluster.nodes[node].faults} == {"nvlink"}
    assert not any(node.failures for node in s.cluster.nodes.values())


def test_nvlink_errors_in_several_racks_or_far_apart_are_the_nodes_own():
    s = Scenario("a b c d e")
    port_down(s, [f"{rack}01" for rack in "abcde"], "nvlink", "fatal")
    for node in span("a", 2, 7):
        s.wait(120)
        port_down(s, [node], "nvlink", "fatal")
    assert len(counted(s)) == 11 and not s.log.of(d.SwitchBlamed)


def test_links_that_are_down_after_a_racks_boot_blame_no_switch():
    s = Scenario("a")
    for node in span("a", 1, 18):
        s.tell(f.NodeBooted(node, "boot", 10), f.SignalRaised(node, "l", "flaky", link=True, fabric="nvlink"))
    assert not s.log.of(d.SwitchBlamed)
