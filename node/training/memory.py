"""The state that a process keeps from one generation to the next, and hands to those that lack it."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from rackward.node import rejoin
from rackward.node.training.group import Group, use_meshes_of
from rackward.node.training.packing import Packed, State, as_bytes, as_tensor, pack, unpack
from rackward.node.training.sources import Holding, Version, find_sources

Update = Callable[[], object]

_NONE = (-1, -1)


class Memory:
    def __init__(self) -> None:
        self.saved = 0  # the step of the last checkpoint
        self._state: State = {}
        self._rank = 0  # for which the state was built
        self._holding: Holding | None = None
        self._updates: Sequence[Update] = ()

    def hold(self, state: State, group: Group, version: Version) -> None:
        self._state, self._rank, self._updates = state, group.rank, ()
        self._holding = Holding(group.rank % group.shards, group.shards, version)

    def prepare(self, version: Version, updates: Sequence[Update]) -> None:
        assert self._holding
        self._holding, self._updates = self._holding._replace(prepared=version), updates

    def apply(self) -> None:
        """If an update fails half way, this process holds nothing."""
        holding, self._holding = self._holding, None
        assert holding and holding.prepared
        with rejoin.computing():
            for update in self._updates:
                update()
        self._holding = holding._replace(version=holding.prepared, prepared=None)

    def restore(self, state: State, group: Group) -> int | None:
        """Loads the newest live state into `state`, and returns its step. None if a shard has no copy."""
        if (sources := find_sources(self._census(group), group.shards)) is None:
            self._state, self._holding, self._updates = {}, None, ()
            return None
        if self._state:
            use_meshes_of(self._rank)
        if self._holding and self._holding.prepared == sources.version:
            self.apply()
        source = sources.of_rank[group.rank]
        takers = [rank for rank, one in enumerate(sources.of_rank) if one == group.rank != rank]
        own = pack(self._state)
        use_meshes_of(group.rank)
        sending = [work for rank in takers for work in _send(own, rank)]
        # It arrives beside the live state, so a transfer that breaks off spoils nothing.
        packed = own if source == group.rank else _receive(source)
        for work in sending:
            work.wait()
        if source != group.rank or any(one is not self._state.get(name) for name, one in state.items()):
            self._holding = None
            unpack(packed, state)
        self.hold(state, group, sources.version)
        return sources.version.step

    def _census(self, group: Group) -> list[Holding | None]:
        rows = torch.zeros(group.size, 7, dtype=torch.int64)
        if own := self._holding:
            row = [own.shard, own.shards, *own.version, *(own.prepared or _NONE), self.saved]
            rows[group.rank] = torch.tensor(row)
        dist.all_reduce(rows)
        self.saved = int(rows[:, 6].max())
        return [
            Holding(row[0], row[1], Version(*row[2:4]), Version(*row[4:6])) if row[1] else None
            for row in rows.tolist()
        ]


def _send(packed: Packed, rank: int) -> list[dist.Work]:
    pieces = [torch.tensor([len(packed.header)]), as_tensor(packed.header), *packed.raw()]
    return [dist.isend(piece, rank, tag=tag) for tag, piece in enumerate(pieces)]


def _receive(rank: int) -> Packed:
    dist.recv(length := torch.tensor([0]), rank, tag=0)
    dist.recv(header := torch.empty(int(length), dtype=torch.uint8), rank, tag=1)
    packed = Packed.empty(bytes(as_bytes(header)))
    for work in [dist.irecv(raw, rank, tag=tag) for tag, raw in enumerate(packed.raw(), 2)]:
        work.wait()
    return packed
