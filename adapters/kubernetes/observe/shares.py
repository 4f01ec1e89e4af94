"""How much of a node a gang of one pod takes.

The core packs by GPUs alone. So a pod counts for as many GPUs as match its largest request, and the pods
that the core puts on one node then fit there in CPU and memory too.
"""

from statistics import median_low

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.observe.allowed_nodes import AllowedNodes
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, is_live, is_pinned
from rackward.adapters.kubernetes.observe.pod_fit import amounts, as_written, gpus_in, requests_of
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.options import Options
from rackward.events.jobs import MAX_GPUS


def _gpus_requested(gang: Gang, options: Options) -> int:
    """0 unless it is one pod that lets others share its node, and whose GPUs can be counted."""
    exclusive = gang.annotations.get(names.EXCLUSIVE, "false").strip().lower() not in ("false", "no", "0")
    if gang.size != 1 or exclusive or not gang.examples:
        return 0
    spec = gang.examples[0].spec
    asked = requests_of(spec)
    uncounted = spec.resource_claims or any("/mig-" in name or name.endswith(".shared") for name in asked)
    return 0 if uncounted else gpus_in(asked, options.gpu_resources)


def share_of(
    gang: Gang, allowed: AllowedNodes, observed: KubeView, options: Options
) -> tuple[int | None, str]:
    """The GPUs that it counts for, or None for whole nodes. With a note, if it requests fewer."""
    if not (requested := _gpus_requested(gang, options)):
        return None, ""
    spec = as_written(gang.examples[0])
    asked = requests_of(spec)
    if not (rooms := allowed.rooms_for(spec, observed)):
        return None, ""
    typical = {name: max(median_low(room[name] for room in rooms), 1) for name in asked}
    if requested >= (whole := min(gpus_in(typical, options.gpu_resources), MAX_GPUS)):
        return None, ""
    count, resource = max((-(-amount * whole // typical[name]), name) for name, amount in asked.items())
    if count <= requested:
        return requested, ""
    note = f"its request for {resource} makes it count for {min(count, whole)} of a node's {whole} GPUs"
    return count if count < whole else None, note


def shortage_on(observed: KubeView, gang: Gang, name: str | None) -> str:
    """A resource of which the pods that are on the node, or pinned to it, leave its gated pod too little.

    Shares rule that out on a typical node, but pods with no GPUs may take more of this one.
    """
    pod, node = next((pod for _, pod in gang.live if has_gate(pod)), None), observed.nodes.get(name or "")
    if pod is None or node is None:
        return ""
    left, hostname = amounts(node.status.allocatable), node.metadata.labels.get(names.HOSTNAME)
    evicted = observed.pods.preemptible_on
    for place in (name or "", ""):
        for key, other in observed.pods_on.get(place, {}).items():
            here = place or (is_pinned(other) and other.spec.node_selector[names.HOSTNAME] == hostname)
            if here and is_live(other) and key not in evicted.get(place, ()):
                left -= requests_of(other.spec)
    return min(requests_of(pod.spec) - left, default="")
