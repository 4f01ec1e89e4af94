"""What NVIDIA's DRA driver leaves on a node for a ComputeDomain.

Its kubelet plugin labels the node when it prepares a channel claim, which brings the domain's daemon there,
and takes the label off when it unprepares the claim. While the label names another domain, a pod that is
bound there stays in ContainerCreating. kube-scheduler does not know that, and sees only a free channel.
"""

from rackward.adapters.kubernetes.api.objects import Node
from rackward.adapters.kubernetes.observe.devices.objects import ClaimSpec, DeviceId

DRIVER = "compute-domain.nvidia.com"
LABEL = "resource.nvidia.com/computeDomain"


def domain_in(claim: ClaimSpec) -> str:
    for config in claim.devices.config:
        if config.opaque and config.opaque.driver == DRIVER and isinstance(config.opaque.parameters, dict):
            return str(config.opaque.parameters.get("domainID", ""))
    return ""


def domain_of(node: Node) -> str:
    return node.metadata.labels.get(LABEL, "")


def is_channel(device: DeviceId) -> bool:
    return device[0] == DRIVER and device[2].startswith("channel-")


def is_daemon(device: DeviceId) -> bool:
    """Only the driver's own pods claim it."""
    return device[0] == DRIVER and device[2].startswith("daemon-")
