"""The defrag controller: clears racks for degraded jobs, and for the first job that fragmentation blocks."""

from collections.abc import Iterator

from msgspec import Struct

from rackward.controllers.defrag.arrangement import DefragPlan
from rackward.controllers.defrag.search import Search
from rackward.controllers.defrag.stop_rules import next_limit_ends
from rackward.events import decisions as d
from rackward.events.reasons import because
from rackward.placement.checkpoints import awaits_checkpoint
from rackward.placement.draft import Draft
from rackward.placement.fit import fits_hardware
from rackward.placement.outcome import Outcome
from rackward.placement.partners import awaits_partners
from rackward.placement.plans import advance_plans, propose_plan
from rackward.placement.queue_order import QueueOrder
from rackward.placement.repair.choice import reserve_repairs
from rackward.placement.room import pressing
from rackward.state.cluster import Changes, Cluster
from rackward.state.index.queue import need_of
from rackward.state.records import Job, Pool
from rackward.state.views import keeps_survivors

SEARCH_AGAIN_AFTER = 60.0
# Most plans are found at once, and a full fleet uses up every search's budget in vain. So after one such
# search, those for the pool's queue are brief for this long.
BRIEF_FOR = 900.0
MAX_OVERTAKEN = 2  # after this many, a search keeps the log waiting, so that a busy fleet still gets a plan


class _Attempt(Struct):
    search: Search
    seq: int
    at: float
    overtaken: int  # earlier searches whose result the log had outdated before they ended

    def is_current(self, cluster: Cluster, now: float) -> bool:
        job = cluster.jobs.get(self.search.job.id)
        if job is None or job.ref != self.search.job.ref or job.plans or _advised(cluster.pool_of(job), job):
            return False
        return not self.search.done or now < self.at + SEARCH_AGAIN_AFTER


class _Failure(Struct):
    at: float
    seq: int  # of the state that was searched
    full_at: float | None = None  # if a brief search gave up, when a full one is allowed

    def again_at(self, draft: Draft) -> float | None:
        """Only a change, or the end of a limit, can make a plan possible."""
        at = self.at if self.seq != draft.cluster.seq else next_limit_ends(draft.cluster, draft.pool, self.at)
        at = min((each for each in (at, self.full_at) if each is not None), default=None)
        return None if at is None else max(at, self.at + SEARCH_AGAIN_AFTER)


class Defrag:
    def __init__(self) -> None:
        # When a search last found no plan. Losing this in a restart costs one early search.
        self._failed: dict[str, _Failure] = {}
        # By pool. One is kept until its plan is in the log, so a conflict on writing it costs no new search.
        self._attempts: dict[str, _Attempt] = {}
        self._brief_until: dict[str, float] = {}  # by pool

    def decide(self, cluster: Cluster, changes: Changes, now: float) -> Outcome:
        self._attempts = {
            pool: each for pool, each in self._attempts.items() if each.is_current(cluster, now)
        }
        outcome = advance_plans(cluster, ("defrag",), now)
        if outcome.groups or not cluster.ready:
            return outcome
        self._failed = {job: last for job, last in self._failed.items() if now < last.at + SEARCH_AGAIN_AFTER}
        for pool in cluster.pools.values():
            waiting = cluster.broken or cluster.queues[pool.name].members
            # Under the breaker, a job may wait only because of verdicts that are wrong.
            allowed = pool.plans_repairs and pool.policy.defrag and not pool.breaker
            if allowed and waiting and changes.has_pool(pool.name):
                with Draft(cluster, pool) as draft:
                    self._plan_for_pool(draft, now, outcome)
        return outcome

    def _plan_for_pool(self, draft: Draft, now: float, outcome: Outcome) -> None:
        for job, firsts in _blocked_jobs(draft, now, outcome):
            plan = None
            if job.id not in self._failed:
                attempt, plan = self._search(draft, job, firsts, now)
                if not attempt.search.done:
                    outcome.work = attempt.search.work
                    return
                if plan is None or not plan.stops:
                    self._failed[job.id] = self._failure(draft.pool, attempt, now)
                    del self._attempts[draft.pool.name]
            if plan is None or not plan.stops:
                outcome.wake_at(self._failed[job.id].again_at(draft))
                continue
            stopped = [draft.cluster.jobs[name] for name in plan.stops]
            if not awaits_checkpoint(stopped, job.size, draft.policy.checkpoint_wait, now, outcome):
                outcome.add(*_propose(draft, job, plan, attempt.search, now))
            return

    def _failure(self, pool: Pool, attempt: _Attempt, now: float) -> _Failure:
        search = attempt.search
        if search.gave_up and search.brief:
            return _Failure(now, attempt.seq, self._brief_until[pool.name])
        if search.gave_up and not search.job.lost:
            self._brief_until[pool.name] = now + BRIEF_FOR
        return _Failure(now, attempt.seq)

    def _search(
        self, draft: Draft, job: Job, firsts: list[int], now: float
    ) -> tuple[_Attempt, DefragPlan | None]:
        overtaken, attempt = 0, self._attempts.get(draft.pool.name)
        if attempt is not None and attempt.search.job.id == job.id:
            if now >= attempt.at + SEARCH_AGAIN_AFTER:  # it has had too little time between other decisions
                attempt.search.finish()
            if not attempt.search.done or attempt.search.found is None:
                return attempt, None
            plan = attempt.search.plan(draft, job, firsts, now)
            if plan is not None or attempt.seq == draft.cluster.seq:
                return attempt, plan
            overtaken = attempt.overtaken + 1
        brief = not job.lost and now < self._brief_until.get(draft.pool.name, now)
        search = Search(draft, job, firsts, now, brief)
        attempt = _Attempt(search, draft.cluster.seq, now, overtaken)
        self._attempts[draft.pool.name] = attempt
        if overtaken < MAX_OVERTAKEN:
            return attempt, None
        search.finish()
        return attempt, search.plan(draft, job, firsts, now)


def _propose(draft: Draft, job: Job, plan: DefragPlan, search: Search, now: float) -> list[d.Decision]:
    cause = job.lost[min(job.lost)].ref if job.lost else job.ref
    why = because("defrag", racks=", ".join(plan.racks), job=job.name, cost=round(plan.cost / 60))
    lost = tuple(search.alternatives(plan))
    proposal = d.PlanStarted(
        "",
        "defrag",
        job.id,
        plan.moves,
        plan.stops,
        plan.requeues,
        cause=cause,
        reason=why,
        alternatives=lost,
    )
    return propose_plan(draft.cluster, proposal, now, ["defrag"])


def _advised(pool: Pool, job: Job) -> bool:
    """Advice is given once, and does not stand in for the plan when the pool comes to act."""
    return not pool.acts and "defrag" in job.advised


def _blocked_jobs(draft: Draft, now: float, outcome: Outcome) -> Iterator[tuple[Job, list[int]]]:
    """The jobs to plan for, each with the first ranks of its slices that need a rack."""
    cluster, pool = draft.cluster, draft.pool
    repairs = reserve_repairs(draft, now)
    if pool.acts and any(repair.step != "degrade" or repair.swaps for repair in repairs):
        return  # the hotswap controller goes first
    stuck: dict[str, list[int]] = {}
    for repair in repairs:
        job = repair.job
        declared = job.placement.degraded_at is not None or (not pool.acts and job.lost)
        bound = job.plans or _advised(pool, job) or keeps_survivors(cluster, job)
        if repair.step == "degrade" and declared and not bound:
            stuck.setdefault(job.id, []).append(job.start_of(repair.ranks[0]))
    for name, firsts in stuck.items():
        yield cluster.jobs[name], firsts
    blocked = _first_blocked(draft, now, placing=pool.acts)
    if blocked is None or _advised(pool, blocked):
        return
    wait = pool.policy.defrag_after
    if draft.rooms.free < (nodes := need_of(blocked).nodes):
        if not pool.policy.preempt:
            return
        wait = max(wait, pool.policy.hold_after)
    if outcome.due(blocked.queued_at + wait, now):
        yield blocked, [first for first in blocked.slice_starts if first < nodes]


def _first_blocked(draft: Draft, now: float, placing: bool) -> Job | None:
    """The first job that does not fit now, and would on the hardware that is healthy.

    With `placing`, None while the scheduler has yet to start a job ahead of it.
    """
    cluster = draft.cluster
    for (_, job), need in QueueOrder([cluster.queues[draft.pool.name]]):
        if need.partner and awaits_partners(cluster, cluster.jobs[job]):
            continue  # a plan starts one job
        if draft.fits(pressing(need, cluster.jobs[job], draft.policy, now)):
            if placing and not need.hosted:
                return None
        elif fits_hardware(cluster, draft.pool, need):
            return cluster.jobs[job]
    return None
