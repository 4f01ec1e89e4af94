"""Which inputs a part runs on: the reference files where they are at hand, then seeded draws."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import draws
from benchmarks.draws import DAY
from rackward.files.faults import read_faults
from rackward.files.jobs import read_jobs
from rackward.files.topology import emulated_topology
from rackward.sim.simulation import Scenario

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@dataclass(frozen=True)
class Options:
    data: Path = DATA
    draws: int = 0
    length: float = 1.0  # the share of each scenario to run


@dataclass(frozen=True)
class Recipe:
    racks: int
    until: float | None
    draw: Callable[[int], Scenario]


RECIPES = {
    "backlog-128": Recipe(128, 30 * DAY, draws.backlog),
    "week-5000": Recipe(278, 7 * DAY, draws.week),
    "churn-32": Recipe(32, None, draws.churn),
}


def scenarios(name: str, options: Options) -> Iterator[tuple[str, Scenario]]:
    """Each with its label for the table. Without the files there is at least one draw."""
    recipe, folder = RECIPES[name], options.data / "scenarios" / name
    if folder.is_dir():
        yield f"{name}, files", _shortened(_read(recipe, folder), options.length)
    for seed in range(1, max(options.draws, 0 if folder.is_dir() else 1) + 1):
        yield f"{name}, draw {seed}", _shortened(recipe.draw(seed), options.length)


def _read(recipe: Recipe, folder: Path) -> Scenario:
    fleet, jobs = emulated_topology(recipe.racks), read_jobs(folder / "jobs.csv")
    faults = read_faults(folder / "faults.csv", fleet.nodes, jobs.origin, [])
    return Scenario(fleet, jobs.submissions, faults, until=recipe.until)


def _shortened(scenario: Scenario, length: float) -> Scenario:
    end = length * (scenario.until or scenario.submissions[-1].at)
    jobs = [job for job in scenario.submissions if job.at <= end]
    return replace(scenario, submissions=jobs, until=scenario.until and end)
