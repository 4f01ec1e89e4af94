"""Kueue's topology annotations, read as Rackward's slice so that nobody says it twice."""

from collections.abc import Container, Mapping

import msgspec

from rackward.adapters.base.opt_in import node_count

_REQUIRED = "kueue.x-k8s.io/podset-required-topology"
_SLICE_LEVEL = "kueue.x-k8s.io/podset-slice-required-topology"
_SLICE_SIZE = "kueue.x-k8s.io/podset-slice-size"
_LAYERS = "kueue.x-k8s.io/podset-slice-required-topology-constraints"


class _Layer(msgspec.Struct):
    topology: str = ""
    size: int = 0


def slice_asked(annotations: Mapping[str, str], role_size: int, rack_labels: Container[str]) -> int | None:
    """How many of a role's pods must share a rack, by its template. None if it requires nothing of racks.

    A preferred topology is no slice, and neither is a level other than the rack's.
    """
    if annotations.get(_REQUIRED) in rack_labels:
        return role_size or None
    if _LAYERS in annotations:
        try:
            layers = msgspec.json.decode(annotations[_LAYERS], type=list[_Layer])
        except (msgspec.DecodeError, RecursionError):
            return None  # Kueue's webhook refuses it, and says why
        sizes = (node_count(str(layer.size)) for layer in layers if layer.topology in rack_labels)
        return next(sizes, 0) or None
    if annotations.get(_SLICE_LEVEL) in rack_labels:
        return node_count(annotations.get(_SLICE_SIZE, "")) or None
    return None
