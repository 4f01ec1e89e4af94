"""Which nodes can be tested, and which tests are still wanted."""

from rackward.state.cluster import Cluster
from rackward.state.records import Node, Pool, Validation


def proves_nodes(cluster: Cluster, pool: Pool) -> bool:
    """Whether a node of the pool comes back through a test."""
    return cluster.settings.validation is not None and pool.writes and not pool.testing.breaker


def is_testable(cluster: Cluster, node: Node) -> bool:
    """Whether it is idle, and nothing is known to be wrong with it."""
    if not node.rack or node.tenant or node.plan or node.signals or node.open_requests or node.remedy:
        return False
    return node.health in ("healthy", "proving") and not cluster.racks[node.rack].out_of_service


def is_wanted(cluster: Cluster, test: Validation) -> bool:
    """A test gives way to any job, from the commit that gives the job one of its nodes."""
    if cluster.settings.validation is None:
        return False
    nodes = map(cluster.nodes.__getitem__, test.nodes)
    return all(is_testable(cluster, node) and cluster.pool_at(node).writes for node in nodes)
