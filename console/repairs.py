"""Which nodes each repair took from a job and gave to it. An incident's timeline has only the sentences."""

from collections.abc import Iterable
from typing import NamedTuple

from rackward.console.documents import RepairKind
from rackward.events import decisions as d
from rackward.events.commit import Entry, Event
from rackward.state.cluster import Cluster
from rackward.state.records import Job


class Exchange(NamedTuple):
    kind: RepairKind
    job: str
    old: list[str]
    new: list[str]
    racks: list[str]  # of the new nodes


class Repairs:
    """Call `before` ahead of the fold of each entry."""

    def __init__(self) -> None:
        self.by_event: dict[tuple[int, int], Exchange] = {}  # by seq and index

    def before(self, cluster: Cluster, entry: Entry) -> None:
        for index, event in enumerate(entry.commit.events if entry.decision else ()):
            job = cluster.jobs.get(getattr(event, "job", ""))
            if job and (found := _exchange(job, event)):
                kind, old, new = found[0], [*filter(None, found[1])], [*filter(None, found[2])]
                racks = dict.fromkeys(cluster.nodes[name].rack for name in new if name in cluster.nodes)
                self.by_event[entry.seq, index] = Exchange(kind, job.id, old, new, [*filter(None, racks)])


def _exchange(job: Job, event: Event) -> tuple[RepairKind, Iterable[str | None], Iterable[str | None]] | None:
    def had(ranks: range) -> list[str]:
        return [job.node_at(rank) for rank in ranks if rank < len(job.nodes)]

    match event:
        case d.NodeSwapped():
            # Where ranks cannot be restarted singly, the whole job is requeued to get the new node.
            whole = job.terms.repair == "requeue" and not event.by_launcher
            return "requeue" if whole else "swap", [event.old], [event.new]
        case d.SliceMoved():
            return "move", had(range(event.rank, event.rank + len(event.nodes))), event.nodes
        case d.JobResized():
            before = had(range(event.was))
            kind: RepairKind = "shrink" if len(event.nodes) < event.was else "grow"
            return kind, _without(before, event.nodes), _without(event.nodes, before)
        case d.JobRequeued() | d.PlacementWithdrawn():
            return "requeue", had(range(len(job.nodes))), ()
        case d.JobRestarted():
            return "restart", (), ()
        case d.JobPlaced() | d.JobAdopted() if job.run.started_at or job.intent.generation or job.nodes:
            before = had(range(len(job.nodes)))
            if event.reason.code != "ran_on":
                return "placement", _without(before, event.nodes), _without(event.nodes, before)
    return None


def _without(nodes: Iterable[str | None], others: Iterable[str | None]) -> list[str | None]:
    left_out = set(others)
    return [name for name in nodes if name not in left_out]
