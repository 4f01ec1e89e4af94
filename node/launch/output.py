"""The ranks' output on its way out: in whole lines where it can, and without the supervisors' messages."""

import asyncio
import math
import os
import re
import select
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from rackward.analysis.text import plain
from rackward.node.launch.supervisor import LONGEST_MESSAGE, MARK

_CHUNK = 64 * 1024
_LINGER = 0.5  # how long a part of a line waits for its end; with labels, this is only for progress bars
_MESSAGES = (
    rb"alive [0-9]{1,12}\.[0-9]{2}|woke|saved|killed|deposed|exit [0-9]{1,3}"
    rb"|told [^\r\n]{0,80}|found [0-9]{1,9} [A-Za-z0-9+/=]{0,800}"
)
_LINE = re.compile(rb"[^\n]*\n|[^\n]+")


class Outlet:
    """A slow reader holds up the ranks that write, and not the launcher."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._thread = descriptor, ThreadPoolExecutor(1)
        self.open_line: object = None  # whoever wrote last, if that was a part of a line

    def post(self, data: bytes) -> None:
        self._thread.submit(self._write, memoryview(data))

    async def write(self, data: bytes) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._write, memoryview(data))

    def _write(self, data: memoryview) -> None:
        with suppress(OSError):  # with nobody reading, the job runs on
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])


STDOUT, STDERR = Outlet(1), Outlet(2)


def tell(line: str) -> None:
    """It never waits for the reader, since ranks end once the launcher stops answering them."""
    start, STDERR.open_line = "\n" if STDERR.open_line else "", None
    STDERR.post(f"{start}rackward launch: {plain(line)}\n".encode(errors="replace"))


class Relay:
    def __init__(
        self,
        outlet: Outlet,
        token: str,
        heard: Callable[[str], None],
        label: Callable[[], str],
        read: Callable[[bytes], None],
    ) -> None:
        self._outlet, self._heard, self._label, self._read = outlet, heard, label, read
        self._start = MARK + token.encode() + b" "
        self._message = re.compile(re.escape(self._start) + rb"(%s)\r?\n" % _MESSAGES)
        self.blocked_since = math.inf

    @property
    def blocked(self) -> bool:
        return self.blocked_since < math.inf

    async def run(self, stream: asyncio.StreamReader) -> None:
        clock, held, since = asyncio.get_running_loop().time, b"", 0.0
        while True:
            try:
                waits = self._unmarked(held) and (b"\r" in held or not self._label())
                async with asyncio.timeout_at(since + _LINGER if waits else None):
                    chunk = await stream.read(_CHUNK)
            except TimeoutError:
                end = self._unmarked(held)
            else:
                if not chunk:
                    return await self._pass_on(held)
                since = since if held else clock()
                held = self._message.sub(self._take, held + chunk)
                whole = self._unmarked(held)
                end = held.rfind(b"\n", 0, whole) + 1
                end = whole if whole - end > _CHUNK else end
            if end:
                await self._pass_on(held[:end])
                held, since = held[end:], clock()

    def _take(self, found: re.Match[bytes]) -> bytes:
        self._heard(found[1].decode("ascii", "replace"))
        return b""

    def _unmarked(self, held: bytes) -> int:
        """How much is certainly not the start of a message."""
        at = held.rfind(MARK, -len(self._start) - LONGEST_MESSAGE)
        return at if at >= 0 and self._start.startswith(held[at : at + len(self._start)]) else len(held)

    async def _pass_on(self, data: bytes) -> None:
        if data:
            self._read(data)
        if data and (label := self._label().encode()):
            first, *rest = _LINE.findall(data)
            if self._outlet.open_line is not self:
                first = (b"\n" if self._outlet.open_line else b"") + label + first
            data = label.join([first, *rest])
        if data:
            self._outlet.open_line = None if data.endswith(b"\n") else self
            self.blocked_since = asyncio.get_running_loop().time()
            await self._outlet.write(data)
            self.blocked_since = math.inf
