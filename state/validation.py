"""Which nodes owe a test or can be tested, and which tests are still wanted."""

from rackward.state.cluster import Cluster
from rackward.state.records import Node, Pool, Tested, Validation

BY_TEST = "the test"  # as a node's `failed_by`
RETRY_AT_MOST = 3600.0  # the longest wait before a test that settled nothing is run again


def proves_nodes(cluster: Cluster, pool: Pool) -> bool:
    """Whether a node of the pool comes back through a test."""
    return cluster.settings.validation is not None and pool.writes and not pool.testing.breaker


def is_held_to_test(cluster: Cluster, node: Node) -> bool:
    """A broken test excuses no node that failed it while it worked."""
    pool = cluster.pool_at(node)
    condemned = node.condemned and cluster.settings.validation is not None and pool.writes
    return condemned or proves_nodes(cluster, pool)


def awaits_rack_test(cluster: Cluster, node: Node) -> bool:
    settings = cluster.settings.validation
    return node.awaits_rack_test and settings is not None and settings.tests_racks


def owes_test(cluster: Cluster, node: Node) -> bool:
    return node.unproved or awaits_rack_test(cluster, node)


def tests_since_out(node: Node) -> list[Tested]:
    since = max(node.out_since, node.failed_at or 0.0)
    return [test for test in node.tests if test.at >= since]


def is_testable(cluster: Cluster, node: Node) -> bool:
    """Whether it is idle, and nothing is known to be wrong with it."""
    return node.health in ("healthy", "proving") and not node.signals and _is_at_hand(cluster, node)


def is_wanted(cluster: Cluster, test: Validation) -> bool:
    """A test gives way to any job, from the commit that gives the job one of its nodes.

    It goes on through a mild signal, since its own load can raise one.
    """
    if cluster.settings.validation is None or test.void:
        return False
    nodes = [cluster.nodes[name] for name in test.nodes]
    if test.occasion in ("proving", "rack") and not any(owes_test(cluster, node) for node in nodes):
        return False  # it was returned untested
    return all(_is_at_hand(cluster, node) and cluster.pool_at(node).writes for node in nodes)


def _is_at_hand(cluster: Cluster, node: Node) -> bool:
    taken = node.tenant or node.plan or node.open_requests or node.remedy
    return bool(node.rack) and not taken and not cluster.racks[node.rack].out_of_service
