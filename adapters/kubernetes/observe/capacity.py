"""What is left of each node, to foresee where kube-scheduler could bind pods."""

from collections.abc import Callable, Iterable

import msgspec

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Node, Pod
from rackward.adapters.kubernetes.observe.gangs import is_live
from rackward.adapters.kubernetes.observe.pod_fit import Amounts, amounts, as_written, refusal_of, requests_of
from rackward.adapters.kubernetes.observe.view import KubeView


class Capacity:
    """Pods that are leaving count as gone. Rackward's taint on a node that is `opened` counts as lifted."""

    def __init__(self, observed: KubeView, opened: Callable[[Node], bool]) -> None:
        self._observed, self._opened = observed, opened
        self._left: dict[str, Amounts] = {}
        self._open_to: dict[bytes, list[str]] = {}  # by the shape of a pod, less the nodes found full

    def fits(self, pod: Pod, node: Node) -> bool:
        spec, lifted = as_written(pod), names.TAINTS if self._opened(node) else ()
        return not refusal_of(node, spec, lifted) and requests_of(spec) <= self._left_of(node.metadata.name)

    def take(self, pods: Iterable[Pod]) -> bool:
        """Sets room aside for all of them, or for none."""
        taken: list[tuple[str, Amounts]] = []
        for pod in pods:
            asked = requests_of(pod.spec)
            name = next((name for name in self._nodes_for(pod) if asked <= self._left_of(name)), None)
            if name is None:
                for name, amount in taken:
                    self._left[name] += amount
                return False
            self._left[name] -= asked
            taken.append((name, asked))
        return True

    def _nodes_for(self, pod: Pod) -> list[str]:
        shape = msgspec.json.encode(as_written(pod))
        if shape not in self._open_to:
            self._open_to[shape] = [
                name for name, node in self._observed.nodes.items() if self.fits(pod, node)
            ]
        return self._open_to[shape]

    def _left_of(self, name: str) -> Amounts:
        if name not in self._left:
            pods = filter(is_live, self._observed.pods_on.get(name, {}).values())
            used = sum((requests_of(pod.spec) for pod in pods), Amounts())
            self._left[name] = amounts(self._observed.nodes[name].status.allocatable) - used
        return self._left[name]
