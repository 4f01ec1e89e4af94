"""Keeps the pods sorted as they change. `gang_members.py` has the rules, and this has only bookkeeping.

A pod is given a home again when it changes, or a workload does that the rules looked up for it. A home is
built again when one of its pods changes, or a workload does that the rules looked up for it.
"""

from collections.abc import Hashable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.kubernetes.api.informer import Key
from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe.changes import Changed
from rackward.adapters.kubernetes.observe.extras import handles_of
from rackward.adapters.kubernetes.observe.gang_members import Home, PodSorter, SortedPods
from rackward.adapters.kubernetes.observe.gangs import Gang, unschedulable
from rackward.adapters.kubernetes.observe.known_workloads import Workloads
from rackward.adapters.kubernetes.observe.tables import Groups, Links, Table, members
from rackward.adapters.kubernetes.observe.workloads.blueprint import Blueprint
from rackward.adapters.kubernetes.options import Options


class OtherPods(Struct, frozen=True):
    """Those that are no rank of a gang. `SortedPods` says what each sort is."""

    leftovers: Mapping[str, list[Pod]]
    preemptible_on: Mapping[str, Mapping[Key, Pod]]  # by node
    background_on: Mapping[str, Mapping[Key, Pod]]

    @property
    def preemptible(self) -> Iterator[Pod]:
        return members(self.preemptible_on)

    @property
    def background(self) -> Iterator[Pod]:
        return members(self.background_on)


class PodIndex:
    def __init__(self, options: Options) -> None:
        self.gangs = Table[str, Gang]()
        self.on_node = Groups[Key, Pod]()
        self.unschedulable = Table[Key, Pod]()
        self.handles = Links[str, str]()  # of the gangs, by name
        self._sorter, self._workloads, self._gpus = PodSorter(options), Workloads(), 0
        self._pods: dict[Key, Pod] = {}
        self._home_of: dict[Key, Home] = {}
        self._members: dict[Home, dict[Key, Pod]] = {}
        self._declared: set[Home] = set()  # by workloads, so they are built even with no pods
        self._built: dict[Home, SortedPods] = {}
        self._pods_reading, self._homes_reading = Links[Hashable, Key](), Links[Hashable, Home]()
        self._namesakes: dict[str, dict[tuple[Home, int], Gang]] = {}  # by the name that they ask for
        self._named: dict[str, list[str]] = {}  # the names that those have got
        self._left_by: dict[str, dict[Home, list[Pod]]] = {}
        self._leftovers = Table[str, list[Pod]]()
        self._preemptible, self._background = Groups[Key, Pod](), Groups[Key, Pod]()
        self._stale_pods, self._stale_homes = set[Key](), set[Home]()

    def put_workload(self, old: Blueprint | None, new: Blueprint | None) -> None:
        for key in self._workloads.swap(old, new):
            self._stale_pods |= self._pods_reading.of(key)
            self._stale_homes |= self._homes_reading.of(key)
        before, after = (set(self._sorter.homes_of(each) if each else ()) for each in (old, new))
        self._declared -= before
        self._declared |= after
        self._stale_homes |= before ^ after

    def put_pod(self, key: Key, pod: Pod | None, changed: Changed) -> None:
        if old := self._pods.pop(key, None):
            self.on_node.put(old.spec.node_name, key, None)
            changed.loads.add(old.spec.node_name)
        if pod:
            self._pods[key] = pod
            self.on_node.put(pod.spec.node_name, key, pod)
            changed.loads.add(pod.spec.node_name)
        self.unschedulable.put(key, pod if pod and unschedulable(pod) else None)
        self._stale_pods.add(key)

    def settle(self, gpus: int, changed: Changed) -> None:
        """Sorts what has been put. `gpus` is how many a whole node has."""
        if gpus != self._gpus:
            self._gpus = gpus
            self._stale_homes.update(self._built)
        for key in self._stale_pods:
            self._rehome(key)
        homes, self._stale_pods, self._stale_homes = self._stale_homes, set(), set()
        before, asked = {home: self._built.get(home) for home in homes}, set[str]()
        rebuilt = [home for home in homes if self._build(home) != before[home]]
        # All go out before any comes in, since a pod may have gone from one of them to another.
        for built, present in ((before, False), (self._built, True)):
            for home in rebuilt:
                if found := built.get(home):
                    self._enter(home, found, present, changed)
                    asked.update(gang.name for gang in found.gangs)
        for name in asked:
            self._name(name, changed)

    def gangs_on(self, node: str) -> Iterator[str]:
        """The names of those that have a pod there, or have left one."""
        for key in self.on_node.get(node):
            found = self._built[self._home_of[key]]
            yield from found.leftovers
            yield from (name for gang in found.gangs for name in self._named[gang.name])

    def others(self) -> OtherPods:
        return OtherPods(
            self._leftovers.snapshot(),
            self._preemptible.snapshot(),
            self._background.snapshot(),
        )

    def _rehome(self, key: Key) -> None:
        pod, old = self._pods.get(key), self._home_of.pop(key, None)
        new = pod and self._sorter.home_of(pod, self._workloads)
        self._pods_reading.link(key, self._workloads.take_lookups())
        if old:
            del self._members[old][key]
            self._stale_homes.add(old)
        if pod and new:
            self._home_of[key] = new
            self._members.setdefault(new, {})[key] = pod
            self._stale_homes.add(new)

    def _build(self, home: Home) -> SortedPods | None:
        if (own := self._members.get(home, {})) or home in self._declared:
            pods = [own[key] for key in sorted(own)]
            self._built[home] = self._sorter.build(home, pods, self._workloads, self._gpus)
        else:
            self._built.pop(home, None)
            self._sorter.forget(home)
        if not own:
            self._members.pop(home, None)
        self._homes_reading.link(home, self._workloads.take_lookups())
        return self._built.get(home)

    def _enter(self, home: Home, found: SortedPods, present: bool, changed: Changed) -> None:
        for table, pods in ((self._preemptible, found.preemptible), (self._background, found.background)):
            for pod in pods:
                key = (pod.metadata.namespace, pod.metadata.name)
                table.put(pod.spec.node_name, key, pod if present else None)
                changed.loads.add(pod.spec.node_name)
        for name, pods in found.leftovers.items():
            parts = {key: own for key, own in self._left_by.pop(name, {}).items() if key != home}
            if parts := parts | ({home: pods} if present else {}):
                self._left_by[name] = parts
            self._leftovers.put(name, [pod for key in sorted(parts) for pod in parts[key]] or None)
            changed.gangs.add(name)
        for number, gang in enumerate(found.gangs):
            if present:
                self._namesakes.setdefault(gang.name, {})[home, number] = gang
            else:
                del self._namesakes[gang.name][home, number]

    def _name(self, asked: str, changed: Changed) -> None:
        """Workloads of different kinds can share a name. The oldest gets it."""
        rivals = sorted(self._namesakes[asked].values(), key=lambda gang: (gang.meta.created, gang.meta.uid))
        later = (replace(gang, name=f"{asked}/{gang.meta.uid[:8]}") for gang in rivals[1:])
        named = {gang.name: gang for gang in (*rivals[:1], *later)}
        for name in {*self._named.pop(asked, ()), *named}:
            if (gang := named.get(name)) != self.gangs.now.get(name):
                self.gangs.put(name, gang)
                self.handles.link(name, handles_of(gang) if gang else set())
                changed.gangs.add(name)
        if named:
            self._named[asked] = list(named)
        else:
            del self._namesakes[asked]
