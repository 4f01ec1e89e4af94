"""A small transformer under FSDP2, sharded within each slice and replicated across them.

Run it under `rackward launch --warm`. It learns to continue sequences that count in steps of 1 to 7.
"""

import argparse
import os
import time
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from rackward.node.training import elastic

TOKENS, LENGTH, WIDTH = 61, 16, 32


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(TOKENS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        block = partial(nn.TransformerEncoderLayer, WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True)
        self.blocks = nn.ModuleList(block(norm_first=True) for _ in range(2))
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The mean loss of predicting each next token."""
        hidden = self.tokens(text[:, :-1]) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, nn.Transformer.generate_square_subsequent_mask(LENGTH), is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


def global_batch(step: int, size: int) -> torch.Tensor:
    """It depends only on the step, so the job reads the same data at any size."""
    draw = partial(torch.randint, size=(size, 1), generator=torch.Generator().manual_seed(step))
    return (draw(0, TOKENS) + draw(1, 8) * torch.arange(LENGTH + 1)) % TOKENS


def train(options: argparse.Namespace, job: elastic.Job) -> None:
    torch.manual_seed(0)
    model = Transformer()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=job.mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    for step in job.steps(options.steps, model=model, optimizer=optimizer, scheduler=scheduler):
        text, loss = global_batch(step, options.batch), torch.zeros(())
        optimizer.zero_grad()
        for samples, weight in job.parts(options.batch, at_most=16):
            part = weight * model(text[samples])
            part.backward()
            loss += part.detach() / job.size
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        dist.all_reduce(loss)
        time.sleep(options.pause)
        job.commit(optimizer.step, scheduler.step)
        print(f"rank {job.rank} pid {os.getpid()} step {step} loss {loss:.7f}\n", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=37, help="the global batch")
    parser.add_argument("--processes", type=int, default=1, help="on each node")
    parser.add_argument("--checkpoint", default="checkpoints", help="a folder on shared storage")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--pause", type=float, default=0.0, metavar="SECONDS", help="lengthens each step")
    options = parser.parse_args()
    elastic.run(
        partial(train, options),
        checkpoints=options.checkpoint,
        save_every=options.save_every,
        sharded=True,
        processes=options.processes,
    )


if __name__ == "__main__":
    main()
