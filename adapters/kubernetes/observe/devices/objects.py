"""The parts of resource.k8s.io that the adapter reads, in v1 and in the beta versions."""

from typing import Any

from msgspec import field

from rackward.adapters.kubernetes.api.objects import NodeTerms, Object, Part, Taint, Toleration

GROUP = "resource.k8s.io"
VERSIONS = ("v1", "v1beta2", "v1beta1")  # from Kubernetes 1.34, 1.33 and 1.32
PLURALS = ("resourceslices", "deviceclasses", "resourceclaimtemplates", "resourceclaims")

DeviceId = tuple[str, str, str]  # driver, pool and name


class Device(Part, frozen=True, kw_only=True):
    name: str = ""
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)  # each value is under its type
    capacity: dict[str, dict[str, Any]] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    allow_multiple_allocations: bool = False
    basic: "Device | None" = None  # in v1beta1 it has all but the name


class Pool(Part, frozen=True, kw_only=True):
    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(Part, frozen=True, kw_only=True):
    driver: str = ""
    pool: Pool = field(default_factory=Pool)
    node_name: str = ""  # none, for devices that several nodes can reach
    devices: tuple[Device, ...] = ()


class ResourceSlice(Object, frozen=True, kw_only=True):
    spec: SliceSpec = field(default_factory=SliceSpec)


class Cel(Part, frozen=True, kw_only=True):
    expression: str = ""


class DeviceSelector(Part, frozen=True, kw_only=True):
    cel: Cel = field(default_factory=Cel)


class ClassSpec(Part, frozen=True, kw_only=True):
    selectors: tuple[DeviceSelector, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(Object, frozen=True, kw_only=True):
    spec: ClassSpec = field(default_factory=ClassSpec)


class Request(Part, frozen=True, kw_only=True):
    device_class_name: str = ""
    selectors: tuple[DeviceSelector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: tuple[Toleration, ...] = ()
    exactly: "Request | None" = None  # in v1beta1 its fields stand in the request itself
    first_available: "tuple[Request, ...]" = ()

    @property
    def choices(self) -> "tuple[Request, ...]":
        return self.first_available or (self.exactly or self,)


class Opaque(Part, frozen=True, kw_only=True):
    driver: str = ""
    parameters: Any = None


class Config(Part, frozen=True, kw_only=True):
    opaque: Opaque | None = None


class Requests(Part, frozen=True, kw_only=True):
    requests: tuple[Request, ...] = ()
    config: tuple[Config, ...] = ()


class ClaimSpec(Part, frozen=True, kw_only=True):
    devices: Requests = field(default_factory=Requests)


class TemplateSpec(Part, frozen=True, kw_only=True):
    spec: ClaimSpec = field(default_factory=ClaimSpec)


class ResourceClaimTemplate(Object, frozen=True, kw_only=True):
    spec: TemplateSpec = field(default_factory=TemplateSpec)


class Result(Part, frozen=True, kw_only=True):
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool | None = None


class Results(Part, frozen=True, kw_only=True):
    results: tuple[Result, ...] = ()


class Allocation(Part, frozen=True, kw_only=True):
    devices: Results = field(default_factory=Results)
    node_selector: NodeTerms | None = None


class Consumer(Part, frozen=True, kw_only=True):
    resource: str = ""
    name: str = ""
    uid: str = ""


class ClaimStatus(Part, frozen=True, kw_only=True):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()


class ResourceClaim(Object, frozen=True, kw_only=True):
    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: ClaimStatus = field(default_factory=ClaimStatus)

    @property
    def held(self) -> list[DeviceId]:
        """Access for an administrator keeps nobody else from a device."""
        results = self.status.allocation.devices.results if self.status.allocation else ()
        return [(each.driver, each.pool, each.device) for each in results if not each.admin_access]


def is_gpu_driver(driver: str) -> bool:
    return driver.startswith("gpu.")  # gpu.nvidia.com, gpu.amd.com
