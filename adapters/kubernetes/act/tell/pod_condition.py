"""Rackward's own condition on a gang's pods: which pods have it, and the write that changes one."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import structlog

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.tell.wording import Said
from rackward.adapters.kubernetes.api.client import ApiError, StrategicPatch
from rackward.adapters.kubernetes.api.objects import Condition, Pod
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.gangs import Gang, is_leaving, is_live

MOST_PODS = 16  # of one gang
DOWN = "RackwardDown"
BLOCKING = frozenset(("Waiting", "Rejected", "Stuck", "Degraded", "Stalled", DOWN))

logger = structlog.get_logger()


class Edit(NamedTuple):
    pod: Pod
    condition: Condition | None  # None removes it

    @property
    def urgency(self) -> int:
        """0 corrects what is untrue, 1 adds what is missing, and 2 only brings figures up to date."""
        if (present := condition_on(self.pod)) is None:
            return 1
        return 2 if self.condition and self.condition.reason == present.reason else 0


def condition_on(pod: Pod) -> Condition | None:
    return next((each for each in pod.status.conditions if each.type == names.BLOCKED), None)


def _ranked(gang: Gang) -> list[tuple[int, Pod]]:
    return [*gang.pods, *((gang.size, pod) for pod in (*gang.followers, *gang.surplus))]


def edits_for(gang: Gang, said: Said | None, keeps: Callable[[str], bool] = lambda _: False) -> list[Edit]:
    """The writes after which a few of its pods say this, and no other says anything.

    With nothing to say, a condition stays if `keeps` its reason. No pod that has ended is blocked.
    """
    pods = _ranked(gang)
    wanted: dict[str, Condition] = {}
    if said is not None:
        status, about = str(said.reason in BLOCKING), said.ranks
        condition = Condition(type=names.BLOCKED, status=status, reason=said.reason, message=said.message)
        live = ((rank not in about, rank, pod.metadata.uid) for rank, pod in pods if is_live(pod))
        wanted = {uid: condition for _, _, uid in heapq.nsmallest(MOST_PODS, live)}

    def each() -> Iterator[Edit]:
        for _, pod in pods:
            present, new = condition_on(pod), wanted.get(pod.metadata.uid)
            if present == new or is_leaving(pod):
                continue
            stays = present and keeps(present.reason) and (is_live(pod) or present.reason not in BLOCKING)
            if said is not None or not stays:
                yield Edit(pod, new)

    return sorted(each(), key=lambda edit: edit.urgency)


async def make(cache: ClusterCache, edit: Edit) -> None:
    """A strategic patch merges conditions by their type, so it cannot touch the kubelet's."""
    entry = {"type": names.BLOCKED, "$patch": "delete"}
    if (new := edit.condition) is not None:
        entry = {"type": new.type, "status": new.status, "reason": new.reason, "message": new.message}
        if (present := condition_on(edit.pod)) is None or present.status != new.status:
            entry["lastTransitionTime"] = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    meta = edit.pod.metadata
    patch = StrategicPatch(metadata={"uid": meta.uid}, status={"conditions": [entry]})
    path = f"/api/v1/namespaces/{meta.namespace}/pods/{meta.name}/status"
    if reply := await cache.api.call_unless((404, 409), "PATCH", path, patch):
        cache.wrote(cache.pods, reply)


async def withdraw(cache: ClusterCache, gangs: Iterable[Gang], instead: Mapping[str, Said] = {}) -> None:
    """Once nothing keeps the conditions true. A gang that has one may be given another, by its name.

    A release or the watchdog must not fail for want of that.
    """
    edits = (
        edit
        for gang in gangs
        if any(condition_on(pod) for _, pod in _ranked(gang))
        for edit in edits_for(gang, instead.get(gang.name))
    )
    try:
        await writes.for_each(edits, lambda edit: make(cache, edit))
    except ApiError as error:
        logger.warning("could not change the condition of a pod", why=str(error))
