"""One emulated job: where it is, and how far it has got."""

from typing import Literal

from msgspec import Struct

from rackward.adapters.base.protocol import JobIntent
from rackward.adapters.emulated.memos import checkpoint_interval_of, duration_of, overruns
from rackward.adapters.emulated.physics import Showing
from rackward.events.facts import AllocationSeen, Fact, JobExited, JobStalled, JobStopped
from rackward.events.jobs import JobSpec, Terms
from rackward.events.roles import Roles, one_role


class Hang(Struct):
    node: str
    since: float
    until: float  # when it passes by itself
    shows: Showing | None = None  # None: as is assumed of all hangs
    reports: list[tuple[float, JobStalled]] = []  # those still to come


class Workload(Struct, eq=False):
    id: str
    spec: JobSpec
    roles: Roles
    pool: str
    # pending: the host may place it. held: only an intent starts it.
    state: Literal["pending", "held", "on_nodes", "exited"]
    terms: Terms = Terms()
    terms_revision: int = 0
    nodes: tuple[str | None, ...] = ()
    outcome: Literal["finished", "failed", "cancelled"] = "finished"
    generation: int = 0
    revision: int = 0
    own_start: int = 0  # the revision at which the host last started it by itself
    intent: JobIntent | None = None  # accepted, and not yet carried out
    act_at: float = 0.0
    saving: bool = False
    # Progress is `done` at the time `since`, and grows at `rate`. With no `since` the job is stalled.
    done: float = 0.0
    saved: float = 0.0
    since: float | None = None
    rate: float = 1.0
    has_run: bool = False
    run_began: float = 0.0  # its time limit counts from here
    cut_off_at: float | None = None  # the work that it had done when its time limit ended it
    stalled_at: float = 0.0
    lost_on: frozenset[str] = frozenset()  # nodes whose ranks have died, frozen or joined since it last ran
    hang: Hang | None = None
    told_step: int | None = None  # the last that was reported since it last began to make steps
    watch_at: float | None = None  # when there is next something to say of its steps or its hang
    # For fault injection.
    ignores_stop: bool = False
    crashes_with_peer: bool = False

    def __post_init__(self) -> None:
        """Its spec and roles are those of its full size, which its work is measured at."""
        if full := self.spec.full_nodes:
            self.spec, self.roles = self.spec.resized(full), one_role(full, self.roles[0].slice)

    def share_on(self, nodes: int) -> float:
        """Of its full speed. Only a job with a least size divides the same work among fewer nodes."""
        return min(nodes / self.spec.nodes, 1.0) if self.spec.min_nodes else 1.0

    @property
    def finish_at(self) -> float | None:
        """When it has done its work, or else used up its time limit."""
        done_at, limit = self.complete_at, self.spec.time_limit
        if self.since is None or limit is None or overruns(self.spec):
            return done_at
        cut_at = round(self.run_began + limit, 6)
        return cut_at if done_at is None else min(done_at, cut_at)

    @property
    def complete_at(self) -> float | None:
        if self.since is None or (duration := duration_of(self.spec)) is None:
            return None
        return round(self.since + max(duration - self.done, 0.0) / self.rate, 6)

    def done_at(self, now: float) -> float:
        return self.done + (max(now - self.since, 0.0) * self.rate if self.since is not None else 0.0)

    def saved_at(self, now: float) -> float:
        interval = checkpoint_interval_of(self.spec)
        return max(self.saved, (self.done_at(now) + 1e-6) // interval * interval) if interval else self.saved

    def stall(self, now: float) -> None:
        if self.since is not None:
            self.done, self.saved, self.since = self.done_at(now), self.saved_at(now), None
            self.stalled_at = now

    def report(self, now: float) -> Fact:
        warm_up = max(self.since - now, 0.0) if self.since is not None else 0.0
        figures = {"done": round(self.done_at(now), 6), "saved": self.saved, "warm_up": round(warm_up, 6)}
        progress = {name: seconds for name, seconds in figures.items() if seconds}  # to go on after a restart
        if self.state == "on_nodes":
            return AllocationSeen(self.id, self.generation, self.revision, self.nodes, progress)
        if self.state == "exited":
            kept = progress if self.outcome == "failed" else None
            return JobExited(self.id, self.generation, self.revision, self.outcome, kept)
        return JobStopped(self.id, self.generation, self.revision, progress if self.has_run else None)
