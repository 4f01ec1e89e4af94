"""week-5000: keeping slices in racks costs next to no occupancy."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.figures import occupancy, split_slices
from benchmarks.scenarios import Options, scenarios
from benchmarks.table import Row
from rackward.adapters.emulated.fleet import Physics
from rackward.sim.simulation import Scenario, simulate


def measure(options: Options) -> Iterator[Row]:
    for label, scenario in scenarios("week-5000", options):
        yield from rows(label, scenario)


def rows(label: str, scenario: Scenario) -> Iterator[Row]:
    # With a penalty, split jobs would run longer and make `naive` look busier.
    scenario = replace(scenario, physics=Physics(split_penalty=0))
    (own, splits), (naive, naive_splits) = _run(scenario, "rackward"), _run(scenario, "naive")
    yield Row(
        label,
        "occupancy in days 1 to 7 within 1 point of naive",
        f"{own:.2%} (naive: {naive:.2%}), {100 * (own - naive):+.2f} points",
        own >= naive - 0.01,
    )
    yield Row(label, "no split slice", f"{splits:,} (naive: {naive_splits:,})", splits == 0)


def _run(scenario: Scenario, policy: str) -> tuple[float, int]:
    assert scenario.until
    stays = simulate(scenario, policy, allocations=True).allocations
    # The fleet starts empty, and takes the first day of the seven to fill.
    return occupancy(scenario, stays, scenario.until / 7, scenario.until), split_slices(scenario, stays)
