"""What `exclusive-topology` means for a gang: its slices, whom it keeps out, and which pods must follow."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from rackward.adapters.kubernetes.api.objects import Node, Pod
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, is_live
from rackward.events.jobs import Kin, Limits, Terms


def with_kin(terms: Terms, gang: Gang) -> Terms:
    """Also for a gang that Rackward does not place, since those that it does must keep clear of it."""
    kins = [part[0].kin for part in gang.by_slice().values()]
    if gang.other_domain:
        kins = [kin and Kin(kin.families) for kin in kins]
    if len(set(kins)) <= 1:
        return replace(terms, kin=next(iter(kins), None))
    if gang.problem:
        return terms
    limits = terms.roles or [Limits()] * len(kins)
    return replace(terms, roles=tuple(replace(own, kin=kin) for own, kin in zip(limits, kins, strict=False)))


def why_not_placed(gang: Gang) -> str:
    """For a gang with an `other_domain`."""
    return f"its exclusive-topology is by {gang.other_domain[:200]}, which is not the label of racks"


def anchors(gang: Gang) -> list[Pod]:
    """Its live pods with no GPUs that must be in the rack of its first rank."""
    return [pod for pod in gang.followers if gang.kind.anchored_by(pod) and is_live(pod)]


def selector_for(gang: Gang, follower: Pod, first: Node | None) -> dict[str, str] | None:
    """What keeps a pod with no GPUs beside the first rank, if it must be. None while that has no node."""
    if not (label := gang.kind.anchored_by(follower)):
        return {}
    return {label: first.metadata.labels[label]} if first and label in first.metadata.labels else None


def left_behind(gang: Gang, nodes: Sequence[str | None], known: Mapping[str, Node]) -> list[Pod]:
    """Pods that select a rack which their leader has left. Neither controller would delete them."""

    def strays(pod: Pod, label: str, leader: int) -> bool:
        node = known.get(nodes[max(leader, 0)] or "")
        domain = node.metadata.labels.get(label) if node else None
        host = known.get(pod.spec.node_name)
        own = host.metadata.labels if host else pod.spec.node_selector
        return domain is not None and own.get(label, domain) != domain

    waiting = ((rank, pod, gang.kind.follows(pod)) for rank, pod in gang.live if has_gate(pod))
    return [
        *(pod for rank, pod, tie in waiting if tie and strays(pod, tie.label, rank - tie.behind)),
        *(pod for pod in anchors(gang) if not has_gate(pod) and strays(pod, gang.kind.anchored_by(pod), 0)),
    ]
