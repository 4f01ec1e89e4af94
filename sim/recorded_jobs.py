"""The jobs of a recorded log: what each asked for, and how much work it turned out to be."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median

from msgspec.structs import replace

from rackward.adapters.emulated.memos import duration_of, overruns, saves_on_stop, with_duration
from rackward.adapters.emulated.physics import Physics
from rackward.adapters.emulated.workload import Workload
from rackward.events.facts import JobChanged, JobSubmitted
from rackward.events.jobs import MAX_NAME_LENGTH, JobSpec, Terms, job_id
from rackward.events.roles import Roles, is_split, one_role
from rackward.placement.stop_limits import limit_ends
from rackward.sim.replay import Replay
from rackward.sim.simulation import JobCounts
from rackward.state.cluster import Cluster
from rackward.state.records import Job

_LEAST_WORK = 1e-3
_LIMIT_SLACK = 1.0


@dataclass(slots=True)
class _Track:
    spec: JobSpec  # as submitted, so that other rules can judge it afresh
    submitted: float
    work: Workload  # the simulator's own model of progress, driven by what was seen
    terms: Terms
    share: float = 1.0  # of a node
    ready: float | None = None  # from when it lacked nothing but nodes
    started: float | None = None
    first_nodes: tuple[str, ...] = ()
    running_on: tuple[str | None, ...] = ()
    broken_at: float | None = None  # since when it has been on a failed node
    furthest: float = 0.0
    foreign: bool = False
    launcher: bool = False
    outcome: str = ""
    ended: float = 0.0
    limit_at: float | None = None  # when the time limit of its latest run ends


@dataclass
class Demand:
    """The jobs as they are to be played, and what the record's side has to count to match."""

    replay: Replay = field(default_factory=Replay)
    needed_slices: dict[str, Roles] = field(default_factory=dict)
    counts: JobCounts = field(default_factory=lambda: JobCounts(0, 0, 0, 0, 0))
    useful: float = 0.0
    turnaround_left_out: float = 0.0


class RecordedJobs:
    """Times are seconds from the start of the log."""

    def __init__(self, physics: Physics, assumed: Counter[str]) -> None:
        self._physics, self._assumed = physics, assumed
        self._tracks: dict[str, _Track] = {}
        self._early: set[str] = set()
        # Nothing says how much of its nodes a partial job takes. So each node's use counts, not theirs.
        self._partial: dict[str, set[str]] = {}
        self._sharers: Counter[str] = Counter()
        self._shared_since: dict[str, tuple[float, str]] = {}
        self._stretches: list[tuple[float, float | None, str, str]] = []

    def follow(self, cluster: Cluster, job: Job, now: float, early: bool) -> None:
        """`early` is while the host makes its first report."""
        if job.spec.partial:
            self._follow_partial(cluster, job, now)
            return
        track = self._tracks.get(job.id)
        if track is None:
            work = Workload(job.id, job.spec, job.roles, job.pool, "held")
            track = self._tracks[job.id] = _Track(job.as_submitted or job.spec, now, work, job.terms)
        if track.outcome:
            return
        track.foreign, track.share = not job.spec.managed, job.share
        track.launcher |= bool(job.terms.launcher or job.spec.external)
        if track.started is None:
            self._follow_wait(track, job, now, early)
        elif job.observed.nodes:
            track.terms = replace(track.terms, stoppable=job.terms.stoppable, repair=job.terms.repair)
        self._follow_run(cluster, track, job, now)
        if job.observed.nodes and (ends := limit_ends(job, cluster.time)) is not None:
            track.limit_at = now + ends - cluster.time
        if job.outcome:
            track.outcome, track.ended = job.outcome, now
            _halt(track, now, saves=True)

    def hung(self, job: str, since: float) -> bool:
        """It made no step from `since` on, and then restarted. Returns whether that is to be played."""
        track = self._tracks.get(job)
        if track is None or track.foreign or track.outcome or not track.running_on:
            return False
        _halt(track, since, saves=False)
        track.running_on = ()
        return True

    def leave_out(self, job: str) -> None:
        """It was rejected for its name, which in a replay is its own."""
        if job in self._tracks:
            self._tracks[job].outcome = "cancelled"

    def _follow_wait(self, track: _Track, job: Job, now: float, early: bool) -> None:
        if job.observed.nodes:
            track.started = now
            track.ready = now if track.ready is None else track.ready
            if not job.spec.placed_by_rackward and None not in job.observed.nodes:
                track.first_nodes = tuple(filter(None, job.observed.nodes))
                if early:
                    self._early.add(job.id)
        elif job.phase == "placed" or job.wants_nodes or job.terms.blocked_by == "resources":
            track.ready = now if track.ready is None else track.ready
        elif job.terms.blocked_by:
            track.ready = None
        if job.phase != "placed":  # after that, the host may show Rackward's own choice as a constraint
            track.terms = job.terms

    def _follow_run(self, cluster: Cluster, track: _Track, job: Job, now: float) -> None:
        whole = all(name and cluster.nodes[name].health != "failed" for name in job.observed.nodes)
        if track.broken_at is not None and job.observed.outcome == "finished":
            track.furthest += now - track.broken_at  # so the node was still good for this job
        if whole:
            track.broken_at = None
        elif track.running_on and not track.foreign:
            track.broken_at = now
        nodes = job.observed.nodes if track.foreign or (whole and job.stop is None) else ()
        if nodes == track.running_on:
            return
        _halt(track, now, saves=track.foreign or (whole and job.stop is not None and saves_on_stop(job.spec)))
        work, track.running_on = track.work, nodes
        if nodes:
            racks = [cluster.nodes[name].rack for name in nodes if name]
            split = not track.foreign and is_split(job.roles, racks)
            restart = cluster.pool_of(job).policy.restart_time if work.has_run and not track.foreign else 0.0
            work.rate = work.share_on(len(nodes)) / (1 + self._physics.split_penalty * split)
            work.since, work.has_run = now + restart, True

    def _follow_partial(self, cluster: Cluster, job: Job, now: float) -> None:
        was, nodes = self._partial.get(job.id, set()), set(filter(None, job.observed.nodes))
        self._partial[job.id] = nodes
        for name in sorted(nodes - was):
            self._sharers[name] += 1
            self._shared_since.setdefault(name, (now, cluster.pool_at(cluster.nodes[name]).name))
        for name in sorted(was - nodes):
            self._sharers[name] -= 1
            if not self._sharers[name]:
                since, pool = self._shared_since.pop(name)
                self._stretches.append((since, now, name, pool))

    def demand(self, end: float) -> Demand:
        demand, states, names = Demand(), Counter[str](), Counter[str]()
        known = [track.furthest for track in self._tracks.values() if track.outcome and track.furthest]
        typical = median(known) if known else end
        for job, track in self._tracks.items():
            if track.outcome not in ("", "rejected") and track.started is None:
                self._assumed["never_ran"] += 1
                waited = max(track.ended - track.submitted, 0.0)
                demand.turnaround_left_out += track.spec.nodes * track.share * waited
                continue
            if track.outcome:
                states["rejected" if track.outcome == "rejected" else "finished"] += 1
            else:
                states["running" if track.running_on or track.broken_at is not None else "waiting"] += 1
            spec = self._spec(track, end, typical)
            done = duration_of(spec) if track.outcome else track.work.done_at(end)
            demand.useful += spec.nodes * track.share * (done or 0.0) if track.started is not None else 0.0
            names[spec.name] += 1
            if names[spec.name] > 1:  # here it may overlap its namesake, which would get it rejected
                spec = replace(spec, name=job_id(spec.name[: MAX_NAME_LENGTH - 20], str(names[spec.name])))
            self._submit(demand, job, track, spec)
        self._add_shared_nodes(demand, end)
        demand.replay.already_running = self._early & demand.replay.first_nodes.keys()
        self._assumed["running_at_start"] += len(demand.replay.already_running)
        each = (states[state] for state in ("finished", "rejected", "running", "waiting"))
        demand.counts = JobCounts(states.total(), *each)
        return demand

    def _spec(self, track: _Track, end: float, typical: float) -> JobSpec:
        size = track.spec.asked if track.spec.min_nodes else len(track.first_nodes) or track.spec.nodes
        spec = replace(track.spec.resized(size), external=False)
        cut_short = track.outcome in ("cancelled", "failed") or _timed_out(track)
        self._assumed["cut_short"] += cut_short
        if duration_of(spec) is not None and not cut_short and not (track.foreign and track.outcome):
            self._assumed["work_stated"] += 1
            return spec
        limit = spec.time_limit
        if track.started is None:
            self._assumed["never_started"] += 1
            return with_duration(spec, max(min(typical, limit or typical), _LEAST_WORK))
        if track.outcome:
            self._assumed["work_inferred"] += not track.foreign
            work = track.furthest
        else:
            self._assumed["running_at_end"] += 1
            work = end - track.started + typical
            work = max(min(work, limit or work), track.furthest, track.work.done_at(end))
        # It has been seen to do this much, so its limit must not end it sooner.
        limit = None if limit is None or limit < work else limit
        return with_duration(replace(spec, time_limit=limit), max(round(work, 6), _LEAST_WORK))

    def _submit(self, demand: Demand, job: str, track: _Track, spec: JobSpec) -> None:
        was, assumed = track.terms, self._assumed
        terms = Terms(
            racks=was.racks,
            excluded=was.excluded,
            roles=was.roles,
            stoppable=was.stoppable,
            repair=was.repair,
        )
        ready = track.submitted if job in self._early else track.ready
        held = ready is None or ready > track.submitted
        first = replace(terms, blocked_by=was.blocked_by if ready is None else "") if held else terms
        if held and first.blocked_by in ("", "resources"):
            first = replace(first, blocked_by="host")
        demand.replay.steps.append((track.submitted, JobSubmitted(job, spec, first)))
        if held and ready is not None:
            demand.replay.steps.append((ready, JobChanged(job, 1, terms)))
        if track.first_nodes and track.started is not None:
            demand.replay.first_nodes[job], demand.replay.first_starts[job] = track.first_nodes, track.started
        if track.foreign:
            demand.needed_slices[job] = one_role(spec.nodes, 1)
        assumed["held_by_host"] += held
        assumed["foreign"] += track.foreign
        assumed["hosted"] += not spec.placed_by_rackward and not track.foreign
        assumed["constrained"] += terms != Terms()
        assumed["launched"] += track.launcher

    def _add_shared_nodes(self, demand: Demand, end: float) -> None:
        self._assumed["partial"] += len(self._partial)
        still = [(since, None, name, pool) for name, (since, pool) in self._shared_since.items()]
        for number, (since, until, node, pool) in enumerate([*self._stretches, *still]):
            job, length = job_id("partial", f"use{number}"), None if until is None else until - since
            if length != 0:
                spec = JobSpec(name=job, nodes=1, kind="foreign", partial=True, pool=pool)
                spec = spec if length is None else with_duration(spec, length)
                demand.replay.steps.append((since, JobSubmitted(job, spec)))
                demand.replay.first_nodes[job], demand.replay.first_starts[job] = (node,), since
                demand.useful += end - since if length is None else length


def _timed_out(track: _Track) -> bool:
    """Its time limit ended it before it had done the work that it stated."""
    work = duration_of(track.spec)
    if track.outcome != "finished" or track.limit_at is None or work is None or overruns(track.spec):
        return False
    return track.ended >= track.limit_at - _LIMIT_SLACK and track.furthest < work - _LIMIT_SLACK


def _halt(track: _Track, now: float, saves: bool) -> None:
    work = track.work
    work.stall(now)
    track.furthest = max(track.furthest, work.done)
    work.done = work.saved = work.done if saves else work.saved
