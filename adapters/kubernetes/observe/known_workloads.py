"""The workloads as the rules for pods look them up. Each lookup is noted, even one that finds nothing."""

from collections import deque
from collections.abc import Hashable

from msgspec.structs import replace

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe.workloads.blueprint import Blueprint, WorkloadKind, Wrapper
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS, kind_of

_NAME_LABELS = {kind.name_label: kind for kind in KINDS if kind.name_label}
_KEPT_DELETED = 2000  # their pods outlive them


def is_part(workload: Blueprint) -> bool:
    """Whether another workload makes its pods through this one."""
    meta, above = workload.meta, kind_of(workload.meta.controller)
    named = any(label in meta.labels and kind != workload.kind for label, kind in _NAME_LABELS.items())
    return named or not (above is None or isinstance(above, Wrapper))


def labelled_gang(workload: Blueprint) -> str:
    """The gang by label whose size may be this workload's."""
    if not workload.kind.sizes_labelled_gang or not workload.roles or is_part(workload):
        return ""
    label = workload.roles[0].template.metadata.labels.get(names.GANG)
    return f"{workload.meta.namespace}/{label}" if label else ""


class Workloads:
    def __init__(self) -> None:
        self._found: dict[Hashable, Blueprint] = {}
        self._deleted = deque[Blueprint]()
        self._labelled: dict[str, dict[str, Blueprint]] = {}  # by gang and uid
        self._lookups: set[Hashable] = set()

    def by_uid(self, uid: str) -> Blueprint | None:
        self._lookups.add(uid)
        return self._found.get(uid)

    def by_name(self, kind: WorkloadKind, namespace: str, name: str) -> Blueprint | None:
        self._lookups.add(key := (kind, namespace, name))
        return self._found.get(key)

    def by_label(self, gang: str) -> list[Blueprint]:
        self._lookups.add(gang)
        return list(self._labelled.get(gang, {}).values())

    def of(self, pod: Pod) -> Blueprint | tuple[WorkloadKind, str] | None:
        """The pod's workload, or the kind and name of one that is not to be found."""
        meta = pod.metadata
        for label, named in _NAME_LABELS.items():
            if name := meta.labels.get(label):
                return self.by_name(named, meta.namespace, name) or (named, name)
        found, owner = None, meta.controller
        for _ in range(2):  # the workload may make its pods through another
            if owner is None or (kind := kind_of(owner)) is None or isinstance(kind, Wrapper):
                break
            # An owner reference is its writer's claim, and must not put a pod in another namespace's gang.
            if (found := self.by_uid(owner.uid)) is None or found.meta.namespace != meta.namespace:
                return kind, owner.name
            owner = found.meta.controller
        return found

    def wrapped(self, workload: Blueprint) -> Blueprint:
        """With the annotations of the workload that created it. It may outlive that one's end, and run on."""
        above = self.by_uid(workload.chain[0][1].uid) if len(workload.chain) > 1 else None
        if above is None or above.meta.namespace != workload.meta.namespace:
            return workload
        meta = replace(workload.meta, annotations=workload.meta.annotations | above.meta.annotations)
        return replace(workload, meta=meta)

    def swap(self, old: Blueprint | None, new: Blueprint | None) -> list[Hashable]:
        """Returns the lookups whose answer has changed."""
        changed = list[Hashable]()
        if old and (gang := labelled_gang(old)):
            changed.append(gang)
            del self._labelled[gang][old.meta.uid]
            if not self._labelled[gang]:
                del self._labelled[gang]
        if old and (new is None or new.meta.uid != old.meta.uid):
            self._deleted.append(gone := replace(old, deleted=True))
            changed += self._put(gone)
        if len(self._deleted) > _KEPT_DELETED:
            oldest = self._deleted.popleft()
            for key in (key for key in _keys(oldest) if self._found.get(key) is oldest):
                del self._found[key]
                changed.append(key)
        if new and (gang := labelled_gang(new)):
            changed.append(gang)
            self._labelled.setdefault(gang, {})[new.meta.uid] = new
        return changed + (self._put(new) if new else [])

    def _put(self, workload: Blueprint) -> list[Hashable]:
        self._found.update(dict.fromkeys(keys := _keys(workload), workload))
        return keys

    def take_lookups(self) -> set[Hashable]:
        lookups, self._lookups = self._lookups, set()
        return lookups


def _keys(workload: Blueprint) -> list[Hashable]:
    return [workload.meta.uid, (workload.kind, workload.meta.namespace, workload.meta.name)]
