"""The supervisor alone, with the test as a launcher whose words are lost or held up."""

import signal
import subprocess
import time
from contextlib import contextmanager, suppress

from launch_faults import processes
from rackward.node.launch.supervisor import command_line, supervised
from support.cli import wait_for
from support.launching import send

LEASE = 2


@contextmanager
def told_to_go(folder, lease=LEASE):
    """The supervisor, and the node's uptime, in hundredths of a second, in its first sign of life."""
    command = ["sh", "-c", "touch ran; exec sleep 600"]
    variables = dict.fromkeys(("TMPDIR", "TEST_SITE"), str(folder))
    line = command_line(supervised(folder.name, lease, command), variables, str(folder))
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", line], bufsize=0, **pipes) as process:
        process.stdin.write(b"go\n")
        yield process, int(process.stderr.readline().split()[-1].replace(b".", b""))


def test_nothing_runs_on_a_node_that_the_launcher_has_not_heard(tmp_path):
    with told_to_go(tmp_path) as (process, _):
        assert process.communicate()[1] == b""
    assert not (tmp_path / "ran").exists()


def test_nothing_runs_if_the_launchers_answer_is_older_than_the_lease(tmp_path):
    with told_to_go(tmp_path) as (process, uptime):
        process.stdin.write(b"beat %d\n" % (uptime - LEASE * 100 - 1))
        assert b"killed" in process.stderr.read()
    assert not (tmp_path / "ran").exists()


def test_beats_that_were_held_up_do_not_lengthen_the_lease(tmp_path):
    with told_to_go(tmp_path) as (process, uptime):
        said = b""
        for _ in range(20):  # a sign of life comes five times in a lease
            with suppress(BrokenPipeError):
                process.stdin.write(b"beat %d\n" % uptime)
            said += process.stderr.readline()
        assert b"killed" in said and (tmp_path / "ran").exists()


def test_a_node_says_that_it_has_woken_until_it_is_answered(tmp_path):
    with told_to_go(tmp_path, lease=5) as (process, uptime):
        process.stdin.write(b"beat %d\n" % uptime)
        wait_for((tmp_path / "ran").exists, "the command to start")
        frozen = processes.stop(tmp_path, None)
        time.sleep(5.5)
        send(frozen, signal.SIGCONT)
        assert process.stderr.read().count(b" woke\n") > 1
