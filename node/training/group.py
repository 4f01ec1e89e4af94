"""The process groups of one generation, which are broken off as soon as there is a newer one."""

import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import _redistribute, debug

from rackward.node import rejoin
from rackward.node.training.sockets import Socket, open_sockets, shut
from rackward.node.training.waiting import check_in_waits, restore_waits

_CONNECTING = timedelta(seconds=30)  # once all have arrived; gloo waits this out for one that is lost then
_LOOK_EVERY = 0.02
_PORTS = 2**16


class OutdatedError(RuntimeError):
    """A newer generation has begun."""


class Group:
    def __init__(self, generation: rejoin.Generation, sharded: bool, device: str) -> None:
        self.generation, self._sharded, self._device = generation, sharded, device
        processes, self._local_rank = int(os.getenv("LOCAL_WORLD_SIZE", 1)), int(os.getenv("LOCAL_RANK", 0))
        self.rank, self.size = (
            generation.rank * processes + self._local_rank,
            len(generation.hosts) * processes,
        )
        self.shards = generation.slice * processes if sharded else 1
        self.mesh: DeviceMesh | None = None
        self._sockets: list[Socket] | None = None
        self._excepthook = sys.excepthook  # each init_process_group wraps it, to add a prefix
        self._stepping = False
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="rackward-generation", daemon=True)
        self._watcher.start()

    def connect(self, timeout: float) -> None:
        if self.size % self.shards:
            raise ValueError(f"{self.size} processes are not whole slices of {self.shards}")
        backend = "gloo"
        if self._device == "cuda":
            backend = "cpu:gloo,cuda:nccl"
            torch.cuda.set_device(self._local_rank)
        store, before = self._meet(time.monotonic() + timeout), open_sockets()
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.size, timeout=_CONNECTING
        )
        groups = []
        if self._sharded:
            use_meshes_of(self.rank)
            ranks = torch.arange(self.size).view(-1, self.shards)
            for rows in (ranks.T, ranks):
                groups.append(dist.new_subgroups_by_enumeration(rows.tolist(), timeout=_CONNECTING)[0])
            names = ("replicate", "shard")
            self.mesh = DeviceMesh.from_group(groups, self._device, mesh=ranks, mesh_dim_names=names)
        self._sockets = _of_gloo(open_sockets() - before)
        store.set_timeout(timedelta(seconds=timeout))
        for group in (dist.group.WORLD, *groups):
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout), group)
        if self._device == "cpu":  # a wait for NCCL must stay on the caller's thread and stream
            check_in_waits(self.check, [dist.group.WORLD, *groups])

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """In here a growth breaks nothing off: nobody is missing, so the step under way can be finished."""
        self._stepping = True
        try:
            yield
        finally:
            self._stepping = False

    def check(self) -> None:
        if self._must_break_off():
            raise OutdatedError("the job's nodes have changed")

    def is_outdated(self) -> bool:
        return rejoin.current() != self.generation

    def is_loss(self, error: RuntimeError) -> bool:
        """gloo raises a plain RuntimeError, as a mistake in the model does, but names its source file."""
        named = re.search(r"gloo/|Gloo connect|NCCL", str(error))
        return isinstance(error, dist.DistError | OutdatedError) or bool(named) or self.is_outdated()

    def close(self, broken: bool) -> None:
        self._closing.set()
        self._watcher.join()
        sys.excepthook = self._excepthook
        restore_waits()
        if broken:  # a model still refers to its groups, so destroying them would leave the peers waiting
            self._break_off()
        if self.mesh is not None:
            self.mesh._pg_registry.clear()  # torch caches the mesh, and so its groups' threads and files
        if dist.is_initialized():
            dist.destroy_process_group()
        # torch 2.13 counts a failed init_process_group, and would then use other store keys than a newcomer.
        dist.distributed_c10d._world.group_count = 0

    def _meet(self, deadline: float) -> dist.Store:
        """Polls until all are there, because torch's own rendezvous would sit out a further loss."""
        address = self.generation.master_addr, self.generation.master_port
        if self.rank != 0:
            self._wait_until(lambda: _is_listening(address), deadline)
        store = dist.TCPStore(*address, is_master=self.rank == 0, timeout=_CONNECTING, wait_for_workers=False)
        store.add("arrived", 1)
        self._wait_until(lambda: store.add("arrived", 0) == self.size, deadline)
        return store

    def _wait_until(self, condition: Callable[[], bool], deadline: float) -> None:
        pause = 0.002
        while not condition():
            self.check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"not all ranks joined generation {self.generation.number}")
            time.sleep(pause := min(pause * 1.1, 0.1))

    def _must_break_off(self) -> bool:
        own, newest = self.generation, rejoin.current()
        if self._stepping and newest and newest.number == own.number + 1:
            return newest.hosts == own.hosts or newest.hosts[: len(own.hosts)] != own.hosts
        return newest != own

    def _watch(self) -> None:
        with suppress(OSError):  # the state goes when `launch` ends this rank
            while not self._closing.wait(_LOOK_EVERY):
                if self._must_break_off():
                    self._break_off()

    def _break_off(self) -> None:
        if self._sockets is None:
            shut(one for one in open_sockets() if one.peer_port == self.generation.master_port)
        elif sockets := self._sockets:
            self._sockets = []
            shut(sockets)
            if self._device == "cuda":
                dist.distributed_c10d._abort_process_group()


@lru_cache(maxsize=1)
def use_meshes_of(rank: int) -> None:
    """torch 2.13's caches take a mesh of the same shape for the same, though another rank has other groups.

    Filling them again is slow, so they are cleared only when `rank` is not that of the last call.
    """
    debug._clear_sharding_prop_cache()
    _redistribute.clear_redistribute_planner_cache()
    _redistribute._gen_transform_infos.cache_clear()


def _of_gloo(new: set[Socket]) -> list[Socket]:
    """Other threads may have connected meanwhile too. One end of each of gloo's is a new listening port."""
    listening = torch.zeros(_PORTS, dtype=torch.uint8)
    listening[[one.port for one in new if one.peer_port is None]] = 1
    dist.all_reduce(listening, dist.ReduceOp.MAX)
    return [one for one in new if one.peer_port and (listening[one.port] or listening[one.peer_port])]


def _is_listening(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, timeout=1).close()
    except OSError:
        return False
    return True
