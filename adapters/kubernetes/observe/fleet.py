"""Kubernetes' nodes as a fleet: their racks, and their conditions, cordons and taints as signals."""

from collections.abc import Collection, Iterator, Mapping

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
)
# On AWS the last layer is the nearest, and some instance types have four.
_SWITCH_LABELS = (
    "cloud.google.com/gce-topology-block",
    *(f"topology.k8s.aws/network-node-layer-{n}" for n in (4, 3)),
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


def choose_label(nodes: Collection[Node], known: Mapping[str, str]) -> str:
    """Racks that are known keep their label, since a renamed rack would cost each job its nodes."""

    def merit(label: str) -> tuple[int, bool]:
        racks = [(rack_in(node, label), known.get(node.metadata.name)) for node in nodes]
        return sum(rack == before for rack, before in racks), any(rack for rack, _ in racks)

    in_use = [label for label in RACK_LABELS if any(label in node.metadata.labels for node in nodes)]
    return max(in_use, key=merit) if len(in_use) > 1 else (*in_use, CLIQUE)[0]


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
