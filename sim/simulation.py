"""Plays jobs and faults through the production controllers on a virtual clock, and measures the result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.emulated.fleet import SOURCE, Fleet
from rackward.adapters.emulated.host import Host
from rackward.adapters.emulated.memos import duration_of
from rackward.adapters.emulated.physics import Physics
from rackward.adapters.emulated.script import PLAYER, Script
from rackward.analysis.goodput.account import Goodput
from rackward.analysis.goodput.figures import Seconds, goodput_of
from rackward.analysis.measures.allocations import Stay
from rackward.analysis.measures.log_measures import Measures, Spread
from rackward.analysis.measures.stops import Stopped
from rackward.controllers.roster import Roster
from rackward.events.commit import Entry
from rackward.events.decisions import JobAdmitted, JobEnded, JobPlaced, JobRejected
from rackward.events.facts import JobSubmitted
from rackward.events.jobs import job_id, job_name
from rackward.events.roles import Roles
from rackward.events.settings import Settings
from rackward.files.faults import Fault
from rackward.files.jobs import Submission
from rackward.files.sacct import Past
from rackward.files.topology import Topology
from rackward.sim.naive import naive_roster
from rackward.sim.policies import BASELINES, under
from rackward.sim.replay import Replay, ReplayHost
from rackward.sim.world import World
from rackward.state.cluster import Changes, Cluster
from rackward.state.fold.plans import HOUR


@dataclass(frozen=True)
class Scenario:
    topology: Topology
    submissions: Sequence[Submission]
    faults: Sequence[Fault] = ()
    settings: Settings = field(default_factory=Settings)
    physics: Physics = field(default_factory=Physics)
    until: float | None = None
    # By job name: the ranks that must share a rack for full speed, where that is not the job's slice.
    needed_slices: Mapping[str, Roles] = field(default_factory=dict)
    faults_drawn_until: float | None = None  # a run that lasts longer has too few faults
    # Of a recorded log, in place of submissions and faults. `needed_slices` is then by job id.
    replay: Replay | None = None
    past: Mapping[str, Past] = field(default_factory=dict)  # by name, if the jobs come from a history


class JobCounts(Struct, frozen=True):
    submitted: int
    finished: int
    rejected: int
    running: int
    waiting: int


class Summary(Struct, frozen=True):
    """The JSON of `simulate`. docs/start/simulation.md defines each figure."""

    policy: str
    jobs: JobCounts
    occupancy: float
    useful_node_hours: float
    lost_node_hours: float
    swaps: int
    reclaims: int
    slice_moves: int
    defrag_moves: int
    seconds: float
    nodes_in_use: float
    wait_by_slice: dict[int, Spread]
    recovery: Spread
    fragmentation: float
    split_slices: int
    stops: int
    stop_node_hours: float
    turnaround_node_hours: float
    goodput: float | None  # None if no job has run
    node_hours_by_cause: Seconds  # the classes of `rackward goodput`
    hangs_found: int
    shrinks: int = 0
    growths: int = 0
    jobs_timed_out: int = 0  # their time limits ended them with work left. They are among the dropped.
    jobs_dropped: int = 0  # see `Result.dropped`. With any, the turnaround is only a lower bound.


class Result(Struct, frozen=True):
    summary: Summary
    allocations: list[Stay]
    finished: set[str]
    rejected: dict[str, str]  # by name, each job's reason
    stopped: list[Stopped]
    without_spares: list[str] = []  # the jobs that would not fit beside them
    starts: dict[str, float] = {}  # by name, when each job that Rackward placed first got its nodes
    stranded: set[str] = set()  # the jobs that wait for nodes that are never repaired
    dropped: set[str] = set()  # the jobs that will never finish: rejected, stranded, timed out or ended early
    kept_turnaround: float = 0.0  # in node-hours, of the other jobs


def simulate(
    scenario: Scenario,
    policy: str = "rackward",
    *,
    allocations: bool = False,
    on_entry: Callable[[Entry], None] | None = None,
    before_fold: Callable[[Cluster, Entry], None] | None = None,
) -> Result:
    measures, goodput = Measures(allocations, partial_jobs=False), Goodput(kept=0)
    finished, rejected = set[str](), dict[str, str]()
    bare: dict[str, None] = {}
    starts: dict[str, float] = {}
    completed = 0.0  # node-seconds of the jobs that have finished or timed out
    timed_out = 0
    cut_short: dict[str, float] = {}  # the turnaround of each job that did not get to finish
    stuck = False

    def apply(cluster: Cluster, entry: Entry) -> Changes:
        nonlocal completed, timed_out
        if on_entry is not None:
            on_entry(entry)
        if before_fold is not None:
            before_fold(cluster, entry)
        for event in entry.commit.events:
            if isinstance(event, JobRejected):
                rejected[job_name(event.job)] = event.reason.text
            elif isinstance(event, JobAdmitted) and event.no_spares and event.kind != "foreign":
                bare[job_name(event.job)] = None
            elif isinstance(event, JobPlaced):
                starts.setdefault(job_name(event.job), entry.at)
            elif isinstance(event, JobEnded) and event.outcome == "finished":
                job = cluster.jobs[event.job]
                # A scheduler reports a job that has reached its time limit as finished.
                work, done = duration_of(job.spec), fleet.jobs[job.id].cut_off_at
                completed += job.full_size * ((work or 0.0) if done is None else done)
                if done is None or work is None:
                    finished.add(job.name)
                else:
                    timed_out += 1
                    cut_short[job.name] = job.full_size * (entry.at - job.submitted_at)
            elif isinstance(event, JobEnded) and scenario.replay is None:
                job = cluster.jobs[event.job]
                cut_short[job.name] = job.full_size * (entry.at - job.submitted_at)
        changes = measures.apply(cluster, entry)
        goodput.after(cluster, entry)
        return changes

    settings, needed = under(policy, scenario.settings), scenario.needed_slices
    roster = naive_roster() if policy == "naive" else Roster()
    fleet = Fleet(scenario.topology.racks, scenario.topology.switches)
    fleet.physics = scenario.physics
    fleet.reports_stalls = fleet.resizes = policy not in BASELINES
    # Fences only bind a host that places jobs itself.
    if scenario.replay is None:
        script = Script(scenario.submissions, scenario.faults)
        fleet.needed_slices = {job_id(name, script.name): roles for name, roles in needed.items()}
        world = World(Host(fleet), settings, apply, fences=False, roster=roster)
        stuck = _play(world, script, scenario)
    else:
        host = ReplayHost(fleet, scenario.replay, scatter=policy == "naive")
        fleet.needed_slices = dict(needed)
        world = World(host, settings, apply, fences=scenario.replay.has_host_jobs, roster=roster)
        host.play(world, scenario.until or 0.0)
    cluster, end = world.cluster, world.now
    fleet.tell_all_steps(end)
    world.report(SOURCE, fleet.outbox)
    measures.finish(cluster, end)
    begun = (fleet.jobs.get(job.id) for job in cluster.jobs.values() if job.phase != "ended")
    useful = completed + sum(work.done_at(end) * cluster.jobs[work.id].full_size for work in begun if work)
    summary = summarise(policy, cluster, measures, end, useful, goodput.total(end).both)
    if scenario.replay is not None:
        summary = replace(summary, jobs=_without_partial(summary.jobs, scenario.replay))
    summary = replace(summary, jobs=replace(summary.jobs, finished=summary.jobs.finished - timed_out))
    stays = measures.allocations.rows(end)
    left = [job for job in cluster.jobs.values() if stuck and job.phase != "ended"]
    cut_short |= {job.name: job.full_size * (end - job.submitted_at) for job in left}
    dropped = {*rejected, *cut_short}
    return Result(
        replace(summary, jobs_timed_out=timed_out, jobs_dropped=len(dropped)),
        stays,
        finished,
        rejected,
        measures.stops.by_job(),
        list(bare),
        starts,
        stranded={job.name for job in left},
        dropped=dropped,
        kept_turnaround=round(max(measures.turnaround - sum(cut_short.values()), 0.0) / HOUR, 6),
    )


def _without_partial(jobs: JobCounts, replay: Replay) -> JobCounts:
    whole = sum(isinstance(fact, JobSubmitted) and not fact.spec.partial for _, fact in replay.steps)
    return replace(jobs, submitted=whole, finished=whole - jobs.rejected - jobs.running - jobs.waiting)


def _play(world: World, script: Script, scenario: Scenario) -> bool:
    """Returns whether it stopped because the jobs that are left can never progress."""
    played, until = 0, scenario.until
    last_submission = max((submission.at for submission in scenario.submissions), default=-1.0)
    while world.cluster.names or world.now < last_submission or (last_submission == 0 and not played):
        step = script.times[played] if played < len(script) else None
        at = min((at for at in (step, world.next_time()) if at is not None), default=None)
        if at is None or (step is None and _is_stuck(world)):
            world.now = world.now if until is None else until  # they wait for the rest of the run
            return True
        if until is not None and at > until:
            world.now = until
            return False
        world.move_to(max(at, world.now))
        while facts := script.due(played, world.now):
            played += len(facts)
            world.report(PLAYER, facts)
        world.settle()
    return False


def _is_stuck(world: World) -> bool:
    """Whether the jobs that are left wait for nodes that will never come back."""
    cluster = world.cluster
    waiting = sum(len(queue.members) for queue in cluster.queues.values())
    if waiting < len(cluster.names) or cluster.incidents:
        return False
    return not any(cluster.nodes[name].quarantined for name in cluster.signalled)


def summarise(
    policy: str, cluster: Cluster, measures: Measures, end: float, useful: float, causes: Seconds
) -> Summary:
    """Of finished `measures`, over `end` seconds in which `useful` node-seconds of progress were kept."""
    totals = cluster.ledger.totals
    live = [job for job in cluster.jobs.values() if job.phase != "ended" and measures.counts(job)]
    running = sum(
        job.phase == "placed" or (not job.spec.managed and bool(job.observed.nodes)) for job in live
    )

    def hours(node_seconds: float) -> float:
        return round(max(node_seconds, 0.0) / HOUR, 6)

    def share(part: float, whole: float) -> float:
        return round(part / whole, 6) if whole else 0.0

    submitted, finished, rejected = (totals.get(key, 0) for key in ("submitted", "finished", "rejected"))
    return Summary(
        policy=policy,
        jobs=JobCounts(submitted, finished, rejected, running, len(live) - running),
        occupancy=share(measures.allocated, measures.healthy),
        useful_node_hours=hours(useful),
        lost_node_hours=hours(measures.allocated - useful),
        swaps=totals.get("swaps", 0),
        reclaims=totals.get("reclaims", 0),
        slice_moves=totals.get("slice_moves", 0),
        defrag_moves=totals.get("defrag_moves", 0),
        seconds=round(end, 6),
        nodes_in_use=share(measures.allocated, end),
        wait_by_slice=measures.waits,
        recovery=measures.recovery,
        fragmentation=share(measures.stranded, measures.healthy),
        split_slices=measures.splits,
        stops=measures.stops.count,
        stop_node_hours=hours(measures.stops.node_seconds),
        turnaround_node_hours=hours(measures.turnaround),
        goodput=None if (kept := goodput_of(causes)) is None else round(kept, 6),
        node_hours_by_cause={cause: round(hours(seconds), 3) for cause, seconds in causes.items()},
        hangs_found=totals.get("hangs", 0),
        shrinks=totals.get("shrinks", 0),
        growths=totals.get("growths", 0),
    )
