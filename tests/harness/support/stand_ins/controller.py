"""What every stand-in has: a mirror of the cluster, a loop, and guarded writes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

from support.kube_api import UNREACHABLE, Api, ApiError, Object
from support.kube_kinds import VERSIONS, labels, url, url_of
from support.kube_mirror import Mirror
from support.kube_objects import condition

_RESYNC = 1.0
_BATCH = 0.05


class DeniedError(Exception):
    """A webhook refuses the object."""


class Controller:
    follows: ClassVar[tuple[str, ...]]
    # The kinds whose creation `admit` sees, each with the label that they must have, if any.
    admits: ClassVar[dict[str, str]]

    def __init__(self, api: Api, kinds: set[str]) -> None:
        """`kinds` are those that the cluster has."""
        self.api = api
        urls = {kind: url(kind, namespace="") for kind in self.follows if kind in kinds}
        self.seen = Mirror(api, urls, self.notice)
        self._stopping = threading.Event()

    def admit(self, kind: str, thing: Object) -> None:
        """The mutating webhook, which changes `thing`. It may raise `DeniedError`."""
        raise NotImplementedError

    def reconcile(self) -> None:
        raise NotImplementedError

    def notice(self, kind: str, event: str, thing: Object) -> None:
        """For what may be over before the next `reconcile`."""

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._serve, daemon=True)
        with self.seen:
            thread.start()
            try:
                yield
                assert thread.is_alive(), f"the stand-in for {type(self).__name__} has crashed"
            finally:
                self._stopping.set()
                thread.join()

    def _serve(self) -> None:
        while not self._stopping.wait(_BATCH):
            self.seen.changed.wait(_RESYNC)
            self.seen.changed.clear()
            with tried_again():
                self.reconcile()

    def create(self, kind: str, name: str, owner: tuple[str, Object], spec: Object, **metadata: Any) -> None:
        owner_kind, meta = owner[0], owner[1]["metadata"]
        reference = {"apiVersion": VERSIONS[owner_kind], "kind": owner_kind, "controller": True}
        reference |= {"name": meta["name"], "uid": meta["uid"], "blockOwnerDeletion": True}
        metadata |= {"name": name, "ownerReferences": [reference]}
        thing = {"apiVersion": VERSIONS[kind], "kind": kind, "metadata": metadata, "spec": spec}
        self.seen.note(kind, self.api.post(url(kind, namespace=meta["namespace"]), thing))

    def update(self, kind: str, thing: Object, part: str = "", **fields: Object) -> Object:
        """Replaces these top-level fields, unless `thing` is out of date."""
        whole = thing | fields | {"apiVersion": VERSIONS[kind], "kind": kind}
        return self.seen.note(kind, self.api.call("PUT", url_of(kind, thing) + part, whole))

    def report(self, kind: str, thing: Object, *conditions: tuple[str, bool, str], **fields: Any) -> Object:
        """Sets conditions and fields of the status, if they differ. None removes a field."""
        before = thing.get("status", {})
        known = {one["type"]: one for one in before.get("conditions", ())}
        for name, true, reason in conditions:
            if (known.get(name, {}).get("status"), known.get(name, {}).get("reason")) != (str(true), reason):
                known[name] = condition(name, str(true), reason) | {"message": reason}
        status = before | fields | {"conditions": list(known.values()) or None}
        status = {key: value for key, value in status.items() if value is not None}
        return thing if status == before else self.update(kind, thing, "/status", status=status)

    def delete(self, kind: str, thing: Object) -> None:
        """In the foreground, so that its successor comes only once its dependents have gone."""
        guard = {"uid": thing["metadata"]["uid"]}
        self.api.delete(url_of(kind, thing), propagationPolicy="Foreground", preconditions=guard)


def tried_again() -> suppress:
    """A write that fails is made again at the next pass."""
    return suppress(ApiError, *UNREACHABLE)


def keep_apart(pod: Object, topology: str, key: str, *others: Object, **scope: Object) -> None:
    """It joins the pods that share its label `key`, in a domain that has no pod with another value."""

    def term(*wanted: Object) -> list[Object]:
        return [{"labelSelector": {"matchExpressions": wanted}, "topologyKey": topology, **scope}]

    own, required = (
        {"key": key, "values": [labels(pod)[key]]},
        "requiredDuringSchedulingIgnoredDuringExecution",
    )
    rivals = term({"key": key, "operator": "Exists"}, own | {"operator": "NotIn"}, *others)
    pod["spec"].setdefault("affinity", {}).update(
        podAffinity={required: term(own | {"operator": "In"})}, podAntiAffinity={required: rivals}
    )


def marked(template: Object, more_labels: Object, annotations: Object) -> Object:
    notes = template.get("metadata", {}).get("annotations") or {}
    metadata = {"labels": labels(template) | more_labels, "annotations": notes | annotations}
    return template | {"metadata": metadata}
