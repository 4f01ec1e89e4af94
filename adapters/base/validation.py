"""What a backend implements to run the site's test on its nodes."""

from collections.abc import Collection
from typing import Protocol

from msgspec import Struct

MAX_OUTPUT = 4 * 2**20  # bytes that are read of a test's output, from its end


class NodeTest(Struct, frozen=True, kw_only=True):
    """The command runs on the node, with no shell. For several nodes it is a test of them together."""

    id: str  # of digits, lower-case letters and '-', and never used again, not even by another log
    pool: str
    rack: str
    nodes: tuple[str, ...]
    command: tuple[str, ...]  # from the config, and never from the log. It may hold a secret.
    timeout: float  # from its start
    start_timeout: float

    @property
    def environment(self) -> dict[str, str]:
        nodes = ",".join(self.nodes)
        return {"RACKWARD_NODE": self.nodes[0], "RACKWARD_NODES": nodes, "RACKWARD_RACK": self.rack}


class Ran(Struct, frozen=True):
    """The test's own process has ended."""

    status: int | None  # negative for a signal. None if it was ended at its `timeout`.
    output: str = ""  # stdout and stderr
    unread: str = ""  # why its output could not be read


class Tester(Protocol):
    async def run(self, test: NodeTest) -> Ran:
        """Starts the test, or finds the one that an earlier process started, and waits for its end.

        It raises `RefusedError` if the test did not start, or if something else than its own process or its
        `timeout` ended it. If this is cancelled, the test may go on, for the next process to find.
        """

    async def end_all_but(self, wanted: Collection[str]) -> None:
        """Kills and removes at once every other test of this cluster, also those of earlier processes."""
