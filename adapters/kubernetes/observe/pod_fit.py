"""Whether kube-scheduler would bind a pod to a node: its selectors, affinity, tolerations and requests."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from functools import lru_cache

from msgspec.structs import replace

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import (
    Node,
    NodeTerm,
    NodeTerms,
    Pod,
    PodSpec,
    Quantities,
    Requirement,
    Resources,
    Selector,
    Taint,
    Toleration,
)
from rackward.adapters.kubernetes.observe.kueue_topology import kueue_places

Amounts = Counter[str]  # by resource, in thousandths

_QUANTITY = re.compile(r"\+?(\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE]([+-]?\d\d?)|([KMGTPE]i|[numkMGTPE]))?")
_SCALES = {
    **{unit: Decimal(1000) ** power for power, unit in enumerate("num kMGTPE", -3)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}


@lru_cache(maxsize=4096)
def thousandths(quantity: str | int | float) -> int:
    found = _QUANTITY.fullmatch(str(quantity))
    if found is None:
        return 0
    value = Decimal(found[1]) * Decimal(10) ** int(found[2] or 0) * _SCALES[found[3] or " "] * 1000
    return int(value.to_integral_value("ROUND_CEILING"))


def amounts(quantities: Quantities) -> Amounts:
    return Counter({name: thousandths(quantity) for name, quantity in quantities.items()})


def _asked(resources: Resources) -> Amounts:
    return amounts({**resources.limits, **resources.requests})  # a template has yet to get its defaults


def requests_of(spec: PodSpec) -> Amounts:
    sidecars, peak = Amounts(), Amounts()
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            sidecars += _asked(container.resources)
        else:
            peak |= sidecars + _asked(container.resources)
    total = sum((_asked(container.resources) for container in spec.containers), sidecars) | peak
    if spec.resources is not None:
        total |= amounts(spec.resources.requests)
    return total + amounts(spec.overhead)


def gpus_in(quantities: Mapping[str, int], resources: tuple[str, ...]) -> int:
    return sum(amount for name, amount in quantities.items() if name.startswith(resources)) // 1000


def gpus_of(spec: PodSpec, resources: tuple[str, ...]) -> int:
    return gpus_in(requests_of(spec), resources) + spec.claimed_gpus


def uses_gpus(spec: PodSpec, resources: tuple[str, ...]) -> bool:
    return bool(spec.claimed_gpus) or any(
        name.startswith(resources) and thousandths(quantity)
        for container in (*spec.containers, *spec.init_containers)
        for part in (container.resources.limits, container.resources.requests)
        for name, quantity in part.items()
    )


def _meets(labels: Mapping[str, str], wanted: Requirement) -> bool:
    value = labels.get(wanted.key)
    if wanted.operator in ("In", "NotIn"):
        return (value in wanted.values) == (wanted.operator == "In")
    if wanted.operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (wanted.operator == "Exists")
    try:
        have, bound = int(value or ""), int(wanted.values[0])
    except (ValueError, IndexError):
        return False
    return have > bound if wanted.operator == "Gt" else have < bound


def selects(selector: Selector | None, labels: Mapping[str, str]) -> bool:
    if selector is None or not selector.match_labels.items() <= labels.items():
        return False
    return all(_meets(labels, wanted) for wanted in selector.match_expressions)


def tolerates(tolerations: Iterable[Toleration], taint: Taint) -> bool:
    return any(
        each.effect in ("", taint.effect)
        and each.key in ("", taint.key)
        and (each.operator == "Exists" or each.value == taint.value)
        for each in tolerations
    )


def _in_term(node: Node, term: NodeTerm) -> bool:
    fields = {"metadata.name": node.metadata.name}
    return (
        bool(term.match_expressions or term.match_fields)
        and all(_meets(node.metadata.labels, wanted) for wanted in term.match_expressions)
        and all(_meets(fields, wanted) for wanted in term.match_fields)
    )


def in_terms(node: Node, terms: NodeTerms) -> bool:
    return any(_in_term(node, term) for term in terms.node_selector_terms)


def mismatch(node: Node, taints: Iterable[Taint], spec: PodSpec) -> str:
    """What keeps the pod off a node that has `taints`: its selector, affinity or tolerations, if any does."""
    if not spec.node_selector.items() <= node.metadata.labels.items():
        return f"its nodeSelector {','.join(map('='.join, sorted(spec.node_selector.items())))}"
    affinity = spec.affinity and spec.affinity.node_affinity and spec.affinity.node_affinity.required
    if affinity and not in_terms(node, affinity):
        return "its node affinity"
    lacking = next((taint for taint in taints if not tolerates(spec.tolerations, taint)), None)
    return f"its lack of a toleration for {lacking.key}" if lacking else ""


def refusal_of(node: Node, spec: PodSpec, lifted: Collection[str]) -> str:
    """Why the node takes no such pod now, whatever room it has. Taints with keys in `lifted` do not count."""
    if node.spec.unschedulable:
        return "is cordoned"
    for taint in node.spec.taints:
        counts = taint.effect != "PreferNoSchedule" and taint.key not in lifted
        if counts and not tolerates(spec.tolerations, taint):
            return f"has the taint {taint.key}"
    return "does not match the pod's nodeSelector or node affinity" if mismatch(node, (), spec) else ""


def as_written(pod: Pod) -> PodSpec:
    """Without what Rackward, Kueue and kube-scheduler have added."""
    spec, pinned = pod.spec, names.PINNED in pod.metadata.annotations
    ours = (pinned and names.OWN_HOSTNAME not in pod.metadata.annotations) or kueue_places(pod)
    return replace(
        spec,
        node_name="",
        scheduling_gates=(),
        node_selector={
            key: value for key, value in spec.node_selector.items() if key != names.HOSTNAME or not ours
        },
        tolerations=tuple(each for each in spec.tolerations if each.key not in names.TAINTS),
    )
