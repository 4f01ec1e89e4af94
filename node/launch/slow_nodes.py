"""Takes a rank that has turned slow off its node at a checkpoint, and says what the move has shown."""

from rackward.events import facts as f
from rackward.node.launch.output import tell
from rackward.node.launch.rank_table import RankTable
from rackward.progress.slow_ranks import Outcome, Slow, SlowRanks

_SIGNAL = "launch:slow"


class SlowNodes:
    def __init__(self, table: RankTable) -> None:
        self._table, self._judge = table, SlowRanks()
        self._due: Slow | None = None
        self._leaving: tuple[int, str] | None = None
        self._stuck: set[str] = set()
        self._size = len(table.ranks)

    def computed(self, rank: int, worker: int, step: int, seconds: float, now: float) -> None:
        self._judge.see(rank, worker, step, seconds, now)
        for outcome in self._judge.outcomes():
            self._conclude(outcome)

    def saved(self) -> bool:
        """Whether a rank should move now."""
        self._due = self._judge.leaving()
        return self._due is not None

    def leaving(self, ranks: list[str], placed: bool) -> dict[int, str]:
        """The rank to swap, and why. A job that Rackward has `placed` is moved by it, off a draining node."""
        slow, self._due, table = self._due, None, self._table
        if slow is None or self._leaving == (slow.rank, node := ranks[slow.rank]):
            return {}
        why = f"it has turned slow, and computes for {slow.ratio:.1f} times as long as its peers"
        if not table.acts or not (placed or table.standbys_for(node)):
            if node not in self._stuck:
                self._stuck.add(node)
                stays = "its rack has no standby" if table.acts else "Rackward does not act in its pool"
                tell(f"rank {slow.rank} on {node}: {why}. It stays, since {stays}.")
            return {}
        self._leaving = slow.rank, node
        self._raise(
            node, "drain" if placed else "watch", f"a rank on it has turned slow ({slow.ratio:.1f} times)"
        )
        if placed:
            tell(f"rank {slow.rank} is to leave {node}: {why}")
        return {} if placed else {slow.rank: why}

    def restart(self, ranks: list[str]) -> None:
        self._due = None
        if len(ranks) != self._size:  # each rank's number and share of the work may have changed
            self._size, self._judge, self._leaving = len(ranks), SlowRanks(), None
        elif self._leaving and ranks[self._leaving[0]] != self._leaving[1]:
            self._judge.moved(*self._leaving)
            self._leaving = None
        else:
            self._judge.restart()

    def _conclude(self, outcome: Outcome) -> None:
        rank, node = outcome.rank, outcome.node
        if outcome.followed:
            tell(f"rank {rank} is as slow on its new node, so {node} is cleared: look at the rank's own work")
            self._table.outbox.put([f.SignalCleared(node, _SIGNAL)])
            self._table.cleared.append(node)
        else:
            tell(f"rank {rank} is no longer slow, so {node} was at fault")
            self._raise(node, "drain", "a rank that was slow on it is not slow elsewhere")

    def _raise(self, node: str, severity: f.Severity, why: str) -> None:
        self._table.outbox.put([f.SignalRaised(node, _SIGNAL, severity, why, latched=True)])
