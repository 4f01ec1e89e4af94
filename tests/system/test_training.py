"""The examples, with real torch and gloo under `rackward launch`, on nodes that are local processes."""

import os
import re
import signal
import sys

import pytest

from benchmarks.loopback import EXAMPLES, PATIENCE, TORCHRUN, nodes_in
from support.generations import NEEDS_TORCH, TRAPPED

pytestmark = [pytest.mark.full, NEEDS_TORCH]

RANKS, STEPS = 3, 40
LEASE = "--lease=6"  # what each crash costs


@pytest.fixture
def nodes(tmp_path):
    with nodes_in(tmp_path) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with nodes_in(tmp_path_factory.mktemp("undisturbed")) as nodes:
        finish(nodes, nodes.launch(RANKS, 0, "--", sys.executable, EXAMPLES / "train.py", f"--steps={STEPS}"))
        return weights(nodes)


def hanging(hangs, example):
    return TRAPPED, " ".join(hangs), EXAMPLES / example, f"--steps={STEPS}"


def crash_in_turn(nodes, hangs):
    for node in (hang.partition(":")[0] for hang in hangs):
        nodes.wait_for((nodes.folder / f"{node}.hangs").exists, f"{node} to hang")
        nodes.crash(node)


def finish(nodes, launcher):
    assert launcher.wait(PATIENCE) == 0, nodes.output
    assert not (nodes.folder / "unpickled").exists()


def saved(nodes):
    import numpy

    with numpy.load(nodes.folder / "checkpoint.npz", allow_pickle=False) as arrays:
        return dict(arrays)


def weights(nodes):
    state = saved(nodes)
    assert state["step"] == STEPS
    return {name: array.tobytes() for name, array in state.items()}


def processes(nodes):
    """How many each rank has trained in."""
    return [len({step.pid for step in nodes.steps() if step.rank == rank}) for rank in range(RANKS)]


@pytest.mark.parametrize(
    ("flags", "hangs", "expected"),
    [
        pytest.param([], ["n1:train_step:20"], [1, 2, 1], id="to a cold standby"),
        pytest.param(["--warm"], ["n0:train_step:20"], [2, 1, 1], id="rank 0"),
        pytest.param(["--warm"], ["n1:train_step:20", "n0:TCPStore:2"], [2, 2, 1], id="then the next master"),
        pytest.param(["--warm"], ["n1:train_step:20", "n2:TCPStore:2"], [1, 2, 2], id="then one on its way"),
        pytest.param(
            ["--warm"], ["n1:train_step:20", "n2:init_process_group:2"], [1, 2, 2], id="then one in the init"
        ),
        pytest.param(
            ["--warm"],
            ["n1:train_step:20", "n2:isend:9"],  # the state is 18 pieces
            [1, 2, 2],
            id="then the source in mid-transfer",
        ),
    ],
)
def test_losing_ranks_changes_neither_the_weights_nor_the_survivors(
    nodes, undisturbed, flags, hangs, expected
):
    launcher = nodes.launch(
        RANKS, len(hangs), LEASE, *flags, "--", sys.executable, *hanging(hangs, "train.py")
    )
    crash_in_turn(nodes, hangs)
    finish(nodes, launcher)

    assert weights(nodes) == undisturbed
    assert processes(nodes) == expected
    # No step ran twice: the state came from a peer, and not from a fresh start.
    survivor = expected.index(1)
    numbers = [step.number for step in nodes.steps() if step.rank == survivor]
    assert numbers == list(range(1, STEPS + 1))


def test_a_frozen_rank_one_stuck_in_its_own_code_and_a_lost_node_are_each_replaced(nodes, undisturbed):
    def wait_for_step(number):
        nodes.wait_for(lambda: any(step.number >= number for step in nodes.steps()), f"step {number}")

    program = (*hanging(["n2:backward:18"], "train.py"), "--pause=0.1")
    launcher = nodes.launch(RANKS, 3, LEASE, "--warm", "--hang-after=5s", "--", sys.executable, *program)
    wait_for_step(6)
    os.kill(next(step.pid for step in nodes.steps() if step.rank == 1), signal.SIGSTOP)
    wait_for_step(28)
    nodes.crash("n0")
    finish(nodes, launcher)

    assert re.findall(r"rank \d moves from .*", nodes.output) == [
        "rank 1 moves from n1 to n3: the job hangs: rank 1 on n1 is stopped",
        "rank 2 moves from n2 to n4: the job hangs: rank 2 on n2 is in its own code while the others wait",
        "rank 0 moves from n0 to n5: it cannot be reached",
    ]
    assert weights(nodes) == undisturbed and processes(nodes) == [2, 2, 2]


def test_a_requested_checkpoint_is_confirmed_and_holds_the_latest_step(nodes):
    endless = (
        sys.executable,
        EXAMPLES / "train.py",
        "--steps=1000000",
        "--save-every=1000000",
        "--pause=0.01",
    )
    launcher = nodes.launch(RANKS, 0, "--checkpoint-signal", "USR1", "--", *endless)
    nodes.wait_for(lambda: len(nodes.steps()) >= 5 * RANKS, "training")
    reached = max(step.number for step in nodes.steps())

    launcher.send_signal(signal.SIGUSR1)

    finish(nodes, launcher)
    assert saved(nodes)["step"] >= reached


def test_torchrun_under_launch_restarts_from_the_checkpoint(nodes, undisturbed):
    hangs = ["n0:train_step:26"]
    torchrun = (
        f"exec {TORCHRUN} --nnodes=$NNODES --node-rank=$NODE_RANK --nproc-per-node=1 "
        '--master-addr=$MASTER_ADDR --master-port=$MASTER_PORT "$@"'
    )
    program = (*hanging(hangs, "plain.py"), "--save-every=10")
    launcher = nodes.launch(RANKS, 1, LEASE, "--restart-all", "--", "sh", "-c", torchrun, "sh", *program)
    crash_in_turn(nodes, hangs)
    finish(nodes, launcher)

    assert weights(nodes) == undisturbed
    assert processes(nodes) == [2, 2, 2]
    numbers = [step.number for step in nodes.steps() if step.rank == 1]
    assert numbers.count(20) == 1 and numbers.count(21) == 2
