"""A node's health, as its signals and an operator's requests decide it."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from rackward.controllers.health.comeback import Comeback
from rackward.events import decisions as d
from rackward.events.facts import VerdictRequested
from rackward.events.reasons import Reason, because
from rackward.events.settings import Policy
from rackward.events.times import rough_duration
from rackward.placement.outcome import Outcome
from rackward.state.faults import signals_in_force
from rackward.state.records import Node
from rackward.state.transitions import NODE_HEALTH

Pinned = Literal["", "draining", "failed"]


def ended_signals(node: Node, policy: Policy, now: float, outcome: Outcome) -> Iterator[d.SignalDropped]:
    """The latched signals that a reboot, a remedy or time has put an end to."""
    for name, signal in node.signals.items():
        expires = signal.latched and signal.severity == "watch"
        if signal.over is not None:
            code, cause = signal.over
            yield d.SignalDropped(node.name, name, signal.ref, cause=cause, reason=because(code))
        elif expires and outcome.due(signal.since + policy.watch_for, now):
            why = because("watched", watch_for=rough_duration(policy.watch_for))
            yield d.SignalDropped(node.name, name, signal.ref, cause=signal.ref, reason=why)


def by_signals(
    node: Node, pinned: Pinned, policy: Policy, now: float, outcome: Outcome, in_maintenance: bool = False
) -> d.AnyVerdict:
    """The verdict that the node should have now."""
    name, cause, why = node.name, node.signal_ref or node.verdict_ref, because("signals_cleared")
    in_force, severity = signals_in_force(node, policy, lambda at: outcome.due(at, now)), ""
    if in_force:
        label, signal = in_force[0]
        severity, cause = signal.severity, signal.ref
        why = because("signal", signal=label, detail=signal.detail)
        # A failed node does not get better by having its fault turn flaky.
        lasted = severity == "flaky" and (
            node.health == "failed" or outcome.due(signal.since + policy.debounce, now)
        )
        if severity == "fatal" or lasted:
            window = policy.recurrence_window
            count = 1 + sum(at > now - window for at in node.failures)
            own = not (in_maintenance or signal.switch)
            if node.health != "failed" and count >= policy.recurrence and own:
                why = because("recurrence", signal=label, count=count, window=rough_duration(window))
                return d.NodeFailed(name, "failed", cause=cause, reason=why)
            if lasted:
                debounce = rough_duration(policy.debounce)
                why = because("debounced", signal=label, debounce=debounce, detail=signal.detail)
            return d.NodeFailed(name, pinned, cause=cause, reason=why)
    if node.health == "failed":
        # Neither silence, nor links that have yet to come up, nor the end of a signal is a sign of repair.
        if any(signal.severity == "silent" for _, signal in in_force):
            return d.NodeFailed(name, pinned, cause=cause, reason=why)
        if len(in_force) < len(node.signals):
            return d.NodeFailed(name, pinned, cause=cause, reason=because("booting"))
        if node.checkers and not node.checked:
            return d.NodeFailed(name, pinned, cause=cause, reason=because("unchecked"))
    if pinned or severity in ("drain", "cordon"):
        return d.NodeDrained(name, pinned, severity == "drain" or bool(pinned), cause=cause, reason=why)
    if severity in ("flaky", "watch"):
        return d.NodeSuspected(name, cause=cause, reason=why)
    if severity == "silent":
        return d.NodeSilenced(name, cause=cause, reason=why)
    return d.NodeReturned(name, cause=cause, reason=why)


def is_new(node: Node, verdict: d.AnyVerdict) -> bool:
    evict = isinstance(verdict, d.NodeDrained) and verdict.evict
    given = (NODE_HEALTH[type(verdict)], verdict.pinned, evict, isinstance(verdict, d.NodeQuarantined))
    return given != (node.health, node.pinned, node.evict, node.quarantined)


def by_operator(
    node: Node | None,
    request: VerdictRequested,
    ref: str,
    who: str,
    policy: Policy,
    now: float,
    comeback: Comeback,
) -> list[d.Decision]:
    """An operator's verdict takes effect without debounce, and stays until the node is returned."""
    if node is None or not (node.rack or node.seen_rack):
        return [d.RequestDeclined(cause=ref, reason=because("unknown_node", node=request.node))]
    why = because("operator", who=who, note=request.note)
    if request.verdict != "return":
        return [_answer(node, request, ref, why, policy, now, comeback)]
    # A return ends latched signals, which no source clears, and the silence of a source that is gone.
    dropped = [
        d.SignalDropped(node.name, name, signal.ref, by_operator=True, cause=ref, reason=why)
        for name, signal in node.signals.items()
        if signal.latched or (signal.severity == "silent" and name.partition(":")[0] in node.checkers)
    ]
    left = {name: signal for name, signal in node.signals.items() if all(name != e.signal for e in dropped)}
    return [
        _answer(replace(node, signals=left, checked=True), request, ref, why, policy, now, comeback),
        *dropped,
    ]


def _answer(
    node: Node,
    request: VerdictRequested,
    ref: str,
    why: Reason,
    policy: Policy,
    now: float,
    comeback: Comeback,
) -> d.AnyVerdict | d.RequestDeclined:
    verdict: d.AnyVerdict
    if request.verdict == "fail":
        verdict = d.NodeFailed(node.name, "failed", by_operator=True, cause=ref, reason=why)
    elif request.verdict == "drain":
        if node.health == "failed":  # draining must not bring a failed node half way back
            verdict = d.NodeFailed(
                node.name, node.pinned or "draining", by_operator=True, cause=ref, reason=why
            )
        else:
            verdict = d.NodeDrained(node.name, "draining", True, cause=ref, reason=why)
    elif node.signals:
        verdict = comeback.review(node, by_signals(node, "", policy, now, Outcome()), request)
        health = NODE_HEALTH[type(verdict)]
        why = because("still_signalled", node=node.name, health=health, signals=", ".join(node.signals))
        verdict = replace(verdict, cause=ref, reason=why)
        return verdict if is_new(node, verdict) else d.RequestDeclined(cause=ref, reason=why)
    else:
        verdict = comeback.review(node, d.NodeReturned(node.name, cause=ref, reason=why), request)
    if is_new(node, verdict):
        return verdict
    if node.health == "proving":
        return d.RequestDeclined(cause=ref, reason=because("still_proving", node=node.name))
    return d.RequestDeclined(cause=ref, reason=because("unchanged", node=node.name, health=node.health))
