"""Kubernetes' nodes as a fleet: their racks, and their conditions, cordons and taints as signals."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping

from msgspec.structs import replace

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Condition, Node, Taint
from rackward.adapters.kubernetes.observe.conditions import is_gpu_alarm, judge_alarm, rules_in
from rackward.adapters.kubernetes.observe.pod_fit import amounts, gpus_in
from rackward.adapters.kubernetes.options import Options
from rackward.adapters.signals.findings import Finding
from rackward.events.facts import Severity, SignalRaised

SOURCE = "kubernetes"
CLIQUE = "nvidia.com/gpu.clique"
# The clique first: the node itself reports it, and a provider's block may hold several.
RACK_LABELS = (
    CLIQUE,
    "cloud.google.com/gce-topology-subblock",
    "oci.oraclecloud.com/host.gpu_memory_fabric_id",
    "ds.coreweave.com/nvlink.domain",
    "topology.nebius.com/nvl-instance-group-id",
    "topology.k8s.aws/ultraserver-id",
    # Topograph's come last, since on AWS they name a capacity block.
    "accelerator.topograph.run/domain",
    "network.topology.nvidia.com/accelerator",
)
_CLIQUE_NAME = re.compile(r"[0-9a-f-]{36}\.\d+")
# On AWS the last layer is the nearest, and some instance types have four.
_SWITCH_LABELS = (
    "cloud.google.com/gce-topology-block",
    *(f"topology.k8s.aws/network-node-layer-{n}" for n in (4, 3)),
    "fabric.topograph.run/tier-0",
    "network.topology.nvidia.com/leaf",
    "network.topology.nvidia.com/block",  # the leaf, in Topograph 0.1
)

_SEVERITIES: dict[str, Severity] = {
    # The node controller says Unknown only after its own grace period. A kubelet's False often passes.
    "Ready=Unknown": "fatal",
    "Ready=False": "flaky",
    "NetworkUnavailable=True": "flaky",
    "MemoryPressure=True": "cordon",
    "DiskPressure=True": "cordon",
    "PIDPressure=True": "cordon",
    "node.kubernetes.io/out-of-service": "fatal",
    "node.cloudprovider.kubernetes.io/shutdown": "fatal",
    "cloud.google.com/impending-node-termination": "drain",
    "node.cloudprovider.kubernetes.io/uninitialized": "cordon",
    "ToBeDeletedByClusterAutoscaler": "cordon",
    "karpenter.sh/disrupted": "cordon",
}
# Kubernetes keeps pods off a node with one of these by itself, for just as long as it lasts.
NATIVE_SIGNALS = frozenset(
    f"{SOURCE}:{key.partition('=')[0]}" for key in (*_SEVERITIES, "cordon", "rack", "gpus", "test")
)


def rack_in(node: Node, label: str) -> str:
    rack = node.metadata.labels.get(label, "")
    no_domain = label == CLIQUE and not rack.partition(".")[0].strip("0-")
    return "" if no_domain else rack


def gpus_on(node: Node, options: Options) -> int:
    return gpus_in(amounts(node.status.capacity), options.gpu_resources)


def choose_label(
    nodes: Collection[Node], known: Mapping[str, str], has_gpus: Callable[[Node], bool] = lambda _: True
) -> str:
    """The one on most GPU nodes. But known racks keep theirs: a new name would cost each job its nodes."""
    in_use = [label for label in RACK_LABELS if any(label in node.metadata.labels for node in nodes)]
    if in_use in ([], [CLIQUE]):
        return CLIQUE

    def merit(label: str) -> tuple[int, int, int]:
        racks = [(node, rack) for node in nodes if (rack := rack_in(node, label))]
        kept = sum(rack == known.get(node.metadata.name) for node, rack in racks)
        return kept, sum(has_gpus(node) for node, _ in racks), len(racks)

    merits = {label: merit(label) for label in in_use}
    best = max(in_use, key=merits.__getitem__)
    # The GPU Operator takes the clique off every node while it restarts.
    withdrawn = not merits[best][0] and any(
        _CLIQUE_NAME.fullmatch(known.get(node.metadata.name, "")) for node in nodes
    )
    return CLIQUE if withdrawn else best


def switch_of(node: Node) -> str:
    return next(filter(None, map(node.metadata.labels.get, _SWITCH_LABELS)), "")


def is_silent(node: Node | None) -> bool:
    """Whether no kubelet is there to finish the deletion of a pod."""
    conditions = node.status.conditions if node else ()
    return node is None or any(each.type == "Ready" and each.status == "Unknown" for each in conditions)


def _severity(options: Options, key: str) -> Severity | None:
    severity = options.signals.get(key) or _SEVERITIES.get(key)
    return None if severity == "ignore" else severity


def _judge(options: Options, condition: Condition) -> Finding:
    key = f"{condition.type}={condition.status}"
    if key not in options.signals and is_gpu_alarm(condition):
        return judge_alarm(condition, rules_in(options.rules))
    detail = ": ".join(filter(None, (condition.reason, condition.message)))
    return Finding(key, _severity(options, key), detail or f"it is {condition.status}")


def signals_of(node: Node, options: Options, labelled: bool) -> Iterator[SignalRaised]:
    def signal(name: str, severity: Severity, detail: str) -> SignalRaised:
        return SignalRaised(node.metadata.name, f"{SOURCE}:{name}"[:400], severity, detail[:300])

    for condition in node.status.conditions:
        found = _judge(options, condition)
        if found.severity:
            yield replace(signal(condition.type, found.severity, found.what), fabric=found.fabric)
    for key in dict.fromkeys(taint.key for taint in node.spec.taints if taint.key not in names.TAINTS):
        if severity := _severity(options, key):
            yield signal(key, severity, "the node has this taint")
    if node.spec.unschedulable:
        yield signal("cordon", "cordon", "the node is cordoned")
    if not labelled:
        yield signal("rack", "cordon", "the node has lost its rack label")
    has, offers = (
        gpus_in(amounts(part), options.gpu_resources)
        for part in (node.status.capacity, node.status.allocatable)
    )
    if offers < has:  # also while the device plugin restarts, so nobody is stopped for it
        yield signal("gpus", "cordon", f"{offers} of its {has} GPUs are allocatable")


def lasting_taints(node: Node, options: Options) -> tuple[Taint, ...]:
    """Those that say who may use the node. The others are signals, follow from one, or are fences."""
    return tuple(
        taint
        for taint in node.spec.taints
        if taint.effect != "PreferNoSchedule"
        and not taint.key.startswith((names.PREFIX, "node.kubernetes.io/"))
        and not _severity(options, taint.key)
    )
