"""The small data-parallel model that train.py and plain.py train. Put your own in its place."""

import argparse
import operator
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy
import torch
import torch.distributed as dist

BATCH = 192  # of the whole job, at any size


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.npz"), help="on shared storage")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--pause", type=float, default=0.0, metavar="SECONDS", help="lengthens each step")
    return parser.parse_args()


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        torch.manual_seed(0)
        self.options = options
        self.model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        # Adam would make these at its first step, and `restore` needs them before, to copy into.
        for parameter in self.model.parameters():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = {"step": torch.tensor(0.0), **moments}
        self.step = 0

    def train_step(
        self,
        computing: Callable[[], AbstractContextManager[None]] = nullcontext,
        commit: Callable[[Callable[[], object]], object] = operator.call,
    ) -> None:
        """Changes the state only after the last collective, so a lost peer leaves it whole."""
        rank, size = dist.get_rank(), dist.get_world_size()
        with computing():  # this rank's own work, with no collective in it
            # The batch depends only on the step, so the job reads the same data at any size.
            inputs = torch.randn(BATCH, 32, generator=torch.Generator().manual_seed(self.step))[rank::size]
            loss = (self.model(inputs) - inputs.sin().sum(1, keepdim=True)).square().sum() / BATCH
            time.sleep(self.options.pause)
            self.optimizer.zero_grad()
            loss.backward()
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad)
        commit(self.optimizer.step)
        self.step += 1
        print(f"rank {rank} pid {os.getpid()} step {self.step} loss {loss.item():.4f}", flush=True)

    def state(self) -> dict[str, torch.Tensor]:
        """Tensors only, with the same names, order and shapes on every rank and at every step."""
        state = {"step": torch.tensor(self.step)}
        state |= {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            state |= {f"optimizer.{name}.{key}": one for key, one in self.optimizer.state[parameter].items()}
        return state

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name].view_as(tensor))
        self.step = int(state["step"])

    def load(self) -> None:
        """Not `torch.load`: its files are pickles, and a pickle can run code."""
        if self.options.checkpoint.exists():
            with numpy.load(self.options.checkpoint, allow_pickle=False) as arrays:
                self.restore({name: torch.from_numpy(array) for name, array in arrays.items()})

    def save(self) -> None:
        """Every rank calls it, and returns once the checkpoint is in place."""
        if dist.get_rank() == 0:
            partial = self.options.checkpoint.with_suffix(".partial")
            with partial.open("wb") as file:
                numpy.savez(file, **{name: tensor.numpy() for name, tensor in self.state().items()})
            partial.replace(self.options.checkpoint)
        dist.barrier()
