"""A cache of every object that the adapter reads, with an informer for each kind."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import msgspec

from rackward.adapters.base.waiting import wait_at_most
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.client import Api, ApiError
from rackward.adapters.kubernetes.api.informer import Informer, T
from rackward.adapters.kubernetes.api.objects import Budget, ConfigMap, Node, Pod, Workload
from rackward.adapters.kubernetes.observe.fleet import choose_label, rack_in
from rackward.adapters.kubernetes.observe.gang_members import PodSorter
from rackward.adapters.kubernetes.observe.kueue import QUOTA_KINDS, Quota, Quotas
from rackward.adapters.kubernetes.observe.pod_fit import amounts, gpus_in
from rackward.adapters.kubernetes.observe.records import read_record
from rackward.adapters.kubernetes.observe.validation import is_test
from rackward.adapters.kubernetes.observe.view import KubeView, by_name
from rackward.adapters.kubernetes.observe.workloads.blueprint import Blueprint
from rackward.adapters.kubernetes.observe.workloads.job import JOB
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS, read_blueprint
from rackward.adapters.kubernetes.options import Options

# After observing for T seconds it pauses for this many T, so that a busy cluster leaves time to decide.
_PAUSE_FACTOR = 3
_SHORTEST_PAUSE = 0.02
_CONFLICT_PATIENCE = 2.0
_GONE = 200  # deleted workloads kept of each kind: with a short TTL, one goes before it is seen to end
# After a stall this long, the watches still look open, but their events may be delayed or lost.
STALL_SECONDS = 3.0


class ClusterCache:
    """An async context manager, which may be entered many times at once."""

    def __init__(self, options: Options) -> None:
        self.options, self.api = options, Api(options.kubeconfig, options.context, self._may_write)
        self.gaps = 0  # rises whenever changes may have gone unseen
        self.own_path = f"/api/v1/namespaces/{options.namespace}"
        self.known_racks: Mapping[str, str] = {}
        self._changed = asyncio.Event()
        self.nodes = Informer(self.api, "/api/v1/nodes", Node, self._notice)
        self.pods = Informer(self.api, "/api/v1/pods", Pod, self._notice)
        self.config_maps = Informer(self.api, f"{self.own_path}/configmaps", ConfigMap, self._notice)
        self._budgets = Informer(self.api, "/apis/policy/v1/poddisruptionbudgets", Budget, self._notice)
        self.workloads = {
            kind: Informer(
                self.api, kind.path(), Workload, self._notice, optional=kind != JOB, remember=_GONE
            )
            for kind in KINDS
        }
        # One version needs Kueue's conversion webhook, whose outage must not stop repairs.
        self.quotas = [
            Informer(self.api, kind.path(), Quota, self._notice, expendable=True) for kind in QUOTA_KINDS
        ]
        self._informers: list[Informer[Any]] = [
            *(self.nodes, self.pods, self.config_maps, self._budgets),
            *self.workloads.values(),
            *self.quotas,
        ]
        self._tasks: dict[Informer[Any], asyncio.Task[Any]] = {}
        self._users = 0
        self._stall_timer: asyncio.TimerHandle | None = None
        self._checked_at = (0.0, 0.0)
        self._waking = False  # from a stall, until all is listed again
        self._blueprints: dict[tuple[str, str], Blueprint] = {}
        self._observed: KubeView | None = None  # None once it is out of date
        self._sorter = PodSorter(options)
        self._next_at = 0.0

    async def __aenter__(self) -> Self:
        await self.api.__aenter__()
        self._users += 1
        for informer in self._informers:
            if informer not in self._tasks or self._tasks[informer].done():
                self._start(informer)
        if self._stall_timer is None:
            self._checked_at = _idle_clocks()
            self._keep_checking()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        try:
            if not self._users:
                assert self._stall_timer
                self._stall_timer.cancel()
                self._stall_timer = None
                tasks, self._tasks = list(self._tasks.values()), {}
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            await self.api.__aexit__(None, None, None)

    def _start(self, informer: Informer[Any]) -> None:
        before = self._tasks.get(informer)

        async def run() -> None:
            if before is not None:
                await asyncio.wait([before])
            await informer.run()

        if before is not None:
            before.cancel()
        informer.synced = False
        self._tasks[informer] = asyncio.create_task(run())
        self._tasks[informer].add_done_callback(self._ended)

    def _keep_checking(self) -> None:
        self._check_for_stall()
        self._stall_timer = asyncio.get_running_loop().call_later(STALL_SECONDS / 6, self._keep_checking)

    def _check_for_stall(self) -> None:
        """Lists everything again if the process has stalled, as under SIGSTOP or in a paused machine."""
        before, self._checked_at = self._checked_at, _idle_clocks()
        if self._tasks and any(
            now - then > STALL_SECONDS for now, then in zip(self._checked_at, before, strict=True)
        ):
            self._waking = True
            self.gaps += 1
            for informer in self._tasks:
                self._start(informer)
            self._notice()

    def _may_write(self, path: str) -> None:
        self._check_for_stall()
        if self._waking and not path.endswith("/events"):  # an Event changes nothing, and has no retry
            raise ApiError(0, "Rackward was stalled, and lists the cluster again before it writes")

    def _ended(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            task.exception()  # `observe` raises it
            self._notice()

    def _notice(self) -> None:
        self._observed = None
        self._changed.set()
        self._changed = asyncio.Event()

    async def current(self) -> None:
        """Returns once every informer follows the server, and raises if one has given up."""
        while True:
            self._check_for_stall()
            for task in self._tasks.values():
                if task.done():
                    task.result()
            if all(informer.synced for informer in self._informers):
                self._waking = False
                return
            self.gaps += 1
            await self._changed.wait()

    async def observe(self) -> KubeView:
        clock = asyncio.get_running_loop().time
        if self._observed is None:
            await asyncio.sleep(self._next_at - clock())
        await self.current()
        if self._observed is None:
            began = clock()
            self._observed = self._read()
            self._next_at = clock() + max(_PAUSE_FACTOR * (clock() - began), _SHORTEST_PAUSE)
        return self._observed

    async def change_from(self, observed: KubeView, timeout: float) -> None:
        """Returns once `observed` is out of date, or after `timeout`."""
        if self._observed is observed:
            await wait_at_most(timeout, self._changed.wait())

    async def newer_than(self, informer: Informer[T], item: T) -> T | None:
        """Waits a moment for the change that made a write to `item` conflict. None if it is gone."""
        key = (item.metadata.namespace, item.metadata.name)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONFLICT_PATIENCE):
                while informer.items.get(key) is item:
                    await self._changed.wait()
        return informer.items.get(key)

    def wrote(self, informer: Informer[Any], reply: bytes) -> None:
        """Takes in the reply to a write, so that the next `observe` has it even if the watch lags."""
        informer.put(msgspec.json.decode(reply, type=informer.kind))
        self._notice()

    def _read(self) -> KubeView:
        options, known = self.options, self.known_racks
        nodes = {name: node for (_, name), node in self.nodes.items.items()}
        label = options.rack_label or choose_label(nodes.values(), known)
        # The GPU Operator takes its labels off while it restarts, which must not cost a job its nodes.
        racks = {name: rack_in(node, label) or known.get(name, "") for name, node in nodes.items()}
        rack_of = {name: rack for name, rack in racks.items() if rack}
        one_of_each_rack = {rack: nodes[name] for name, rack in rack_of.items()}.values()
        sizes = {tuple(node.status.capacity.items()) for node in one_of_each_rack}
        gpus = max((gpus_in(amounts(dict(size)), options.gpu_resources) for size in sizes), default=0)
        pods, tests, (present, gone) = list[Pod](), list[Pod](), self._read_workloads()
        for pod in self.pods.items.values():
            (tests if is_test(pod, options.namespace) else pods).append(pod)
        found = self._sorter.sort(pods, present, gpus)
        own = {name: each for (_, name), each in self.config_maps.items.items()}
        records = (read_record(each) for each in own.values() if names.RECORD in each.metadata.labels)
        until = own.get(names.HEARTBEAT, ConfigMap()).data.get("until", "")
        self.known_racks = rack_of
        return KubeView(
            nodes=nodes,
            rack_label=label,
            rack_of=rack_of,
            gangs=by_name(found.gangs),
            pods=found,
            every_pod=pods,
            tests=tests,
            quotas=Quotas(quota for informer in self.quotas for quota in informer.items.values()),
            finished=[each.meta.uid for each in gone if each.ending == "finished"],
            budgets=list(self._budgets.items.values()),
            records={record.job: record for record in records if record},
            released=frozenset(own.get(names.RELEASED, ConfigMap()).data),
            alive_until=float(until) if until.isdecimal() else None,
            guard=own.get(names.GUARD, ConfigMap()).data,
        )

    def _read_workloads(self) -> tuple[list[Blueprint], list[Blueprint]]:
        before, self._blueprints = self._blueprints, {}
        present, gone = list[Blueprint](), list[Blueprint]()
        for kind, informer in self.workloads.items():
            for workloads, found in ((informer.items.values(), present), (informer.deleted, gone)):
                for workload in workloads:
                    key = (workload.metadata.uid, workload.metadata.resource_version)
                    self._blueprints[key] = before.get(key) or read_blueprint(kind, workload)
                    found.append(self._blueprints[key])
        return present, gone


def _idle_clocks() -> tuple[float, float]:
    """Two, as the monotonic one leaves out a suspension, and the other can be set back.

    Neither counts the loop's own work, or a cluster that is slow to read would be listed without end.
    """
    worked = time.thread_time()
    return time.monotonic() - worked, time.time() - worked
