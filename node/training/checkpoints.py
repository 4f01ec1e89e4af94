"""Where the state is kept for when no live copy of a shard is left."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Protocol

import torch.distributed as dist

from rackward.node.training.packing import Packed, State, as_bytes, as_tensor, pack, unpack

_LENGTH = 8  # bytes that give the length of a file's header


class Checkpoints(Protocol):
    """Every process calls each method at the same point, so both may use collectives."""

    def save(self, step: int, state: State) -> None:
        """One that breaks off must leave the checkpoint before it usable."""

    def load(self, state: State) -> int:
        """Loads the last complete checkpoint and returns its step, or 0 if there is none."""


class ShardFiles:
    """A file for each shard, which fits any number of slices. Only the last checkpoint is kept."""

    def __init__(self, folder: Path, shards: int) -> None:
        self._folder, self._shards = folder, shards

    def save(self, step: int, state: State) -> None:
        if dist.get_rank() < self._shards:
            packed = pack(state)
            length = len(packed.header).to_bytes(_LENGTH, "little")
            _write(self._file(step), chain([length, packed.header], map(as_bytes, packed.raw())))
        dist.barrier()
        if dist.get_rank() == 0:
            _write(self._folder / "latest", [b"%d\n" % step])
            for old in self._folder.iterdir():
                if re.fullmatch(r"step-\d+", old.name) and old != self._file(step).parent:
                    for file in old.glob("shard-*-of-*"):
                        file.unlink()
                    with suppress(OSError):  # the owner may keep files of their own there
                        old.rmdir()

    def load(self, state: State) -> int:
        if not (latest := self._folder / "latest").exists():
            return 0
        step = int(latest.read_text())
        if not (path := self._file(step)).exists():
            raise FileNotFoundError(f"{path} is missing: was it saved with another size of slice?")
        with path.open("rb") as file:
            packed = Packed.empty(file.read(int.from_bytes(file.read(_LENGTH), "little")))
            for raw in packed.raw():
                if len(data := file.read(raw.numel())) < raw.numel():
                    raise ValueError(f"{path} is cut short")
                raw.copy_(as_tensor(data))
        unpack(packed, state)
        return step

    def _file(self, step: int) -> Path:
        return self._folder / f"step-{step}" / f"shard-{dist.get_rank() % self._shards}-of-{self._shards}"


def _write(path: Path, pieces: Iterable[bytes | bytearray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems refuse it
            os.fsync(folder)  # the new name must be on disk before the checkpoint before it goes
    finally:
        os.close(folder)
