"""A fleet with one of each trouble that metrics can name."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from unittest.mock import Mock

from rackward.events import facts as f
from rackward.events.progress import StepAt
from rackward.events.settings import Settings, ValidationSettings
from rackward.runtime.telemetry.exporting import Exporters
from rackward.runtime.telemetry.pages import Page
from rackward.state.cluster import Cluster
from support.recording import Recording

DAY = 86_400
ODD = 'a "b" \\n{c="d"} {{ $value }}\n# HELP é 训练 \x1b[31m' + "x" * 400


def troubled() -> Recording:
    """The job `ODD` has waited for over a day."""
    s = Recording("a b c d e", settings=Settings(validation=ValidationSettings()), degraded_timeout=DAY)

    def answer(node: str, result: str) -> None:
        s.tell(f.ValidationFinished(s.cluster.nodes[node].test, result))

    for _ in range(4):
        s.wait(3 * DAY)
        s.break_nodes("e01")
        s.mend("e01")
        if s.cluster.nodes["e01"].test:
            answer("e01", "passed")
    s.running("elastic", 32, "a b", slice=16, min_nodes=16, restart_safe=True)
    s.running("silent", 16, "c")
    s.running("broken", 16, "d")
    s.running("filler", 8, "e")
    s.submit(ODD, 32)
    s.wait(DAY + 1)
    s.fail("b01", "b02", "b03")
    s.wait(60)
    s.fail("d01", "d02", "d03")
    s.fail("e02")
    s.bring_back("e02")
    for _ in range(2):
        answer("e02", "inconclusive")
        s.wait(60)
    s.tell(f.ProgressSeen("silent", StepAt(9, 0), StepAt(1, 8)))
    s.tell(f.JobStalled("silent", 60))
    return s


@asynccontextmanager
async def measured(s: Recording, pushed: bool = False) -> AsyncIterator[Callable[[], Page]]:
    """Gives `/metrics` with names, of a process that follows the scenario's log."""
    log = Mock(cluster=Cluster(), now=lambda: s.world.now, notifications=tuple)
    log.stream.cluster, log.stream.jetstream.connection.is_up = "default", True
    exporters, read = Exporters(traces=False, metrics=pushed, scraped=True), 0

    def page() -> Page:
        nonlocal read
        for entry in s.entries[read:]:
            log.apply(log.cluster, entry)
        read = len(s.entries)
        return exporters.page()

    async with exporters.measuring(log, (), names=True):
        yield page
