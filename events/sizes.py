"""The rules for a job that can go on with fewer slices. The controllers and `launch` share them."""

from collections.abc import Collection, Sequence
from typing import TypeVar

T = TypeVar("T")


def whole_slices(nodes: int, size: int) -> int:
    """`nodes`, rounded up to slices of `size`."""
    return -(-nodes // size) * size


def without_slices(ranks: Sequence[T], size: int, firsts: Collection[int]) -> list[T]:
    """The ranks without the slices that start at `firsts`. The last slices fill in, so the others stay."""
    left = len(ranks) - size * len(firsts)
    last = (first for first in range(left, len(ranks), size) if first not in firsts)
    starts = [next(last) if first in firsts else first for first in range(0, left, size)]
    return [each for first in starts for each in ranks[first : first + size]]


def pays_after(nodes: int, added: int, cost: float) -> float:
    """How long the `added` nodes must work to make up for `cost` seconds of the job's other `nodes`.

    A job grows no sooner after its last resize, so growth never costs more than the missing nodes have.
    """
    return cost * nodes / added
