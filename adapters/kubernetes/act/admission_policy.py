"""Keeps kube-scheduler from costing a gang a rank, by an admission policy.

kube-scheduler preempts, or fills a node, within milliseconds, so the API server must hold the answer.
A taint on each busy node would do that too, but would keep DaemonSets and CPU pods off them. The policy
denies only two requests, and kube-scheduler tries each again:

- the preemption of a rank while a node is idle. The preemptor is given a toleration for the spares instead;
- the binding of a GPU pod that has been waiting to a gang's node, unless its priority is higher.
"""

import asyncio
import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any

import structlog
from msgspec import Struct

from rackward.adapters.base.protocol import Runtime
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.api.objects import Node, Pod, Taint
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.capacity import Capacity
from rackward.adapters.kubernetes.observe.changes import Changed
from rackward.adapters.kubernetes.observe.feed import ChangeFeed
from rackward.adapters.kubernetes.observe.gangs import is_pinned, unschedulable
from rackward.adapters.kubernetes.observe.pod_fit import (
    amounts,
    gpus_in,
    gpus_of,
    tolerates,
    uses_gpus,
)
from rackward.adapters.kubernetes.observe.reports import Reporter
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.events.times import format_time

_GROUP = "admissionregistration.k8s.io/v1"
_POLICY = f"/apis/{_GROUP}/validatingadmissionpolicies/{names.GUARD}"
_BINDING = f"/apis/{_GROUP}/validatingadmissionpolicybindings/{names.GUARD}"
_IDLE_TAINTS = (
    Taint(key=names.SPARE, value="true", effect="NoSchedule"),
    Taint(key=names.HELD, value=names.IDLE, effect="NoSchedule"),
)
_LASTS = 120.0  # the denial of preemption ends by itself after this, unless it is renewed
_TO_BIND = 15.0  # a pod that is still pending this long after its toleration cannot use the spares
_LOOK_EVERY = 0.5  # the API server compiles the policy again at each change
_LOOK_AT_LEAST_EVERY = 5.0
_PAUSE_AFTER_ERROR = 10.0
_MAX_EXPRESSION = 80_000  # the API server's limit is 100,000 characters
_NO_VICTIM = ("preemption: 0/", "preemption: not eligible")

logger = structlog.get_logger()


class _Guarded(Struct, frozen=True):
    """All that the policy needs of a gang."""

    priority: int  # as kube-scheduler sees it
    started: bool
    kept: tuple[str, ...]  # its nodes, if no waiting pod may be bound to them


class AdmissionPolicy:
    def __init__(self, cache: ClusterCache, reporter: Reporter, runtime: Runtime) -> None:
        self._cache, self._reporter, self._runtime = cache, reporter, runtime
        self._let_in_at: dict[str, float] = {}  # by a pending pod's uid
        self._gangs: dict[str, _Guarded] = {}
        self._idle, self._spares = set[str](), set[str]()
        self._pending: list[Pod] = []
        self._outranking: list[Pod] = []  # those of the pending pods that could preempt a gang
        self._rules: list[Any] = []
        self._digest = _digest_of([])  # of the rules

    async def run(self) -> None:
        with ChangeFeed(self._cache, self._runtime) as feed:
            while True:
                within = _LOOK_EVERY if self._outranking else _LOOK_AT_LEAST_EVERY
                observed, changed = await feed.next(within)
                self._note(observed, changed)
                try:
                    await self._look(observed)
                except ApiError as error:
                    logger.warning("could not update Rackward's admission policy", why=str(error))
                    await asyncio.sleep(_PAUSE_AFTER_ERROR if error.status == 403 else 2 * _LOOK_EVERY)
                await asyncio.sleep(_LOOK_EVERY)

    def _note(self, observed: KubeView, changed: Changed) -> None:
        cluster, altered = self._runtime.cluster, False
        pools = observed.pools_written(cluster)
        for name in changed.gangs:
            before = self._gangs.pop(name, None)
            if guarded := self._guarded(observed, name, pools):
                self._gangs[name] = guarded
            altered |= guarded != before
        self._idle -= changed.nodes
        self._spares -= changed.nodes
        for name in changed.nodes:
            if (known := cluster.nodes.get(name)) and known.rack and not known.occupants:
                self._idle.add(name)
            if (node := observed.nodes.get(name)) and _is_kept_idle(node):
                self._spares.add(name)
        if changed.everything or "" in changed.loads:
            pending = [pod for pod in observed.unschedulable if not is_pinned(pod)]
            altered, self._pending = altered or pending != self._pending, pending
        if altered:
            gangs = list(self._gangs.values()) if self._pending else []
            victims = [gang for gang in gangs if gang.started] or gangs
            lowest = min((gang.priority for gang in victims), default=math.inf)
            self._outranking = [pod for pod in self._pending if pod.spec.priority > lowest]
            self._rules = list(self._binding_rules())
            self._digest = _digest_of(self._rules)

    def _guarded(self, observed: KubeView, name: str, pools: set[str]) -> _Guarded | None:
        cluster, gang = self._runtime.cluster, observed.gangs.get(name)
        known = cluster.jobs.get(self._reporter.job_of(observed, name))
        if not (gang and known and known.spec.managed and known.phase != "ended"):
            return None
        if cluster.pool_of(known).name not in pools or not (examples := gang.examples):
            return None
        nodes = tuple(name for name in known.nodes if name and name in observed.nodes)
        keeps, resources = False, self._cache.options.gpu_resources
        if gang.placer == "rackward" and nodes:
            asked = gpus_of(examples[0].spec, resources)
            # Beside a rank that leaves GPUs over, a denial would be repeated for as long as it runs.
            keeps = not 0 < asked < gpus_in(amounts(observed.nodes[nodes[0]].status.capacity), resources)
        return _Guarded(min(pod.spec.priority for pod in examples), gang.started, nodes if keeps else ())

    async def _look(self, observed: KubeView) -> None:
        cluster, now = self._runtime.cluster, time.time()
        if not observed.pools_written(cluster):
            if any(pool.mode == "enforce" for pool in cluster.pools.values()):
                await lift_guard(self._cache, observed)
            return
        served = await self._let_in(observed, now)
        await self._keep(observed, bool(self._gangs and self._idle) and served, now)

    async def _let_in(self, observed: KubeView, now: float) -> bool:
        """Opens the spares to pods that outrank a gang. Returns whether none of them needs to preempt."""
        before, self._let_in_at = self._let_in_at, {}
        if not self._outranking:
            return True
        room, served = Capacity(observed, _is_kept_idle), True
        spares = [observed.nodes[name] for name in self._spares]
        for pod in self._outranking:
            uid = pod.metadata.uid
            if any(room.fits(pod, node) for node in spares):
                lacking = [taint for taint in _IDLE_TAINTS if not tolerates(pod.spec.tolerations, taint)]
                if lacking:
                    await writes.tolerate(self._cache, pod, lacking)
                self._let_in_at[uid] = before.get(uid, now)
                if now < self._let_in_at[uid] + _TO_BIND:
                    continue
            verdict = unschedulable(pod)
            served &= verdict is not None and any(words in verdict.message for words in _NO_VICTIM)
        return served

    def _binding_rules(self) -> Iterator[Any]:
        resources = self._cache.options.gpu_resources
        waiting = sorted(
            (pod for pod in self._pending if uses_gpus(pod.spec, resources) and not pod.is_daemon),
            key=lambda pod: (-pod.spec.priority, pod.metadata.created, pod.metadata.uid),
        )
        kept: defaultdict[int, list[str]] = defaultdict(list)
        for gang in self._gangs.values() if waiting else ():
            kept[gang.priority] += gang.kept
        for priority, own in sorted(kept.items()):
            lower = [
                f"{p.metadata.namespace}/{p.metadata.name}" for p in waiting if p.spec.priority <= priority
            ]
            # Those that kube-scheduler would try first.
            for pods in _lists(lower)[:1]:
                for nodes_listed in _lists(sorted(own)):
                    yield {
                        "expression": 'request.subResource != "binding"'
                        f" || !(object.target.name in {nodes_listed})"
                        f' || !(request.namespace + "/" + request.name in {pods})',
                        "message": "Rackward keeps this node for a gang of equal or higher priority",
                    }

    async def _keep(self, observed: KubeView, shielding: bool, now: float) -> None:
        cache, rules = self._cache, self._rules
        if not rules and not shielding:
            await lift_guard(cache, observed)
            return
        digest, noted = f"{self._digest}{shielding:d}", observed.guard
        if noted.get("digest") == digest and now < guard_until(observed) - _LASTS / 2:
            return
        until = math.ceil(now + _LASTS)
        if not noted:  # first, so that a release finds the policy whatever happens next
            await writes.set_data(cache, names.GUARD, {"until": str(until)})
        if shielding:
            rules = [*rules, _preemption_rule(until)]
        await cache.api.apply(_POLICY, _object("ValidatingAdmissionPolicy", _policy(rules)))
        binding = {"policyName": names.GUARD, "validationActions": ["Deny"]}
        await cache.api.apply(_BINDING, _object("ValidatingAdmissionPolicyBinding", binding))
        await writes.set_data(cache, names.GUARD, {"until": str(until), "digest": digest})


def guard_until(observed: KubeView) -> float:
    until = observed.guard.get("until", "")
    return float(until) if until.isdecimal() else 0.0


async def lift_guard(cache: ClusterCache, observed: KubeView) -> None:
    """It serves all pools. Where one still enforces, Rackward writes it again."""
    if not observed.guard:
        return
    for path in (_BINDING, _POLICY):
        await cache.api.call_unless([404], "DELETE", path)
    await writes.set_data(cache, names.GUARD, {"until": None, "digest": None})


def _digest_of(rules: list[Any]) -> str:
    return sha256(repr(rules).encode()).hexdigest()[:16]


def _is_kept_idle(node: Node) -> bool:
    return any(taint in _IDLE_TAINTS for taint in node.spec.taints)


def _lists(items: Sequence[str]) -> list[str]:
    """As literals, of which two fit in one expression."""
    size = max(_MAX_EXPRESSION // 2 // (max(map(len, items), default=0) + 4), 1)
    return [json.dumps(items[first : first + size]) for first in range(0, len(items), size)]


def _preemption_rule(until: int) -> dict[str, str]:
    """kube-scheduler marks a victim before it deletes it. The time on that mark is the only clock here."""
    marked = (
        '{}.status.?conditions.orValue([]).exists(c, c.type == "DisruptionTarget" && c.status == "True"{})'
    )
    preempted = (
        ' && c.?reason.orValue("") == "PreemptionByScheduler"'
        f' && timestamp(c.lastTransitionTime) < timestamp("{format_time(until)[:19]}Z")'
    )
    is_rank = (
        f'"{names.PINNED}" in object.metadata.?annotations.orValue({{}})'
        f' || "{names.MANAGED}" in object.metadata.?labels.orValue({{}})'
    )
    return {
        "expression": f'request.subResource != "status" || !({is_rank})'
        f" || {marked.format('oldObject', '')} || !{marked.format('object', preempted)}",
        "message": "Rackward gives the preemptor an idle node in place of this rank",
    }


def _policy(rules: list[Any]) -> dict[str, Any]:
    core = {"apiGroups": [""], "apiVersions": ["v1"]}
    requests = [
        core | {"operations": ["UPDATE"], "resources": ["pods/status"]},
        core | {"operations": ["CREATE"], "resources": ["pods/binding"]},
    ]
    return {"failurePolicy": "Ignore", "matchConstraints": {"resourceRules": requests}, "validations": rules}


def _object(kind: str, spec: Mapping[str, Any]) -> dict[str, Any]:
    return {"apiVersion": _GROUP, "kind": kind, "metadata": {"name": names.GUARD}, "spec": spec}
