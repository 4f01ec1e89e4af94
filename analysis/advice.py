"""What Rackward would have done in the pools that it only observes."""

from typing import assert_never, get_args, get_type_hints

from msgspec import Struct

from rackward.analysis.text import called, host_list, listed, ranks_listed
from rackward.events.decisions import ActionAdvised, Move
from rackward.events.jobs import job_name
from rackward.events.times import format_time
from rackward.state.cluster import Cluster

_ACTIONS: tuple[str, ...] = get_args(get_type_hints(ActionAdvised)["action"])


class Advised(Struct):
    at: str
    action: str
    job: str
    nodes: list[str]  # those that it would give out
    stops: list[str]
    text: str


class Advice(Struct):
    counts: dict[str, int]
    stops: int  # a job counts once for each piece of advice that stops it
    latest: list[Advised]  # oldest first


def advice_of(cluster: Cluster) -> Advice:
    totals = cluster.ledger.totals
    return Advice(
        counts={action: totals.get(f"advised_{action}", 0) for action in _ACTIONS},
        stops=totals.get("advised_stops", 0),
        latest=[
            Advised(
                at=format_time(at),
                action=event.action,
                job=job_name(event.job),
                nodes=[name for move in event.moves for name in move.nodes],
                stops=[job_name(job) for job in event.stops],
                text=f"{would(event, cluster)}: {event.reason.text}",
            )
            for at, event in cluster.ledger.advice
        ],
    )


def would(event: ActionAdvised, cluster: Cluster | None) -> str:
    """The advice as a sentence, without its reason."""
    steps = [f"stop {listed([called(job) for job in event.stops])}"] if event.stops else []
    steps += [_step(event, move, cluster) for move in event.moves]
    if event.action == "degrade":
        steps.append(f"leave {called(event.job)} degraded")
    elif event.action == "shrink":
        steps.append(f"let {called(event.job)} go on without that slice")
    elif event.action == "requeue":
        steps.append(f"requeue {called(event.job)}")
    return f"would {listed(steps, 6) or f'{event.action} {called(event.job)}'}"


def _step(event: ActionAdvised, move: Move, cluster: Cluster | None) -> str:
    name, nodes = called(move.job), host_list(move.nodes)
    match move.how:
        case "place":
            return f"start {name} on {nodes}"
        case "slice":
            return f"move {ranks_listed(move.ranks)} of {name} to {nodes}"
        case "grow":
            return f"add {nodes} to {name}"
        case "swap":
            job = cluster.jobs.get(move.job) if cluster else None
            loss = job.lost.get(move.rank) if job else None
            # The rank may have been lost again since, on another node.
            old = f"{loss.node} for" if loss and loss.ref in event.topics else "in"
            return f"swap {old} {nodes} at rank {move.rank} of {name}"
        case _:
            assert_never(move.how)
