"""The helper under real FSDP2 and gloo. Each node is a slice of two processes, named by a letter."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.loopback import EXAMPLES, PATIENCE, nodes_in
from support.generations import NEEDS_TORCH, TRAPPED, Generations, losses, origins

pytestmark = [pytest.mark.full, NEEDS_TORCH, pytest.mark.timeout(900)]

STEPS = 24
# One process, with neither FSDP nor the helper.
ALONE = f"""
import torch, transformer
torch.manual_seed(0)
model = transformer.Transformer()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, {STEPS})
losses = []
for step in range(1, {STEPS} + 1):
    optimizer.zero_grad()
    (loss := model(transformer.global_batch(step, 37))).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step(), scheduler.step(), losses.append(loss.item())
print(losses)
"""


@pytest.fixture(scope="module")
def expected():
    alone = json.loads(subprocess.check_output([sys.executable, "-Bc", ALONE], cwd=EXAMPLES))
    return pytest.approx(dict(enumerate(alone, 1)), abs=1e-5)


@pytest.fixture
def nodes(tmp_path):
    with nodes_in(tmp_path) as nodes:
        yield nodes


def begin(nodes, ranks, standbys, traps):
    job = Generations(nodes, slice=1)
    job.begin(ranks)
    flags = f"--steps={STEPS}", "--processes=2", "--save-every=5"
    job.start(ranks + standbys, "-P", TRAPPED, traps, EXAMPLES / "transformer.py", *flags)
    return job


def wait_for(nodes, file):
    nodes.wait_for((nodes.folder / file).exists, file)


def finish(nodes, survivors):
    statuses = {process.args[2]: process for process in nodes.started}
    assert [statuses[node].wait(PATIENCE) for node in survivors] == [0] * len(survivors), nodes.output
    assert not (nodes.folder / "unpickled").exists()


def test_survivors_a_step_apart_are_renumbered_and_lose_nothing(nodes, expected):
    # Every copy of shard 1 stays at step 2, while every copy of shard 0 reaches step 3.
    job = begin(nodes, "ab", "c", "a.1:vote:3 b.1:vote:3 c:backward:6")
    nodes.wait_for(lambda: nodes.output.count("leaves generation 0") == 4, "all to leave")
    assert {step.rank for step in nodes.steps() if step.number == 3} == {0, 2}
    nodes.crash("a")
    job.begin("b")
    nodes.wait_for(lambda: 5 in losses(nodes), "a step at half the size")
    job.begin("bc")

    # It stays there with its sockets open, as a node does that has vanished.
    wait_for(nodes, "c.hangs")
    job.begin("b")
    finish(nodes, "b")

    assert origins(nodes) == ["beginning", "memory", "memory", "memory"]
    assert losses(nodes) == expected


def test_a_loss_in_the_transfer_costs_nothing_until_it_takes_the_last_copy(nodes, expected):
    job = begin(nodes, "ab", "cd", "a:backward:8 c:irecv:20 b.1:isend:200")
    wait_for(nodes, "a.hangs")
    nodes.crash("a")
    job.begin("cb")
    wait_for(nodes, "c.hangs")
    nodes.crash("c")
    job.begin("db")

    # Shard 0 may reach d, but shard 1 does not.
    wait_for(nodes, "b.hangs")
    nodes.crash("b")
    job.begin("d")
    finish(nodes, "d")

    assert origins(nodes) == ["beginning", "checkpoint"] and "checkpoint of step 5" in nodes.output
    assert losses(nodes) == expected
    kept = sorted(str(path.relative_to(nodes.folder)) for path in nodes.folder.glob("checkpoints/*/*"))
    assert kept == [f"checkpoints/step-{STEPS}/shard-{shard}-of-2" for shard in (0, 1)]


def test_a_survivor_leaves_a_collective_that_gloo_does_not_end(nodes, expected):
    job = begin(nodes, "ab", "", "a:backward:20 b:shut:1")
    wait_for(nodes, "a.hangs")
    nodes.wait_for(lambda: sum(step.number == 19 for step in nodes.steps()) == 4, "the step before")
    job.begin("b")
    finish(nodes, "b")

    assert origins(nodes) == ["beginning", "memory"] and losses(nodes) == expected


def test_the_helper_in_one_process(nodes):
    job = Generations(nodes, slice=1)
    job.begin("a")
    cases = Path(__file__).with_name("one_trainer.py")
    job.start("a", "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", cases)
    finish(nodes, "a")
