"""The cluster as the log has it: records that the fold writes, and indexes derived from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct

from rackward.events.decisions import ActionAdvised
from rackward.events.facts import Memo
from rackward.events.settings import DEFAULT_POOL, Policy, Settings
from rackward.state.index.queue import Queue
from rackward.state.index.rooms import Rooms
from rackward.state.records import (
    Job,
    Node,
    OpenRequest,
    Plan,
    Pool,
    Rack,
    Silence,
    Skipped,
    SourceState,
    Validation,
    Window,
)


class Changes(Struct):
    """What some commits touched. `everything` stands for a full scan."""

    jobs: set[str] = set()
    nodes: set[str] = set()
    racks: set[str] = set()
    pools: set[str] = set()
    fleet: bool = False  # racks, settings or a job's constraints, which decide what can ever fit
    everything: bool = False
    routine: bool = False  # of one commit: it only told of steps, which give no controller anything to do

    def absorb(self, other: "Changes") -> None:
        self.jobs |= other.jobs
        self.nodes |= other.nodes
        self.racks |= other.racks
        self.pools |= other.pools
        self.fleet |= other.fleet
        self.everything |= other.everything

    def has_pool(self, pool: str) -> bool:
        return self.everything or pool in self.pools


class Ledger(Struct):
    """All that a snapshot stores."""

    seq: int = 0
    time: float = 0.0
    offset: float = 0.0
    commit_id: str = ""
    decision_seq: int = 0
    decision_id: str = ""
    settings: Settings | None = None
    policy_ref: str = ""
    nodes: dict[str, Node] = {}
    racks: dict[str, Rack] = {}
    windows_of_absent_racks: dict[str, Window] = {}  # kept until a node of the rack is back
    cliques: dict[str, list[str]] = {}  # their nodes
    cliques_in: dict[str, dict[str, int]] = {}  # by listed rack, how many nodes each clique has there
    pools: dict[str, Pool] = {}
    jobs: dict[str, Job] = {}
    ended: dict[str, None] = {}  # oldest first
    plans: dict[str, Plan] = {}
    tests: dict[str, Validation] = {}
    validating_since: float = 0.0  # when the settings last gained a `[validation]`
    inbox: dict[str, OpenRequest] = {}  # by the request's "SEQ.INDEX", in log order
    source: SourceState | None = None
    silent: bool = False  # the backend has stopped reporting, so every node's health is unknown
    synced_at: float = 0.0  # when the backend last reported in full after a start or a silence
    exempt_until: float = 0.0  # the latest of any job
    last_fact_at: float | None = None  # from a backend; what users ask says nothing of the fleet
    silences: dict[str, Silence] = {}  # by job
    hung_at: float = 0.0  # when a job was last stopped for a hang without hard evidence
    memos: dict[str, Memo] = {}
    totals: dict[str, int] = {}
    advice: list[tuple[float, ActionAdvised]] = []  # the latest, with their times
    skipped: list[Skipped] = []  # the latest


class Cluster:
    def __init__(self, ledger: Ledger | None = None) -> None:
        self.ledger = ledger = ledger or Ledger()
        self.nodes, self.racks, self.pools = ledger.nodes, ledger.racks, ledger.pools
        self.jobs, self.plans, self.inbox = ledger.jobs, ledger.plans, ledger.inbox
        self.pools.setdefault(DEFAULT_POOL, Pool(DEFAULT_POOL, "observe", Policy()))
        self.changes = Changes()  # of the commit being folded
        self.pool_of_rack = self.settings.pool_of_rack
        # Derived from the ledger by `upkeep.refresh`.
        self.rooms: defaultdict[str, Rooms] = defaultdict(Rooms)
        self.queues: defaultdict[str, Queue] = defaultdict(Queue)
        self.queued_in: dict[str, str] = {}
        self.names: dict[str, set[str]] = {}  # the ids of admitted jobs that have not ended
        self.services: dict[str, set[str]] = {}  # the replicas of each that have nodes
        self.service_of: dict[str, str] = {}
        self.rack_counts: dict[str, tuple[str, int, int]] = {}  # each rack's pool, nodes and failed nodes
        self.priorities: dict[str, int] = {}  # of the unprotected jobs that have nodes
        self.size: Counter[str] = Counter()
        self.failed: Counter[str] = Counter()
        # Each controller's work, so that none scans the fleet.
        self.unracked: set[str] = set()  # nodes whose reported rack or switch is not yet decided
        self.signalled: set[str] = set()  # nodes with a signal, or a verdict that may end
        self.evicting: set[str] = set()  # draining nodes whose job is to be moved off
        self.contested: set[str] = set()  # nodes given to one job while another may be on them
        self.incidents: set[str] = set()
        self.windows: set[str] = set()
        self.remedies: set[str] = set()
        self.to_test: set[str] = set()  # nodes that are proving, or whose test an operator has asked for
        self.to_flag: set[str] = set()
        self.submitted: set[str] = set()
        self.unsettled: set[str] = set()  # jobs whose intent the backend has yet to carry out
        self.watched: set[str] = set()  # jobs that have exited, are on other nodes, or have a deadline
        self.moved: set[str] = set()  # placed jobs that a limit on stopping may protect
        self.launched: set[str] = set()  # jobs whose launcher has a rank to swap, or is lost
        self.stepping: set[str] = set()  # jobs on nodes that have shown a step
        self.stalled: set[str] = set()  # jobs with a stall or a hang to answer
        self.shrunk: set[str] = set()  # jobs that run on fewer nodes than they asked for
        self.to_size: set[str] = set()  # the host's jobs that keep nodes, or may restart at another size
        self.broken: set[str] = set()  # jobs that have lost a rank

    @property
    def seq(self) -> int:
        return self.ledger.seq

    @property
    def time(self) -> float:
        return self.ledger.time

    @property
    def settings(self) -> Settings:
        return self.ledger.settings or Settings()

    @property
    def ready(self) -> bool:
        """Whether the fleet is known well enough to give out its nodes."""
        ledger = self.ledger
        heard = ledger.source is not None and not ledger.source.lost and not ledger.silent
        return heard and ledger.settings is not None

    def pool_of(self, job: Job) -> Pool:
        return self.pools.get(job.pool) or self.pools[DEFAULT_POOL]

    def pool_at(self, node: Node) -> Pool:
        return self.pools[self.racks[node.rack].pool if node.rack else DEFAULT_POOL]

    def in_order(self, jobs: Iterable[str]) -> list[Job]:
        return sorted((self.jobs[job] for job in jobs), key=lambda job: job.order)

    def racks_of(self, job: Job, ranks: Iterable[int]) -> list[str]:
        """The racks of those ranks that have a node, each once."""
        return list(dict.fromkeys(self.nodes[name].rack for rank in ranks if (name := job.nodes[rank])))

    def rack_at(self, job: Job, rank: int) -> str:
        """The rack that the rank is in, or was in when it was lost."""
        return self.nodes[name].rack if (name := job.nodes[rank]) else job.lost[rank].rack

    def find(self, name: str) -> Job | None:
        """The live job of that name, or else the last to have had it."""
        if name in self.names:
            return self.in_order(self.names[name])[-1]
        others = [*map(self.jobs.__getitem__, self.ledger.ended), *self.in_order(self.submitted)]
        return next((job for job in reversed(others) if job.name == name), None)

    def count(self, what: str) -> int:
        totals = self.ledger.totals
        totals[what] = totals.get(what, 0) + 1
        return totals[what]
