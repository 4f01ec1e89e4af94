"""A small fleet with one blocked job, and the rules that bind a plan for it.

The rules are written out again here, with nothing from `rackward`, so that a mistake there shows.
"""

from collections.abc import Mapping
from dataclasses import dataclass

SPARES = 2
RESTART_TIME = 300


@dataclass(frozen=True)
class Job:
    name: str
    nodes: int
    slice: int
    priority: int = 0
    restart_safe: bool = True
    interactive: bool = False
    checkpoint_time: int = 30
    on: tuple[str, ...] = ()  # its nodes in rank order, if it runs

    @property
    def borrower(self) -> bool:
        return self.restart_safe and not self.interactive and self.nodes <= SPARES


@dataclass(frozen=True)
class Puzzle:
    racks: Mapping[str, tuple[str, ...]]
    failed: frozenset[str]
    running: tuple[Job, ...]
    blocked: Job
    rack_size: int = 18
    protect_from: int = 8

    def protected(self, job: Job) -> bool:
        return job.slice >= self.protect_from

    def may_stop(self, job: Job) -> bool:
        return job.restart_safe and not job.interactive and job.priority <= self.blocked.priority

    def may_requeue(self, job: Job) -> bool:
        return self.may_stop(job) and not self.protected(job) and job.priority < self.blocked.priority

    def cost(self, job: Job) -> int:
        doubled = job.priority == self.blocked.priority
        return job.nodes * (job.checkpoint_time + RESTART_TIME) * (2 if doubled else 1)

    def limit(self, rack: str) -> int:
        """How many nodes jobs that are not borrowers may hold, once the rack has a protected slice."""
        return max(self.rack_size, len(self.racks[rack])) - SPARES

    def idle(self) -> list[str]:
        taken = self.failed.union(*(job.on for job in self.running))
        return [node for nodes in self.racks.values() for node in nodes if node not in taken]
