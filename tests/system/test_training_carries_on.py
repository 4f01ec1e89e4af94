"""transformer.py under real FSDP2, `launch` and nats-server, through each kind of loss in one run."""

import json
import re
import sys

import pytest

from benchmarks import lab
from benchmarks.loopback import EXAMPLES, PATIENCE, free_ports
from rackward.runtime.embedded.server_binary import VARIABLE
from support.generations import NEEDS_TORCH, TRAPPED
from support.launching import site

__all__ = ["site"]

pytestmark = [pytest.mark.full, NEEDS_TORCH, pytest.mark.timeout(1500)]

STEPS = 200
# A job that waits at its limit has not hung.
FLAGS = "--slice 2 --lease 12 --hang-after 20m --address 127.0.0.1"
VARIABLES = "--env GLOO_SOCKET_IFNAME=lo --env OMP_NUM_THREADS=1"


class Run:
    def __init__(self, site, name, flags):
        self.site, self.launchers = site, []
        self.flags = f"{FLAGS} {VARIABLES} --master-port {free_ports()} --name {name} {flags}"
        options = f"--steps={STEPS}", "--save-every=10", f"--checkpoint={name}"
        self.command = sys.executable, "-P", TRAPPED, "", EXAMPLES / "transformer.py", *options

    def launch(self):
        self.launchers.append(self.site.launch(self.flags, self.command))
        return self.launchers[-1]

    @property
    def said(self):
        return "".join(launcher.stderr for launcher in self.launchers)

    @property
    def steps(self):
        """The process, step and loss of each line."""
        printed = "".join(launcher.stdout for launcher in self.launchers)
        lines = re.findall(r"pid (\d+) step (\d+) loss (\S+)\n", printed)
        return [(int(pid), int(step), float(loss)) for pid, step, loss in lines]

    def pids_at(self, step):
        return {pid for pid, number, _ in self.steps if number == step}

    def allow(self, step):
        """So that each fault comes in its part of the run, however slow this test is beside the job."""
        self.site.cli.write("limit.new", str(step)).replace(self.site.home / "limit")

    def wait_for(self, condition, what):
        try:
            lab.wait_for(lambda: condition() or self.launchers[-1].process.poll() is not None, what, PATIENCE)
        finally:
            assert condition(), f"gave up on {what}:\n{self.said}"

    def wait_for_step(self, step, processes):
        self.wait_for(lambda: len(self.pids_at(step)) == processes, f"step {step} in {processes} processes")

    def wait_for_words(self, words):
        self.wait_for(lambda: words in self.said, repr(words))

    def finish(self, unheard=()):
        assert self.launchers[-1].process.wait(PATIENCE) == 0, self.said
        assert {*(step for _, step, _ in self.steps), *unheard} == {*range(1, STEPS + 1)}


def failed_nodes(site):
    nodes = json.loads(site.cli.run("status", "--json").stdout)["nodes"]
    return {name for name, node in nodes.items() if node["health"] == "failed"}


def test_a_swap_a_lost_slice_its_return_and_a_killed_launcher_leave_the_loss_as_it_was(site, nats_binary):
    calm = Run(site, "calm", "--hosts a[1-2],b[1-2] --standby 0 --no-server")
    calm.launch()
    calm.finish()
    expected = {step: loss for _, step, loss in calm.steps}
    assert expected[STEPS] < expected[1] / 2

    site.cli.env[VARIABLE] = str(nats_binary)
    site.cleanup.enter_context(site.cli.up("--racks", 2))
    site.cli.run("node", "drain", "r[001-002]-n[04-18]")  # or it would refill its standbys, and lose no slice
    run = Run(site, "train", "--hosts r001-n[01-03],r002-n[01-03] --standby 1 --min-slices 1 --warm")
    run.allow(45)
    first = run.launch()
    run.wait_for_step(23, 4)
    run.launch()
    run.wait_for_words("waiting as its backup")

    site.crash("r001-n02")
    run.allow(85)
    run.wait_for_words("rank 1 moves from r001-n02 to r001-n03")
    run.wait_for_step(63, 4)

    site.crash("r001-n01")
    run.allow(105)
    run.wait_for_words("goes on with 1 of its 2 slices")
    run.wait_for_step(105, 2)

    dead = "r001-n01", "r001-n02"
    run.wait_for(lambda: failed_nodes(site) == {*dead}, "the server to mark them")
    for node in dead:
        (site.home / f"{node}.refuses").unlink()
    site.cli.run("node", "return", *dead)
    run.wait_for_words("at its next checkpoint")
    run.allow(125)
    run.wait_for_words("and has 2 of its 2 slices")
    run.allow(145)
    run.wait_for_step(145, 4)  # and no line is on its way to the launcher

    first.process.kill()
    run.allow(175)
    run.wait_for_words("taking the job over")
    run.wait_for_step(163, 4)
    assert run.pids_at(163) == run.pids_at(145)

    site.crash("r002-n02")  # which shows that the backup does more than pass the output on
    run.allow(STEPS)
    run.wait_for_words("rank 1 moves from r002-n02 to r002-n03")
    run.finish(unheard=range(146, 150))  # the first lines after the kill can go to the dead launcher

    origins = re.findall(r"of (\d) processes .*(beginning|checkpoint|memory)", run.said)
    assert origins == [("4", "beginning"), ("4", "memory"), ("2", "memory"), ("4", "memory"), ("4", "memory")]
    [survivor] = run.pids_at(1) & run.pids_at(STEPS)
    numbers = [step for pid, step, _ in run.steps if pid == survivor]
    assert numbers == sorted({*numbers})
    differences = [abs(loss - expected[step]) for _, step, loss in run.steps]
    print(
        f"{run.said}loss {expected[1]} to {expected[STEPS]}, which differs by {max(differences):.1e} at most"
    )
    assert all(difference < 1e-4 for difference in differences)
