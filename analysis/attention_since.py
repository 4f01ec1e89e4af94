"""What has become of a thing that needed a person, for a message that is sent late."""

from urllib.parse import unquote

from rackward.analysis.attention import Item, short_since
from rackward.analysis.text import full_stop, host_list
from rackward.analysis.trust import why_test_is_broken
from rackward.state.cluster import Cluster
from rackward.state.records import Job

CLEARED = "This has cleared since."
UNDONE = "The test itself has since been found broken, so this does not count against the node."
NOTHING_LEFT = (CLEARED, UNDONE)


def since_then(cluster: Cluster, item: Item) -> str:
    """For an item that is listed no more, which need not mean that all is well. Empty if there is no news."""
    match item.kind:
        case "job_lost":
            return ""
        case "job_hung" | "job_degraded":
            return _of_job(cluster.jobs.get(unquote(item.link.removeprefix("#/job/"))), item)
        case "backend_silent":
            source = cluster.ledger.source
            return "It has answered since, and is silent again." if source and source.lost else CLEARED
        case "rack_incident":
            if (rack := cluster.racks.get(item.subject)) is None:
                return "The rack has left the fleet since."
            return _left(cluster, rack.nodes, "The rack has had a new incident since" * bool(rack.incident))
        case "breaker_tripped":
            if (pool := cluster.pools.get(item.subject)) is None:
                return "The pool has been removed since."
            nodes = [name for rack in cluster.racks.values() if rack.pool == pool.name for name in rack.nodes]
            return _left(cluster, nodes, "The breaker has tripped again since" * bool(pool.breaker))
        case "test_broken":
            if (pool := cluster.pools.get(item.subject)) and why_test_is_broken(pool):
                return "A test of the pool is still broken, or broken again."
            return CLEARED
        case "test_failed" | "node_quarantined" | "node_down":
            return _of_node(cluster, item)


def _left(cluster: Cluster, nodes: list[str], again: str) -> str:
    out = [name for name in nodes if cluster.nodes[name].health not in ("healthy", "suspect")]
    news = [f"{again}."] * bool(again) + [f"Still out of service: {host_list(sorted(out))}."] * bool(out)
    return " ".join(news) or CLEARED


def _of_job(job: Job | None, item: Item) -> str:
    if job is None:
        return ""
    if job.phase == "ended":
        cleared = item.kind == "job_degraded" and job.outcome == "finished"
        return CLEARED if cleared else f"The job has ended since, as {job.outcome}."
    if item.kind == "job_hung":
        return ""
    if job.phase != "placed":
        return "The job is now in the queue."
    return CLEARED if job.observed.whole and short_since(job) is None else "The job still does not run whole."


def _of_node(cluster: Cluster, item: Item) -> str:
    node = cluster.nodes.get(item.subject)
    if node is None or not node.rack:
        return "The node has left the fleet since."
    testing, is_back = cluster.pool_at(node).testing, node.health in ("healthy", "suspect")
    if item.kind == "test_failed" and is_back and testing.breaker and testing.broken_at >= item.since:
        return UNDONE
    return CLEARED if is_back else full_stop(f"The node is still out of service: {node.reason}")
