"""Who takes its shard from whom in a new generation. Every process works out the same answer."""

from collections.abc import Sequence
from typing import NamedTuple


class Version(NamedTuple):
    """The generation tells a step apart from the same step in a run that was given up."""

    generation: int
    step: int


class Holding(NamedTuple):
    """The state that one process has in memory."""

    shard: int
    shards: int
    version: Version
    prepared: Version | None = None  # what it has the gradients for, but has not applied


class Sources(NamedTuple):
    version: Version
    of_rank: list[int]


def find_sources(holdings: Sequence[Holding | None], shards: int) -> Sources | None:
    """`holdings` are by rank, and rank r needs shard r % shards. None if a shard has no live copy."""
    held = {rank: one for rank, one in enumerate(holdings) if one and one.shards == shards}
    if not held:
        return None
    newest = max(one.version for one in held.values())
    holders: list[list[int]] = [[] for _ in range(shards)]
    for rank, one in held.items():
        if newest in (one.version, one.prepared):
            holders[one.shard].append(rank)
    if not all(holders):
        return None
    keep = {rank for shard, ranks in enumerate(holders) for rank in ranks if rank % shards == shard}
    of_rank = []
    for rank in range(len(holdings)):
        peers = holders[rank % shards]
        of_rank.append(rank if rank in keep else peers[rank // shards % len(peers)])
    return Sources(newest, of_rank)
