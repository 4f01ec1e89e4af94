"""Which events concern a job, a node or a rack."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Entry, Event, type_name
from rackward.events.jobs import job_name
from rackward.files.export import placeholder_type
from rackward.state.cluster import Cluster


@dataclass(frozen=True)
class Selection:
    """An event must match one name of each set that is not empty."""

    jobs: frozenset[str] = frozenset()  # names or ids
    nodes: frozenset[str] = frozenset()
    racks: frozenset[str] = frozenset()
    types: frozenset[str] = frozenset()

    @property
    def by_subject(self) -> bool:
        return bool(self.jobs or self.nodes or self.racks)

    def picks(self, entry: Entry, cluster: Cluster) -> list[int]:
        """The positions of the lines of `entry` that match. `cluster` is as it was before the entry."""
        if not entry.commit.events:
            return [0] if not self.by_subject and self._has_type(placeholder_type(entry)) else []
        return [
            index
            for index, event in enumerate(entry.commit.events)
            if self._has_type(type_name(event)) and (not self.by_subject or self._concerns(event, cluster))
        ]

    def _has_type(self, name: str) -> bool:
        return not self.types or name in self.types

    def _concerns(self, event: Event, cluster: Cluster) -> bool:
        about = Subjects(cluster)
        about.add(event)
        if self.jobs and not any(job in self.jobs or about.name_of(job) in self.jobs for job in about.jobs):
            return False
        if self.nodes and self.nodes.isdisjoint(about.nodes):
            return False
        return not self.racks or not self.racks.isdisjoint(about.every_rack())


@dataclass
class Subjects:
    """An event that names nodes concerns only those: a swap in one rack is not about the job's others."""

    cluster: Cluster
    jobs: set[str] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)
    racks: set[str] = field(default_factory=set)

    def name_of(self, job: str) -> str:
        return self.cluster.jobs[job].name if job in self.cluster.jobs else job_name(job)

    def every_rack(self) -> set[str]:
        known = (self.cluster.nodes[name] for name in self.nodes if name in self.cluster.nodes)
        return self.racks | {node.rack or node.seen_rack for node in known}

    def add(self, event: Event) -> None:
        cluster = self.cluster
        match event:
            case f.NodeSeen() | d.NodeRacked():
                self._node(event.node)
                self.racks.add(event.rack)
            case f.JobSubmitted():
                self.jobs |= {event.job, event.spec.name}
            case f.AllocationSeen():
                seen = cluster.jobs[event.job].observed.nodes if event.job in cluster.jobs else ()
                self._job_at(event.job, set(seen) ^ set(event.nodes) or event.nodes)
            case d.JobPlaced() | d.JobAdopted():
                self._job_at(event.job, event.nodes)
            case d.RankLost():
                self._job_at(event.job, [event.node])
            case d.JobHung() if event.culprit:
                self._job_at(event.job, [event.culprit.node])
            case d.NodeSwapped():
                self._job_at(event.job, [event.old, event.new])
                self.racks.add(event.rack)
            case d.SliceMoved():
                self._moves([d.Move("slice", event.job, event.rank, event.nodes)])
                self.racks |= {event.old_rack, event.rack}
            case d.JobResized():
                before = self._at_ranks(event.job, range(event.was))
                self._job_at(event.job, {*before} ^ {*event.nodes})
            case d.JobDegraded():
                self._job_at(event.job, self._at_ranks(event.job, event.ranks))
            case d.NodesHeld():
                self._job_at(
                    event.job,
                    (name for rack in (*event.racks, *(event.for_moves or ())) for name in self._rack(rack)),
                )
            case d.SparesOpened():
                self._job_at(event.job, event.nodes)
            case d.HoldReleased():
                hold = cluster.pools[event.pool].hold if event.pool in cluster.pools else None
                racks = hold.all_racks if hold else ()
                self._job_at(event.job, (name for rack in racks for name in self._rack(rack)))
            case d.ReserveSet():
                pool = cluster.pools.get(event.pool)
                for rack in {*event.racks} ^ {*(pool.reserve if pool else ())}:
                    self._rack(rack)
            case d.PlanStarted() | d.ActionAdvised():
                self.jobs.add(event.job)
                self._moves(event.moves)
                for job in event.stops or (() if event.moves else (event.job,)):
                    self._whole_job(job)
            case d.PlanCompleted() | d.PlanAbandoned():
                self.jobs.add(event.job)
                if event.plan in cluster.plans:
                    self.add(cluster.plans[event.plan].started)
            case f.ActionRefused():
                self._whole_job(event.job)
                self._rack(event.rack)
            case d.ValidationOrdered() | d.ValidationEnded() | d.ValidationBreakerTripped() | d.RackTested():
                self.nodes.update(event.nodes)
            case f.ValidationFinished():
                if test := cluster.ledger.tests.get(event.test):
                    self.nodes.update(test.nodes)
            case d.SwitchBlamed():
                for node in event.nodes:
                    self._node(node)
            case d.RequestDeclined():
                if event.cause in cluster.inbox:
                    self.add(cluster.inbox[event.cause].request)
            # Any other event concerns the node, job or rack that it names, if it names one.
            case object(node=str(name)):
                self._node(name)
            case object(job=str(name)):
                self._whole_job(name)
            case object(rack=str(name)):
                for node in self._rack(name):
                    self._node(node)

    def _node(self, name: str) -> None:
        """An event of a node also concerns the jobs on it."""
        self.nodes.add(name)
        if node := self.cluster.nodes.get(name):
            self.jobs.update(node.jobs, node.occupants)

    def _rack(self, name: str) -> list[str]:
        self.racks.add(name)
        nodes = self.cluster.racks[name].nodes if name in self.cluster.racks else []
        self.nodes.update(nodes)
        return nodes

    def _job_at(self, job: str, nodes: Iterable[str | None]) -> None:
        self.jobs.add(job)
        self.nodes.update(name for name in list(nodes) if name)

    def _whole_job(self, name: str) -> None:
        job = self.cluster.jobs.get(name)
        self._job_at(
            name, [*job.nodes, *job.occupied, *(loss.node for loss in job.lost.values())] if job else ()
        )

    def _moves(self, moves: Iterable[d.Move]) -> None:
        for move in moves:
            left = self._at_ranks(move.job, move.ranks)
            self._job_at(move.job, [*left, *move.nodes])

    def _at_ranks(self, name: str, ranks: Iterable[int]) -> list[str]:
        """The nodes that these ranks have, or had until they were lost."""
        job = self.cluster.jobs.get(name)
        return [job.node_at(rank) for rank in ranks if 0 <= rank < len(job.nodes)] if job else []
