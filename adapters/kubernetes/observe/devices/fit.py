"""Which nodes have the devices that a pod claims."""

from collections.abc import Set

from rackward.adapters.kubernetes.api.objects import Node, PodSpec
from rackward.adapters.kubernetes.observe.changes import Changed
from rackward.adapters.kubernetes.observe.devices.compute_domain import domain_of, is_channel
from rackward.adapters.kubernetes.observe.devices.needs import NO_NEED, Choice, allot, is_shared, need_of
from rackward.adapters.kubernetes.observe.devices.node_devices import NO_DEVICES
from rackward.adapters.kubernetes.observe.devices.objects import DeviceId
from rackward.adapters.kubernetes.observe.devices.supply import ANY_NODE, Stock
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.pod_fit import in_terms
from rackward.adapters.kubernetes.observe.view import KubeView

_Requests = tuple[tuple[Choice, ...], ...]
_KEPT_REQUESTS = 200


def shared_devices(observed: KubeView) -> Stock:
    return observed.devices.get(ANY_NODE, NO_DEVICES).once


def devices_for(observed: KubeView, spec: PodSpec, node: Node, busy: Set[DeviceId]) -> set[DeviceId] | str:
    """Those that the pod could get there now, or else the claim that keeps it off."""
    need = need_of(spec)
    if elsewhere := _allocated_elsewhere(spec, node):
        return elsewhere
    stock = observed.devices.get(node.metadata.name, NO_DEVICES).now
    found = allot(need.requests, stock, busy, shared_devices(observed))
    return str(need.wants[found]) if isinstance(found, int) else found


def device_refusal(observed: KubeView, spec: PodSpec, node: Node) -> str:
    """Why the node would not take the pod even once other jobs have left it."""
    found = devices_for(observed, spec, node, observed.devices.get(node.metadata.name, NO_DEVICES).kept)
    return f"cannot meet {found}" if isinstance(found, str) else ""


def in_other_domain(spec: PodSpec, node: Node) -> bool:
    own = need_of(spec).domain
    return bool(own) and domain_of(node) not in ("", own)


def claim_problem(gang: Gang, observed: KubeView) -> str:
    """What keeps it from starting on any nodes."""
    for role in gang.roles:
        for want in need_of(role.template.spec).wants if role.count > 1 else ():
            if want.named and not is_shared(want.choices, shared_devices(observed)):
                return (
                    f"its ResourceClaim {want.claim}, which pods on different nodes cannot share: "
                    "name a ResourceClaimTemplate instead"
                )
    return next(filter(None, (need_of(spec).problem for spec in gang.shapes.values())), "")


def _allocated_elsewhere(spec: PodSpec, node: Node) -> str:
    away = (name for name, where in need_of(spec).allocated if not in_terms(node, where))
    return next((f"its claim {name}, which is allocated on another node" for name in away), "")


class DeviceFit:
    """Many gangs claim the same. For each such claim, it keeps the nodes that fall short."""

    def __init__(self) -> None:
        self._short: dict[_Requests, dict[str, tuple[int, bool]]] = {}  # which request, and whether for good
        self._stranded: dict[str, str] = {}  # nodes with the label of a domain that has no channel there

    def refresh(self, observed: KubeView, changed: Changed) -> bool:
        """Whether an answer may have changed."""
        anew = changed.everything or ANY_NODE in changed.nodes or len(self._short) > _KEPT_REQUESTS
        if anew:
            self._short, self._stranded = {}, {}
        differs = anew
        for name in observed.rack_of if anew else changed.nodes & observed.rack_of.keys():
            domain = domain_of(observed.nodes[name])
            left = "" if any(map(is_channel, observed.devices.get(name, NO_DEVICES).held)) else domain
            differs |= left != self._stranded.pop(name, "")
            self._stranded |= {name: left} if left else {}
            for requests, short in self._short.items():
                lack = _lack(observed, requests, name)
                differs |= lack != short.pop(name, None)
                short |= {name: lack} if lack else {}
        return differs

    def obstacles(self, spec: PodSpec, observed: KubeView) -> dict[str, tuple[str, bool]]:
        """By node, the claim that keeps the pod off it, and whether that is for good."""
        if (need := need_of(spec)) == NO_NEED:
            return {}
        if (requests := need.requests) not in self._short:
            lacks = ((name, _lack(observed, requests, name)) for name in observed.rack_of)
            self._short[requests] = {name: lack for name, lack in lacks if lack}
        found = {
            name: ("its ComputeDomain's need of a node that no other domain has labelled", False)
            for name in self._stranded
            if in_other_domain(spec, observed.nodes[name])
        }
        for name in observed.rack_of if need.allocated else ():
            if why := _allocated_elsewhere(spec, observed.nodes[name]):
                found[name] = (why, False)
        words = list(map(str, need.wants))
        return found | {name: (words[at], lasts) for name, (at, lasts) in self._short[requests].items()}


def _lack(observed: KubeView, requests: _Requests, name: str) -> tuple[int, bool] | None:
    devices, shared = observed.devices.get(name, NO_DEVICES), shared_devices(observed)
    if not isinstance(now := allot(requests, devices.now, devices.kept, shared), int):
        return None
    ever = allot(requests, devices.once, None, shared)
    return (ever, True) if isinstance(ever, int) else (now, False)
