"""Training that keeps its processes through a swap or a resize. Run it under `rackward launch --warm`.

Every rank has the whole state. transformer.py shows one that is sharded.
"""

from dataclasses import dataclass

from model import Trainer, parse_options

from rackward.node import rejoin
from rackward.node.training import elastic


@dataclass
class OwnCheckpoints:
    """The trainer's own, which plain.py reads too."""

    trainer: Trainer

    def save(self, step: int, state: elastic.State) -> None:
        self.trainer.step = step
        self.trainer.save()

    def load(self, state: elastic.State) -> int:
        self.trainer.load()
        return self.trainer.step


def main() -> None:
    options = parse_options(__doc__)
    trainer = Trainer(options)  # before `run`, so that a standby has paid for it

    def train(job: elastic.Job) -> None:
        for step in job.steps(options.steps, model=trainer.model, optimizer=trainer.optimizer):
            trainer.step = step - 1
            trainer.train_step(rejoin.computing, job.commit)

    elastic.run(train, checkpoints=OwnCheckpoints(trainer), save_every=options.save_every)


if __name__ == "__main__":
    main()
