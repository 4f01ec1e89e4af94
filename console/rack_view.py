"""A rack at one moment, as the map draws it."""

from typing import Literal, NamedTuple

from rackward.state.cluster import Cluster
from rackward.state.fences import kept_spares
from rackward.state.records import Node
from rackward.state.sharing import jobs_on
from rackward.state.views import health_of, held_nodes

# The characters of `status`, but for J and j, which stand for any job and any borrower of a spare.
Cell = Literal["J", "j", "*", "+", ".", "#", "!", "~", "?", "^"]
_OUT: dict[str, Cell] = {"failed": "!", "draining": "~", "suspect": "?", "unknown": "?", "proving": "^"}


class RackView(NamedTuple):
    nodes: tuple[str, ...]
    cells: str  # one a node
    jobs: tuple[tuple[str, ...], ...]  # those of each node
    note: str


def view_of(cluster: Cluster, name: str) -> RackView:
    rack = cluster.racks[name]
    held = held_nodes(cluster, cluster.pools[rack.pool], name)
    nodes = [cluster.nodes[node] for node in rack.nodes]
    kept = kept_spares(cluster, name)
    cells = "".join(_cell(cluster, node, node.name in held, node.name in kept) for node in nodes)
    note = "incident" if rack.incident else "maintenance" if rack.in_maintenance else ""
    note = note or ("test stuck" if rack.test and rack.test.stuck else "")
    return RackView(tuple(rack.nodes), cells, tuple(jobs_on(cluster, node) for node in nodes), note)


def _cell(cluster: Cluster, node: Node, held: bool, spare: bool) -> Cell:
    if (health := health_of(cluster, node)) != "healthy":
        return _OUT[health]
    if not node.tenant:
        return "#" if held or node.plan else "+" if spare else "."
    job = cluster.jobs[node.tenant]
    if node.name in job.terms.standbys:
        return "+"
    return "*" if not job.spec.managed else "j" if spare else "J"
