"""Further kinds of object that are watched, and which gangs a change to one of them concerns.

To watch another kind, add an `Extra` to `EXTRAS`, and its right to `rights.py` and the chart. A kind that is
not installed, or not permitted, has no objects. `observed.objects(extra)` has them by (namespace, name).

When an object changes, its `concerns` is asked of the old and of the new one. It answers with handles, and
each gang that has one of them (see `handles_of`) counts as changed. `EVERYTHING` stands for all gangs and
nodes. That costs a complete report, so keep it for objects that seldom change.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic

from rackward.adapters.kubernetes.api.informer import T
from rackward.adapters.kubernetes.api.objects import Object
from rackward.adapters.kubernetes.observe.admission_check import CHECK, FLAVOR, AdmissionCheck, Flavor
from rackward.adapters.kubernetes.observe.budgets import files_for
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.kueue import QUOTA_KINDS, Quota, quota_keys

EVERYTHING = "*"


def handles_of(gang: Gang) -> set[str]:
    """Its namespace, the uids of its workload, that one's owner and its pods, NAMESPACE/NAME for itself
    and for each object that it names, and NAMESPACE/LABEL=VALUE for its pods' labels."""
    pods, owner = [*(pod for _, pod in gang.pods), *gang.followers], gang.meta.controller
    return {
        *(gang.namespace, gang.name, gang.meta.uid, owner.uid if owner else gang.name),
        *(pod.metadata.uid for pod in pods),
        *files_for(pods),
        *(f"{gang.namespace}/{name}" for name in quota_keys(gang)),
    }


def its_owners(item: Object) -> Iterable[str]:
    """The gangs that own it, or name it."""
    meta = item.metadata
    return f"{meta.namespace}/{meta.name}", *(owner.uid for owner in meta.owner_references)


@dataclass(frozen=True, eq=False)
class Extra(Generic[T]):
    path: str
    kind: type[T]
    concerns: Callable[[T], Iterable[str]] = its_owners
    expendable: bool = False  # it has no objects while the server answers with any error


# One version needs Kueue's conversion webhook, whose outage must not stop repairs.
QUOTAS = tuple(Extra(kind.path(), Quota, Quota.handles, expendable=True) for kind in QUOTA_KINDS)
CHECKS = Extra(CHECK.path(), AdmissionCheck, lambda _: [EVERYTHING], expendable=True)
FLAVORS = Extra(FLAVOR.path(), Flavor, lambda _: [EVERYTHING], expendable=True)
EXTRAS: tuple[Extra[Any], ...] = (*QUOTAS, CHECKS, FLAVORS)
