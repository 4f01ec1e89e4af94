"""A rack and a job at one moment, as the map draws them."""

from rackward.analysis.cells import FOREIGN, cell_of, rack_notes
from rackward.analysis.status import NodeStatus, nodes_in
from rackward.analysis.text import called
from rackward.analysis.windows import window_of
from rackward.console.documents import JobView, RackView
from rackward.state.cluster import Cluster
from rackward.state.records import Job
from rackward.state.views import job_state


def view_of(cluster: Cluster, name: str) -> RackView:
    rack = cluster.racks[name]
    cells, why = "", {}
    jobs: dict[str, tuple[int, ...]] = {}
    last, cell, said = None, "", ""
    users: tuple[str, ...] = ()
    for position, (host, node) in enumerate(nodes_in(cluster, rack, lambda job: job or None, ()).items()):
        if node is not last:  # neighbours mostly share one status
            foreign = node.job and not cluster.jobs[node.job].spec.managed
            last, cell, said = node, cell_of(node, FOREIGN if foreign else "J"), _why(cluster, host, node)
            users = tuple(node.shared_by) or ((node.job,) if node.job else ())
        cells += cell
        for job in users:
            jobs[job] = (*jobs.get(job, ()), position)
        if said:
            why[position] = said
    stuck = rack.test.stuck if rack.test else ""
    notes = rack_notes(window_of(cluster, rack), bool(rack.incident), stuck, rack.refusal)
    return RackView(cells, jobs, why, "; ".join(notes))


def _why(cluster: Cluster, name: str, node: NodeStatus) -> str:
    if node.health == "proving":  # when its test is due changes with the clock, and is on the node's page
        return cluster.nodes[name].reason
    if node.health != "healthy":
        return node.reason
    return node.unusable or (f"held for {called(node.held_for)}" if node.held_for else "")


def job_view(job: Job) -> JobView | None:
    """None once it has ended, and has left its nodes."""
    if job.phase == "ended" and not job.occupied:
        return None
    return JobView(job.name, job_state(job), job.spec.nodes)
