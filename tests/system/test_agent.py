"""Real agents beside a real `up`. The kernel log is a file, and nvidia-smi is a script."""

import threading
import time
from contextlib import ExitStack

import pytest

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.node.agent.outbox import MAX_NAMES
from support.agents import UUIDS, Machine, Site, xid
from support.cli import wait_for


@pytest.fixture
def site(tmp_path, nats_binary):
    return Site(tmp_path, nats_binary)


@pytest.fixture
def up(site):
    with site.up("--racks", 2):
        yield site


def test_xid_79_leads_to_a_swap_and_13_and_43_to_none(up):
    machine = up.busy_machines()[3]
    with machine.agent():
        # The last is one to watch. Once it is judged, so are those before it.
        machine.log(xid(13) + xid(43) + xid(92))
        up.await_health(machine, "suspect")
        assert up.signals(machine) == ["agent:xid-92"] and not up.events(d.NodeSwapped)
        machine.log(xid(79))
        wait_for(lambda: up.events(d.NodeSwapped), "the swap")
    (job,) = up.cluster.jobs.values()
    assert machine.node not in job.nodes and [swap.rank for swap in up.events(d.NodeSwapped)] == [3]
    assert isinstance(up.events(f.NodeFact, machine.node)[0], f.NodeBooted)


def test_a_fault_of_three_lines_fails_the_node_and_notes_reach_only_the_agents_log(up):
    machine = up.busy_machines()[0]
    with machine.agent():
        machine.log(xid(137) + "".join(f"[1.0] NVRM: lock {number} timed out\n" for number in range(3000)))
        machine.log("[2.0] NVRM: The NVIDIA GPU 0008:01:00.0\n")
        wait_for(lambda: "lock 0 timed out" in machine.stderr, "the note")
        machine.log("      NVRM: (PCI ID: 10de:2941) installed in this system has\n")
        machine.log("      NVRM: fallen off the bus and is not responding to commands.\n")
        up.await_health(machine, "failed")
    (signal,) = up.events(f.SignalRaised, machine.node)
    assert signal.signal == "agent:gpu-lost" and "0008:01:00" in signal.detail
    assert machine.stderr.count("timed out") == machine.stderr.count("Xid 137") == 1


def test_a_flood_fills_no_log_and_holds_up_no_swap(up):
    noisy, other = up.busy_machines()[:2]
    stop, lines = threading.Event(), 0

    def flood():
        nonlocal lines
        began = time.monotonic()
        while not stop.wait(began + lines / 10_000 - time.monotonic()):
            noisy.log("".join(xid(1000 + (lines + n) % 900_000) for n in range(500)))
            lines += 500

    with noisy.agent(), other.agent(), ExitStack() as cleanup:
        wait_for(lambda: len(up.events(f.NodeBooted)) == 2, "both agents")
        threading.Thread(target=flood).start()
        cleanup.callback(stop.set)
        wait_for(lambda: lines >= 20_000, "the flood")
        other.log(xid(79))
        wait_for(lambda: up.events(d.NodeSwapped), "the other node's swap")
        noisy.log(xid(79))
        wait_for(lambda: len(up.events(d.NodeSwapped)) == 2, "the noisy node's swap")
    assert [swap.rank for swap in up.events(d.NodeSwapped)] == [1, 0]
    assert len([commit for commit in up.commits if commit.by == "agent"]) < 20
    assert len(up.signals(noisy)) < 2 * MAX_NAMES


def test_it_starts_with_nats_down_keeps_what_it_found_and_repeats_nothing(site):
    with site.up("--racks", 2):
        machine = Machine(site, min(site.cluster.nodes))
    machine.log(xid(79))
    with machine.agent() as process:
        state = machine.folder / "state" / "state.json"
        wait_for(lambda: state.exists() and "xid-79" in state.read_text(), "the saved fault")
        process.kill()
    (machine.folder / "kern.log").write_text(xid(92))
    with ExitStack() as later:
        with machine.agent():
            wait_for(lambda: "cannot report" in machine.stderr, "a failed attempt")
            later.enter_context(site.up("--racks", 2))
            site.await_health(machine, "failed")
        with machine.agent():
            machine.log(xid(48))
            wait_for(lambda: "agent:xid-48" in site.signals(machine), "the new line")
        assert site.signals(machine) == ["agent:xid-79", "agent:xid-92", "agent:xid-48"]


def test_a_reboot_and_a_clean_check_return_the_node(up):
    machine = Machine(up, min(up.cluster.nodes))
    machine.healthy()
    with machine.agent(reader="nvidia-smi"):
        wait_for(lambda: up.events(f.NodeChecked), "the first check")
        machine.log(xid(79))
        up.await_health(machine, "failed")
        machine.wait_for_readings(5)
        assert up.cluster.nodes[machine.node].health == "failed"
        assert len(up.events(f.NodeFact, machine.node)) == 4  # the boot, the clique, the check and the Xid
    with machine.agent(boot=("another-boot", 0.0)):
        wait_for(lambda: up.cluster.nodes[machine.node].awaits_check, "the reboot")
    with machine.agent(reader="nvidia-smi", boot=("another-boot", 0.0)):
        up.await_health(machine, "healthy")


@pytest.mark.full
def test_racks_with_one_clique_id_are_told_apart_by_their_uuid(up):
    machines = [Machine(up, name) for name in ("a1", "a2", "b1", "none")]
    with ExitStack() as agents:
        for machine, uuid in zip(machines, (UUIDS[0], *UUIDS, UUIDS[0].replace("a", "0")), strict=True):
            machine.healthy(uuid)
            agents.enter_context(machine.agent(reader="nvidia-smi"))
        wait_for(lambda: len(up.events(f.NodeChecked)) == 4, "all checks")
        wait_for(lambda: all(up.cluster.nodes[name].rack for name in ("a1", "a2", "b1")), "the racks")
    first, second = (f"{uuid}.32766" for uuid in UUIDS)
    assert [up.cluster.nodes[machine.node].rack for machine in machines] == [first, first, second, ""]


def test_a_hung_nvidia_smi_is_a_signal_and_the_kernel_log_is_still_followed(up):
    machine = Machine(up, min(up.cluster.nodes))
    machine.smi("exec sleep 60")
    with machine.agent("--timeout", "0.5", reader="nvidia-smi"):
        up.await_health(machine, "unknown")
        machine.log(xid(79))
        up.await_health(machine, "failed")
        assert up.signals(machine) == ["agent:hung", "agent:xid-79"] and not up.events(f.NodeChecked)
        machine.healthy()
        wait_for(lambda: up.events(f.SignalCleared), "the end of the hang")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--reader", "dcgm"), "use auto, nvidia-smi, nvml or none"),
        (("--interval", "0"), "--interval"),
        (("--node", ""), "--node"),
        (("--cluster", "a.b"), "cluster name"),
        (("--nats", "http://x"), "NATS URL"),
        (("--rules", "missing.toml"), "missing.toml"),
        (("--kernel-log", "."), "cannot read"),
        (("--state-dir", "file/state"), "--state-dir"),
    ],
)
def test_bad_input_is_refused(site, flags, message):
    assert message in site.error("agent", "--reader", "none", "--kernel-log", site.write("file", ""), *flags)
