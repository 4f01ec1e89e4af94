"""Real agents beside a real `up`, each with a copy of a real node's /sys/class/infiniband."""

from contextlib import ExitStack, contextmanager

import pytest

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.state.risk import own_faults
from support.agents import Machine, Site, xid
from support.cli import wait_for
from support.ports import Tree

CONFIG = '[policy]\ndebounce = "1s"\n'


class Wired(Machine):
    def __init__(self, cli, node):
        super().__init__(cli, node)
        self.ports = Tree(self.folder / "sys").like_a_real_node()
        self.healthy()

    @contextmanager
    def watching(self, *more, boot="first", stable_for="1s"):
        """It begins once the agent has read the ports."""
        flags = ("--sysfs", str(self.ports.folder), "--stable-for", stable_for, *more)
        with self.agent(*flags, reader="nvidia-smi", boot=(boot, 5000.0)):
            self.wait_for_readings(1)
            yield

    def await_check(self):
        wait_for(lambda: self.cli.cluster.nodes[self.node].checkers, "a clean reading")


@pytest.fixture
def up(tmp_path, nats_binary):
    site = Site(tmp_path, nats_binary)
    with site.up("--racks", 2, "--config", site.write("site.toml", CONFIG)):
        yield site


def test_a_port_that_goes_down_leads_to_a_swap_and_its_node_comes_back_by_itself(up):
    machine = Wired(up, up.busy_nodes()[3])
    machine.ports.plug("mlx5_bond_0", "0000:29:00.0")
    machine.log("[1.0] mlx5_core 0000:29:00.0: poll_health:825: device's health compromised\n")
    with machine.watching():
        machine.await_check()
        machine.ports.down("mlx5_bond_0")
        machine.ports.down("mlx5_4")
        wait_for(lambda: up.events(d.NodeSwapped), "the swap")
        machine.wait_for_readings(5)
        assert len(up.events(f.NodeChecked)) == 1  # its GPUs are well all along
        machine.ports.count("mlx5_4", link_downed=1)
        machine.ports.up("mlx5_4")
        up.await_health(machine, "healthy")
    [signal] = up.events(f.SignalRaised)
    assert (signal.signal, signal.fabric) == ("agent:port-down", "network") and "mlx5_4" in signal.detail
    assert len(own_faults(up.cluster.nodes[machine.node])) == 1


def test_a_lost_adapter_outlasts_a_reboot_until_the_operator_accepts_it(up):
    machine = Wired(up, "r001-n01")
    with machine.watching():
        machine.await_check()
    machine.ports.remove("mlx5_9")
    (machine.ports.folder / "mlx5_0").rename(machine.ports.folder / "mlx5_9")
    with machine.watching(boot="second"):
        up.await_health(machine, "failed")
        up.run("agent", "--accept-ports", "--state-dir", machine.folder / "state")
        up.await_health(machine, "healthy")
    [signal] = up.events(f.SignalRaised)
    assert signal.signal == "agent:port-missing" and "7 of 8" in signal.detail


@pytest.mark.full
def test_a_failed_switch_is_one_incident_and_no_nodes_risk(up):
    machines = [Wired(up, f"r00{rack}-n0{node}") for rack in (1, 2) for node in (1, 2, 3)]
    with ExitStack() as agents:
        for machine in machines:
            agents.enter_context(machine.watching())
        for machine in machines:
            machine.ports.down("mlx5_5")
        for machine in machines:
            up.await_health(machine, "failed")
        for machine in machines:
            machine.ports.count("mlx5_5", link_downed=1, symbol_error=500)
            machine.ports.up("mlx5_5")
        for machine in machines:
            up.await_health(machine, "healthy")
    first, *later = blames = up.events(d.SwitchBlamed)
    assert (first.fabric, first.incident) == ("network", "") and all(blame.incident for blame in later)
    assert sorted(node for blame in blames for node in blame.nodes) == [each.node for each in machines]
    nodes = [up.cluster.nodes[machine.node] for machine in machines]
    assert all(node.faults and not own_faults(node) for node in nodes)


def test_a_read_that_is_stuck_holds_up_neither_an_xid_nor_the_agents_exit(up):
    machine = Wired(up, "r001-n01")
    with machine.watching("--timeout", "1s"):
        machine.await_check()
        machine.ports.stick("mlx5_6")
        wait_for(lambda: "agent:port-unreadable" in up.signals(machine), "the stuck read")
        machine.log(xid(79))
        up.await_health(machine, "failed")


def test_a_wrong_folder_is_refused_at_once(cli):
    assert "is not a folder" in cli.error("agent", "--sysfs", "typo")
    assert "cannot reach an agent's state" in cli.error("agent", "--accept-ports", "--state-dir", "typo")
