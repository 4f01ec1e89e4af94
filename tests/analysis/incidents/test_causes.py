"""A switch is one incident, from what the nodes' readers see to what `incidents` prints."""

import pytest

from rackward.adapters.signals.dcgm import read_dcgm
from rackward.adapters.signals.imex import read_imex
from rackward.adapters.signals.kernel import read_log
from rackward.adapters.signals.nvml import read_printed
from rackward.adapters.signals.rules import load_rules
from rackward.adapters.signals.smi import read_smi
from rackward.analysis.incidents.post_mortem import Tariff, document, fates, headline, markdown
from rackward.cli.commands.incidents import _lines
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.state.risk import risk
from support.imex import table
from support.recording import Recording, incidents
from support.scenario import span

RULES, TARIFF = load_rules(), Tariff(4, 2.0)
XID = "[ 9000.1] NVRM: Xid (PCI:0008:06:00): "
HEALTH = "<remapped_rows><remapped_row_failure>No</remapped_row_failure></remapped_rows>"
FABRIC = "<fabric><state>Completed</state><status>Timeout</status></fabric>"
LABELS = 'gpu="0",health_watch="NVLINK",health_error_code="DCGM_FR_NVLINK_ERROR_CRITICAL"'
READINGS = {
    "xid 74": read_log(f"{XID}74, NVLink: fatal error detected on link 3\n", RULES),
    "xid 149 and 154": read_log(
        f"{XID}149, NETIR Fatal XC0 i0 Link 04\n"
        f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)\n",
        RULES,
    ),
    "nvidia-smi": read_smi(
        f'<nvidia_smi_log><gpu id="00000008:06:00.0">{HEALTH}{FABRIC}</gpu></nvidia_smi_log>'.encode(), RULES
    ),
    "nvml": read_printed(b'[{"name": "0008:06:00", "remap_failed": false, "fabric_summary": 2}]', RULES),
    "dcgm": read_dcgm(f"DCGM_EXP_GPU_HEALTH_STATUS{{{LABELS}}} 20\n".encode(), RULES),
}


def at_risk(fleet):
    return [name for name, node in fleet.cluster.nodes.items() if risk(node, fleet.world.now)]


def lose_ports(fleet, nodes, severity="fatal", apart=1):
    for node in nodes:
        fleet.tell(f.SignalRaised(node, "link", severity, "mlx5_0 is down", fabric="network"), by="agent")
        fleet.wait(apart)


@pytest.mark.parametrize("reader", READINGS)
def test_nvlink_errors_on_many_nodes_are_one_incident_of_the_racks_trays_and_no_risk(reader):
    fleet = Recording("a b c", delay=10, breaker=1.0)
    fleet.running("llm", 16, "a")
    for node in (*span("a", 1, 18), "c01"):
        fleet.tell(*READINGS[reader].signals(node, "agent"), by="agent")
        fleet.wait(2)
    fleet.wait(600)

    trays, other = sorted(incidents(fleet), key=lambda each: each.rack)

    assert (trays.kind, trays.fabric, trays.nodes) == ("switch", "nvlink", span("a", 1, 18))
    assert headline(trays) == "the switch trays of a failed, and 18 nodes lost NVLinks"
    assert ({hit.job for hit in trays.jobs}, trays.recovery, len(trays.faults)) == ({"llm"}, "over", 18)
    assert (other.kind, other.nodes, at_risk(fleet)) == ("fault", ["c01"], ["c01"])


def test_a_network_switch_takes_in_the_faults_and_rack_incidents_that_came_before_and_after_its_blame():
    fleet = Recording("a b c d e", delay=10, breaker=1.0)
    fleet.running("llm", 32, "a b")
    fleet.wait(1000)
    began, nodes = fleet.world.now, [f"{rack}{number:02}" for number in range(1, 7) for rack in "abc"]
    lose_ports(fleet, nodes)
    fleet.fail("a09")
    fleet.wait(3600 - len(nodes))
    fleet.tell(*(f.SignalCleared(node, "link") for node in nodes), f.VerdictRequested("a09", "return"))

    [found] = incidents(fleet)

    assert len(fleet.log.of(d.IncidentOpened)) == 3
    assert (found.kind, found.rack, found.racks) == ("switch", "", ["a", "b", "c"])
    assert (found.nodes, found.began_at, found.returned_at) == (sorted([*nodes, "a09"]), began, began + 3600)
    assert found.down_node_hours == pytest.approx(19 - sum(range(19)) / 3600)
    assert found.lost_node_hours > 32 * 300 / 3600 and not at_risk(fleet)
    assert document(found, TARIFF)["fabric"] == "network"
    assert "a network switch failed, and 19 nodes of 3 racks lost links" in next(markdown(found, TARIFF))
    assert len([*_lines([found], TARIFF, False)]) < len(found.timeline) / 2
    assert len([*_lines([found], TARIFF, True)]) > len(found.timeline)


def test_a_node_that_was_out_already_keeps_its_own_incident():
    fleet = Recording("a b c")
    fleet.fail("a01")
    fleet.wait(3600)
    lose_ports(fleet, ["a01", "a02", "b01", "b02", "c01"])

    own, switch = incidents(fleet)

    assert (own.nodes, len(switch.nodes), len(switch.faults)) == (["a01"], 5, 4)


def test_a_rack_that_fails_for_itself_is_not_the_switchs():
    fleet = Recording("a b c d", breaker=1.0)
    fleet.fail(*span("a", 2, 18))
    lose_ports(fleet, ["a01", "b01", "b02", "c01", "d01"])

    assert [(each.kind, len(each.faults)) for each in incidents(fleet)] == [("rack", 18), ("switch", 4)]


@pytest.mark.parametrize("severity", ["watch", "drain", "flaky"])
@pytest.mark.parametrize("first", [True, False], ids=["before the blame", "after it"])
def test_a_job_that_a_switch_stops_is_hit_though_no_node_has_failed(severity, first):
    fleet = Recording("a b c d e f", delay=10)
    fleet.running("llm", 16, "a", restart_safe=True)
    fleet.running("other", 16, "b")
    nodes = ["c01", "c02", "d01", "d02", "e01"]
    lose_ports(fleet, [] if first else nodes, severity)
    lose_ports(fleet, ["a01"], severity)
    if severity != "drain":
        fleet.crash("llm")
    lose_ports(fleet, nodes if first else [], severity)
    fleet.wait(600)
    assert incidents(fleet)[0].returned_at is None
    fleet.tell(*(f.SignalCleared(node, "link") for node in ("a01", *nodes)))

    [found] = incidents(fleet)

    assert ([hit.job for hit in found.jobs], len(found.faults)) == (["llm"], 6)
    assert found.lost_node_hours > 0 and found.returned_at == fleet.world.now
    assert (found.down_node_hours > 0) == (severity != "watch")
    assert ("is suspect" in headline(found)) == (severity == "watch")
    [twice] = fates(found.jobs * 2)
    assert twice.count("llm") == twice.count("; then ") == 1


def test_a_node_with_no_imex_takes_no_slice_and_its_peers_do():
    fleet = Recording("a", spares=0)
    for here, node in enumerate(span("a", 1, 18)):
        if signals := read_imex(table(here, down=[0], apart=[1]), RULES).signals(node, "agent"):
            fleet.tell(*signals, by="agent")

    fleet.submit("llm", 16)

    assert sorted(fleet.nodes("llm")) == span("a", 3, 18)


def test_nvlink_errors_that_fail_no_node_do_not_say_that_links_are_lost():
    fleet = Recording("a b")
    for node in span("a", 1, 5):
        fleet.tell(f.SignalRaised(node, "xid-145", "watch", latched=True, fabric="nvlink"), by="agent")

    [found] = incidents(fleet)

    assert headline(found) == "the switch trays of a are suspect, as 5 nodes had NVLink errors"
