"""What a history from `sacct` says happened, in a simulation's measures, and how far `block` is from it."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from statistics import fmean

from msgspec import Struct

from rackward.analysis.measures.log_measures import Spread, spread
from rackward.events.groups import grouped
from rackward.events.jobs import JobSpec
from rackward.sim.candidates import slices_of
from rackward.sim.simulation import JobCounts, Result, Scenario
from rackward.state.fold.plans import HOUR

NEAR = 600.0  # a simulated start this close to the recorded one agrees with it


class Recorded(Struct, frozen=True):
    """The figures of a `Summary` that a history has. It knows no faults, checkpoints or racks."""

    policy: str
    jobs: JobCounts
    useful_node_hours: float
    seconds: float
    nodes_in_use: float
    wait_by_slice: dict[int, Spread]
    turnaround_node_hours: float


class Distance(Struct, frozen=True):
    """Of `block` from the history, over the jobs that it did not drop."""

    jobs: int
    turnaround: float  # -0.1 if block's is a tenth below the recorded one
    mean_wait: float
    recorded_mean_wait: float
    starts_near: float  # the share of jobs that start within `NEAR` of their recorded start
    recorded_peak_nodes: float
    fleet_nodes: int


class _Job(Struct, frozen=True):
    """A job as far as it had got at `Scenario.until`. Times count from the start of the history."""

    name: str
    nodes: float  # as a simulation counts it, so that turnarounds compare
    used: float  # the nodes that its GPUs add up to
    suspended: bool
    submitted: float
    runs: list[tuple[float, float]]  # from, to
    end: float
    finished: bool

    @property
    def wait(self) -> float:
        return (self.runs[0][0] if self.runs else self.end) - self.submitted

    @property
    def turnaround(self) -> float:
        return self.nodes * (self.end - self.submitted)


def recorded(scenario: Scenario) -> Recorded:
    jobs = list(_jobs(scenario))
    cuts = zip(scenario.submissions, slices_of(scenario), strict=True)
    slices = {item.spec.name: max(role.slice for role in roles) for item, roles in cuts}
    finished = sum(job.finished for job in jobs)
    waiting = sum(not job.runs for job in jobs)
    end = max(job.end for job in jobs)
    if scenario.until is not None and finished < len(scenario.submissions):
        end = scenario.until
    used = sum(job.used * (stop - start) for job in jobs for start, stop in job.runs)
    waits = {
        size: spread([job.wait for job in own if job.runs], [job.wait for job in own if not job.runs])
        for size, own in sorted(grouped((slices[job.name], job) for job in jobs).items())
    }
    return Recorded(
        policy="recorded",
        jobs=JobCounts(len(jobs), finished, 0, len(jobs) - finished - waiting, waiting),
        useful_node_hours=round(used / HOUR, 6),
        seconds=round(end, 6),
        nodes_in_use=round(used / end, 6),
        wait_by_slice=waits,
        turnaround_node_hours=round(sum(job.turnaround for job in jobs) / HOUR, 6),
    )


def distance(scenario: Scenario, block: Result) -> Distance | None:
    """None if `block` drops every job."""
    every = list(_jobs(scenario))
    jobs = [job for job in every if job.name not in block.dropped]
    if not (turnaround := sum(job.turnaround for job in jobs)):
        return None
    waits = [block.starts.get(job.name, block.summary.seconds) - job.submitted for job in jobs]
    near = [abs(wait - job.wait) <= NEAR for wait, job in zip(waits, jobs, strict=True)]
    runs = ((job.used, run) for job in every if not job.suspended for run in job.runs)
    steps = sorted(step for used, (start, stop) in runs for step in ((start, used), (stop, -used)))
    return Distance(
        jobs=len(jobs),
        turnaround=round(block.kept_turnaround * HOUR / turnaround - 1, 6),
        mean_wait=round(fmean(waits), 3),
        recorded_mean_wait=round(fmean(job.wait for job in jobs), 3),
        starts_near=round(fmean(near), 6),
        recorded_peak_nodes=round(max(accumulate(change for _, change in steps), default=0.0), 3),
        fleet_nodes=len(scenario.topology.nodes),
    )


def assumed(scenario: Scenario) -> Counter[str]:
    """By the codes of `assumptions`."""
    specs = [item.spec for item in scenario.submissions]
    return Counter(
        work_as_run=len(specs),
        gpus_not_known=sum(spec.nodes == 1 and spec.gpus is None for spec in specs),
        parts_of_several=sum(
            spec.nodes > 1 and _nodes(scenario, spec, scenario.past[spec.name].gpus) < spec.nodes
            for spec in specs
        ),
        time_limits=sum(spec.time_limit is not None for spec in specs),
        faults_added=len(scenario.faults),
        validation=int(scenario.settings.validation is not None),
    )


def _jobs(scenario: Scenario) -> Iterator[_Job]:
    until = float("inf") if scenario.until is None else scenario.until
    for item in scenario.submissions:
        at, past = item.at, scenario.past[item.spec.name]
        if at <= until:
            runs = [
                (at + start, min(at + start + ran, until)) for start, ran in past.runs if at + start <= until
            ]
            end = at + past.end
            spec = item.spec
            sizes = _nodes(scenario, spec, spec.gpus), _nodes(scenario, spec, past.gpus)
            yield _Job(spec.name, *sizes, past.suspended, at, runs, min(end, until), end <= until)


def _nodes(scenario: Scenario, spec: JobSpec, gpus: int | None) -> float:
    return min(gpus / scenario.settings.policy.gpus_per_node, spec.nodes) if gpus else spec.nodes
