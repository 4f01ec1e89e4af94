"""Which facts an agent sends, and when: changes only, and few of them whatever the node does."""

import secrets
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rackward.events import facts as f
from rackward.node.agent.state_file import AgentState, Parcel
from rackward.runtime.loops.heartbeats import AGENT

# Each severity has its own allowance, so that a flood of lesser signals cannot hide a grave one.
MAX_NAMES = 16
MAX_PENDING = 256
FIRST_PAUSE, LONGEST_PAUSE = 2.0, 60.0  # between repeats of latched signals
_MAX_DETAIL = 300


class Outbox:
    """It changes `state` and does no I/O. `now` is a monotonic clock."""

    def __init__(self, state: AgentState, boot: str, uptime: float, now: float) -> None:
        self._state, self._booted_at = state, now - uptime
        self._pauses: dict[f.Severity, tuple[float, float]] = {}  # until when, and how long it is
        if state.boot != boot:
            unsent = [*state.earlier, *(state.parcel.facts if state.parcel else ()), *state.pending]
            # They go in the commit that tells of this boot, which ends the latched ones before any verdict.
            state.earlier = [fact for fact in unsent if not isinstance(fact, f.NodeChecked)][-MAX_PENDING:]
            state.boot, state.parcel, state.pending = boot, None, []
            state.latched, state.repeats = {}, {}
            state.ports.rebooted()
        rest = (fact for fact in state.pending if not isinstance(fact, f.NodeBooted))
        state.pending = [f.NodeBooted(state.node, boot, uptime), *rest]

    @property
    def holds_back(self) -> bool:
        """Whether the log may still lack a fault of this node."""
        state = self._state
        grave = any(signal.severity != "watch" for signal in state.repeats.values())
        return bool(state.parcel or state.pending or grave)

    def happened(self, signal: f.SignalRaised, now: float) -> None:
        """A latched signal goes at once the first time, and after a pause each further time."""
        state, severity = self._state, signal.severity
        known = state.latched.get(signal.signal)
        if known not in (None, severity):
            # Under the same name, the lesser would replace the graver in the log.
            signal = replace(signal, signal=f"{signal.signal}-{severity}")
        if signal.signal not in state.latched and [*state.latched.values()].count(severity) >= MAX_NAMES:
            signal = _one_for_the_rest(signal)
        signal = replace(signal, detail=signal.detail[:_MAX_DETAIL])
        if signal.signal in state.latched:
            state.repeats[signal.signal] = signal
            if now >= self._pauses.get(severity, (0.0, 0.0))[0] + LONGEST_PAUSE:
                self._pauses.pop(severity, None)
        else:
            state.latched[signal.signal] = severity
            self._pauses.setdefault(severity, (now + FIRST_PAUSE, FIRST_PAUSE))
            self._add(signal)

    def hold(
        self, signals: Sequence[f.SignalRaised], complete: bool, covers: Callable[[str], bool] = bool
    ) -> None:
        """The state signals that hold now. Only if they are `complete` do the others that it `covers` end."""
        state = self._state
        current: dict[str, f.SignalRaised] = {}
        for severity in reversed(f.GRAVEST_FIRST):
            alike = [signal for signal in signals if signal.severity == severity]
            kept = [*alike[:MAX_NAMES], *map(_one_for_the_rest, alike[MAX_NAMES : MAX_NAMES + 1])]
            current |= {signal.signal: signal for signal in kept}
        for name, signal in current.items():
            known = state.raised.get(name)
            graver = f.mildness(signal.severity) < f.mildness(known)
            if graver or (complete and known != signal.severity):
                state.raised[name] = signal.severity
                self._add(replace(signal, detail=signal.detail[:_MAX_DETAIL]))
        for name in [name for name in state.raised if complete and covers(name) and name not in current]:
            del state.raised[name]
            self._add(f.SignalCleared(state.node, name))

    def in_clique(self, clique: str) -> None:
        if clique != self._state.clique:
            self._state.clique = clique
            self._add(f.CliqueSeen(self._state.node, clique))

    def checked(self) -> None:
        self._add(f.NodeChecked(self._state.node, AGENT))

    def parcel(self, now: float) -> Parcel | None:
        """What to send. It stays the same until `delivered`."""
        state = self._state
        if state.parcel is None:
            self._release_repeats(now)
            facts = [
                replace(fact, uptime=round(now - self._booted_at, 3))
                if isinstance(fact, f.NodeBooted)
                else fact
                for fact in state.pending
            ]
            if facts:
                state.parcel = Parcel(secrets.token_hex(8), [*state.earlier, *facts])
                state.earlier, state.pending = [], []
        return state.parcel

    def delivered(self) -> None:
        self._state.parcel = None

    def _release_repeats(self, now: float) -> None:
        repeats = self._state.repeats
        for severity in {signal.severity for signal in repeats.values()}:
            until, pause = self._pauses.get(severity, (now, FIRST_PAUSE / 2))
            if now >= until:
                pause = min(2 * pause, LONGEST_PAUSE)
                self._pauses[severity] = now + pause, pause
                for name in [name for name, signal in repeats.items() if signal.severity == severity]:
                    self._add(repeats.pop(name))

    def _add(self, fact: f.NodeFact) -> None:
        """Only the newest fact about each subject is kept."""
        pending = [other for other in self._state.pending if _subject(other) != _subject(fact)]
        pending.append(fact)
        if len(pending) > MAX_PENDING:
            pending.remove(max(pending, key=_expendability))
        self._state.pending = pending


def _one_for_the_rest(signal: f.SignalRaised) -> f.SignalRaised:
    kind = "events" if signal.latched else "states"
    return replace(signal, signal=f"{AGENT}:more-{signal.severity}-{kind}", link=False)


def _subject(fact: f.NodeFact) -> object:
    return fact.signal if isinstance(fact, f.SignalRaised | f.SignalCleared) else type(fact)


def _expendability(fact: f.NodeFact) -> int:
    if isinstance(fact, f.SignalCleared):
        return f.mildness(None)  # heartbeats make up for it
    return f.mildness(fact.severity) if isinstance(fact, f.SignalRaised) else -1
