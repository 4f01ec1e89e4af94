"""The network and the sshd of every node of one job.

Unlike with `support.via`, the far end of a connection outlives its client. So across a partition a node
learns nothing, not even that the launcher has hung up.
"""

import asyncio
import os
import socket
import subprocess
from collections import Counter
from contextlib import contextmanager, suppress

TO_NODE, FROM_NODE = "to the node", "from the node"
BOTH = (TO_NODE, FROM_NODE)


async def _ready(descriptor, writing=False):
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if writing else loop.add_reader)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(descriptor)


async def _end(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Connection:
    def __init__(self, network, client, launcher, node, streams):
        self._network, self._client, self.launcher, self.node = network, client, launcher, node
        self._near = [open(fd, mode, 0) for fd, mode in zip(streams, ("rb", "wb", "wb"), strict=True)]  # noqa: SIM115
        self._broken, self._node_knows = asyncio.Event(), asyncio.Event()

    def reset(self, tell_node):
        """The client exits as ssh does. A node that is not told keeps its end open for good."""
        self._broken.set()
        if tell_node:
            self._node_knows.set()

    async def serve(self, line):
        far, carrying = [], []
        hung_up = asyncio.create_task(_ready(self._client.fileno()))
        ends = [asyncio.create_task(self._run(line, far, carrying)), asyncio.create_task(self._broken.wait())]
        try:
            await asyncio.wait([hung_up, *ends], return_when=asyncio.FIRST_COMPLETED)
            status = ends[0].result() if ends[0].done() else 255
            await _end([hung_up, *ends, *carrying])
            with suppress(OSError):
                self._client.send(bytes([status]))
            for each in (self._client, *self._near):
                each.close()
            if far and self._broken.is_set():
                await self._node_knows.wait()
            await self._passes(TO_NODE)
        finally:
            await _end([hung_up, *ends, *carrying])
            for each in (self._client, *self._near, *far):
                each.close()

    async def _run(self, line, far, carrying):
        await self._passes(*BOTH)
        if self._network.refuses(self.node):
            return 255
        process = self._network.spawn(self.node, line)
        far += [process.stdin, process.stdout, process.stderr]
        ways = [(self._near[0], far[0], TO_NODE), *((far[n], self._near[n], FROM_NODE) for n in (1, 2))]
        carrying += [asyncio.create_task(self._carry(*way)) for way in ways]
        await asyncio.wait(carrying[1:])
        while process.poll() is None:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await self._passes(FROM_NODE)
        return process.returncode if process.returncode >= 0 else 255

    async def _passes(self, *directions):
        await self._network.passes([(end, way) for end in (self.launcher, self.node) for way in directions])

    async def _carry(self, source, sink, direction):
        os.set_blocking(sink.fileno(), False)
        with suppress(OSError):
            while True:
                await _ready(source.fileno())
                data = source.read(1 << 16)
                await self._passes(direction)
                if not data:
                    break
                while data := data[sink.write(data) or 0 :]:
                    await _ready(sink.fileno(), writing=True)
        sink.close()


class Network:
    def __init__(self, home):
        self._home, self.address = home, home / "network"
        self.connections = set()
        self.last_dialled, self.dialled = "", asyncio.Event()
        self._cuts, self._refusals, self._mended = Counter(), Counter(), asyncio.Event()
        self._spawned, self._tasks = [], set()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(str(self.address))
        self._listener.listen(128)
        self._listener.setblocking(False)

    async def serve(self):
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    client, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                    tasks.create_task(self._accept(client))
        finally:
            self._listener.close()

    async def _accept(self, client):
        await _ready(client.fileno())
        request, streams, _, _ = socket.recv_fds(client, 1 << 17, 3)
        if not streams:  # it was killed before it had asked
            client.close()
            return
        launcher, node, line = os.fsdecode(request).split("\0")
        self.connections.add(connection := Connection(self, client, launcher, node, streams))
        self.last_dialled = node
        self.dialled.set()
        try:
            await connection.serve(line)
        finally:
            self.connections.remove(connection)

    def spawn(self, node, line):
        (folder := self._home / node).mkdir(exist_ok=True)
        own = {"TMPDIR": str(folder), "TEST_SITE": str(self._home), "TEST_NODE": node}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        env = {"PATH": os.environ["PATH"], **own}
        process = subprocess.Popen(["sh", "-c", line], 0, cwd="/", env=env, start_new_session=True, **pipes)
        self._spawned = [*(each for each in self._spawned if each.poll() is None), process]
        return process

    def reap(self):
        for process in self._spawned:
            process.wait()

    def of(self, end):
        """The connections of a launcher or a node."""
        return [each for each in self.connections if end in (each.launcher, each.node)]

    def refuses(self, node):
        return self._refusals[node] > 0

    async def passes(self, ways):
        while any(self._cuts[way] for way in ways):
            await self._mended.wait()

    @contextmanager
    def cut(self, end, directions=BOTH):
        """As when packets are dropped: nobody is told, and what was sent arrives once it is mended."""
        ways = [(end, direction) for direction in directions]
        self._cuts.update(ways)
        try:
            yield
        finally:
            self._cuts.subtract(ways)
            self._mended.set()
            self._mended = asyncio.Event()

    @contextmanager
    def refusing(self, node):
        """New connections fail at once."""
        self._refusals[node] += 1
        try:
            yield
        finally:
            self._refusals[node] -= 1
