"""Reads a pod's claims through their templates and classes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import asdict

from rackward.adapters.kubernetes.api.informer import Key
from rackward.adapters.kubernetes.api.objects import PodClaim, PodSpec
from rackward.adapters.kubernetes.observe.devices.compute_domain import domain_in
from rackward.adapters.kubernetes.observe.devices.needs import Choice, ClaimingSpec, Need, Want
from rackward.adapters.kubernetes.observe.devices.objects import (
    ClaimSpec,
    Consumer,
    DeviceClass,
    Request,
    ResourceClaim,
    ResourceClaimTemplate,
    is_gpu_driver,
)
from rackward.events.jobs import MAX_GPUS


@dataclass
class Claims:
    """The mappings are the informers' own."""

    classes: Mapping[Key, DeviceClass]
    templates: Mapping[Key, ResourceClaimTemplate]
    claims: Mapping[Key, ResourceClaim]

    def read(self, namespace: str, spec: PodSpec, keeps: Callable[[Consumer], bool]) -> ClaimingSpec:
        """A named claim moves with its pod, unless it has a consumer that `keeps` it where it is."""
        gpus = sum(count for each in spec.resource_claims for count in self._gpus(namespace, each))
        return ClaimingSpec(**asdict(spec), need=self._need(namespace, spec, keeps), gpus=gpus)

    def choice_of(self, request: Request) -> Choice:
        known = self.classes.get(("", request.device_class_name), DeviceClass())
        selectors = tuple(each.cel.expression for each in (*known.spec.selectors, *request.selectors))
        count = None if request.allocation_mode == "All" else max(request.count, 1)
        return Choice(request.device_class_name, selectors, count, request.tolerations)

    def _need(self, namespace: str, spec: PodSpec, keeps: Callable[[Consumer], bool]) -> Need:
        wants, allocated, domain = list[Want](), [], ""
        for each in spec.resource_claims:
            name, named = each.source, bool(each.resource_claim_name)
            if (found := self._spec_of(namespace, each)) is None:
                kind = "ResourceClaim" if named else "ResourceClaimTemplate"
                return Need(problem=f"its {kind} {name}, which does not exist")
            domain = domain or domain_in(found)
            status = (self.claims[namespace, name] if named else ResourceClaim()).status
            if status.allocation and (not status.reserved_for or any(map(keeps, status.reserved_for))):
                allocated += [(name, where)] if (where := status.allocation.node_selector) else []
                continue
            for request in found.devices.requests:
                choices = tuple(map(self.choice_of, request.choices))
                if lacking := [c.device_class for c in choices if ("", c.device_class) not in self.classes]:
                    return Need(problem=f"its claim {name}, whose DeviceClass {lacking[0]} does not exist")
                if not request.choices[0].admin_access:
                    wants.append(Want(name, choices, named))
        return Need(tuple(wants), tuple(allocated), domain)

    def _gpus(self, namespace: str, claim: PodClaim) -> Iterator[int]:
        """What cannot be read may be a GPU, and its node must not pass for idle."""
        if (found := self._spec_of(namespace, claim)) is None:
            yield 1
            return
        for request in found.devices.requests:
            choices = (self.choice_of(each) for each in request.choices if not each.admin_access)
            yield min(filter(None, map(_gpus_in, choices)), default=0)

    def _spec_of(self, namespace: str, claim: PodClaim) -> ClaimSpec | None:
        if claim.resource_claim_name:
            named = self.claims.get((namespace, claim.source))
            return named.spec if named else None
        template = self.templates.get((namespace, claim.source))
        return template.spec.spec if template else None


def _gpus_in(choice: Choice) -> int:
    driver = choice.selection.driver
    if not driver or choice.device_class.startswith("mig."):
        return 1
    return (choice.count or MAX_GPUS) if is_gpu_driver(driver) else 0
