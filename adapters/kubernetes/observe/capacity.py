"""What is left of each node, to foresee where kube-scheduler could bind pods."""

from collections.abc import Callable, Iterable

import msgspec

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Node, Pod
from rackward.adapters.kubernetes.observe.devices.fit import devices_for
from rackward.adapters.kubernetes.observe.devices.node_devices import NO_DEVICES
from rackward.adapters.kubernetes.observe.devices.objects import DeviceId
from rackward.adapters.kubernetes.observe.gangs import is_live
from rackward.adapters.kubernetes.observe.pod_fit import Amounts, amounts, as_written, refusal_of, requests_of
from rackward.adapters.kubernetes.observe.view import KubeView

_Share = tuple[str, Amounts, set[DeviceId]]  # of the node of that name


class Capacity:
    """Pods that are leaving count as gone. Rackward's taint on a node that is `opened` counts as lifted."""

    def __init__(self, observed: KubeView, opened: Callable[[Node], bool]) -> None:
        self._observed, self._opened = observed, opened
        self._left: dict[str, Amounts] = {}
        self._busy: dict[str, set[DeviceId]] = {}
        self._open_to: dict[bytes, list[str]] = {}  # by the shape of a pod, less the nodes found full

    def fits(self, pod: Pod, node: Node) -> bool:
        spec, lifted = as_written(pod), names.TAINTS if self._opened(node) else ()
        return not refusal_of(node, spec, lifted) and self._share(pod, node.metadata.name) is not None

    def take(self, pods: Iterable[Pod]) -> bool:
        """Sets room aside for all of them, or for none."""
        taken: list[_Share] = []
        for pod in pods:
            asked = requests_of(pod.spec)
            roomy = (name for name in self._nodes_for(pod) if asked <= self._left_of(name))
            if (share := next(filter(None, (self._share(pod, name) for name in roomy)), None)) is None:
                for name, amount, devices in taken:
                    self._left[name] += amount
                    self._busy[name] -= devices
                return False
            name, amount, devices = share
            self._left[name] -= amount
            self._busy[name] |= devices
            taken.append(share)
        return True

    def _share(self, pod: Pod, name: str) -> _Share | None:
        """What the pod would take of the node, if that much is left."""
        if not (asked := requests_of(pod.spec)) <= self._left_of(name):
            return None
        devices = devices_for(self._observed, pod.spec, self._observed.nodes[name], self._busy[name])
        return None if isinstance(devices, str) else (name, asked, devices)

    def _nodes_for(self, pod: Pod) -> list[str]:
        shape = msgspec.json.encode(as_written(pod))
        if shape not in self._open_to:
            self._open_to[shape] = [
                name for name, node in self._observed.nodes.items() if self.fits(pod, node)
            ]
        return self._open_to[shape]

    def _left_of(self, name: str) -> Amounts:
        if name not in self._left:
            pods = list(filter(is_live, self._observed.pods_on.get(name, {}).values()))
            own, uids = self._observed.devices.get(name, NO_DEVICES), {pod.metadata.uid for pod in pods}
            self._busy[name] = {*own.kept, *(key for key, by in own.held.items() if uids.intersection(by))}
            used = sum((requests_of(pod.spec) for pod in pods), Amounts())
            self._left[name] = amounts(self._observed.nodes[name].status.allocatable) - used
        return self._left[name]
