"""`launch --min-slices` and standbys that come back, with no server."""

import subprocess
import sys

import pytest

from support.cli import wait_for
from support.launching import alive, shell, status_of

pytestmark = pytest.mark.waits

TWO = "--hosts a[1-2],b[1-2] --slice 2 --standby 0 --min-slices 1 --lease 3"

REJOINING = """
import os, time
from rackward.node import rejoin

node, number = os.environ["RACKWARD_NODE"], None
while os.path.exists(f"{node}.loads"):
    open(f"{node}.loading", "w").close()
    time.sleep(0.02)
while True:
    now = rejoin.join(after=number)
    number = now.number
    with open("joined", "a") as file:
        file.write(f"{number} {now.rank} {node} {os.getpid()} {len(now.hosts)}\\n")
"""


def mend(site, *nodes):
    for node in nodes:
        (site.home / f"{node}.refuses").unlink()


def generation(site, number, size):
    """Each rank's node and pid, once all have joined."""

    def rows():
        return sorted(row for line in site.lines("joined") if (row := line.split())[0] == str(number))

    wait_for(lambda: len(rows()) >= size, f"generation {number}")
    assert [(int(row[1]), int(row[4])) for row in rows()] == [(rank, size) for rank in range(size)]
    return [(row[2], int(row[3])) for row in rows()]


def test_a_program_that_rejoins_goes_on_without_a_slice_and_takes_it_back_once_that_is_warm(site):
    launcher = site.launch(f"{TWO} --warm", (sys.executable, "-c", REJOINING))
    first = generation(site, 0, 4)

    site.crash("a1")

    assert generation(site, 1, 2) == first[2:] and not alive(first[1][1])
    launcher.wait_for_output("goes on with 1 of its 2 slices")

    (site.home / "a1.loads").touch()
    mend(site, "a1")
    wait_for((site.home / "a1.loading").exists, "the command on the standby")
    assert len(site.lines("joined")) == 6
    (site.home / "a1.loads").unlink()

    grown = generation(site, 2, 4)
    assert grown[:2] == first[2:] and {node for node, _ in grown[2:]} == {"a1", "a2"}


@pytest.mark.full
def test_another_program_restarts_whole_at_each_size_and_grows_only_at_a_checkpoint(site):
    script = "until [ -e save ]; do sleep 0.05; done; echo checkpointed 5 >$RACKWARD_CONTROL/progress"
    launcher = site.launch(TWO, shell(f"{script}; exec sleep 600"))
    before = site.ranks(4)

    site.crash("a2")

    shrunk = sorted(site.starts(6)[4:])
    assert [(r.rank, r.node, r.generation, r.size) for r in shrunk] == [(0, "b1", 1, 2), (1, "b2", 1, 2)]
    assert not any(alive(rank.pid) for rank in before)

    mend(site, "a2")
    launcher.wait_for_output("at its next checkpoint")
    assert len(site.starts()) == 6
    (site.home / "save").touch()

    assert {(rank.generation, rank.size) for rank in site.ranks(10)} == {(2, 4)}
    assert not any(alive(rank.pid) for rank in shrunk)


@pytest.mark.full
def test_a_program_with_a_checkpoint_signal_is_asked_to_save_before_it_grows(site):
    site.refuse("b1")
    script = "trap 'echo $NODE_RANK >>saved; exit' USR1; echo >>ready; while :; do sleep 0.05; done"
    site.launch(f"{TWO} --checkpoint-signal USR1", shell(script))
    site.lines("ready", 2)

    mend(site, "b1")

    assert {(rank.generation, rank.size) for rank in site.ranks(6)} == {(1, 4)}
    assert sorted(site.lines("saved")) == ["0", "1"]


def test_it_starts_at_its_least_size_and_stops_below_it(site):
    site.refuse("a2")
    launcher = site.launch(TWO)
    assert [(rank.node, rank.generation, rank.size) for rank in site.ranks(2)] == [("b1", 0, 2), ("b2", 0, 2)]

    site.crash("b2")

    assert status_of(launcher) == 75 and "needs 2 nodes at least" in launcher.stderr
    site.wait_until_empty()


@pytest.mark.full
def test_a_slice_moves_to_a_rack_with_enough_standbys_while_the_others_run_on(site):
    site.cli.write("topology.conf", "BlockName=a Nodes=a[1-2]\nBlockName=b Nodes=b[1-4]\n")
    site.launch("--hosts a[1-2],b[1-4] --topology topology.conf --slice 2 --standby 2 --min-slices 1")
    before = site.ranks(4)

    site.crash("a1")

    after = site.ranks(6)
    assert [(rank.node, rank.size) for rank in after[:2]] == [("b3", 4), ("b4", 4)]
    assert after[2:] == before[2:] and alive(before[2].pid) and not alive(before[1].pid)


@pytest.mark.full
def test_it_does_not_grow_onto_a_standby_that_has_died_unseen(site):
    site.refuse("a1")
    launcher = site.launch(TWO, (sys.executable, "-c", REJOINING))
    generation(site, 0, 2)
    site.refuse("a2")

    mend(site, "a1")

    launcher.wait_for_output("the standby a2 is lost")
    assert len(site.lines("joined")) == 2


@pytest.mark.full
def test_a_lost_node_is_a_standby_again_once_nothing_of_its_old_rank_is_left(site):
    launcher = site.launch(
        "--hosts n[1-3] --slice 2 --standby 1 --lease 3",
        shell("echo $RACKWARD_STEP >step$NODE_RANK; sleep 600"),
    )
    [token] = site.lines("step1", 1)
    site.crash("n2")
    site.ranks(3)
    # It stands for a process that no signal ends, as one that is stuck in a driver.
    stuck = f"until [ -e freed ]; do RACKWARD_STEP={token} sleep 600; done 2>/dev/null"
    site.cleanup.callback(subprocess.Popen(["sh", "-c", stuck], cwd=site.home, env=site.cli.env).kill)

    mend(site, "n2")

    wait_for(lambda: site.probes("n2") > 4, "more answers than a clean node needs")
    assert "is a standby now" not in launcher.stderr
    (site.home / "freed").touch()
    launcher.wait_for_output("n2 is a standby now")
    site.crash("n1")
    assert [rank.node for rank in site.ranks(4)] == ["n2", "n3"]


@pytest.mark.parametrize("flags", ["--slice 2 --standby 2", "--standby 2 --topology topology.conf"])
def test_a_rack_that_lacks_a_node_takes_a_slice_with_one_standby(site, flags):
    site.cli.write("topology.conf", "BlockName=a Nodes=n[1-4]\nBlockName=b Nodes=n[5-8]\n")
    _, stderr = site.run(f"--hosts n[1,3-8] {flags}", shell("true"))
    assert [rank.node for rank in site.ranks(4)] == ["n1", "n3", "n5", "n6"]
    assert b"has 1 of the 2 standbys" in stderr


def test_a_least_size_above_the_jobs_own_is_refused(site):
    _, stderr = site.run("--hosts n[1-4] --slice 2 --min-slices 3", shell("true"), status=2)
    assert b"--min-slices 3 is more than the job has" in stderr and not site.starts()
