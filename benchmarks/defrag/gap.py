"""How far the planner is from the optimum over many fleets. Fleets are named by their seeds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from benchmarks.defrag.fleets import draw_puzzle
from benchmarks.defrag.optimum import optimum
from benchmarks.defrag.planner import planned
from benchmarks.defrag.validity import flaws


@dataclass
class Gap:
    solvable: int = 0
    # The plan's cost over the optimum, where both requeue or neither does. Other costs do not compare.
    ratios: dict[int, float] = field(default_factory=dict)
    no_plan: list[int] = field(default_factory=list)
    needless_requeues: list[int] = field(default_factory=list)
    invalid: dict[int, list[str]] = field(default_factory=dict)

    @property
    def mean_excess(self) -> float:
        return fmean(self.ratios.values()) - 1


def measure_gap(seeds: Iterable[int]) -> Gap:
    gap = Gap()
    for seed in seeds:
        puzzle = draw_puzzle(seed)
        best, plan = optimum(puzzle), planned(puzzle)
        gap.solvable += best is not None
        if plan is None:
            if best is not None:
                gap.no_plan.append(seed)
        elif found := list(flaws(puzzle, plan)):
            gap.invalid[seed] = found
        elif best is None or (best.requeues and not plan.requeues):
            gap.invalid[seed] = ["the exhaustive search holds this plan impossible"]
        elif plan.requeues and not best.requeues:
            gap.needless_requeues.append(seed)
        else:
            gap.ratios[seed] = plan.cost / best.cost
    return gap
