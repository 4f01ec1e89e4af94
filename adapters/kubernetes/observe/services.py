"""Which service a gang is a replica of."""

from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.workloads.blueprint import is_of_kind
from rackward.adapters.kubernetes.observe.workloads.ray import RAY_SERVICE
from rackward.events.jobs import Service

SURGE_WITHIN = 900.0  # a large model takes minutes to load


def service_of(gang: Gang) -> Service | None:
    if serving := gang.serving:
        lead_time = SURGE_WITHIN if serving.max_surge else 0.0
        return Service(f"{gang.namespace}/{gang.meta.name}", serving.may_move, lead_time)
    owner = gang.meta.controller
    if owner and is_of_kind(owner, RAY_SERVICE):
        return Service(f"{gang.namespace}/{owner.name[:253]}")
    if gang.has_workload or gang.size > 1 or owner is None or owner.kind != "ReplicaSet":
        return None
    # A Deployment names each of its ReplicaSets after itself and this label.
    revision = gang.meta.labels.get("pod-template-hash", "")
    return Service(f"{gang.namespace}/{owner.name.removesuffix(f'-{revision}')[:253]}")
