"""`status --watch`: its layout, a real terminal, and a pipe."""

import json
import os
import pty
import select
import signal
import subprocess
import termios

import pytest
from rich.cells import cell_len

from rackward.analysis.status import status_of
from rackward.cli.render.live_frame import Frame
from rackward.state.cluster import Cluster
from support.cli import COMMAND, wait_for
from support.scenario import Scenario

EVENTS = [f"event {number}" for number in range(100)]


@pytest.fixture(scope="module")
def large():
    fleet = Scenario({f"r{number:03}-": 18 for number in range(128)})
    fleet.submit("llm", 2032)
    fleet.submit("\x1b[2J[red]" + "訓練" * 60, 64)
    fleet.fail("r100-03")
    fleet.drain("r007-18")
    return status_of(fleet.cluster)


@pytest.mark.parametrize("width", [1, 20, 79, 131, 199])
@pytest.mark.parametrize("height", [1, 8, 24, 50, 200])
def test_a_frame_fits_any_terminal(large, width, height):
    for status in (large, status_of(Cluster())):
        lines = Frame(status).lines("title", "the server is lost", EVENTS, width, height)
        assert 0 < len(lines) <= height and max(map(cell_len, lines)) <= width


def test_a_small_screen_has_a_sign_for_each_rack_and_the_worst_racks_first(large):
    lines = Frame(large).lines("title", "", EVENTS, 79, 24)
    signs = "".join("".join(line.split()[1:]) for line in lines[4:6])
    assert signs == "F" * 7 + "~" + "F" * 92 + "!" + "F" * 26 + "."
    first = lines.index("IN TROUBLE: 2 racks") + 1
    assert "r100-03 failed" in lines[first] and "r007-18 draining" in lines[first + 1]
    assert lines[-1] == "event 99"
    assert r"\x1b[2J[red]訓練" in "".join(lines) and "\x1b" not in "".join(lines)


def test_a_large_screen_has_every_node(large):
    text = "\n".join(Frame(large).lines("title", "", EVENTS, 199, 50))
    assert all(f"{rack} " in text for rack in large.racks) and "r127- " + "." * 18 in text


def test_a_fleet_in_trouble_everywhere_leaves_room_for_the_events():
    fleet = Scenario({f"r{number:03}-": 2 for number in range(128)})
    fleet.fail(*(f"r{number:03}-01" for number in range(128)))
    lines = Frame(status_of(fleet.cluster)).lines("title", "", EVENTS, 79, 24)
    assert any(line.startswith("IN TROUBLE: 128 racks (") for line in lines) and lines[-3:] == EVENTS[-3:]


@pytest.mark.full
def test_a_terminal_follows_a_resize_and_is_restored_on_ctrl_c(cli):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (12, 80))
    seen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return text.encode() in seen

    with cli.up("--racks", 30):
        env = cli.env | {"TERM": "xterm", "NO_COLOR": "1"}
        watch = subprocess.Popen([COMMAND, "status", "--watch"], env=env, stdout=theirs, stderr=theirs)
        try:
            wait_for(lambda: shows("a rack each"))
            assert shows("\x1b[?1049h") and not shows("r030 ") and not shows("\x1b[13;1H")
            termios.tcsetwinsize(theirs, (50, 200))
            watch.send_signal(signal.SIGWINCH)
            wait_for(lambda: shows("r030 " + "." * 18) and shows("\x1b[50;1H"))
            seen.clear()
            cli.run("node", "fail", "r002-n01")
            wait_for(lambda: shows("r002-n01 has failed"))
            assert not shows("r030 ") and not shows("\x1b[2J")  # only what changed is drawn again
            watch.send_signal(signal.SIGINT)
            wait_for(lambda: shows("\x1b[?25h\x1b[?1049l") and watch.poll() is not None)
            assert watch.returncode == 130 and not shows("Traceback")
        finally:
            watch.kill()
            watch.wait()
            os.close(ours)
            os.close(theirs)


@pytest.mark.full
def test_a_pipe_gets_each_change_and_outlasts_a_restart_of_the_server(cli):
    with (
        cli.up("--racks", 1) as first,
        cli.started("status", "--watch") as frames,
        cli.started("status", "--watch", "--json") as documents,
    ):
        frames.wait_for_output("r001  ....")
        documents.wait_for_output("r001-n18")
        first.process.terminate()
        first.process.wait()
        for watcher in (frames, documents):
            watcher.wait_for_output("The server is lost")
        with cli.up("--racks", 1):
            cli.run("submit", "[red]llm", "--nodes", 16)
            frames.wait_for_output("A [red]llm")
            documents.wait_for_output('"state":"running"')
            frames.wait_for_output("The server is back")
    assert "\x1b" not in frames.stdout and "\n---\n" in frames.stdout
    sequences = [json.loads(line)["seq"] for line in documents.stdout.splitlines()]
    assert len(sequences) > 1 and sequences == sorted(set(sequences))
    assert frames.process.returncode == 143


def test_with_no_server_at_the_start_it_fails_as_status_does(cli):
    assert "no `rackward up` is ready" in cli.error("status", "--watch", status=3)
