"""Small random fleets: the planner's bounded search against an exhaustive one."""

from collections.abc import Iterator

from benchmarks.defrag.gap import measure_gap
from benchmarks.scenarios import Options
from benchmarks.table import Row

FLEETS = 1000  # and as many again for each draw


def measure(options: Options) -> Iterator[Row]:
    count = max(round(FLEETS * (1 + options.draws) * options.length), 20)
    gap, label = measure_gap(range(count)), f"{count:,} small fleets"
    ratios = gap.ratios.values()
    exact = sum(ratio == 1 for ratio in ratios)
    yield Row(
        label,
        "defrag costs within 2% of the optimum on average",
        f"{gap.mean_excess:+.2%}; exact in {exact:,} of {len(ratios):,}, at worst {max(ratios) - 1:+.0%}",
        gap.mean_excess <= 0.02,
    )
    wrong = len(gap.invalid) + sum(ratio < 1 for ratio in ratios)
    yield Row(label, "no plan is invalid or beats the optimum", f"{wrong}", wrong == 0)
    for what, seeds in (("no plan found", gap.no_plan), ("requeued needlessly", gap.needless_requeues)):
        yield Row(label, "", f"{what} in {len(seeds):,} of the {gap.solvable:,} that have a plan", None)
