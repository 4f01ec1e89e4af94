"""`launch --min-slices` and standbys that come back, with no server."""

import sys

import pytest

from support.cli import wait_for
from support.launching import alive, shell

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
