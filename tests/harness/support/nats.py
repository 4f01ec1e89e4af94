"""Real nats-servers for tests."""

import asyncio
import inspect
import json
import os
import secrets
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import nats
import pytest
from nats.js import JetStreamContext

from rackward.events.errors import RackwardError
from rackward.events.message import Message
from rackward.runtime.embedded.server_binary import find_server
from rackward.runtime.nats.options import NatsOptions
from rackward.runtime.nats.stream import Stream

PATIENCE = 60.0  # only a failing test waits this long


class NatsServer:
    """A server on a loopback port that it keeps across restarts."""

    def __init__(self, binary: Path, folder: Path, config: str = "", jetstream: bool = True) -> None:
        self.binary = binary
        self.folder = folder
        self.config = config + ('\njetstream { store_dir: "store" }' if jetstream else "")
        self.port = -1
        self.variables: dict[str, str] = {}  # for the config, on top of the test's environment
        self.process: subprocess.Popen[bytes] | None = None

    @property
    def url(self) -> str:
        return f"nats://127.0.0.1:{self.port}"

    def start(self) -> None:
        (self.folder / "server.conf").write_text(self.config)
        command = [self.binary, "-c", "server.conf", "-a", "127.0.0.1", "-p", str(self.port)]
        with (self.folder / "server.log").open("a") as log:
            self.process = subprocess.Popen(
                [*command, "--ports_file_dir", "."],
                cwd=self.folder,
                env=os.environ | self.variables,
                stderr=log,
            )
        ports = self.folder / f"{self.binary.name}_{self.process.pid}.ports"
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, ValueError):
                self.port = int(json.loads(ports.read_text())["nats"][0].rpartition(":")[2])
                return
            time.sleep(0.01)
        self.kill()
        pytest.fail(f"nats-server did not start:\n{(self.folder / 'server.log').read_text()}")

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self) -> None:
        assert self.process
        self.process.terminate()
        self.process.wait()


@pytest.fixture(scope="session")
def nats_binary() -> Path:
    try:
        return find_server()
    except RackwardError as error:
        if os.environ.get("CI") == "true":
            pytest.fail(f"CI must not skip the tests that need nats-server: {error}")
        pytest.skip(f"needs nats-server: {error}")


@pytest.fixture(scope="session")
def nats_url(nats_binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """One server for the whole run. Tests keep apart by `cluster_name`."""
    server = NatsServer(nats_binary, tmp_path_factory.mktemp("nats"))
    server.start()
    yield server.url
    server.kill()


@pytest.fixture
def cluster_name() -> str:
    return f"test-{secrets.token_hex(6)}"


@pytest.fixture
def start_server(
    nats_binary: Path, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., NatsServer]]:
    """Starts servers of the test's own, to configure, kill or damage."""
    with ExitStack() as cleanup:

        def start(config: str = "", jetstream: bool = True) -> NatsServer:
            server = NatsServer(nats_binary, tmp_path_factory.mktemp("nats"), config, jetstream)
            cleanup.callback(server.kill)
            server.start()
            return server

        yield start


@pytest.fixture
async def stream(nats_url: str, cluster_name: str) -> AsyncIterator[Stream]:
    """An empty log on the shared server."""
    async with open_stream(nats_url, cluster_name) as opened:
        yield opened


@asynccontextmanager
async def open_stream(
    server: str | NatsOptions,
    cluster: str | None = "default",
    create: bool = True,
    patience: float = PATIENCE,
) -> AsyncIterator[Stream]:
    options = NatsOptions(url=server) if isinstance(server, str) else server
    opened = await Stream.open(options, cluster, create, patience=patience)
    try:
        yield opened
    finally:
        await opened.close()


@asynccontextmanager
async def administer(url: str) -> AsyncIterator[JetStreamContext]:
    """nats-py's own JetStream client, to look at or damage what Rackward stored."""
    async with await nats.connect(url) as client:
        yield client.jetstream()


async def read_all(stream: Stream, after: int = 0) -> list[Message]:
    return [message async for batch in stream.read(after, follow=False) for message in batch]


def rest_after(asked: float) -> float:
    """How long to wait before asking again. A question that takes long must not take a whole core."""
    return min(0.02 + 3 * (time.monotonic() - asked), 0.5)


async def eventually(condition: Callable[[], object]) -> None:
    """Waits until `condition`, which may be async, is true."""
    async with asyncio.timeout(PATIENCE):
        while True:
            asked, result = time.monotonic(), condition()
            if await result if inspect.isawaitable(result) else result:
                return
            await asyncio.sleep(rest_after(asked))


def free_ports(count: int) -> list[int]:
    """Below those that the kernel hands out, which any connection may take before a daemon listens."""
    ports: set[int] = set()
    while len(ports) < count:
        port = 11000 + secrets.randbelow(9000)  # the launchers of tests and benchmarks use those above
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)
