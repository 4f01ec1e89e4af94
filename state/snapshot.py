"""The cluster as bytes, so that a start need not fold the whole log."""

import msgspec

from rackward.state.cluster import Cluster, Ledger
from rackward.state.index.upkeep import index

# Raise this with any change to the records or the fold. Older snapshots are then rebuilt from the log.
FOLD_VERSION = 8


def dump(cluster: Cluster) -> bytes:
    return msgspec.msgpack.encode(cluster.ledger)


def restore(data: bytes) -> Cluster:
    cluster = restore_records(data)
    index(cluster)
    return cluster


def restore_records(data: bytes) -> Cluster:
    """A cluster that is fit only for `fold_records`, until `index` is called."""
    return Cluster(msgspec.msgpack.decode(data, type=Ledger))
