"""The page of a node."""

from collections.abc import Iterator

from rackward.analysis.explain.outlook import of_node
from rackward.console.documents import Command, IncidentRow, NodePage, SignalRow
from rackward.console.survey import Survey
from rackward.console.views.parts import command, latest
from rackward.state.cluster import Cluster
from rackward.state.records import Node

MAX_STAYS = 50


def node_page(
    survey: Survey, cluster: Cluster, node: Node, incidents: list[IncidentRow], now: float
) -> NodePage:
    outlook, record = of_node(cluster, node, now), survey.historian.history_of(cluster, node, now)
    commands = list(actions_for(node))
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
        signals=[SignalRow(name, s.severity, s.detail, s.since) for name, s in node.signals.items()],
        record=record,
        jobs=latest(survey.jobs.stays.get(node.name, ()), MAX_STAYS),
        incidents=incidents,
        commands=[*commands, command("Print its whole record", "node history", node.name)],
    )


def actions_for(node: Node) -> Iterator[Command]:
    """What an operator can do about a node that is out of service."""
    if node.rack and node.health == "proving":
        yield command(f"Return {node.name} without its test", "node return --untested", node.name)
    elif node.rack and node.health != "healthy":
        yield command(f"Return {node.name} to service, once it is repaired", "node return", node.name)
