"""The time that training loses to a swap, a shrink and a growth: `launch`, torchft, NVRx and torchrun."""

from collections.abc import Iterator
from math import ceil

from benchmarks.parts.hangs import isolated
from benchmarks.scenarios import Options
from benchmarks.table import Row

ROUNDS = 2


def measure(options: Options) -> Iterator[Row]:
    return isolated("resizes", ceil(ROUNDS * options.length))
