"""Reads a whole log for the faults and tests of its nodes."""

from functools import partial

from rackward.analysis.node_history import Historian, Histories
from rackward.events.commit import Entry
from rackward.events.errors import InputError, RackwardError, shown
from rackward.files.hostlist import compress
from rackward.files.messages import did_you_mean
from rackward.operations.log.reader import read_log
from rackward.operations.log.source import LogSource, StreamSource
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold_records


async def find_histories(source: LogSource, names: list[str]) -> tuple[Histories, RackwardError | None]:
    """With the damage that ended the reading early, if any did."""
    historian = Historian(names)
    state, damage = await read_log(source, partial(_track, historian))
    if missing := next((name for name in names if name not in state.nodes), None):
        if rack := state.racks.get(missing):
            raise InputError(f"{rack.name} is a rack: name its nodes, {compress(rack.nodes)}.")
        hint = did_you_mean(missing, state.nodes)
        raise damage or InputError(f"the log has no node named {shown(missing)}{hint}.")
    now = max(state.time, source.now) if isinstance(source, StreamSource) and not damage else state.time
    return historian.finish(state, now), damage


def _track(historian: Historian, state: Cluster, entry: Entry) -> None:
    historian.before(state, entry)
    fold_records(state, entry)
    historian.after(state, entry)
