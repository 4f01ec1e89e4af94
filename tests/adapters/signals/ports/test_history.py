import shutil

import msgspec
import pytest

from rackward.adapters.signals.ports.history import Expected, History
from rackward.adapters.signals.ports.sysfs import Sysfs
from rackward.adapters.signals.rules import load_rules
from support.ports import Tree

RULES = load_rules()
FIRST = "0000:18:00.0"


class Watched(Tree):
    """Its history is saved and loaded at each reading, as if the agent restarted."""

    history, uptime, nics = History(), 1000.0, 0

    def look(self, after=30):
        self.uptime += after
        self.history = msgspec.json.decode(msgspec.json.encode(self.history), type=History)
        ports = Sysfs(self.folder).start(self.history.known).result()
        findings = self.history.take(ports, RULES, Expected(self.nics), self.uptime, self.uptime)
        return [f"{finding.rule} {finding.gpu}".strip() for finding in findings]

    def reboot(self):
        self.history.rebooted()
        self.uptime = 0.0

    def swap_names(self, one, other):
        for old, new in ((one, "x"), (other, one), ("x", other)):
            (self.folder / old).rename(self.folder / new)


@pytest.fixture
def node(tmp_path):
    node = Watched(tmp_path).add("mlx5_0", address=FIRST).add("mlx5_1").add("uncabled")
    node.add("eth", "Ethernet", 400).down("uncabled")
    node.count("mlx5_0", symbol_error=0, link_error_recovery=0, port_rcv_errors=0)
    node.count("mlx5_0", excessive_buffer_overrun_errors=15, local_link_integrity_errors=0)
    node.count("mlx5_1", link_downed=255)
    assert node.look() == []
    return node


def test_a_management_port_and_a_counter_that_sticks_or_is_reset_are_no_fault(node):
    node.down("eth")
    assert node.look() == []
    node.remove("eth")
    node.count("mlx5_1", link_downed=0)
    assert [node.look() for _ in range(4)] == [[]] * 4

    node.count("mlx5_1", link_downed=1)
    assert node.look() == ["port-flapped mlx5_1"]


def test_a_flapping_port_keeps_one_fault_until_it_has_been_stable(node):
    for flap in range(1, 4):
        node.down("mlx5_0")
        assert node.look() == ["port-down mlx5_0"]
        node.count("mlx5_0", link_downed=flap, symbol_error=1000 * flap)
        node.up("mlx5_0")
        assert node.look(200) == ["port-down mlx5_0"]
    node.count("mlx5_0", link_downed=9)

    assert node.look() == node.look(299) == ["port-down mlx5_0"]
    assert node.look(1) == []


@pytest.mark.parametrize(
    ("counter", "most", "rule"),
    [
        ("excessive_buffer_overrun_errors", 15, "port-errors"),
        ("local_link_integrity_errors", 0, "port-errors"),
        ("symbol_error", 120, "port-errors"),
        ("link_error_recovery", 5, "port-noisy"),
        ("port_rcv_errors", 600, "port-noisy"),
    ],
)
def test_a_counter_is_a_fault_just_past_its_limit(node, counter, most, rule):
    node.count("mlx5_0", **{counter: most})
    assert node.look() == []
    node.count("mlx5_0", **{counter: most + 1})
    assert node.look() == [f"{rule} mlx5_0"]
    assert node.look(300) == []


def test_errors_that_are_spread_over_a_long_time_are_no_fault(node):
    for errors in range(50, 500, 50):
        node.count("mlx5_0", symbol_error=errors)
        assert node.look(1800) == []
    node.count("mlx5_0", symbol_error=2000)
    assert node.look(86_400) == []


def test_a_lower_rate_or_width_than_before_lasts_through_a_reboot(node):
    node.up("mlx5_1", rate=200)
    (node.pci(FIRST) / "current_link_width").write_text("8\n")
    assert node.look() == ["port-pcie-narrow mlx5_0", "port-slow mlx5_1"]
    node.reboot()
    assert node.look() == ["port-pcie-narrow mlx5_0", "port-slow mlx5_1"]


def test_a_device_is_missing_at_the_third_reading_and_after_a_reboot(node):
    node.remove("mlx5_0")
    assert node.look() == node.look() == [] and node.history.in_doubt
    assert node.look() == ["port-missing mlx5_0"]
    node.reboot()
    assert node.look() == ["port-missing mlx5_0"]


def test_devices_may_trade_names_at_a_boot_and_are_still_watched(node):
    node.reboot()
    node.swap_names("mlx5_0", "eth")
    node.swap_names("mlx5_1", "uncabled")
    assert [node.look() for _ in range(4)] == [[]] * 4

    node.down("uncabled")
    assert node.look() == ["port-down uncabled"]


def test_a_port_that_is_slow_to_come_up_after_a_boot_leaves_no_fault(node):
    node.reboot()
    node.down("mlx5_0")
    assert node.look() == ["port-down mlx5_0"]  # which the server ignores for `boot_grace`
    node.up("mlx5_0")
    assert node.look() == []
    node.count("mlx5_0", link_downed=1)
    assert node.look() == []


def test_a_device_that_a_pod_has_taken_is_not_missing(node):
    (node.pci(FIRST) / "infiniband_verbs" / "uverbs0").mkdir(parents=True)
    node.remove("mlx5_0")
    node.nics = 2
    assert [node.look() for _ in range(4)] == [[]] * 4

    shutil.rmtree(node.pci(FIRST) / "infiniband_verbs")
    assert [node.look() for _ in range(3)][-1] == ["port-missing mlx5_0"]


@pytest.mark.parametrize(("had_interface", "found"), [(True, []), (False, ["port-down roce"])])
def test_a_roce_port_whose_interface_a_pod_has_taken_is_not_down(tmp_path, had_interface, found):
    """An agent in a pod of its own never sees an interface."""
    node = Watched(tmp_path).add("roce", "Ethernet", address=FIRST)
    (node.pci(FIRST) / "infiniband_verbs" / "uverbs0").mkdir(parents=True)
    (interface := node.pci(FIRST) / "net" / "eth1").mkdir(parents=True)
    if had_interface:
        assert node.look() == []
    interface.rmdir()
    assert node.look() == []
    node.down("roce")
    assert node.look() == found


def test_a_count_finds_a_port_that_was_never_seen_up(node):
    node.nics = 3
    assert node.look() == ["port-down uncabled"]


@pytest.mark.parametrize("device", ["mlx5_0", "mlx5_1", "eth"])
@pytest.mark.parametrize("file", ["hca_type", "ports/1/link_layer", "ports/1/rate", "ports", "device"])
def test_a_device_that_is_read_in_part_adds_no_port(node, device, file):
    if file == "device":
        device = "mlx5_0"
    before, path = node.history.known, node.folder / device / file
    hidden = path.rename(node.root / "hidden")
    assert node.look() == node.look() == []
    hidden.rename(path)

    assert [node.look() for _ in range(4)] == [[]] * 4
    assert node.history.known == before


def test_a_virtual_function_whose_link_is_not_yet_there_is_no_port(node):
    node.add("vf")
    assert node.look() == []
    node.remove("vf")
    assert [node.look() for _ in range(4)] == [[]] * 4


@pytest.mark.parametrize("guid", [False, True])
@pytest.mark.parametrize("rule", ["port-down", "port-slow"])
def test_a_faulty_port_that_is_renamed_keeps_its_fault(node, rule, guid):
    if guid:
        (node.folder / "mlx5_1" / "node_guid").write_text("a088:c203:00ad:eab8\n")
        assert node.look() == []
    node.down("mlx5_1") if rule == "port-down" else node.up("mlx5_1", rate=200)
    assert node.look() == [f"{rule} mlx5_1"]
    node.reboot()
    (node.folder / "mlx5_1").rename(node.folder / "ibp1")

    assert [node.look() for _ in range(4)] == [[f"{rule} ibp1"]] * 4
    node.up("ibp1")
    assert node.look(300) == []


def test_a_port_with_no_cable_does_not_pass_for_one_that_is_gone(node):
    node.remove("mlx5_1")
    assert [node.look() for _ in range(3)][-1] == ["port-missing mlx5_1"]


def test_errors_that_have_made_a_fault_do_not_make_another(node):
    node.count("mlx5_0", symbol_error=500)
    assert node.look() == ["port-errors mlx5_0"]
    node.count("mlx5_0", symbol_error=501)
    assert node.look(300) == []
    node.count("mlx5_0", symbol_error=621)
    assert node.look() == ["port-errors mlx5_0"]
