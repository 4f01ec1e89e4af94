"""Makes each view from the one before, and from the objects that the informers say have changed."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.client import Api
from rackward.adapters.kubernetes.api.informer import Informer, Key
from rackward.adapters.kubernetes.api.objects import Budget, ConfigMap, Kind, Node, Pod, Workload
from rackward.adapters.kubernetes.observe.budgets import filed_under
from rackward.adapters.kubernetes.observe.changes import Changed, Journal
from rackward.adapters.kubernetes.observe.devices.inventory import Inventory
from rackward.adapters.kubernetes.observe.extras import EVERYTHING, EXTRAS, QUOTAS
from rackward.adapters.kubernetes.observe.fleet import RACK_LABELS, choose_label, gpus_on, is_silent, rack_in
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.kueue import Quotas
from rackward.adapters.kubernetes.observe.kueue_assigned import AssignedNodes
from rackward.adapters.kubernetes.observe.pod_fit import amounts, gpus_in
from rackward.adapters.kubernetes.observe.pod_index import PodIndex
from rackward.adapters.kubernetes.observe.rack_labels import RackLabels
from rackward.adapters.kubernetes.observe.records import Record, read_record
from rackward.adapters.kubernetes.observe.sizes import at_present_size
from rackward.adapters.kubernetes.observe.tables import Groups, Table
from rackward.adapters.kubernetes.observe.validation import is_test, node_of
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.observe.workloads.blueprint import Blueprint, Ending
from rackward.adapters.kubernetes.observe.workloads.job import JOB
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS, read_blueprint
from rackward.adapters.kubernetes.options import Options
from rackward.events.jobs import job_name

_GONE = 200  # deleted workloads kept of each kind: with a short TTL, one goes before it is seen to end


class ViewBuilder:
    def __init__(self, api: Api, options: Options, notice: Callable[[], None]) -> None:
        self.options, self.own_path = options, f"/api/v1/namespaces/{options.namespace}"
        self.known_racks: Mapping[str, str] = {}
        self.nodes = Informer(api, "/api/v1/nodes", Node, notice)
        self.pods = Informer(api, "/api/v1/pods", Pod, notice)
        self.config_maps = Informer(api, f"{self.own_path}/configmaps", ConfigMap, notice)
        self.budgets = Informer(api, "/apis/policy/v1/poddisruptionbudgets", Budget, notice)
        self.workloads = {
            kind: Informer(api, kind.path(), Workload, notice, optional=kind != JOB, remember=_GONE)
            for kind in KINDS
        }
        self.extras = {
            each: Informer(api, each.path, each.kind, notice, optional=True, expendable=each.expendable)
            for each in EXTRAS
        }
        self.quotas = [self.extras[each] for each in QUOTAS]
        self.inventory = Inventory(api, options, notice, self.nodes, self.pods)
        self._informers: list[Informer[Any]] = [
            *(self.nodes, self.pods, self.config_maps, self.budgets),
            *self.workloads.values(),
            *self.extras.values(),
            *self.inventory.informers,
        ]
        self._marked: set[str] = set()  # handles
        self._journal, self._index = Journal(), PodIndex(options)
        self._nodes, self._tests = Table[str, Node](), Table[Key, Pod]()
        self._gangs, self._gated = Table[str, Gang](), Table[str, Gang]()
        self._label, self._rack_of, self._gpus = "", dict[str, str](), 0
        self._rack_labels = RackLabels()
        self._blueprints: dict[tuple[Kind, Key], Blueprint] = {}
        self._last_endings = {kind: deque[tuple[str, Ending]](maxlen=_GONE) for kind in KINDS}
        self._endings: dict[str, Ending] = {}
        self._records, self._records_of = Table[str, Record](), Groups[str, Record]()
        self._record_in: dict[Key, Record] = {}  # by ConfigMap
        self._budgets, self._filed = Groups[str, Budget](), dict[Key, str]()
        self._objects = {each: Table[Key, Any]() for each in EXTRAS}
        self._quotas, self._assigned = Quotas(), AssignedNodes()
        self._released = frozenset[str]()

    def _read(self) -> KubeView:
        changed, index = Changed(), self._index
        self.inventory.refresh()
        silenced = self._read_nodes(changed)
        self._read_workloads()
        self._read_pods(changed)
        index.settle(self._gpus, changed)
        changed.gangs.update(name for node in silenced for name in index.gangs_on(node))
        self._read_records(changed)
        self._read_budgets()
        self._read_extras(changed)
        released, self._released = self._released, frozenset(self._own(names.RELEASED))
        changed.everything |= EVERYTHING in self._marked or released != self._released
        while self._marked:
            changed.gangs |= index.handles.of(self._marked.pop())
        until = self._own(names.HEARTBEAT).get("until", "")
        view = KubeView(
            nodes=self._nodes.snapshot(),
            devices=self.inventory.devices.snapshot(),
            rack_label=self._label,
            rack_labels=self._rack_labels,
            rack_of=self._rack_of,
            gangs={},
            gated_gangs=(),
            pods=index.others(),
            pods_on=index.on_node.snapshot(),
            unschedulable=index.unschedulable.snapshot().values(),
            tests=self._tests.snapshot().values(),
            quotas=self._quotas.snapshot(),
            assigned=self._assigned.snapshot(),
            endings=self._endings,
            budgets=self._budgets.snapshot(),
            records=self._records.snapshot(),
            records_of=self._records_of.snapshot(),
            released=self._released,
            alive_until=float(until) if until.isdecimal() else None,
            guard=self._own(names.GUARD),
            extras={each: table.snapshot() for each, table in self._objects.items()},
            journal=self._journal,
            serial=self._journal.add(changed),
        )
        return self._with_gangs(view, changed)

    def _with_gangs(self, view: KubeView, changed: Changed) -> KubeView:
        """Last, since a gang's size depends on its record."""
        for name in changed.gangs:
            gang = (whole := self._index.gangs.now.get(name)) and at_present_size(view, whole)
            self._gangs.put(name, gang)
            self._gated.put(name, gang if gang and gang.gated else None)
        return replace(view, gangs=self._gangs.snapshot(), gated_gangs=self._gated.snapshot().values())

    def _own(self, name: str) -> Mapping[str, str]:
        found = self.config_maps.items.get((self.options.namespace, name))
        return found.data if found else {}

    def _read_nodes(self, changed: Changed) -> list[str]:
        """Returns those whose kubelet has fallen silent, or is back."""
        silenced, reracked, relabelled = [], not self._label, False
        for (_, name), listed in self.nodes.take_changes():
            old, node = self._nodes.now.get(name), self.inventory.node(name, listed)
            self._nodes.put(name, node)
            changed.nodes.add(name)
            silenced += [name] * (is_silent(old) != is_silent(node))
            reracked = reracked or self._place_of(old) != self._place_of(node)
            relabelled = relabelled or (old and old.metadata.labels) != (node and node.metadata.labels)
        if reracked:
            before = (self._label, self._rack_of)
            self._read_racks(self._nodes.now.values())
            changed.everything |= before != (self._label, self._rack_of)
        if reracked or relabelled:
            self._rack_labels = RackLabels(self._label, self._rack_of, self._nodes.snapshot())
        return silenced

    def _place_of(self, node: Node | None) -> object:
        """All that `_read_racks` reads of it."""
        labels = (self.options.rack_label, *RACK_LABELS)
        return node and (list(map(node.metadata.labels.get, labels)), node.status.capacity)

    def _read_racks(self, every: Iterable[Node]) -> None:
        options, known, nodes = self.options, self.known_racks, list(every)
        self._label = options.rack_label or choose_label(nodes, known, lambda n: gpus_on(n, options) > 0)
        # The GPU Operator takes its labels off while it restarts, which must not cost a job its nodes.
        racks = ((n.metadata.name, rack_in(n, self._label) or known.get(n.metadata.name)) for n in nodes)
        self.known_racks = self._rack_of = {name: rack for name, rack in racks if rack}
        sizes = {tuple(self._nodes.now[name].status.capacity.items()) for name in self._rack_of}
        self._gpus = max((gpus_in(amounts(dict(size)), options.gpu_resources) for size in sizes), default=0)

    def _read_workloads(self) -> None:
        for kind, informer in self.workloads.items():
            for key, workload in informer.take_changes():
                old = self._blueprints.pop((kind, key), None)
                if new := self.inventory.blueprint(
                    informer, key, read_blueprint(kind, workload) if workload else None
                ):
                    self._blueprints[kind, key] = new
                self._index.put_workload(old, self._blueprints.get((kind, key)))
        for kind, informer in self.workloads.items():
            if informer.deleted:
                gone = [read_blueprint(kind, workload) for workload in informer.deleted]
                informer.deleted.clear()
                self._last_endings[kind] += (
                    (each.meta.uid, end) for each in gone if (end := self._end_of(each))
                )
                self._endings = dict(each for own in self._last_endings.values() for each in own)

    def _end_of(self, gone: Blueprint) -> Ending:
        """A failed workload that is deleted counts as cancelled. One that its wrapper removes does not."""
        (wrapper, owner), *inner = gone.chain
        above = self._blueprints.get((wrapper, (gone.meta.namespace, owner.name))) if inner else None
        if above is not None and above.meta.uid == owner.uid and above.ending:
            return above.ending
        return "finished" if gone.ending == "finished" else ""

    def _read_pods(self, changed: Changed) -> None:
        for key, listed in self.pods.take_changes():
            pod = self.inventory.pod(key, listed)
            test = pod if pod and is_test(pod, self.options.namespace) else None
            changed.nodes.update(node_of(each) for each in (test, self._tests.now.get(key)) if each)
            self._tests.put(key, test)
            self._index.put_pod(key, None if test else pod, changed)

    def _read_records(self, changed: Changed) -> None:
        for key, config_map in self.config_maps.take_changes():
            if old := self._record_in.pop(key, None):
                self._put_record(old.job, None, changed)
            if config_map and names.RECORD in config_map.metadata.labels and (new := read_record(config_map)):
                self._record_in[key] = new
                self._put_record(new.job, new, changed)

    def _put_record(self, job: str, record: Record | None, changed: Changed) -> None:
        self._records.put(job, record)
        self._records_of.put(job_name(job), job, record)
        changed.gangs.add(job_name(job))

    def _read_budgets(self) -> None:
        for key, budget in self.budgets.take_changes():
            if file := self._filed.pop(key, ""):
                self._budgets.put(file, key[1], None)
                self._marked.add(file)
            if budget is not None:
                file = self._filed[key] = filed_under(budget)
                self._budgets.put(file, key[1], budget)
                self._marked.add(file)

    def _read_extras(self, changed: Changed) -> None:
        for extra, informer in self.extras.items():
            table = self._objects[extra]
            for key, item in informer.take_changes():
                for each in filter(None, (table.now.get(key), item)):
                    self._marked.update(extra.concerns(each))
                if extra in QUOTAS:
                    self._quotas.swap(table.now.get(key), item)
                    self._assigned.follow(table.now.get(key), item, changed)
                    changed.quotas.add(key)
                table.put(key, item)
