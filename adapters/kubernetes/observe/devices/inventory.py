"""Follows the objects of resource.k8s.io, and says which nodes and pods each change bears on."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from rackward.adapters.kubernetes.api.client import Api
from rackward.adapters.kubernetes.api.informer import Informer, Key, T
from rackward.adapters.kubernetes.api.objects import Node, Pod
from rackward.adapters.kubernetes.observe.devices import objects as o
from rackward.adapters.kubernetes.observe.devices.claims import Claims
from rackward.adapters.kubernetes.observe.devices.compute_domain import is_daemon
from rackward.adapters.kubernetes.observe.devices.needs import Choice
from rackward.adapters.kubernetes.observe.devices.node_devices import NO_DEVICES, NodeDevices, with_resources
from rackward.adapters.kubernetes.observe.devices.supply import Supply
from rackward.adapters.kubernetes.observe.gangs import is_live, is_pinned
from rackward.adapters.kubernetes.observe.pod_fit import uses_gpus
from rackward.adapters.kubernetes.observe.tables import Links, Table
from rackward.adapters.kubernetes.observe.workloads.blueprint import Blueprint
from rackward.adapters.kubernetes.options import Options

_ALL = ("", "")  # what every reading of a claim depends on: the classes, and the right to read them


class Inventory:
    """While one of the four kinds is not served or not permitted, no claim is read."""

    def __init__(
        self,
        api: Api,
        options: Options,
        notice: Callable[[], None],
        nodes: Informer[Node],
        pods: Informer[Pod],
    ) -> None:
        def follow(plural: str, kind: type[T]) -> Informer[T]:
            first, *older = (f"/apis/{o.GROUP}/{version}/{plural}" for version in o.VERSIONS)
            return Informer(api, first, kind, notice, optional=True, older=older)

        self.slices = follow("resourceslices", o.ResourceSlice)
        self.classes = follow("deviceclasses", o.DeviceClass)
        self.templates = follow("resourceclaimtemplates", o.ResourceClaimTemplate)
        self.claims = follow("resourceclaims", o.ResourceClaim)
        self.informers: list[Informer[Any]] = [self.slices, self.classes, self.templates, self.claims]
        self.devices = Table[str, NodeDevices]()  # by node
        self._options, self._nodes, self._pods = options, nodes, pods
        self._reader = Claims(self.classes.items, self.templates.items, self.claims.items)
        self._supply, self._readable = Supply(), True
        self._served: Mapping[str, Choice] = {}
        self._readers = Links[Key, tuple[Informer[Any], Key]]()
        self._held: dict[Key, list[o.DeviceId]] = {}  # by claim
        self._holders: defaultdict[o.DeviceId, set[Key]] = defaultdict(set)

    def refresh(self) -> None:
        """Has the informers of the nodes, pods and workloads that are concerned count those as changed."""
        sources, nodes = {key for key, _ in self.templates.take_changes()}, set[str]()
        for (_, name), item in self.slices.take_changes():
            nodes |= self._supply.put(name, item)
        for key, claim in self.claims.take_changes():
            sources.add(key)
            nodes.update(map(self._supply.node_of, self._put_claim(key, claim)))
        was, self._readable = self._readable, not any(each.absent for each in self.informers)
        if self.classes.take_changes() or was != self._readable:
            sources.add(_ALL)
            nodes.update(self.devices.now)
            self._read_classes()
        for informer, key in {reader for source in sources for reader in self._readers.of(source)}:
            informer.touch(key)
        for name in nodes:
            self._count(name)
            self._nodes.touch(("", name))

    def node(self, name: str, node: Node | None) -> Node | None:
        """With the resources that its devices add."""
        if node is None:
            self._supply.forget(name)
            self._count(name)
            return None
        devices = self.devices.now.get(name, NO_DEVICES)
        return with_resources(node, devices, self._served, self._options) if devices.once else node

    def pod(self, key: Key, pod: Pod | None) -> Pod | None:
        """With its claims read."""
        self._link(self._pods, key, [pod] if pod else [])
        return pod and self._read(key[0], pod)

    def blueprint(self, informer: Informer[Any], key: Key, found: Blueprint | None) -> Blueprint | None:
        """With the claims of its templates read."""
        if not self._link(informer, key, [role.template for role in found.roles] if found else []):
            return found
        assert found
        roles = (replace(role, template=self._read(key[0], role.template)) for role in found.roles)
        return replace(found, roles=tuple(roles))

    def _link(self, informer: Informer[Any], key: Key, pods: list[Pod]) -> bool:
        sources = {(key[0], claim.source) for pod in pods for claim in pod.spec.resource_claims}
        self._readers.link((informer, key), sources and {_ALL, *sources})
        return bool(sources)

    def _read(self, namespace: str, pod: Pod) -> Pod:
        if not (pod.spec.resource_claims and self._readable):
            return pod

        def keeps(consumer: o.Consumer) -> bool:
            other = consumer.resource != "pods" or self._live_pod(namespace, consumer) is not None
            return other and consumer.uid != pod.metadata.uid

        return replace(pod, spec=self._reader.read(namespace, pod.spec, keeps))

    def _live_pod(self, namespace: str, consumer: o.Consumer) -> Pod | None:
        pod = self._pods.items.get((namespace, consumer.name))
        return pod if pod and pod.metadata.uid == consumer.uid and is_live(pod) else None

    def _read_classes(self) -> None:
        """Of two that serve one resource, kube-scheduler takes the newer."""
        by_age = sorted(self.classes.items.values(), key=lambda each: each.metadata.name, reverse=True)
        self._served = {
            resource: self._reader.choice_of(o.Request(device_class_name=each.metadata.name))
            for each in sorted(by_age, key=lambda each: each.metadata.created)
            if (resource := each.spec.extended_resource_name)
        }

    def _put_claim(self, key: Key, claim: o.ResourceClaim | None) -> list[o.DeviceId]:
        """Returns the devices that it held or holds."""
        before = self._held.pop(key, [])
        for device in set(before):
            self._holders[device].remove(key)
            if not self._holders[device]:
                del self._holders[device]
        if held := [device for device in (claim.held if claim else ()) if not is_daemon(device)]:
            self._held[key] = held
        for device in held:
            self._holders[device].add(key)
        return before + held

    def _count(self, name: str) -> None:
        now, once = self._supply.on(name), self._supply.once_on(name)
        claims = {
            device: [self.claims.items[key] for key in self._holders[device]]
            for device in (once if name else ())
            if device in self._holders
        }
        held = {
            device: tuple(each.uid for claim in own for each in claim.status.reserved_for)
            for device, own in claims.items()
        }
        kept = frozenset(device for device, own in claims.items() if any(map(self._is_kept, own)))
        self.devices.put(name, NodeDevices(now, once, held, kept) if once else None)

    def _is_kept(self, claim: o.ResourceClaim) -> bool:
        """The core knows which nodes jobs use, and must be free to plan with those."""
        namespace, consumers = claim.metadata.namespace, claim.status.reserved_for
        if not consumers or any(each.resource != "pods" for each in consumers):
            return True
        pods = filter(None, (self._live_pod(namespace, each) for each in consumers))
        return not all(self._is_a_job(self._read(namespace, pod)) for pod in pods)

    def _is_a_job(self, pod: Pod) -> bool:
        return is_pinned(pod) or (not pod.is_daemon and uses_gpus(pod.spec, self._options.gpu_resources))
