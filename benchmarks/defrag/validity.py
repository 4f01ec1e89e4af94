"""Carries out a plan on paper, node by node, and says which rules it breaks."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.defrag.puzzle import Puzzle


@dataclass(frozen=True)
class Plan:
    cost: float
    stops: frozenset[str]
    requeues: frozenset[str]
    layout: Mapping[str, Sequence[str]]  # afterwards: the nodes of each job that runs, in rank order


def flaws(puzzle: Puzzle, plan: Plan) -> Iterator[str]:
    for job in puzzle.running:
        if job.name in plan.stops and not puzzle.may_stop(job):
            yield f"Consent: {job.name} may not be stopped"
        if job.name in plan.requeues and not puzzle.may_requeue(job):
            yield f"Consent: {job.name} may not be requeued"
        if job.name not in plan.stops and tuple(plan.layout.get(job.name, ())) != job.on:
            yield f"{job.name} changes nodes without a stop"
    for job in (*puzzle.running, puzzle.blocked):
        if len(plan.layout.get(job.name, ())) != (0 if job.name in plan.requeues else job.nodes):
            yield f"Whole: {job.name} has the wrong number of nodes"
    cost = sum(puzzle.cost(job) for job in puzzle.running if job.name in plan.stops)
    if plan.cost != cost:
        yield f"the plan claims to cost {plan.cost:g}, and its stops cost {cost}"
    yield from layout_flaws(puzzle, plan.layout)


def layout_flaws(puzzle: Puzzle, layout: Mapping[str, Sequence[str]]) -> Iterator[str]:
    rack_of = {node: rack for rack, nodes in puzzle.racks.items() for node in nodes}
    for node, users in Counter(node for nodes in layout.values() for node in nodes).items():
        if users > 1:
            yield f"Exclusive: {node} is used {users} times"
        if node in puzzle.failed:
            yield f"Healthy: {node} has failed"
    owned, protected = Counter[str](), set[str]()
    for job in (*puzzle.running, puzzle.blocked):
        racks = [rack_of[node] for node in layout.get(job.name, ())]
        if any(len(set(racks[first : first + job.slice])) > 1 for first in range(0, len(racks), job.slice)):
            yield f"Local: a slice of {job.name} is split"
        if not job.borrower:
            owned.update(racks)
        if puzzle.protected(job):
            protected.update(racks)
    for rack in sorted(protected):
        if owned[rack] > puzzle.limit(rack):
            yield f"Spares: {rack} has too few"
