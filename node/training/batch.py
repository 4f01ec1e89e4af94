"""Divides a global batch among any number of processes."""

from math import ceil
from typing import NamedTuple


class Part(NamedTuple):
    """One forward and backward pass."""

    samples: range  # positions in the global batch
    weight: float  # for the mean loss of these samples, where gradients are averaged over the processes


def parts(batch: int, rank: int, size: int, at_most: int | None = None) -> list[Part]:
    """Every process gets as many parts as the others, since FSDP communicates in each pass.

    A part for which no sample is left repeats the first, with no weight.
    """
    if batch < 1 or (at_most is not None and at_most < 1):
        raise ValueError("a batch and a part of it must each have at least one sample")
    count = size * ceil(batch / (size * (at_most or batch)))
    own = (range(batch * at // count, batch * (at + 1) // count) for at in range(rank, count, size))
    return [Part(samples or range(1), len(samples) * size / batch) for samples in own]
