"""What a node's signals, and an operator's word, make of its health."""

from typing import Literal

from msgspec.structs import replace

from rackward.events import decisions as d
from rackward.events.facts import VerdictRequested
from rackward.events.reasons import because
from rackward.events.settings import Policy
from rackward.events.times import rough_duration
from rackward.placement.outcome import Outcome
from rackward.state.fold_fleet import HEALTH_OF
from rackward.state.records import Node, Rack

AnyVerdict = d.NodeFailed | d.NodeDrained | d.NodeSuspected | d.NodeSilenced | d.NodeReturned
_GRAVEST_FIRST = ("fatal", "flaky", "drain", "cordon", "silent")


def by_signals(
    node: Node, pinned: Literal["", "draining", "failed"], policy: Policy, now: float, outcome: Outcome
) -> AnyVerdict:
    """The verdict that the node should have now."""
    name, cause = node.name, node.signal_ref or node.verdict_ref
    ranked = sorted(
        node.signals.items(), key=lambda s: (_GRAVEST_FIRST.index(s[1].severity), s[1].since, s[0])
    )
    if ranked:
        label, signal = ranked[0]
        cause, why = signal.ref, because("signal", signal=label, detail=signal.detail)
        # A failed node does not get better by having its fault turn flaky.
        lasted = signal.severity == "flaky" and (
            node.health == "failed" or outcome.due(signal.since + policy.debounce, now)
        )
        if signal.severity == "fatal" or lasted:
            window = policy.recurrence_window
            count = 1 + sum(at > now - window for at in node.failures)
            if node.health != "failed" and count >= policy.recurrence:
                why = because("recurrence", signal=label, count=count, window=rough_duration(window))
                return d.NodeFailed(name, "failed", cause=cause, reason=why)
            if lasted:
                debounce = rough_duration(policy.debounce)
                why = because("debounced", signal=label, debounce=debounce, detail=signal.detail)
            return d.NodeFailed(name, pinned, cause=cause, reason=why)
        if signal.severity == "silent" and node.health == "failed":
            return d.NodeFailed(name, pinned, cause=cause, reason=why)  # silence is no sign of repair
        if signal.severity == "flaky" and not pinned:
            return d.NodeSuspected(name, cause=cause, reason=why)
        if signal.severity in ("drain", "cordon"):
            return d.NodeDrained(
                name, pinned, signal.severity == "drain" or bool(pinned), cause=cause, reason=why
            )
        if not pinned:
            return d.NodeSilenced(name, cause=cause, reason=why)
    why = because("signals_cleared")
    if pinned:
        return d.NodeDrained(name, pinned, True, cause=cause, reason=why)
    return d.NodeReturned(name, cause=cause, reason=why)


def recent_faults(rack: Rack, policy: Policy, now: float) -> set[str]:
    """The nodes that count toward an incident. One that fails again and again is one bad node."""
    return {name for name, at in rack.faults.items() if at >= now - policy.fault_window}


def is_new(node: Node, verdict: AnyVerdict) -> bool:
    evict = isinstance(verdict, d.NodeDrained) and verdict.evict
    return (HEALTH_OF[type(verdict)], verdict.pinned, evict) != (node.health, node.pinned, node.evict)


def by_operator(
    node: Node | None, request: VerdictRequested, ref: str, who: str, policy: Policy, now: float
) -> AnyVerdict | d.RequestDeclined:
    """An operator's verdict takes effect without debounce, and stays until the node is returned."""
    if node is None or not (node.rack or node.seen_rack):
        return d.RequestDeclined(cause=ref, reason=because("unknown_node", node=request.node))
    why = because("operator", who=who, note=request.note)
    verdict: AnyVerdict
    if request.verdict == "fail":
        verdict = d.NodeFailed(node.name, "failed", cause=ref, reason=why)
    elif request.verdict == "drain":
        if node.health == "failed":  # draining must not bring a failed node half way back
            verdict = d.NodeFailed(node.name, node.pinned or "draining", cause=ref, reason=why)
        else:
            verdict = d.NodeDrained(node.name, "draining", True, cause=ref, reason=why)
    elif node.signals:
        verdict = by_signals(node, "", policy, now, Outcome())
        health = HEALTH_OF[type(verdict)]
        why = because("still_signalled", node=node.name, health=health, signals=", ".join(node.signals))
        verdict = replace(verdict, cause=ref, reason=why)
        return verdict if is_new(node, verdict) else d.RequestDeclined(cause=ref, reason=why)
    else:
        verdict = d.NodeReturned(node.name, cause=ref, reason=why)
    if is_new(node, verdict):
        return verdict
    return d.RequestDeclined(cause=ref, reason=because("unchanged", node=node.name, health=node.health))
