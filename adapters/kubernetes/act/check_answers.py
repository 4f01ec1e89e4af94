"""Answers Kueue for each Workload that has Rackward's AdmissionCheck, by where its gangs stand."""

import asyncio
from collections.abc import Sequence
from typing import Literal, NamedTuple

import structlog

from rackward.adapters.base.protocol import Notice, Runtime
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import check_states as writes
from rackward.adapters.kubernetes.act.pins import closed_nodes
from rackward.adapters.kubernetes.act.tell.wording import racks_named
from rackward.adapters.kubernetes.act.writes import for_each
from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.api.informer import Key
from rackward.adapters.kubernetes.observe.admission_check import (
    claim_on,
    has_topology,
    is_cut_down,
    is_reserved,
    may_run,
)
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.changes import Changed
from rackward.adapters.kubernetes.observe.extras import QUOTAS
from rackward.adapters.kubernetes.observe.feed import ChangeFeed
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, opts_in
from rackward.adapters.kubernetes.observe.kueue import Quota, awaits_admission
from rackward.adapters.kubernetes.observe.pod_fit import uses_gpus
from rackward.adapters.kubernetes.observe.reports import Reporter
from rackward.adapters.kubernetes.observe.tables import Links
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.observe.workloads.kinds import kind_of
from rackward.events.jobs import job_name
from rackward.state.records import Job

# Of a Workload's gangs, the one that comes first here decides.
Stage = Literal["rejected", "unseen", "waiting", "coming", "placed", "foreign"]
_STAGES: tuple[Stage, ...] = ("rejected", "unseen", "waiting", "coming", "placed", "foreign")

_LOOK_EVERY = 0.5
_PAUSE_AFTER_ERROR = 2.0
_TO_DECIDE = 2.0  # a gang that fits has its nodes by then
_TO_EXPLAIN = 10.0  # or it is told no more than that there is no room
_TO_SEE = 10.0  # the watch of a job may lag behind that of its Workload
_LONGEST = 60.0  # for nodes that are being cleared to come, or for quota to come to nodes

logger = structlog.get_logger()


class Standing(NamedTuple):
    stage: Stage
    why: str = ""


class CheckAnswers:
    def __init__(self, cache: ClusterCache, reporter: Reporter, runtime: Runtime) -> None:
        self._cache, self._reporter, self._runtime = cache, reporter, runtime
        self._gangs = Links[Key, str]()  # of each Workload
        self._reasons: dict[str, str] = {}  # why a gang waits, as its owner was last told
        self._since: dict[
            Key, tuple[object, float]
        ] = {}  # how each Workload that waits stands, and since when
        self._looked_at = 0.0

    def hear(self, notice: Notice) -> None:
        known = self._runtime.cluster.jobs.get(notice.job) if self._cache.options.admission_check else None
        if notice.topic in ("waiting", "stuck") and known is not None and known.wants_nodes:
            self._reasons[known.name] = notice.text
        else:
            self._reasons.pop(job_name(notice.job), None)

    async def run(self) -> None:
        with ChangeFeed(self._cache, self._runtime) as feed:
            while True:
                observed, changed = await feed.next(_LOOK_EVERY)
                try:
                    await self.look(observed, changed)
                except ApiError as error:
                    logger.warning("could not answer for Rackward's AdmissionCheck", why=str(error))
                    await asyncio.sleep(_PAUSE_AFTER_ERROR)

    async def look(self, observed: KubeView, changed: Changed) -> None:
        """At the Workloads that have changed, and now and then at those that wait."""
        cluster, now = self._runtime.cluster, self._runtime.now()
        if not observed.checks.own or cluster.ledger.settings is None:
            return  # all count as changed when that does
        due = set(observed.objects(QUOTAS[-1]) if changed.everything else changed.quotas)
        for name in changed.gangs:
            quota = observed.quotas.of(gang) if (gang := observed.gangs.get(name)) else None
            keys = {(quota.metadata.namespace, quota.metadata.name)} if quota else set()
            self._gangs.link(name, keys)
            due |= keys
            if gang is None:
                self._reasons.pop(name, None)
        if now >= self._looked_at + _LOOK_EVERY:
            self._looked_at = now
            due |= self._since.keys()
        try:
            await for_each(due, lambda key: self._attend(observed, key, now))
        finally:
            for check in observed.checks.own.values():
                if not check.is_active:
                    await writes.activate(self._cache, check, now)

    async def _attend(self, observed: KubeView, key: Key, now: float) -> None:
        before, quota = self._since.pop(key, None), observed.objects(QUOTAS[-1]).get(key)
        if quota is None:
            return
        if (place := writes.barring_condition(quota)) is not None:
            self._since[key] = (None, now)  # in case the write fails
            await writes.allow_return(self._cache, quota, place)
            return
        claim, reserved = claim_on(quota), is_reserved(quota)
        said = {each.state for each in observed.checks.states_of(quota).values()}
        is_open = claim is not None or (reserved and bool(said - {"Ready"}))
        names = self._gangs.of(key)
        if not is_open and (not (reserved and said) or any(observed.gangs[name].started for name in names)):
            return
        gangs = self._reporter.jobs(observed, names)
        standing = self._standing(observed, quota, gangs)
        if is_open or standing.stage == "waiting":
            how = (standing.stage, reserved, said)
            since = before[1] if before and before[0] == how else now
            self._since[key] = (how, since)
            await self._answer(observed, quota, list(gangs.values()), standing, now - since)

    async def _answer(
        self, observed: KubeView, quota: Quota, gangs: list[Gang], standing: Standing, waited: float
    ) -> None:
        cache, now, (stage, why) = self._cache, self._runtime.now(), standing
        states, claim, reserved = observed.checks.states_of(quota), claim_on(quota), is_reserved(quota)
        said = {each.state for each in states.values()}
        asks, is_admitted = reserved and "Pending" in said, reserved and said == {"Ready"}
        patience = min([_LONGEST, *(p.policy.start_timeout for p in self._runtime.cluster.pools.values())])
        if stage == "unseen" and waited >= _TO_SEE:
            stage, why = "foreign", "Rackward finds no gang in it"
        elif asks and quota.holds("Admitted"):
            stage, why = "foreign", "It was admitted before its queue had this check"
        if writes.awaits_eviction(quota, states):
            await writes.evict(cache, quota, states, now)
        elif claim and (not may_run(quota) or (reserved and not states)):
            await self._drop_claim(quota)
        elif stage in ("placed", "foreign"):
            passing = await writes.let_pass(cache, quota, observed.checks, why, now)
            # If no quota comes, it gives up its nodes with the claim, and asks again only when it has quota.
            if claim and not passing and (reserved or stage == "foreign" or waited >= patience):
                await self._drop_claim(quota)
        elif stage == "rejected" and writes.is_backing_off(quota, now):
            await writes.end_backoff(cache, quota)
        elif stage == "rejected" and asks:
            await writes.answer(cache, quota, states, "Rejected", why, now)
        elif asks and stage != "unseen":
            if waited >= (patience if stage == "coming" else _TO_DECIDE if why else _TO_EXPLAIN):
                await self._retry(observed, quota, why, now)
        # It was let in while Rackward was down or paused, or has lost its nodes since.
        elif is_admitted and stage == "waiting" and waited >= patience and all(map(_comes_back, gangs)):
            await self._retry(observed, quota, why, now)

    async def _retry(self, observed: KubeView, quota: Quota, why: str, now: float) -> None:
        message = (
            f"Rackward has no nodes for it yet, and it keeps its place: {why or 'no rack has room for it'}"
        )
        await writes.answer(self._cache, quota, observed.checks.states_of(quota), "Retry", message, now)

    async def _drop_claim(self, quota: Quota) -> None:
        """In observe mode Rackward has no right to, and a claim keeps nothing."""
        if any(pool.mode == "enforce" for pool in self._runtime.cluster.pools.values()):
            await writes.set_claim(self._cache, quota, None)

    def _standing(self, observed: KubeView, quota: Quota, gangs: dict[str, Gang]) -> Standing:
        pools = self._runtime.cluster.pools
        acting = {name for name, pool in pools.items() if pool.acts} - observed.released
        if has_topology(quota):
            return Standing("foreign", "Kueue's topology-aware scheduling places it")
        if is_cut_down(quota):
            return Standing("foreign", "Kueue admits only some of its pods, which Rackward places then")
        if not acting:
            return Standing("foreign", "Rackward is paused, released or in observe mode")
        if not gangs:
            return Standing("unseen") if self._may_be_gang(observed, quota) else _NOT_OURS
        each = [self._standing_of(observed, job, gang, acting) for job, gang in gangs.items()]
        return min(each, key=lambda one: _STAGES.index(one.stage))

    def _may_be_gang(self, observed: KubeView, quota: Quota) -> bool:
        marked = opts_in if observed.checks.injects_gate else has_gate
        pods, resources = (each.template for each in quota.spec.pod_sets), self._cache.options.gpu_resources
        known = any(owner.kind == "Pod" or kind_of(owner) for owner in quota.metadata.owner_references)
        return known and any(marked(pod) and uses_gpus(pod.spec, resources) for pod in pods)

    def _standing_of(self, observed: KubeView, job: str, gang: Gang, acting: set[str]) -> Standing:
        known = self._runtime.cluster.jobs.get(job)
        if gang.placer != "rackward" or gang.ending:
            return _NOT_OURS
        if known is None or known.phase == "submitted":
            return Standing("coming")
        if known.outcome == "rejected":
            return Standing("rejected", f"{writes.REJECTED}: {known.reason}")
        if known.pool not in acting:
            return Standing("foreign", f"Pool {known.pool} is paused, released or in observe mode")
        if known.phase == "queued" and not gang.suspended and not known.plans:
            blocked = known.terms.blocked_by
            return Standing(
                "waiting", f"it waits for {blocked}" if blocked else self._reasons.get(gang.name, "")
            )
        if not (_has_nodes(known) and not gang.suspended) or closed_nodes(observed, gang, known.nodes):
            return Standing("coming", self._reasons.get(gang.name, "its nodes are not clear yet"))
        racks = _racks_of(observed, known.nodes)
        return Standing(
            "placed",
            f"Rackward keeps {gang.size} node{'s' * (gang.size > 1)} for it, on {racks_named(racks)}",
        )


_NOT_OURS = Standing("foreign", f"Rackward places only GPU pods that have the scheduling gate {names.GATE}")


def _has_nodes(job: Job) -> bool:
    """Once it is settled its record has them too, so the watchdog could pin its pods."""
    return job.phase == "placed" and job.settled and not (job.lost or job.stop or job.exit)


def _racks_of(observed: KubeView, nodes: Sequence[str | None]) -> list[str]:
    return list(dict.fromkeys(observed.rack_of.get(name or "", "?") for name in nodes))


def _comes_back(gang: Gang) -> bool:
    """An eviction deletes the pods that Kueue has let through its gate."""
    return not gang.started and (gang.replaced or (gang.at_check and awaits_admission(gang)))
