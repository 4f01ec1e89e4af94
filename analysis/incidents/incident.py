"""An incident as it is reported: its faults, the jobs that it hit, its timeline and its cost."""

from typing import Literal

from msgspec import Struct

from rackward.events.facts import Fabric
from rackward.events.progress import Culprit

Kind = Literal["fault", "rack", "hang", "switch", "test"]


class Step(Struct, frozen=True, order=True):
    at: float
    seq: int
    index: int
    type: str
    text: str


class Hit(Struct, frozen=True):
    job: str
    role: Literal["repaired", "stopped"]  # it lost a node or hung, or gave way to a job that had
    nodes: int
    outcome: str
    down_seconds: float
    lost_node_hours: float
    running_at: float | None
    interrupted: bool  # False: it was never seen to stop
    ended: bool  # it will not run again
    ran_seconds: float | None  # of a job that failed for good, how long its last run had lasted
    redone_seconds: float | None = None  # None: its steps were not seen, so its loss is an estimate
    # Two parts of `lost_node_hours`: the nodes that it went on without, and `restart_time`.
    shrunk_node_hours: float = 0.0
    assumed_node_hours: float = 0.0


class Hang(Struct, frozen=True):
    job: str
    culprit: Culprit | None
    evidence: str  # where it is kept


class Fault(Struct):
    """One node, from its failure until it is back in service."""

    node: str
    rack: str
    reason: str
    signal_at: float | None
    verdict_at: float | None  # None: only its launcher has noticed, or it is only suspect
    returned_at: float | None = None
    doubted: bool = False  # by the breaker, still
    by_test: bool = False
    quarantined: bool = False


class Incident(Struct, frozen=True, kw_only=True):
    id: str
    kind: Kind
    rack: str  # empty if it is of several
    nodes: list[str]
    reason: str
    began_at: float
    signal_at: float | None
    verdict_at: float | None
    decided_at: float | None
    running_at: float | None  # once every job that lost a node, and stopped for it, runs again
    returned_at: float | None  # once every node is back
    faults: list[Fault]
    jobs: list[Hit]
    timeline: list[Step]
    lost_node_hours: float
    down_node_hours: float
    hang: Hang | None = None
    fabric: Fabric | None = None  # of a switch
    racks: list[str] = []

    @property
    def recovery(self) -> Literal["unhit", "ran on", "ended", "under way", "over"]:
        """Of the jobs that lost a node."""
        hits = [hit for hit in self.jobs if hit.role == "repaired"]
        if not any(hit.interrupted for hit in hits):
            return "ran on" if hits else "unhit"
        if any(hit.interrupted and hit.ended for hit in hits):
            return "ended"
        return "under way" if self.running_at is None else "over"
