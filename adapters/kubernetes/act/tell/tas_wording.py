"""What is said of a repair whose nodes Kueue's topology-aware scheduling chooses."""

from collections.abc import Mapping, Sequence

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act.tas_fences import is_out_of_service
from rackward.adapters.kubernetes.act.tell.wording import without_source
from rackward.adapters.kubernetes.api.objects import Node, PodSpec
from rackward.adapters.kubernetes.observe.pod_fit import refusal_of
from rackward.files.messages import first_few
from rackward.state.cluster import Cluster


def with_reason(cluster: Cluster, name: str) -> str:
    known = cluster.nodes.get(name)
    return f"{name} ({without_source(known.reason)})" if known and known.reason else name


def unusable(
    cluster: Cluster, nodes: Mapping[str, Node], kept: Sequence[str], specs: Sequence[PodSpec]
) -> list[str]:
    """A clause for each of the kept nodes that Kueue cannot give to these pods."""

    def why(name: str) -> str:
        if (node := nodes.get(name)) is None:
            return f"{name} is gone"
        if is_out_of_service(cluster, name) and not node.spec.unschedulable:
            return f"{with_reason(cluster, name)} is out of service"
        refusal = max((refusal_of(node, spec, (names.SPARE, names.HELD)) for spec in specs), default="")
        return refusal and f"{name} {refusal}"

    return list(filter(None, map(why, kept)))


def of_eviction(kept: int, racks: str, timeout: str, closed: Sequence[str]) -> str:
    if not closed:
        return f"Kueue has evicted it. {kept} nodes in {racks} are kept for it for up to {timeout}"
    return (
        f"Kueue has evicted it. Only {kept - len(closed)} of the {kept} nodes that are kept for it in "
        f"{racks}, for up to {timeout}, can be used: {first_few(list(closed))}"
    )
