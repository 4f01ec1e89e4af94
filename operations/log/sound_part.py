"""Folds a log for a caller whose own records must end exactly where the log's sound part does."""

from collections.abc import Callable

from rackward.events.commit import Entry
from rackward.events.errors import RackwardError
from rackward.operations.log.reader import Apply, read_log
from rackward.operations.log.source import FileSource, LogSource, Moment
from rackward.state.cluster import Cluster
from rackward.state.index.upkeep import index


async def read_sound_part(
    source: LogSource, apply: Apply, forget: Callable[[], None]
) -> tuple[Cluster, RackwardError | None]:
    """As `read_log`. After a commit that fails halfway, it calls `forget`, and starts again."""
    kept: list[Entry] | None = [] if isinstance(source, FileSource) and source.is_pipe else None
    tried = 0

    def take(cluster: Cluster, entry: Entry) -> None:
        nonlocal tried
        tried = entry.seq
        apply(cluster, entry)
        if kept is not None:
            kept.append(entry)

    cluster, damage = await read_log(source, take)
    if tried <= cluster.seq:
        return cluster, damage
    forget()
    if kept is None:
        if not isinstance(source, FileSource):
            source.move_to(0, 0.0, 0.0)
        return (await read_log(source, apply, Moment(cluster.seq, 0.0)))[0], damage
    index(cluster := Cluster())
    for entry in kept:
        apply(cluster, entry)
    return cluster, damage
