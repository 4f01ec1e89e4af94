"""The parts of Kubernetes' objects that the adapter reads. Other fields are skipped while decoding."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct, field

Quantities = dict[str, str | int | float]


class Kind(Struct, frozen=True):
    name: str
    api_version: str

    @property
    def group(self) -> str:
        return self.api_version.partition("/")[0]

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"

    def path(self, namespace: str = "", name: str = "") -> str:
        parts = ("/apis", self.api_version, namespace and f"namespaces/{namespace}", self.plural, name)
        return "/".join(filter(None, parts))


class Part(Struct, frozen=True, kw_only=True, rename="camel"):
    pass


class Owner(Part, frozen=True, kw_only=True):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Meta(Part, frozen=True, kw_only=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None  # when the grace period ends
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()

    @property
    def created(self) -> str:
        """It sorts by age. A template has none."""
        return self.creation_timestamp or ""

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)


class Object(Part, frozen=True, kw_only=True):
    metadata: Meta = field(default_factory=Meta)


class Condition(Part, frozen=True, kw_only=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


def is_true(conditions: Iterable[Condition], kind: str) -> bool:
    return any((each.type, each.status) == (kind, "True") for each in conditions)


class Taint(Part, frozen=True, kw_only=True, omit_defaults=True):
    key: str = ""
    value: str = ""
    effect: str = ""
    time_added: str | None = None


class NodeSpec(Part, frozen=True, kw_only=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeStatus(Part, frozen=True, kw_only=True):
    capacity: Quantities = {}
    allocatable: Quantities = {}
    conditions: tuple[Condition, ...] = ()


class Node(Object, frozen=True, kw_only=True):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


class Requirement(Part, frozen=True, kw_only=True):
    key: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()


class NodeTerm(Part, frozen=True, kw_only=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeTerms(Part, frozen=True, kw_only=True):
    node_selector_terms: tuple[NodeTerm, ...] = ()


class NodeAffinity(Part, frozen=True, kw_only=True):
    required: NodeTerms | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")


class Affinity(Part, frozen=True, kw_only=True):
    node_affinity: NodeAffinity | None = None


class Toleration(Part, frozen=True, kw_only=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Resources(Part, frozen=True, kw_only=True):
    requests: Quantities = {}
    limits: Quantities = {}


class Container(Part, frozen=True, kw_only=True):
    name: str = ""
    resources: Resources = field(default_factory=Resources)
    restart_policy: str = ""


class Named(Part, frozen=True, kw_only=True):
    name: str = ""


class PodClaim(Named, frozen=True, kw_only=True):
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""

    @property
    def source(self) -> str:
        return self.resource_claim_name or self.resource_claim_template_name


class PodSpec(Part, frozen=True, kw_only=True):
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    scheduling_gates: tuple[Named, ...] = ()
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources | None = None
    overhead: Quantities = {}
    resource_claims: tuple[PodClaim, ...] = ()
    priority: int = 0
    termination_grace_period_seconds: int = 30

    @property
    def claimed_gpus(self) -> int:
        """Until its claims are read, each may be for one."""
        return len(self.resource_claims)


class Waiting(Part, frozen=True, kw_only=True):
    reason: str = ""
    message: str = ""


class Run(Part, frozen=True, kw_only=True):
    started_at: str | None = None


class Terminated(Run, frozen=True, kw_only=True):
    finished_at: str | None = None
    exit_code: int = 0
    reason: str = ""


class ContainerState(Part, frozen=True, kw_only=True):
    waiting: Waiting | None = None
    running: Run | None = None
    terminated: Terminated | None = None


class ContainerStatus(Part, frozen=True, kw_only=True):
    name: str = ""
    restart_count: int = 0
    state: ContainerState = field(default_factory=ContainerState)


class PodStatus(Part, frozen=True, kw_only=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    pod_ip: str = field(default="", name="podIP")
    container_statuses: tuple[ContainerStatus, ...] = ()
    conditions: tuple[Condition, ...] = ()


class Pod(Object, frozen=True, kw_only=True):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def is_daemon(self) -> bool:
        return (owner := self.metadata.controller) is not None and owner.kind == "DaemonSet"


class Selector(Part, frozen=True, kw_only=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()


class BudgetSpec(Part, frozen=True, kw_only=True):
    selector: Selector | None = None
    min_available: int | str | None = None
    max_unavailable: int | str | None = None


class BudgetStatus(Part, frozen=True, kw_only=True):
    disruptions_allowed: int = 0
    current_healthy: int = 0


class Budget(Object, frozen=True, kw_only=True):
    spec: BudgetSpec = field(default_factory=BudgetSpec)
    status: BudgetStatus = field(default_factory=BudgetStatus)


class Workload(Object, frozen=True, kw_only=True):
    """A Job, or a custom resource. Their schemas are not Rackward's to trust, so they are read late."""

    spec: Any = None
    status: Any = None


class ConfigMap(Object, frozen=True, kw_only=True):
    data: dict[str, str] = {}
