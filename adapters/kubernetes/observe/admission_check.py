"""Rackward as Kueue's AdmissionCheck: which Workloads wait for it, and their gangs as they will be admitted.

Such a gang wants nodes before it has pods, and goes on wanting them between two reservations of quota.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import (
    Condition,
    Kind,
    Named,
    Object,
    Part,
    Pod,
    Toleration,
    is_true,
)
from rackward.adapters.kubernetes.observe.gangs import KUEUE, Gang, has_gate, is_bound, opts_in
from rackward.adapters.kubernetes.observe.kueue import CheckState, Quota, awaits_admission, has_kueues_gate
from rackward.state.records import Job

CONTROLLER = names.GATE
CLAIM = f"{names.PREFIX}retrying"  # on a Workload
CHECK, FLAVOR, CLUSTER_QUEUE = (
    Kind(name, "kueue.x-k8s.io/v1beta2") for name in ("AdmissionCheck", "ResourceFlavor", "ClusterQueue")
)


class _CheckSpec(Part, frozen=True, kw_only=True):
    controller_name: str = ""


class _CheckStatus(Part, frozen=True, kw_only=True):
    conditions: tuple[Condition, ...] = ()


class AdmissionCheck(Object, frozen=True, kw_only=True):
    spec: _CheckSpec = field(default_factory=_CheckSpec)
    status: _CheckStatus = field(default_factory=_CheckStatus)

    @property
    def is_active(self) -> bool:
        return is_true(self.status.conditions, "Active")


class _FlavorSpec(Part, frozen=True, kw_only=True):
    node_labels: dict[str, str] = field(default_factory=dict)
    tolerations: tuple[Toleration, ...] = ()
    topology_name: str | None = None


class Flavor(Object, frozen=True, kw_only=True):
    spec: _FlavorSpec = field(default_factory=_FlavorSpec)


class Claim(Struct, frozen=True):
    """Left on a Workload that is answered Retry. While it is there, the gang keeps its place."""

    retries: int
    until: float  # when the back-off that Rackward asked for ends
    flavors: dict[str, list[str]]  # by pod set, as of its last reservation


class Checks(Struct, frozen=True):
    """Rackward's own AdmissionChecks, and Kueue's flavors, by name."""

    own: Mapping[str, AdmissionCheck] = {}
    flavors: Mapping[str, Flavor] = {}

    def states_of(self, quota: Quota) -> dict[int, CheckState]:
        """By their places in the Workload's list."""
        return {n: each for n, each in enumerate(quota.status.admission_checks) if each.name in self.own}

    @property
    def injects_gate(self) -> bool:
        """The chart says so on its check, since a template alone does not show it."""
        return any(names.INJECTED in each.metadata.annotations for each in self.own.values())


def checks_in(checks: Iterable[AdmissionCheck], flavors: Iterable[Flavor]) -> Checks:
    own = {each.metadata.name: each for each in checks if each.spec.controller_name == CONTROLLER}
    return Checks(own, {each.metadata.name: each for each in flavors})


def claim_on(quota: Quota) -> Claim | None:
    with suppress(KeyError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(quota.metadata.annotations[CLAIM], type=Claim)
    return None


def may_run(quota: Quota) -> bool:
    return quota.spec.active is not False and not quota.holds("Finished")


def is_reserved(quota: Quota) -> bool:
    """An evicted one still has its quota for a moment."""
    return quota.is_held and may_run(quota) and not quota.holds("Evicted")


def has_topology(quota: Quota) -> bool:
    return any(each.topology_assignment or each.delayed_topology_request for each in quota.assignments)


def is_cut_down(quota: Quota) -> bool:
    """By partial admission, after which it is another gang than the one that Rackward sees."""
    asked = {each.name: each.count for each in quota.spec.pod_sets}
    return any(each.count not in (None, asked.get(each.name)) for each in quota.assignments)


def flavors_of(quota: Quota) -> dict[str, list[str]]:
    return {each.name: sorted({*each.flavors.values()}) for each in quota.assignments}


def as_admitted(gang: Gang, quota: Quota | None, checks: Checks, known: Job | None) -> Gang:
    """The gang as Rackward is to place it. `known` is its job."""
    if quota is None or not checks.own or gang.ending or has_topology(quota) or is_cut_down(quota):
        return gang
    reserved = is_reserved(quota)
    claim = claim_on(quota) if may_run(quota) and not reserved else None
    asks = claim is not None or (reserved and bool(checks.states_of(quota)))
    if asks:
        gang = _with_flavors(gang, claim.flavors if claim else flavors_of(quota), checks)
    if gang.placer != "rackward":
        return gang
    admitted = reserved and quota.holds("Admitted")
    # What Kueue has evicted gives up its nodes before it asks again, or its preemptor would get none.
    has_run = any(is_bound(pod) for _, pod in gang.pods) or (
        known is not None and known.phase == "placed" and (known.run.was_whole or known.exit is not None)
    )
    if asks and not has_run and (not admitted or gang.suspended or awaits_admission(gang)):
        return replace(gang, suspended=False, at_check=True)
    # Kueue stops plain pods by deleting them, and its gate holds their successors.
    return gang if admitted or gang.started else replace(gang, suspended=True)


def _with_flavors(gang: Gang, flavors: Mapping[str, list[str]], checks: Checks) -> Gang:
    """With what Kueue adds at admission, on its templates and on the pods that still wait for that."""

    def admitted(pod: Pod, role: str) -> Pod:
        spec, pod_set = pod.spec, pod.metadata.annotations.get(f"{KUEUE}role-hash", role)
        own = flavors.get(pod_set) or (next(iter(flavors.values())) if len(flavors) == 1 else [])
        for flavor in filter(None, map(checks.flavors.get, own)):
            tolerations = tuple(dict.fromkeys((*spec.tolerations, *flavor.spec.tolerations)))
            selector = spec.node_selector | flavor.spec.node_labels
            spec = replace(spec, node_selector=selector, tolerations=tolerations)
        return replace(pod, spec=spec)

    def gated(template: Pod) -> Pod:
        if not checks.injects_gate or gang.pods or has_gate(template) or not opts_in(template):
            return template
        gates = (*template.spec.scheduling_gates, Named(name=names.GATE))
        return replace(template, spec=replace(template.spec, scheduling_gates=gates))

    roles = tuple(replace(role, template=gated(admitted(role.template, role.name))) for role in gang.roles)
    pods = [(rank, admitted(pod, "") if has_kueues_gate(pod) else pod) for rank, pod in gang.pods]
    return replace(gang, roles=roles, pods=pods)
