"""Real processes, on this machine and behind a real sshd on loopback."""

import asyncio
import os
import secrets
import shlex
import signal
import subprocess
import sys

import pytest

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.shell_tester import ShellTester
from rackward.adapters.base.validation import MAX_OUTPUT, NodeTest, Ran
from support.launching import alive
from support.nats import eventually
from support.sshd import running_sshd

# It leaves a child in its group, and one in a session of its own, as mpirun does.
LINGERING = """trap '' HUP TERM; sleep 600 & a=$!; setsid sleep 600 & echo $$ $a $! >"$1.new"
mv "$1.new" "$1"; [ "$2" = exit ] || wait"""


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    with running_sshd(tmp_path_factory.mktemp("tester") / "sshd", {}) as server:
        yield server


@pytest.fixture(params=["here", "ssh"])
def via(request):
    return shlex.split(request.getfixturevalue("sshd").via) if request.param == "ssh" else []


def node_test(*command, nodes=("n1",), name="", timeout=60.0, start_timeout=60.0):
    return NodeTest(
        id=name or secrets.token_hex(8),
        pool="default",
        rack="r 1",
        nodes=nodes,
        command=tuple(map(str, command)),
        timeout=timeout,
        start_timeout=start_timeout,
    )


def lingering(pids, then="", **options):
    return node_test("sh", "-c", LINGERING, "sh", pids, then, **options)


async def all_gone(pids):
    await eventually(lambda: not any(alive(int(pid)) for pid in pids.read_text().split()))


async def test_a_test_gets_its_words_and_nodes_and_gives_its_status_and_both_outputs(via):
    words = ["it's", "two\nlines", "$(a) `b` \\n *", "größe ", ""]
    script = 'printf "[%s]" "$@"; echo "$RACKWARD_NODE $RACKWARD_NODES $RACKWARD_RACK" >&2; cat; exit 255'
    ran = await ShellTester(via).run(node_test("sh", "-c", script, "sh", *words, nodes=("n1", "n2")))
    assert ran == Ran(255, "".join(f"[{word}]" for word in words) + "n1 n1,n2 r 1\n")


async def test_a_missing_program_has_the_shells_status(via, tmp_path):
    assert (await ShellTester(via).run(node_test(tmp_path / "absent"))).status == 127


async def test_only_the_end_of_a_flood_is_kept(via):
    ran = await ShellTester(via).run(node_test("sh", "-c", f"head -c {3 * MAX_OUTPUT} /dev/zero; echo end"))
    assert (ran.status, len(ran.output), ran.output[-5:]) == (0, MAX_OUTPUT, "\0end\n")


async def test_what_a_test_leaves_behind_is_killed(via, tmp_path):
    assert await ShellTester(via).run(lingering(tmp_path / "pids", "exit")) == Ran(0)
    await all_gone(tmp_path / "pids")


async def test_all_of_a_test_is_killed_at_its_timeout(via, tmp_path):
    assert await ShellTester(via).run(lingering(tmp_path / "pids", timeout=1)) == Ran(None)
    await all_gone(tmp_path / "pids")


async def test_all_of_a_test_is_killed_when_it_is_cancelled(via, tmp_path):
    task = asyncio.create_task(ShellTester(via).run(lingering(pids := tmp_path / "pids", timeout=600)))
    await eventually(pids.exists)
    task.cancel()
    await asyncio.wait([task])
    await all_gone(pids)


async def test_only_the_tests_that_are_not_wanted_are_ended(via, tmp_path):
    tester, tests = ShellTester(via), [lingering(tmp_path / name, timeout=600) for name in "ab"]
    ended, kept = (asyncio.create_task(tester.run(test)) for test in tests)
    await eventually(lambda: (tmp_path / "a").exists() and (tmp_path / "b").exists())
    await tester.end_all_but([tests[1].id])
    with pytest.raises(RefusedError):
        await ended
    await all_gone(tmp_path / "a")
    assert not kept.done() and all(alive(int(pid)) for pid in (tmp_path / "b").read_text().split())
    kept.cancel()
    await asyncio.wait([kept])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_test_dies_with_its_process_or_when_a_successor_runs_it_again(via, tmp_path, how):
    test = lingering(pids := tmp_path / "pids", timeout=600)
    program = (
        "import asyncio\nfrom rackward.adapters.base.shell_tester import NodeTest, ShellTester\n"
        f"asyncio.run(ShellTester({via!r}).run({test!r}))"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as process:  # noqa: ASYNC220
        try:
            await eventually(pids.exists)
            process.send_signal(how)
            if how == signal.SIGSTOP:
                assert await ShellTester(via).run(node_test("true", name=test.id)) == Ran(0)
            await all_gone(pids)
        finally:
            process.kill()


async def test_a_test_that_someone_else_kills_blames_nobody(via, tmp_path):
    task = asyncio.create_task(ShellTester(via).run(lingering(pids := tmp_path / "pids")))
    await eventually(pids.exists)
    os.kill(int(pids.read_text().split()[0]), signal.SIGKILL)
    with pytest.raises(RefusedError, match="ended by SIGKILL"):
        await task


async def test_a_lost_connection_blames_nobody_and_ends_the_test(sshd, tmp_path):
    client = ["sh", "-c", f'echo $$ >{tmp_path}/client; exec "$@"', "sh", *shlex.split(sshd.via)]
    task = asyncio.create_task(ShellTester(client).run(lingering(pids := tmp_path / "pids", timeout=600)))
    await eventually(pids.exists)
    os.kill(int((tmp_path / "client").read_text()), signal.SIGKILL)
    with pytest.raises(RefusedError, match="cut off"):
        await task
    await all_gone(pids)


async def test_a_node_that_ssh_cannot_reach_has_not_failed(sshd):
    sshd.refuse("off")
    with pytest.raises(RefusedError, match=r"^it did not start: .*[Cc]onnection"):
        await ShellTester(shlex.split(sshd.via)).run(node_test("true", nodes=("off",)))


async def test_an_ssh_that_passes_on_no_input_says_so(sshd):
    with pytest.raises(RefusedError, match="standard input did not reach"):
        await ShellTester(shlex.split(sshd.via.replace("ssh", "ssh -n", 1))).run(node_test("true"))


async def test_a_via_that_hangs_is_killed_and_never_sees_the_command(tmp_path):
    via = ["sh", "-c", f'echo $$ >{tmp_path}/pids; echo "$@" >{tmp_path}/seen; exec sleep 600', "{node}"]
    with pytest.raises(RefusedError, match="did not start within 1s"):
        await ShellTester(via).run(node_test("secret-word", start_timeout=1))
    await all_gone(tmp_path / "pids")
    assert "secret-word" not in (tmp_path / "seen").read_text()


async def test_a_name_that_is_no_plain_host_name_reaches_no_via(tmp_path):
    with pytest.raises(RefusedError, match="not run"):
        await ShellTester(["touch", str(tmp_path / "ran")]).run(node_test("true", nodes=("-rf",)))
    assert not os.listdir(tmp_path)
