"""Carries out an intent for a gang that Kueue places. Rackward opens nodes, and Kueue chooses."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from rackward.adapters.base.protocol import JobIntent, Runtime
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.reconcile import Result, finish_deletions
from rackward.adapters.kubernetes.act.tas_fences import (
    assigned_nodes,
    has_stopped,
    nodes_to_leave,
    nodes_to_open,
)
from rackward.adapters.kubernetes.act.tas_pause import pause, resume
from rackward.adapters.kubernetes.act.tell.owners import Owners
from rackward.adapters.kubernetes.act.tell.tas_wording import of_eviction, unusable, with_reason
from rackward.adapters.kubernetes.act.tell.wording import Said, for_owner, racks_named, why_left
from rackward.adapters.kubernetes.act.validation import end_tests
from rackward.adapters.kubernetes.api.objects import Owner
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.fleet import is_silent
from rackward.adapters.kubernetes.observe.gangs import Gang, is_leaving, is_over
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.kueue_topology import KUEUE
from rackward.adapters.kubernetes.observe.pod_fit import refusal_of, tolerates
from rackward.adapters.kubernetes.observe.records import Record
from rackward.adapters.kubernetes.observe.tas_gangs import (
    asks_only_for_slices,
    own_taint_value,
    pod_specs,
    standing_of,
)
from rackward.adapters.kubernetes.observe.validation import tests_on
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.events.times import rough_duration
from rackward.files.messages import first_few
from rackward.state.cluster import Cluster
from rackward.state.records import Job
from rackward.state.views import has_fault

_Refit = Callable[[set[str]], Awaitable[None]]  # the fences of these racks
_AWAIT_UNREADY = 5.0
_FENCES = (names.SPARE, names.HELD)


class TasRepairs:
    def __init__(self, cache: ClusterCache, runtime: Runtime, refit_fences: _Refit, owners: Owners) -> None:
        self._cache, self._runtime, self._refit = cache, runtime, refit_fences
        self._owners = owners
        self._told: dict[str, dict[tuple[str, str], float]] = {}  # by job, while it has an intent

    async def step(
        self, observed: KubeView, gang: Gang, record: Record, intent: JobIntent, overdue: bool
    ) -> Result:
        cache, cluster, now = self._cache, self._runtime.cluster, self._runtime.now()
        job, quota = cluster.jobs.get(intent.job), observed.quotas.of(gang)
        if job is None or quota is None:
            return "done"
        if record.begun < intent.generation:
            self._owners.note_nodes(job.id, job.observed.nodes)
            await writes.save(cache, replace(record, pool=intent.pool, begun=intent.generation, nodes=()))
        self._told = {each: self._told.get(each, {}) for each in (*cluster.unsettled, job.id)}
        step = _Step(
            cache,
            observed,
            cluster,
            job,
            gang,
            quota,
            intent,
            now,
            self._refit,
            self._owners,
            self._told[job.id],
        )
        return await step.take(overdue)


@dataclass
class _Step:
    cache: ClusterCache
    observed: KubeView
    cluster: Cluster
    job: Job
    gang: Gang
    quota: Quota
    intent: JobIntent
    now: float
    refit_fences: _Refit
    owners: Owners
    told: dict[tuple[str, str], float]  # the Events of earlier steps, which need not be sent again

    async def take(self, overdue: bool) -> Result:
        """Once `overdue`, it waits neither for Kueue to replace a node, nor for pods to be created."""
        cache, gang, want = self.cache, self.gang, self.intent.want
        await writes.for_each(gang.gated, lambda pod: writes.ungate(cache, pod))
        going = (*(pod for _, pod in gang.pods), *self.observed.pods.leftovers.get(gang.name, ()))
        standing, hurry = standing_of(self.quota), self.intent.force or has_fault(self.cluster, self.job)
        # While it is admitted, `_replace` says when a pod that it has retired is deleted.
        going_on = [
            pod
            for pod in going
            if (pod.metadata.deletion_timestamp if standing == "admitted" else is_leaving(pod))
            and not is_over(pod)
        ]
        await finish_deletions(cache, self.observed, going_on, self.now, hurry)
        if standing == "paused":
            return await self._after_pause()
        if want == "stop" and self.quota.spec.active is not False:
            return await self._pause("Stopping", self.intent.reason)
        if standing != "admitted":
            return await self._await_admission() if standing == "returning" else "done"
        leaving = nodes_to_leave(self.cluster, self.job, gang, self.quota)
        if not leaving:  # a node that fails again later is news
            for key in [key for key in self.told if key[0] == "NodeReplacing"]:
                del self.told[key]
        if want == "queue":
            return await self._pause("Requeued", self.intent.reason) if leaving else "done"
        if None in self.intent.nodes:
            return "done"  # if a pod were deleted now, Kueue would find no node and evict the others
        if leaving and (why := self._why_no_replacement(leaving[0])):
            return await self._pause("Restarting", why)
        if leaving and overdue:
            why = f"Kueue has not replaced {first_few(leaving)} in time, which needs Kueue 0.17 or later"
            return await self._pause("ReplacementOverdue", why)
        return await self._replace(*leaving) if leaving else await self._await_pods(overdue)

    def _why_no_replacement(self, name: str) -> str:
        """Where Kueue would try and then evict the gang, it may fail the new pod, which costs a retry."""
        if self.job.slice == 1:
            return ""
        if asks_only_for_slices(self.gang):
            return f"Kueue replaces {name} alone only if the gang also has {KUEUE}podset-preferred-topology"
        new = list({*self._intended} - assigned_nodes(self.gang, self.quota))
        rack = self.observed.rack_of.get(name)
        return f"{rack} has no node for {name}'s rank" if rack and rack not in self._racks(new) else ""

    async def _pause(self, reason: str, why: str) -> Result:
        await pause(self.cache, self.quota, self.job.id)
        later = "it later" if self.intent.want == "stop" else "it once its pods have gone"
        await self._tell(reason, f"Rackward deactivates its Workload, and activates {later}: {why}")
        return "waiting"

    async def _after_pause(self) -> Result:
        if not has_stopped(self.gang, self.quota):
            return "waiting"
        if self.intent.want != "run" or None in self.intent.nodes:
            return "done"
        if await self._open(self._intended):
            await resume(self.cache, [self.quota])
        return "waiting"

    async def _await_admission(self) -> Result:
        if self.intent.want != "run" or None in self.intent.nodes:
            return "done"
        await self._open(self._intended)
        timeout = rough_duration(self.cluster.pool_of(self.job).policy.start_timeout)
        kept = self._intended
        closed = unusable(self.cluster, self.observed.nodes, kept, pod_specs(self.gang))
        message = of_eviction(len(kept), racks_named(self._racks(kept)), timeout, closed)
        await self._tell("Readmitting", message + self._advice, about=" ".join(closed))
        return "waiting"

    async def _replace(self, name: str, *later: str) -> Result:
        """One node at a time, since Kueue evicts a gang that has lost two."""
        cache, gang, node = self.cache, self.gang, self.observed.nodes.get(name)
        targets = nodes_to_open(self.cluster, self.job, gang, self.quota)
        closed = node is None or all(refusal_of(node, spec, ()) for spec in pod_specs(gang))
        if not (await self._open(targets) and closed) or self._awaits_earlier(name):
            return "waiting"
        began = await self._announce(name, targets, later)
        left = self.observed.pods.leftovers.get(gang.name, ())
        for pod in (pod for pod in (*(pod for _, pod in gang.pods), *left) if pod.spec.node_name == name):
            if is_over(pod) or pod.metadata.deletion_timestamp:
                continue
            await writes.retire(cache, pod, gang.name)
            # Kueue 0.19.2 replaces a node twice, and so evicts the gang, if the Workload changes just as it
            # does that. PodsReady would, a second after the pod has left its Job, so that goes first.
            of_job = (
                names.RETIRED in pod.metadata.labels or (pod.metadata.controller or Owner()).kind == "Job"
            )
            if of_job and self.quota.holds("PodsReady") and self.now < began + _AWAIT_UNREADY:
                continue
            own = self.intent.spec.checkpoint_time or pod.spec.termination_grace_period_seconds
            grace = 1 if has_fault(self.cluster, self.job) else max(math.ceil(own), 1)
            await writes.delete_pod(cache, pod, 0 if is_silent(node) else grace)
        return "waiting"

    async def _announce(self, name: str, targets: list[str], later: Sequence[str]) -> float:
        """Returns when the replacement of `name` began."""
        message = f"Kueue is to replace {with_reason(self.cluster, name)}. Rackward has opened "
        began = await self._tell("NodeReplacing", message + first_few(targets) + self._advice, about=name)
        for other in later:
            message = f"Kueue is to replace {with_reason(self.cluster, other)} too, after {name}"
            await self._tell("NodeReplacing", message, about=f"{other} later")
        return began

    def _awaits_earlier(self, name: str) -> bool:
        """Kueue gives the nodes of several new pods to any of them, which could mix the ranks of slices."""
        if given_up := self.quota.unhealthy_nodes:
            return name not in given_up
        new = assigned_nodes(self.gang, self.quota).difference(self.job.observed.nodes, [name])
        several = len(self._racks(self._intended)) > 1
        return several and bool(new.difference(pod.spec.node_name for _, pod in self.gang.live))

    async def _open(self, nodes: list[str]) -> bool:
        """Whether Kueue can have these nodes for the gang now. It counts any pod there as taking room."""
        cache, observed = self.cache, self.observed
        await self.refit_fences(self._racks(nodes))
        await end_tests(cache, observed, tests := tests_on(observed.tests, nodes))
        await writes.evict_preemptible(cache, observed, nodes)
        if tests or any(pod.spec.node_name in nodes for pod in observed.pods.preemptible):
            return False
        specs, found = pod_specs(self.gang), filter(None, map(observed.nodes.get, nodes))
        fences = (taint for node in found for taint in node.spec.taints if taint.key in _FENCES)
        return all(tolerates(spec.tolerations, taint) for taint in fences for spec in specs)

    async def _await_pods(self, overdue: bool) -> Result:
        gang, last = self.gang, self.owners.last_nodes(self.job.id)
        # By now the log may have a rank on no node, as in a drain, or on its new one.
        before = {last.get(rank, name or "") for rank, name in enumerate(self.job.observed.nodes)} - {""}
        await self.refit_fences(self._racks(self._intended))
        now_on = {pod.spec.node_name for _, pod in gang.live}
        if ("" in now_on or gang.missing or gang.suspended) and not overdue:
            return "waiting"
        assigned = assigned_nodes(gang, self.quota)
        if before and (new := sorted(assigned - before)):
            instead = f" in place of {first_few(old)}" if (old := sorted(before - assigned)) else ""
            why = why_left(self.cluster, self.job.id, old)
            moved = frozenset(rank for rank, pod in gang.live if pod.spec.node_name not in before)
            ranks = f", for rank {first_few([*map(str, sorted(moved))])}" if moved else ""
            message = for_owner(f"Kueue has given it {first_few(new)}{instead}{why}{ranks}")
            self.owners.repaired(self.job.id, Said("NodeSwapped", message, moved))
            await self._tell("NodeSwapped", message)
        else:
            await self._tell("Resumed", f"Kueue has it on {racks_named(self._racks(list(assigned)))}")
        return "done"

    @property
    def _intended(self) -> list[str]:
        return list(filter(None, self.intent.nodes))

    def _racks(self, nodes: list[str]) -> set[str]:
        return set(filter(None, map(self.observed.rack_of.get, nodes)))

    @property
    def _advice(self) -> str:
        lacks = f". Other Workloads may get there first, since its pods have no toleration for {names.HELD}"
        return "" if own_taint_value(self.gang) else lacks

    async def _tell(self, reason: str, message: str, about: str = "") -> float:
        """Once for each intent, but a node's replacement may outlast several. Returns when that was."""
        once_for = f"{self.job.id} {self.intent.generation} {about}"
        key = (reason, about if reason == "NodeReplacing" else once_for)
        if key not in self.told:
            self.told[key] = self.now
            warn = reason in ("ReplacementOverdue", "Readmitting")
            await writes.emit_event(self.cache, self.gang, reason, for_owner(message), once_for, warn)
        return self.told[key]
