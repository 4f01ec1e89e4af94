"""A PyTorch loop that goes on through swaps and resizes under `launch`. See docs/run-jobs/training.md.

def train(job: elastic.Job) -> None:
    model = fully_shard(Model(), mesh=job.mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in job.steps(1000, model=model, optimizer=optimizer):
        optimizer.zero_grad()
        for samples, weight in job.parts(512):
            (weight * mean_loss(model, step, samples)).backward()
        job.commit(optimizer.step)

elastic.run(train, checkpoints="/shared/llm", save_every=100, sharded=True)
"""

import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from rackward.node import rejoin
from rackward.node.training import batch
from rackward.node.training.checkpoints import Checkpoints, ShardFiles
from rackward.node.training.group import Group, OutdatedError
from rackward.node.training.memory import Memory, Update
from rackward.node.training.packing import State, Stateful, pack, shards_in
from rackward.node.training.processes import fork
from rackward.node.training.sources import Version

__all__ = ["Checkpoints", "Job", "State", "run"]

T = TypeVar("T")


class Job:
    """One generation, as one process sees it. torch's default process group spans it."""

    def __init__(
        self, group: Group, memory: Memory, checkpoints: Checkpoints, save_every: int | None
    ) -> None:
        self.rank: int = group.rank  # of this process; a resize may change it
        self.size: int = group.size  # in processes
        self._group, self._memory = group, memory
        self._checkpoints, self._save_every = checkpoints, save_every
        self._lent: State | None = None  # while the body of the loop runs, and after a `break`
        self._step, self._in_step, self._asked_to_save, self._grown = 0, False, False, False

    @property
    def mesh(self) -> DeviceMesh:
        """For `fully_shard`: "replicate" runs across the slices, and "shard" within one."""
        if self._group.mesh is None:
            raise ValueError("only a sharded job has a mesh: pass sharded=True to elastic.run")
        return self._group.mesh

    def steps(self, last: int, /, **state: Stateful) -> Iterator[int]:
        """Brings `state` up to date, then yields the steps that are left of 1 to `last`. Commit each."""
        self._step = self._resume(state)
        gc.collect()  # FSDP's cycles would keep the last generation's model in memory
        with self._group.stepping():
            while self._step < last:
                every = self._save_every
                if self._asked_to_save or (every and self._memory.saved // every < self._step // every):
                    self._save(state)
                self._in_step, self._lent = True, state
                yield self._step + 1
                self._lent = None
                if self._in_step:
                    raise ValueError(f"step {self._step + 1} has ended without job.commit")
                if self._grown:
                    raise OutdatedError("the job has grown")
        self._finish(state)

    def _finish(self, state: State | None) -> None:
        if state is not None and (self._asked_to_save or self._memory.saved < self._step):
            self._save(state)

    def parts(self, global_batch: int, at_most: int | None = None) -> list[batch.Part]:
        """This process's share of the batch, in passes of `at_most` samples."""
        return batch.parts(global_batch, self.rank, self.size, at_most)

    def commit(self, *updates: Update) -> None:
        """Calls `updates`, such as `optimizer.step`, once every process has its gradients.

        Only they may change the state, and they must not communicate. A process that is cut off in here calls
        them in the next generation if any other has, so that all shards reach the same step.
        """
        if not self._in_step:
            raise ValueError("call job.commit once in each step of job.steps")
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._group.check()  # an aborted NCCL collective returns, with wrong numbers
        self._memory.prepare(Version(self._group.generation.number, self._step + 1), updates)
        # News reaches the nodes at different moments, and they must save or leave at the same step.
        news = torch.tensor([rejoin.checkpoint_requested(), self._group.is_outdated()], dtype=torch.int64)
        dist.all_reduce(news)
        self._memory.apply()
        self._step, self._in_step = self._step + 1, False
        self._asked_to_save, self._grown = map(bool, news)
        if not self._grown:  # `launch` would take it for the first step at the new size
            rejoin.progress(self._step)

    def _resume(self, state: State) -> int:
        group, memory = self._group, self._memory
        pack(state)  # so that what cannot be sent is refused now, and not at the first loss
        if group.mesh is None and next(shards_in(state), None) is not None:
            raise ValueError("the state is sharded: pass sharded=True to elastic.run, and use job.mesh")
        if (step := memory.restore(state, group)) is not None:
            dist.all_reduce(torch.zeros(1))  # another shard's transfer may still break off
            self._say(f"goes on from step {step}, which it had in memory")
            return step
        step = memory.saved = self._checkpoints.load(state)
        dist.all_reduce(extremes := torch.tensor([step, -step]), dist.ReduceOp.MAX)
        if extremes.sum():
            raise ValueError("the ranks see different checkpoints: they must be on shared storage")
        self._say(f"starts from the checkpoint of step {step}" if step else "starts from the beginning")
        if step or self.rank < group.shards:
            memory.hold(state, group, Version(group.generation.number, step))
        if not step:  # the replicas may have drawn different weights
            memory.restore(state, group)
        return step

    def _save(self, state: State) -> None:
        self._checkpoints.save(self._step, state)
        dist.all_reduce(torch.zeros(1))  # now every process has
        self._memory.saved = self._step
        self._group.check()
        rejoin.checkpointed(self._step)
        if rejoin.checkpoint_requested():
            rejoin.confirm_checkpoint()

    def _say(self, what: str) -> None:
        if self.rank == 0:
            _tell(f"generation {self._group.generation.number} of {self.size} processes {what}")


def run(
    train: Callable[[Job], T],
    *,
    checkpoints: str | os.PathLike[str] | Checkpoints,
    save_every: int | None = None,
    sharded: bool = False,
    processes: int = 1,
    device: Literal["cpu", "cuda"] = "cpu",
    timeout: float = 600.0,
) -> T:
    """Calls `train` in each generation, until it returns. A warm standby waits in here.

    checkpoints: a folder on shared storage, or your own way to save and load.
    save_every: in steps. It also saves at the end, and when `launch` asks.
    sharded: whether each process of a slice has another shard of the state. If not, each has all of it.
    processes: for each node. They are forked, so call this before anything uses a GPU or starts threads.
    timeout: in seconds, for a collective, for a newcomer's start, and for a new generation after a loss.
    """
    if processes < 1 or timeout <= 0 or (save_every is not None and save_every < 1):
        raise ValueError("processes, timeout and save_every must be above zero")
    if processes > 1 and int(os.getenv("LOCAL_WORLD_SIZE", 1)) > 1:
        raise ValueError("torchrun has started this node's processes already: leave out `processes`")
    if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # `launch` passes on its checkpoint signal
    import_module("torch._dynamo")  # the first optimizer would, which takes a newcomer seconds
    gc.freeze()  # so that the collection in each generation need not go through torch's modules
    if processes > 1:
        if "OMP_NUM_THREADS" not in os.environ:  # or each would spin on every core
            torch.set_num_threads(max(1, torch.get_num_threads() // processes))
        fork(processes)
    memory, generation = Memory(), rejoin.join()
    while True:
        group, broken = Group(generation, sharded, device), True
        try:
            group.connect(timeout)
            if isinstance(checkpoints, str | os.PathLike):
                checkpoints = ShardFiles(Path(checkpoints), group.shards)
            result, broken = _to_the_end(train, Job(group, memory, checkpoints, save_every)), False
            return result
        except RuntimeError as error:
            if not group.is_loss(error):
                raise
            why = str(error).partition("\n")[0]
            _tell(f"process {group.rank} leaves generation {generation.number}: {why}")
        finally:
            group.close(broken)
        generation = rejoin.join(after=generation.number, timeout=timeout)


def _to_the_end(train: Callable[[Job], T], job: Job) -> T:
    result = train(job)
    job._finish(job._lent)
    return result


def _tell(line: str) -> None:
    sys.stderr.write(f"rackward: {line}\n")  # in one write, since a node's processes share the stream
