"""The page of a node."""

from collections.abc import Iterator, Sequence

from rackward.analysis.explain.outlook import of_node
from rackward.console.documents import Command, IncidentRow, KeptOff, NodePage, SignalRow
from rackward.console.survey import Survey
from rackward.console.views.parts import command, latest
from rackward.files.hostlist import compress
from rackward.state.cluster import Cluster
from rackward.state.records import Node

MAX_STAYS = 50


def node_page(
    survey: Survey,
    cluster: Cluster,
    node: Node,
    incidents: list[IncidentRow],
    hangs: list[IncidentRow],
    now: float,
) -> NodePage:
    outlook, record = of_node(cluster, node, now), survey.historian.history_of(cluster, node, now)
    commands = list(actions_for([node]))
    if node.rack and node.health == "healthy":
        commands.append(command("Take it out of service once its job has ended", "node drain", node.name))
    if node.rack and cluster.racks[node.rack].window:
        commands.append(command("End the maintenance of its rack", "rack resume", node.rack))
    if node.rack and node.health in ("healthy", "proving") and cluster.settings.validation:
        commands.append(command("Run the site's test on it", "node test", node.name))
    return NodePage(
        name=node.name,
        rack=node.rack,
        state=record.state,
        summary=outlook.summary,
        would_change=outlook.would_change,
        hangs=hangs,
        kept_off=[
            KeptOff(job.id, job.name, job.retry.avoid_until)
            for job in cluster.jobs.values()
            if node.name in job.retry.avoided and now < job.retry.avoid_until and job.phase != "ended"
        ],
        signals=[SignalRow(name, s.severity, s.detail, s.since) for name, s in node.signals.items()],
        record=record,
        jobs=latest(survey.jobs.stays.get(node.name, ()), MAX_STAYS),
        incidents=incidents,
        commands=[*commands, command("Print its whole record", "node history", node.name)],
    )


def actions_for(nodes: Sequence[Node]) -> Iterator[Command]:
    """What an operator can do about those that are out of service."""
    out = [node for node in nodes if node.rack and node.health != "healthy"]
    if names := [node.name for node in out if node.health != "proving"]:
        which, they = (names[0], "it is") if len(names) == 1 else (f"{len(names):,} nodes", "they are")
        yield command(f"Return {which} to service, once {they} repaired", "node return", compress(names))
    if names := [node.name for node in out if node.health == "proving"]:
        which, their = (names[0], "its") if len(names) == 1 else (f"{len(names):,} nodes", "their")
        yield command(f"Return {which} without {their} test", "node return --untested", compress(names))
