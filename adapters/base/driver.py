"""What to ask of the backend next, with retries and back-off. It has no I/O, so the simulator uses it too."""

from collections.abc import Iterator

from msgspec import Struct, field

from rackward.adapters.base.intents import intent_of
from rackward.adapters.base.protocol import JobIntent
from rackward.adapters.base.waiting import FIRST_RETRY, Backoff
from rackward.events.facts import ActionRefused, BackendReleased, BackendResumed, Fact
from rackward.state.cluster import Changes, Cluster
from rackward.state.fences import RackFence, next_fence
from rackward.state.validity import is_overtaken, void_plans

RENEWALS = 3  # of a fence, within `fail_open_after`


class Release(Struct, frozen=True):
    pool: str
    return_nodes: bool = False


class Resume(Struct, frozen=True):
    pool: str


Work = JobIntent | RackFence | Release | Resume


class _Attempt(Struct):
    work: Work
    backoff: Backoff = field(default_factory=Backoff)
    again_at: float | None = None  # None while the call is under way


def _key(work: Work) -> tuple[str, str]:
    if isinstance(work, JobIntent):
        return ("job", work.job)
    return ("rack", work.rack) if isinstance(work, RackFence) else ("pool", work.pool)


class Driver:
    """It keeps nothing that matters: after a restart every fence and open intent is sent again."""

    def __init__(self, fences: bool = True) -> None:
        self._fences = fences
        self._attempts: dict[tuple[str, str], _Attempt] = {}
        self._applied: dict[str, RackFence] = {}
        self._wanted: dict[str, RackFence] = {}  # where that differs from what is applied
        self._stale: set[str] | None = None  # racks to look at again; None for all
        self._jobs: set[str] = set()
        self._renew_at: float | None = None
        self.wake: float | None = None

    def notice(self, changes: Changes) -> None:
        if changes.everything:
            self._stale = None
        elif self._stale is not None and self._fences:
            self._stale |= changes.racks
            self._jobs |= changes.jobs

    def next_work(self, cluster: Cluster, now: float, blind: bool = False) -> list[Work]:
        """The calls to make now. Each must be answered with `succeeded` or `refused`.

        While the state may be `blind` to what the backend has done, only a release goes out.
        """
        if self._fences:
            self._plan_fences(cluster, now)
        self.wake = self._renew_at
        # Dicts that once held every rack would take as long to go through as they did then.
        self._wanted, self._attempts = self._wanted or {}, self._attempts or {}
        wanted = {_key(work): work for work in self._outstanding(cluster, now, blind)}
        for key in [
            key for key, tried in self._attempts.items() if key not in wanted and tried.again_at is not None
        ]:
            del self._attempts[key]
        ready = []
        for key, work in wanted.items():
            attempt = self._attempts.get(key)
            if attempt is None or (attempt.again_at is not None and _is_other(attempt.work, work)):
                attempt = self._attempts[key] = _Attempt(work, again_at=now)
            if attempt.again_at is None or (isinstance(work, JobIntent) and self._unfenced(cluster, work)):
                continue
            if now >= attempt.again_at:
                attempt.work, attempt.again_at = work, None
                ready.append(work)
            elif self.wake is None or attempt.again_at < self.wake:
                self.wake = attempt.again_at
        return ready

    def succeeded(self, work: Work, now: float) -> list[Fact]:
        """An intent is sent again, ever more slowly, until a report confirms it."""
        self._back_off(work, now)
        if isinstance(work, RackFence):
            del self._attempts[_key(work)]
            self._applied[work.rack] = work
            if self._wanted.get(work.rack) == work:
                del self._wanted[work.rack]
            elif self._stale is not None:
                self._stale.add(work.rack)
            if not work.empty and work.lapse_after:
                renew_at = now + max(work.lapse_after / RENEWALS, FIRST_RETRY)
                self._renew_at = min(self._renew_at or renew_at, renew_at)
            return [ActionRefused("", rack=work.rack)]
        if isinstance(work, JobIntent):
            return []
        return [BackendReleased(work.pool) if isinstance(work, Release) else BackendResumed(work.pool)]

    def refused(
        self, cluster: Cluster, work: Work, why: str, now: float, nodes: tuple[str, ...] = ()
    ) -> list[Fact]:
        self._back_off(work, now)
        if isinstance(work, JobIntent):
            return [ActionRefused(why, work.job, work.generation, nodes=nodes)]
        if isinstance(work, RackFence):
            self._applied.pop(work.rack, None)  # a call that failed may have done part of it
            if self._stale is not None:
                self._stale.add(work.rack)
            jobs = [cluster.jobs[job] for job in dict.fromkeys(work.held.values()) if job in cluster.jobs]
            held_up = [ActionRefused(why, job.id, job.intent.generation) for job in jobs if job.spec.hosted]
            return [ActionRefused(why, rack=work.rack), *held_up]
        return []

    def _back_off(self, work: Work, now: float) -> None:
        attempt = self._attempts[_key(work)]
        attempt.again_at = now + attempt.backoff.pause()
        if isinstance(work, JobIntent) and work.want == "stop" and now < work.due:
            attempt.again_at = min(attempt.again_at, work.due)

    def _outstanding(self, cluster: Cluster, now: float, blind: bool) -> Iterator[Work]:
        for pool in cluster.pools.values():
            # A call that is under way could undo the release, so that waits for it.
            calling = (a.work.pool == pool.name and a.again_at is None for a in self._attempts.values())
            if pool.release in ("asked", "lifting") and (
                ("pool", pool.name) in self._attempts or not any(calling)
            ):
                yield Release(pool.name, pool.return_nodes) if pool.release == "asked" else Resume(pool.name)
        if blind or cluster.ledger.source is None:
            return
        yield from self._wanted.values()
        void = void_plans(cluster, now)
        for job in cluster.in_order(cluster.unsettled):
            if cluster.pool_of(job).writes and not is_overtaken(cluster, job, void):
                yield intent_of(cluster, job)

    def _unfenced(self, cluster: Cluster, intent: JobIntent) -> bool:
        """A hosted job is left alone until its nodes are fenced, or waiting rivals would take them."""
        if not intent.spec.hosted or intent.want == "end":
            return False
        for name in filter(None, intent.nodes):
            rack = cluster.nodes[name].rack
            wanted, applied = self._wanted.get(rack), self._applied.get(rack)
            owner = wanted.held.get(name) if wanted else None
            holder = owner or (applied.held.get(name) if applied else None)
            if intent.want == "run" and holder not in (None, intent.job) and cluster.jobs[intent.job].gpus:
                return True  # jobs that share a node take turns at its fence
            if owner and (applied is None or applied.held.get(name) != owner):
                return True
        return False

    def _plan_fences(self, cluster: Cluster, now: float) -> None:
        racks = {*cluster.racks, *self._applied, *self._wanted} if self._stale is None else self._stale
        for job in (cluster.jobs[job] for job in self._jobs if job in cluster.jobs):
            racks.update(filter(None, cluster.racks_of(job, range(len(job.nodes)))))
        renewing = set()
        if self._renew_at is not None and now >= self._renew_at:
            renewing = {rack for rack, fence in self._applied.items() if not fence.empty}
            self._renew_at = None
        self._stale, self._jobs = set(), set()
        for rack in sorted(racks | renewing):
            fence = next_fence(cluster, rack, self._applied.get(rack), self._wanted.get(rack))
            if fence is None:
                self._applied.pop(rack, None)
                self._wanted.pop(rack, None)
            elif rack in renewing or rack in self._wanted or fence != self._applied.get(rack):
                self._wanted[rack] = fence


def _is_other(tried: Work, wanted: Work) -> bool:
    """Whether `wanted` is a new thing to ask, which need not wait out the back-off of `tried`."""
    if isinstance(tried, JobIntent) and isinstance(wanted, JobIntent):
        return tried.generation != wanted.generation
    return tried != wanted
