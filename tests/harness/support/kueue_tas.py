"""A queue and Jobs for Kueue's topology-aware scheduling, as a site and its users would write them."""

from typing import Any

from support.controllers import add_queue, queued
from support.kube_api import Object
from support.kube_kinds import KUEUE, make
from support.kube_objects import CLIQUE, HOSTNAME, indexed_job
from support.kubernetes import KubernetesLab

QUEUE = "tas"


def add_tas_queue(lab: KubernetesLab, gpus: int = 10_000, **more: Any) -> None:
    lab.create(make("Topology", QUEUE, spec={"levels": [{"nodeLabel": CLIQUE}, {"nodeLabel": HOSTNAME}]}))
    flavor = {"topologyName": QUEUE, "nodeLabels": {"kubernetes.io/os": "linux"}}
    add_queue(lab, QUEUE, gpus, topology=flavor, **more)


def tas_job(
    name: str,
    size: int,
    slice: int = 0,
    priority: str = "",
    tolerations: tuple[Object, ...] = (),
    **more: Any,
) -> Object:
    """In one rack, or else in slices. It opts in by the label, unless `managed` is False."""
    asked = {f"{KUEUE}podset-slice-required-topology": CLIQUE, f"{KUEUE}podset-slice-size": str(slice)}
    asked[f"{KUEUE}podset-preferred-topology"] = CLIQUE
    annotations = asked if slice else {f"{KUEUE}podset-required-topology": CLIQUE}
    ignored = [{"type": "DisruptionTarget"}, {"type": "TerminatedByKueue"}]
    policy = {"podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": ignored}]}}
    more["spec"] = policy | more.get("spec", {})
    pod = {"gated": False, "restart_safe": True, "pod_spec": {"tolerations": list(tolerations)}} | more
    return queued(indexed_job(name, size, annotations=annotations, **pod), QUEUE, priority)


def own_taint(name: str) -> tuple[Object, ...]:
    """The toleration by which nodes are kept for one gang alone."""
    return ({"key": "rackward.dev/held", "value": name, "effect": "NoSchedule"},)
