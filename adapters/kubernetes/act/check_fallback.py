"""Keeps Kueue's queues moving when Rackward is not there to answer for its AdmissionCheck."""

from typing import Any

from msgspec import field

from rackward.adapters.kubernetes.act.check_states import let_pass, seconds_at
from rackward.adapters.kubernetes.act.writes import for_each
from rackward.adapters.kubernetes.api.client import Api, ApiError
from rackward.adapters.kubernetes.api.objects import Named, Object, Part
from rackward.adapters.kubernetes.observe.admission_check import (
    CHECK,
    CLUSTER_QUEUE,
    AdmissionCheck,
    checks_in,
)
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.extras import QUOTAS
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.options import Options

# Alive, it answers well within this. Its heartbeat may last far longer, or be off.
_ANSWERS_WITHIN = 120.0
_TRIES = 5


class _Strategy(Part, frozen=True, kw_only=True):
    admission_checks: tuple[dict[str, Any], ...] = ()


class _ResourceGroup(Part, frozen=True, kw_only=True):
    covered_resources: tuple[str, ...] = ()
    flavors: tuple[Named, ...] = ()


class _QueueSpec(Part, frozen=True, kw_only=True):
    resource_groups: tuple[_ResourceGroup, ...] = ()
    admission_checks_strategy: _Strategy = field(default_factory=_Strategy)


class ClusterQueue(Object, frozen=True, kw_only=True):
    spec: _QueueSpec = field(default_factory=_QueueSpec)

    @property
    def rules(self) -> tuple[dict[str, Any], ...]:
        """Each names a check, and may keep it to some flavors."""
        return self.spec.admission_checks_strategy.admission_checks


async def pass_unanswered(cache: ClusterCache, observed: KubeView, down: bool, now: float) -> list[str]:
    """For the watchdog. Their pods then wait at the gate, as they do in a queue with no check."""
    if not (cache.options.admission_check and observed.checks.own):
        return []
    released = (gang for gang in observed.gangs.values() if observed.pool_of(gang) in observed.released)
    free = {quota.metadata.uid for quota in map(observed.quotas.of, released) if quota}
    passed: list[str] = []

    async def attend(quota: Quota) -> None:
        reserved = (c for c in quota.status.conditions if (c.type, c.status) == ("QuotaReserved", "True"))
        late = any(seconds_at(each.last_transition_time) + _ANSWERS_WITHIN < now for each in reserved)
        why = "Rackward is down, released or in observe mode, so its watchdog answers"
        if (down or late or quota.metadata.uid in free) and await let_pass(
            cache, quota, observed.checks, why, now
        ):
            passed.append(f"{quota.metadata.namespace}/{quota.metadata.name}")

    await for_each(observed.objects(QUOTAS[-1]).values(), attend)
    return sorted(passed)


async def leave_queues(options: Options) -> list[str]:
    """Takes Rackward's checks out of every ClusterQueue, since Kueue would wait for them for ever."""
    left: list[str] = []
    async with Api(options.kubeconfig, options.context) as api:
        for _ in range(_TRIES):
            try:
                own = checks_in((await api.list(CHECK.path(), AdmissionCheck))[0], ()).own
                queues, _version = await api.list(CLUSTER_QUEUE.path(), ClusterQueue)
            except ApiError as error:
                if error.status == 404:
                    return left  # Kueue was uninstalled first
                raise
            if not (naming := [queue for queue in queues if any(r.get("name") in own for r in queue.rules)]):
                return left
            for queue in naming:
                meta, kept = queue.metadata, [rule for rule in queue.rules if rule.get("name") not in own]
                spec = {"admissionChecksStrategy": {"admissionChecks": kept} if kept else None}
                patch = {"metadata": {"resourceVersion": meta.resource_version}, "spec": spec}
                if await api.call_unless((404, 409), "PATCH", CLUSTER_QUEUE.path(name=meta.name), patch):
                    left.append(meta.name)
    raise ApiError(409, "a ClusterQueue keeps changing, or getting Rackward's AdmissionCheck back")
