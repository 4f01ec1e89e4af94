"""One node's devices: who holds them, what they add to its resources, and what their taints say."""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.kubernetes.api.objects import Node
from rackward.adapters.kubernetes.observe.conditions import rules_in
from rackward.adapters.kubernetes.observe.devices.needs import Choice, is_usable
from rackward.adapters.kubernetes.observe.devices.objects import DeviceId, is_gpu_driver
from rackward.adapters.kubernetes.observe.devices.supply import Stock
from rackward.adapters.kubernetes.observe.fleet import SOURCE, gpus_on
from rackward.adapters.kubernetes.observe.pod_fit import thousandths
from rackward.adapters.kubernetes.options import Options
from rackward.adapters.signals.findings import Finding, gravest_first
from rackward.events.facts import SignalRaised

_XID, _GPU_LOST = "gpu.nvidia.com/xid", "gpu.nvidia.com/gpu-lost"


class NodeDevices(Struct, frozen=True):
    now: Stock = {}
    once: Stock = {}  # with those that have gone
    held: Mapping[DeviceId, tuple[str, ...]] = {}  # with the uids of their consumers
    kept: frozenset[DeviceId] = frozenset()  # held by something that is no job, so that no plan frees them


NO_DEVICES = NodeDevices()


def with_resources(node: Node, devices: NodeDevices, served: Mapping[str, Choice], options: Options) -> Node:
    """The node as a device plugin would show it. `served` has the extended resources that classes serve.

    GPUs that only a claim can get go under a name that no pod requests, so that they count as its GPUs.
    """
    counts: dict[str, tuple[int, int]] = {}
    for resource, choice in served.items() if devices.once else ():
        if not thousandths(node.status.allocatable.get(resource, 0)):  # a device plugin comes first
            test = choice.selection.test
            had, has = (
                sum(test(key[0], each) and is_usable(each) for key, each in stock.items())
                for stock in (devices.once | devices.now, devices.now)
            )
            counts |= {resource: (had, has)} if had else {}
    counted = any(name.startswith(options.gpu_resources) for name in counts) or gpus_on(node, options)
    if options.gpu_resources and not counted and (had := _gpus(devices.once)):
        counts[f"{options.gpu_resources[0]}.claimable"] = (had, _gpus(devices.now))
    if not counts:
        return node
    capacity = node.status.capacity | {name: had for name, (had, _) in counts.items()}
    allocatable = node.status.allocatable | {name: has for name, (_, has) in counts.items()}
    return replace(node, status=replace(node.status, capacity=capacity, allocatable=allocatable))


def _gpus(stock: Stock) -> int:
    """Whole ones. NVIDIA's driver also lists them for passthrough, and their MIG devices."""
    types = (each.attributes.get("type", {}) for key, each in stock.items() if is_gpu_driver(key[0]))
    return sum(each.get("string") not in ("mig", "vfio") for each in types)


def taint_signals(name: str, devices: NodeDevices, options: Options) -> Iterator[SignalRaised]:
    """With its health check on, NVIDIA's driver taints a GPU that has had an Xid, or is lost."""
    found: dict[str, list[Finding]] = {}
    for device in (devices.once | devices.now).values():
        for taint in device.taints:
            if taint.key == _GPU_LOST:
                found.setdefault(taint.key, []).append(rules_in(options.rules).finding("gpu-lost"))
            elif taint.key == _XID and taint.value.isdecimal():
                found.setdefault(taint.key, []).append(rules_in(options.rules).for_xid(int(taint.value)))
    for key, findings in found.items():
        worst = min(findings, key=gravest_first)
        severity = options.signals.get(key) or worst.severity
        if severity and severity != "ignore":
            yield SignalRaised(name, f"{SOURCE}:{key}", severity, worst.what[:300], fabric=worst.fabric)
