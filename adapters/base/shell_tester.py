"""Runs the site's test under a small shell script: on this machine, or on a node that `via` reaches."""

import asyncio
import re
import secrets
import shlex
import signal
from collections.abc import Collection, Sequence

from rackward.adapters.base.commands import Child, for_nodes, running
from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.validation import MAX_OUTPUT, NodeTest, Ran
from rackward.adapters.base.waiting import wait_at_most
from rackward.events.times import format_duration

# POSIX sh, which leads a process group. However Rackward dies, its end of standard input closes, and that
# ends the test. The node keeps the timeout, so that holds when it is cut off, or this process stalls.
# The command comes on standard input, so that nothing on the way can quote it. Processes that leave the
# group, as mpirun's do, are found by a variable. A copy that a frozen Rackward still runs is killed first.
_SCRIPT = r"""
rw_run=$1 rw_test=$2 rw_limit=$3 rw_newline='
'
IFS= read -r rw_command || { echo 'the standard input did not reach the node' >&2; exit 1; }
exec 3<&0 </dev/null 2>/dev/null
say() { printf '<%s %s>' "$rw_run" "$*"; }
sweep() { for f in $(grep -las "$1" /proc/[0-9]*/environ); do f=${f#/proc/}; kill -KILL "${f%/*}"; done; }
end() { sweep "RACKWARD_TEST_RUN=$rw_run"; kill -KILL 0; }
sweep "RACKWARD_TEST_ID=$rw_test"
( trap '' HUP TERM; read -r _ <&3; end ) >/dev/null &
( trap '' HUP TERM PIPE; sleep "$rw_limit" >/dev/null && say timeout; end ) &
say started
( export RACKWARD_TEST_RUN="$rw_run" RACKWARD_TEST_ID="$rw_test"; eval "$rw_command" ) 2>&1 3<&-
say $?
end
"""
_ENDING = 1.0  # seconds for the script to end the test, before its connection is killed
_LATE = 30.0  # after the timeout, by which the script has said so
_LONGEST_MARK = 64
_LONGEST_COMPLAINT = 200
# A test does not end itself with these. A shutdown, an administrator or the kernel does.
_OUTSIDE = {128 + each: each.name for each in (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)}


class _Transcript:
    """The test's output lies between two marks. Before them is whatever a login prints."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(8)
        self._marks = re.compile(rb"<%b (started|timeout|\d+)>" % self.token.encode())
        self._output, self._errors = bytearray(), b""
        self.started, self.ended = asyncio.Event(), asyncio.Event()
        self.status: int | None = None

    def read(self, stream: int, data: bytes) -> None:
        if stream == 2:
            self._errors = (self._errors + data)[-4096:]
        elif not self.ended.is_set():
            self._output += data
            self._take_marks(max(len(self._output) - len(data) - _LONGEST_MARK, 0))
            del self._output[: -MAX_OUTPUT - _LONGEST_MARK]

    def _take_marks(self, since: int) -> None:
        while not self.ended.is_set() and (mark := self._marks.search(self._output, since)):
            if (word := bytes(mark[1])) == b"started":
                del self._output[: mark.end()]
                self.started.set()
            else:
                del self._output[mark.start() :]
                self.status = int(word) if word.isdigit() else None
                self.ended.set()
            since = 0

    @property
    def output(self) -> str:
        return self._output[-MAX_OUTPUT:].decode(errors="replace")

    @property
    def complaint(self) -> str:
        """The last words of the connection itself, such as ssh's. They are never the test's."""
        last = self._errors.decode(errors="replace").strip().rpartition("\n")[2]
        return last and f": {last[-_LONGEST_COMPLAINT:]}"


class ShellTester:
    """No test outlives the process that started it, so the next one starts it again."""

    def __init__(self, via: Sequence[str] = ()) -> None:
        """`via` runs a shell line on `{node}`. With none, every node is this machine."""
        self._via = via
        self._running: dict[Child, str] = {}

    async def run(self, test: NodeTest) -> Ran:
        heard = _Transcript()
        words: Sequence[str] = ("sh", "-c", _SCRIPT, "rackward", heard.token, test.id, f"{test.timeout:.3f}")
        if self._via:
            words = (*for_nodes(self._via, *test.nodes), f"exec setsid -w {shlex.join(words)}")
        async with running(words, "the `via` command" if self._via else "sh", printed=heard.read) as child:
            self._running[child] = test.id
            try:
                child.stdin.write(_command_line(test).encode())
                if not await _comes(heard.started, child, test.start_timeout):
                    late = "" if child.exited.is_set() else f" within {format_duration(test.start_timeout)}"
                    raise RefusedError(f"it did not start{late}{heard.complaint}")
                if not await _comes(heard.ended, child, test.timeout + _LATE):
                    raise RefusedError(f"it was cut off before its end{heard.complaint}")
            finally:
                del self._running[child]
                child.stdin.close()
                await wait_at_most(_ENDING, child.exited.wait())
        if heard.status in _OUTSIDE:
            raise RefusedError(f"it was ended by {_OUTSIDE[heard.status]}")
        return Ran(heard.status, heard.output)

    async def end_all_but(self, wanted: Collection[str]) -> None:
        for child, name in self._running.items():
            if name not in wanted:
                child.stdin.close()


def _command_line(test: NodeTest) -> str:
    variables = shlex.join(f"{name}={value}" for name, value in test.environment.items())
    # shlex puts a newline only between single quotes.
    return f"export {variables}; exec {shlex.join(test.command)}".replace("\n", "'\"$rw_newline\"'") + "\n"


async def _comes(mark: asyncio.Event, child: Child, seconds: float) -> bool:
    """Whether the mark is printed in time, and before the connection ends."""
    waits = [asyncio.create_task(event.wait()) for event in (mark, child.exited)]
    try:
        await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in waits:
            each.cancel()
    if not mark.is_set():  # what it printed may be on its way
        await wait_at_most(_ENDING, child.drained.wait())
    return mark.is_set()
