import pytest

from rackward.adapters.signals.findings import verdict_of
from rackward.adapters.signals.kernel import read_log
from rackward.adapters.signals.ports.check import check_ibstat, check_sysfs
from rackward.adapters.signals.rules import load_rules
from support.ports import Tree
from support.shared import shared_data

RULES = load_rules()


def ibstat(*ports):
    return "".join(
        f"CA 'mlx5_{index}'\n\tCA type: MT4129\n\tNumber of ports: 1\n\tPort 1:\n\t\tState: {state}\n"
        f"\t\tRate: {rate}\n\t\tLink layer: {layer}\n"
        for index, (state, rate, layer) in enumerate(ports)
    )


def faults(reading):
    assert not reading.unknown
    return [(finding.rule, finding.gpu) for finding in reading.findings if finding.severity]


@pytest.mark.parametrize(
    ("capture", "down"),
    [("a100-healthy", []), ("h100-unused-ports-down", []), ("h100-roce-polling", ["mlx5_11", "mlx5_5"])],
)
def test_real_ibstat_is_at_fault_only_against_a_count(capture, down):
    text = shared_data(f"infiniband/ibstat-{capture}.txt").read_text()

    assert faults(check_ibstat(text, RULES)) == []
    assert faults(check_ibstat(text, RULES, 8)) == [("port-down", name) for name in down]


def test_a_real_tree_is_healthy_and_its_management_port_stands_for_no_other(tmp_path):
    tree = Tree(tmp_path).like_a_real_node()
    reading = check_sysfs(tree.folder, RULES, 8)
    assert (reading.findings, reading.nics) == ([], 8)
    nine = check_sysfs(tree.folder, RULES, 9)
    assert (faults(nine), nine.nics, [each.gpu for each in nine.findings]) == ([], 9, ["mlx5_bond_0"])
    assert check_sysfs(tree.folder, RULES, 10).findings

    tree.remove("mlx5_4")
    [missing] = check_sysfs(tree.folder, RULES, 8).findings
    assert missing.rule == "port-missing" and "not counting mlx5_bond_0" in missing.what


def test_roce_ports_that_are_all_down_are_not_missing():
    reading = check_ibstat(ibstat(*[("Down", 40, "Ethernet")] * 2), RULES, 2)

    assert faults(reading) == [("port-down", "mlx5_0"), ("port-down", "mlx5_1")]


def test_one_slow_port_is_suspect_and_two_are_another_network():
    fast, slow = ("Active", 400, "InfiniBand"), ("Active", 200, "InfiniBand")

    assert faults(check_ibstat(ibstat(fast, fast, slow), RULES)) == [("port-slow", "mlx5_2")]
    two = check_ibstat(ibstat(fast, fast, slow, slow), RULES)
    assert (faults(two), [each.rule for each in two.findings]) == ([], ["port-slower"] * 2)


def test_ibstat_that_is_cut_within_a_device_or_is_of_two_nodes_says_nothing():
    text = ibstat(("Active", 400, "InfiniBand"))

    for end in range(text.index("\n"), len(text) - 1):
        assert "cut short" in check_ibstat(text[:end], RULES).unknown
    assert "twice" in check_ibstat(text * 2, RULES).unknown
    assert "more than 256" in check_ibstat(ibstat(*[("Active", 400, "InfiniBand")] * 257), RULES).unknown


def test_lost_pcie_lanes_are_suspect_and_a_virtual_function_is_not_judged(tmp_path):
    tree = Tree(tmp_path).add("mlx5_0", address="0000:18:00.0").add("mlx5_9", address="0000:18:00.2")
    (tree.pci("0000:18:00.2") / "physfn").symlink_to(tree.pci("0000:18:00.0"))
    (tree.pci("0000:18:00.0") / "current_link_width").write_text("8\n")

    reading = check_sysfs(tree.folder, RULES)
    assert (faults(reading), reading.nics) == ([("port-pcie-narrow", "mlx5_0")], 1)


def test_the_kernels_lines_about_a_management_adapter_are_notes(tmp_path):
    tree = Tree(tmp_path).add("mlx5_0", address="0000:18:00.0").add("mlx5_1", "Ethernet", 100, "0000:29:00.0")

    tree.add("mlx5_2", "Ethernet", 100, "0000:18:00.1")

    def verdict(address):
        log = read_log(f"[1.0] mlx5_core {address}: poll_health:825: device's health compromised\n", RULES)
        return verdict_of(check_sysfs(tree.folder, RULES, beside=log))

    assert verdict("0000:29:00.0") == verdict("0000:29:00.1") == "healthy"
    assert verdict("0000:18:00.0") == verdict("0000:18:00.1") == "draining"  # one card has both


def test_real_lines_of_the_mlx5_driver_are_grave_only_where_the_firmware_has_failed():
    lines = shared_data("infiniband/mlx5-messages.log").read_text().splitlines()

    verdicts = [verdict_of(read_log(f"[1.0] {line}\n", RULES)) for line in lines]
    assert verdicts == ["draining"] * 3 + ["healthy"] * 8


def test_a_folder_that_cannot_be_read_says_nothing(tmp_path):
    tree = Tree(tmp_path)
    assert "has no ports" in check_sysfs(tree.folder, RULES).unknown
    assert "has no ports" in check_sysfs(tmp_path / "typo", RULES, 8).unknown

    tree.add("mlx5_0").set("mlx5_0", state="")
    assert "does not hold a port's state" in check_sysfs(tree.folder, RULES).unknown

    stuck = tree.stick("mlx5_0")
    assert "no answer within 0.05 s" in check_sysfs(tree.folder, RULES, timeout=0.05).unknown
    stuck.write_text("4: ACTIVE")


def test_every_nvlink_rule_names_its_fabric_also_where_the_site_has_changed_it(tmp_path):
    (tmp_path / "rules.toml").write_text('xid-74.severity = "drain"\nxid-145.severity = "fatal"')
    rules = load_rules(tmp_path / "rules.toml")
    found = [rules.for_xid(code) for code in (74, 145, 149, 155)] + [rules.for_sxid(20034, True, "")]

    assert {finding.fabric for finding in (*found, rules.finding("nvlink-down"))} == {"nvlink"}
    assert rules.for_xid(79).fabric is rules.finding("port-missing").fabric is None


@pytest.mark.parametrize(("layer", "model"), [("InfiniBand", "MT4125"), ("Ethernet", "MT4129")])
def test_management_ports_do_not_take_the_place_of_a_dead_network(tmp_path, layer, model):
    tree = Tree(tmp_path)
    for index in range(2):
        tree.add(f"eth{index}", "Ethernet", 100, hca_type="MT4125")
        tree.add(f"job{index}", layer, hca_type=model).down(f"job{index}")

    assert faults(check_sysfs(tree.folder, RULES, 1)) == [("port-down", "job0"), ("port-down", "job1")]
    assert verdict_of(check_sysfs(tree.folder, RULES)) == "suspect"


def test_older_adapters_with_no_cables_are_not_a_dead_network(tmp_path):
    tree = Tree(tmp_path).add("job", "Ethernet", 200)
    for name in ("eth0", "eth1"):
        tree.add(name, "Ethernet", hca_type="MT4125").down(name)

    assert check_sysfs(tree.folder, RULES, 1).findings == []


def test_a_port_with_a_link_that_is_not_active_is_suspect(tmp_path):
    tree = Tree(tmp_path).add("mlx5_0").add("mlx5_1")
    tree.set("mlx5_1", state="2: INIT")

    assert faults(check_sysfs(tree.folder, RULES)) == [("port-inactive", "mlx5_1")]


def test_ibstat_may_have_the_prefix_of_one_node():
    text = ibstat(("Active", 400, "InfiniBand"), ("Down", 10, "InfiniBand"))
    one, other = ("".join(host + line for line in text.splitlines(True)) for host in ("n1: ", " 0: "))

    assert check_ibstat(one, RULES, 2) == check_ibstat(other, RULES, 2) == check_ibstat(text, RULES, 2)
    assert "several nodes" in check_ibstat(one + other, RULES).unknown


def test_a_fatal_error_of_the_mlx5_driver_drains():
    line = "[1.0] mlx5_core 0000:03:00.0: poll_health:819:(pid 0): Fatal error 1 detected\n"

    assert verdict_of(read_log(line, RULES)) == "draining"


def test_a_lasting_signal_does_not_claim_that_its_figures_are_current():
    [signal] = check_ibstat(ibstat(("Down", 10, "InfiniBand")), RULES, 1).signals("n", "agent")

    assert signal.detail.startswith("as first seen, a network port is down (0 of 1")
