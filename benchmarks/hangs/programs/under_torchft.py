"""One torchft replica. Those beyond BENCH_RANKS are hot spares, which follow every step."""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from model import parse_options
from stopwatch import NODE, note
from timed import LIMIT, TimedTrainer
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing.pg_transport import PGTransport
from torchft.manager import WorldSizeMode

RANKS, LEAST = int(os.environ["BENCH_RANKS"]), int(os.environ["BENCH_LEAST"])


def main() -> None:
    trainer = TimedTrainer(parse_options(__doc__))
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = ProcessGroupGloo(timeout=LIMIT)
    manager = Manager(
        pg=group,
        load_state_dict=trainer.restore,
        state_dict=trainer.state,
        min_replica_size=LEAST,
        # A fixed size cannot shrink. Otherwise a spare trains like the rest, and is only noted as a spare.
        world_size_mode=WorldSizeMode.FIXED_WITH_SPARES if LEAST == RANKS else WorldSizeMode.DYNAMIC,
        timeout=LIMIT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        replica_id=f"replica{int(NODE[1:]):02}",  # they are ranked by name, so the newest is the spare
        checkpoint_transport=PGTransport(group, LIMIT, torch.device("cpu")),
        init_sync=False,
        quorum_timeout=timedelta(seconds=240),
    )
    while True:
        train_step(trainer, manager)
        if manager.errored():
            group.shutdown()  # or a replica that waits for this one would sit out gloo's time-out


def train_step(trainer: TimedTrainer, manager: Manager) -> None:
    """The example's step, with torchft's collectives and its vote on the result."""
    manager.start_quorum()
    inputs = torch.randn(64, 32)
    loss = (trainer.model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
    time.sleep(trainer.options.pause)
    trainer.optimizer.zero_grad()
    loss.backward()
    for parameter in trainer.model.parameters():
        manager.allreduce(parameter.grad).wait()
    if manager.should_commit():
        trainer.optimizer.step()
        trainer.step = manager.current_step()
        rank = manager.participating_rank()
        note("spare" if rank is None or rank >= RANKS else "step", rank or 0, trainer.step)


if __name__ == "__main__":
    main()
