"""Objects of resource.k8s.io/v1 as NVIDIA's DRA driver and its users write them."""

from collections.abc import Iterable
from typing import Any

from support.kube_api import Object

GPUS, DOMAINS = "gpu.nvidia.com", "compute-domain.nvidia.com"
CHANNEL, DAEMON = "compute-domain-default-channel.nvidia.com", "compute-domain-daemon.nvidia.com"
DOMAIN_LABEL = "resource.nvidia.com/computeDomain"


def _object(kind: str, name: str, spec: Object, namespace: str = "") -> Object:
    meta = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": meta, "spec": spec}


def device_class(name: str, driver: str, kind: str, **more: Any) -> Object:
    selector = f"device.driver == '{driver}' && device.attributes['{driver}'].type == '{kind}'"
    selector += f" && device.attributes['{driver}'].id == 0" * (kind == "channel")
    return _object("DeviceClass", name, {"selectors": [{"cel": {"expression": selector}}], **more})


def device_classes() -> list[Object]:
    return [
        device_class(GPUS, GPUS, "gpu", extendedResourceName="nvidia.com/gpu"),
        device_class(CHANNEL, DOMAINS, "channel"),
        device_class(DAEMON, DOMAINS, "daemon"),
    ]


def gpu(number: int, product: str = "NVIDIA GB200", **more: Any) -> Object:
    attributes = {
        "type": {"string": "gpu"},
        "productName": {"string": product},
        "architecture": {"string": "Blackwell"},
        "cudaComputeCapability": {"version": "10.0.0"},
    }
    capacity = {"memory": {"value": "186Gi"}}
    return {"name": f"gpu-{number}", "attributes": attributes, "capacity": capacity, **more}


def resource_slice(node: str, driver: str, devices: Iterable[Object], generation: int = 1) -> Object:
    pool = {"name": node, "generation": generation, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": list(devices)}
    return _object("ResourceSlice", f"{node}-{driver}-{generation}", spec)


def gpu_slice(node: str, count: int = 4, generation: int = 1, **more: Any) -> Object:
    return resource_slice(node, GPUS, (gpu(number, **more) for number in range(count)), generation)


def imex_slice(node: str) -> Object:
    devices = (
        {"name": f"{kind}-0", "attributes": {"type": {"string": kind}, "id": {"int": 0}}}
        for kind in ("channel", "daemon")
    )
    return resource_slice(node, DOMAINS, devices)


def request(of: str = GPUS, count: int = 4, selector: str = "", **more: Any) -> Object:
    selectors = [{"cel": {"expression": selector}}] if selector else []
    return {"deviceClassName": of, "count": count, "selectors": selectors, **more}


def _requests(requests: Iterable[Object]) -> Object:
    return {"requests": [{"name": f"r{number}", "exactly": one} for number, one in enumerate(requests)]}


def claim_template(name: str, *requests: Object, namespace: str = "default") -> Object:
    return _object("ResourceClaimTemplate", name, {"spec": {"devices": _requests(requests)}}, namespace)


def claim(name: str, *requests: Object) -> Object:
    return _object("ResourceClaim", name, {"devices": _requests(requests)}, "default")


def domain_template(name: str, domain: str, of: str = CHANNEL, namespace: str = "default") -> Object:
    made = claim_template(name, request(of, 1), namespace=namespace)
    kind = "ComputeDomainChannelConfig" if of == CHANNEL else "ComputeDomainDaemonConfig"
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "domainID": domain}
    made["spec"]["spec"]["devices"]["config"] = [{"opaque": {"driver": DOMAINS, "parameters": parameters}}]
    return made


def claiming(*sources: str, key: str = "resourceClaimTemplateName", **more: Any) -> Object:
    """The keywords of `pod_template` for a pod that has these claims, and requests no GPUs besides."""
    resources = {"claims": [{"name": name} for name in sources]}
    spec = {
        "resourceClaims": [{"name": name, key: name} for name in sources],
        "containers": [{"name": "main", "image": "trainer", "resources": resources}],
    }
    return {"pod_spec": spec | more}
