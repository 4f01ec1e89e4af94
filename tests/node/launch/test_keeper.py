"""What keeps a supervisor on its node, with the test as two launchers."""

import subprocess

from launch_faults import processes
from rackward.node.launch.keeper import Keeper
from rackward.node.launch.supervisor import command_line, supervised


def test_the_connection_of_a_launcher_that_is_taken_over_ends_with_no_stray_line(tmp_path, monkeypatch):
    variables = dict.fromkeys(("TMPDIR", "TEST_SITE"), str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    first, second = Keeper("key", "first", 60, epoch=1), Keeper("key", "second", 60, epoch=2)
    token = tmp_path.name
    line = command_line(first.start("n1", token, supervised(token, 60, ["sleep", "600"])), variables, "/")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    # As under sshd, the shell leads its process group, so that `setsid` stays as the parent.
    with subprocess.Popen(["sh", "-c", line], bufsize=0, start_new_session=True, **pipes) as connection:
        try:
            connection.stdin.write(b"go\n")
            uptime = int(connection.stderr.readline().split()[-1].replace(b".", b""))
            connection.stdin.write(b"beat %d\n" % uptime)
            assert b"alive" in connection.stderr.readline()
            subprocess.run(["sh", "-c", second.claim("n1")], check=True, capture_output=True)
            assert connection.stderr.read().endswith(b" deposed\n")
        finally:
            processes.kill(tmp_path)
