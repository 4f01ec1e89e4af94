"""Scenarios: given this fleet, when this happens, then these decisions.

The real controllers and the emulated fleet run on a virtual clock, and every commit is checked against the
guarantees. A job's id is its name, and the nodes of rack `a` are `a01`, `a02` and so on.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from rackward.adapters.emulated.fleet import SOURCE, Fleet
from rackward.adapters.emulated.host import Host
from rackward.controllers.roster import CONTROLLERS, Roster
from rackward.events import facts as f
from rackward.events.commit import Entry, Event
from rackward.events.jobs import JobSpec, Terms
from rackward.events.settings import DEFAULT_POOL, Policy, PoolSettings, Settings
from rackward.sim.world import World
from rackward.state.cluster import Changes, Cluster
from rackward.state.guarantees import fold_checked
from rackward.state.views import JobState, held_nodes, is_spare, job_state, nodes_of

E = TypeVar("E")

# Not zero, so that a time that was never set cannot pass for the start.
START = 1_000_000.0
# No scenario needs so many. Failing here shows two decisions that undo each other at once.
MAX_COMMITS = 20_000


def span(rack: str, first: int, last: int) -> list[str]:
    """`span("a", 1, 3)` is a01, a02 and a03."""
    return [f"{rack}{number:02}" for number in range(first, last + 1)]


def pool(*racks: str, **policy: Any) -> PoolSettings:
    return PoolSettings(racks=racks, mode="enforce", policy=Policy(**policy))


class Decisions(list[Event]):
    def of(self, kind: type[E]) -> list[E]:
        return [event for event in self if isinstance(event, kind)]

    def one(self, kind: type[E]) -> E:
        found = self.of(kind)
        assert len(found) == 1, f"{len(found)} of {kind.__name__} in {self}"
        return found[0]

    def jobs(self, kind: type) -> list[str]:
        return [event.job for event in self.of(kind)]


class Scenario:
    """Each step lets the controllers come to rest, and returns what they decided. `log` has it all."""

    def __init__(
        self,
        racks: str | Mapping[str, int],
        *,
        switches: Mapping[str, str] | None = None,
        delay: float = 0.0,
        settings: Settings | None = None,
        **policy: Any,
    ) -> None:
        """`racks` is names with spaces between, for racks of 18, or each rack's size."""
        sizes = dict.fromkeys(racks.split(), 18) if isinstance(racks, str) else racks
        self.fleet = Fleet({rack: span(rack, 1, size) for rack, size in sizes.items()}, switches or {})
        self.host = Host(self.fleet, delay=delay)
        self.log = Decisions()
        settings = replace(settings or Settings(), mode="enforce", policy=Policy(**policy))
        self.world = World(self.host, settings, apply=self._fold, start=START)
        self.cluster = self.world.cluster

    def _fold(self, cluster: Cluster, entry: Entry) -> Changes:
        changes, violations = fold_checked(cluster, entry)
        assert not violations, "\n".join(map(str, violations))
        assert entry.seq < MAX_COMMITS, f"the controllers do not come to rest: {self.log[-4:]}"
        if entry.decision:
            self.log += entry.commit.events
        return changes

    # When

    def tell(self, *facts: f.Fact, by: str = "operator") -> Decisions:
        """The facts arrive in one commit."""
        seen = len(self.log)
        self.world.report(by, facts)
        self.world.settle()
        return Decisions(self.log[seen:])

    def wait(self, seconds: float) -> Decisions:
        seen = len(self.log)
        self.world.run_until(self.world.now + seconds)
        return Decisions(self.log[seen:])

    def submit(self, name: str, nodes: int, terms: Terms | None = None, **spec: Any) -> Decisions:
        return self.tell(f.JobSubmitted(name, JobSpec(name=name, nodes=nodes, **spec), terms or Terms()))

    def running(self, name: str, nodes: int, racks: str, **spec: Any) -> None:
        """A job that runs in these racks, wherever the policy would have put it, and is not bound to them."""
        self.submit(name, nodes, Terms(racks=tuple(racks.split())), **spec)
        self.wait(self.host.delay)
        assert self.state(name) == "running", f"{name} does not fit in {racks}"
        self.set_terms(name, Terms())

    def set_terms(self, name: str, terms: Terms) -> Decisions:
        return self.tell(f.JobChanged(name, self.cluster.jobs[name].terms_revision + 1, terms), by=SOURCE)

    def cancel(self, *names: str) -> Decisions:
        return self.tell(*(f.CancelRequested(name) for name in names))

    def crash(self, name: str) -> Decisions:
        self.fleet.exit(self.fleet.jobs[name], "failed", self.world.now)
        return self.tell()

    def fail(self, *nodes: str) -> Decisions:
        return self.tell(*(f.VerdictRequested(node, "fail") for node in nodes))

    def drain(self, *nodes: str) -> Decisions:
        return self.tell(*(f.VerdictRequested(node, "drain") for node in nodes))

    def bring_back(self, *nodes: str) -> Decisions:
        return self.tell(*(f.VerdictRequested(node, "return") for node in nodes))

    def pause(self, pool: str = "") -> Decisions:
        return self.tell(f.PauseRequested(pool))

    def resume(self, pool: str = "") -> Decisions:
        return self.tell(f.ResumeRequested(pool))

    def apply(self, settings: Settings) -> Decisions:
        return self.tell(f.PolicyRequested(settings))

    def set_policy(self, **changes: Any) -> Decisions:
        settings = self.cluster.settings
        return self.apply(replace(settings, policy=replace(settings.policy, **changes)))

    def run_only(self, *controllers: str) -> None:
        """The other controllers are down, and these start afresh."""
        self.world.roster = Roster(controllers)

    def run_all(self) -> Decisions:
        self.run_only(*CONTROLLERS)
        return self.tell()

    # Then

    def state(self, name: str) -> JobState:
        return job_state(self.cluster.jobs[name])

    def nodes(self, name: str) -> list[str | None]:
        """In rank order. For a running job, the fleet must agree."""
        nodes = nodes_of(self.cluster.jobs[name])
        if self.state(name) == "running":
            assert list(self.fleet.jobs[name].nodes) == nodes
        return nodes

    def racks(self, name: str) -> dict[str, int]:
        return dict(Counter(self.cluster.nodes[node].rack for node in self.nodes(name) if node))

    def spares(self) -> list[str]:
        return sorted(name for name, node in self.cluster.nodes.items() if is_spare(self.cluster, node))

    def held(self, pool: str = DEFAULT_POOL) -> list[str]:
        own = self.cluster.pools[pool]
        return [node for rack in sorted(self.cluster.racks) for node in held_nodes(self.cluster, own, rack)]
