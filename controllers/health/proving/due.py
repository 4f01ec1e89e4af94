"""A test that is due, and what decides where and when one can run."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from rackward.events.reasons import Reason
from rackward.events.validation import Occasion
from rackward.state.cluster import Cluster
from rackward.state.records import Node, Tested
from rackward.state.validation import RETRY_AT_MOST

_FIRST_RETRY = 60.0


class Due(NamedTuple):
    nodes: tuple[str, ...]
    occasion: Occasion
    cause: str
    reason: Reason


def idle_nodes(cluster: Cluster, rack: str) -> list[Node]:
    """Those that are in service, and have no test."""
    free = cluster.rooms[cluster.racks[rack].pool].by_rack[rack].free
    return [node for node in map(cluster.nodes.__getitem__, free) if not (node.test or node.test_asked)]


def inconclusive_in_a_row(tests: Sequence[Tested]) -> int:
    return sum(1 for _ in takewhile(lambda test: test.result == "inconclusive", reversed(tests)))


def retry_at(tests: Sequence[Tested]) -> float:
    count = inconclusive_in_a_row(tests)
    return tests[-1].at + min(_FIRST_RETRY * 2.0 ** min(count - 1, 10), RETRY_AT_MOST) if count else 0.0
