"""Folds what is reported and decided of a node's signals, boots, checks and remedies."""

from collections.abc import Callable
from typing import Literal, assert_never

from msgspec.structs import replace

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.state.cluster import Cluster
from rackward.state.fold.intent import edit_node
from rackward.state.records import Node, Remedy, Signal
from rackward.state.views import may_remedy

HealthFact = (
    f.SignalRaised | f.SignalCleared | f.NodeBooted | f.NodeChecked | f.RemedyStarted | f.RemedyFinished
)

# Reports of one boot differ by their delays.
_SAME_BOOT_WITHIN = 30.0
MAX_SIGNALS = 256  # on one node. Past it, a signal is kept only in place of a milder one.
MAX_CHECKERS = 32


def fold_health(cluster: Cluster, fact: HealthFact, ref: str, by: str) -> None:
    node = edit_node(cluster, fact.node)
    match fact:
        case f.SignalRaised():
            _raise(node, fact, cluster.time, ref)
        case f.SignalCleared():
            if node.signals.pop(fact.signal, None) is not None:
                node.signal_ref = ref
        case f.NodeBooted():
            _boot(node, fact, cluster.time, ref, by)
        case f.NodeChecked():
            if fact.source not in node.checkers and len(node.checkers) < MAX_CHECKERS:
                node.checkers += (fact.source,)
            node.checked = True
            node.signal_ref = node.signal_ref if node.signals else ref
        case f.RemedyStarted():
            remedy = node.remedy
            if remedy and remedy.order == fact.order and not remedy.runner and may_remedy(cluster, node):
                remedy.runner, remedy.at = fact.runner, cluster.time
        case f.RemedyFinished():
            if node.remedy and node.remedy.order == fact.order:
                began, node.remedy = node.remedy.at, None
                if fact.succeeded:
                    node.checked = False
                    _end_latched(node, "remedied", ref, lambda _, signal: signal.since <= began)
        case _:
            assert_never(fact)


def has_room_for(node: Node, fact: f.SignalRaised) -> bool:
    if fact.signal in node.signals or len(node.signals) < MAX_SIGNALS:
        return True
    mildest = node.signals[_mildest(node)].severity
    return f.mildness(fact.severity) < f.mildness(mildest)


def _mildest(node: Node) -> str:
    return max(node.signals, key=lambda name: f.mildness(node.signals[name].severity))


def _raise(node: Node, fact: f.SignalRaised, now: float, ref: str) -> None:
    known = node.signals.get(fact.signal)
    if known is not None and (known.severity, known.due) == (fact.severity, fact.due) and not fact.latched:
        return
    if not has_room_for(node, fact):
        return
    if known is None and len(node.signals) >= MAX_SIGNALS:
        del node.signals[_mildest(node)]
    # A repeat must not restart the debounce.
    lasting = known is not None and known.severity == fact.severity == "flaky" and not known.over
    since = known.since if known and lasting else now
    signal = Signal(
        fact.severity, fact.detail, since, ref, fact.link, fact.latched, None, fact.due, fact.expected_gpus
    )
    switch = known.switch if known and not known.over else ""
    node.signals[fact.signal] = replace(signal, fabric=fact.fabric, switch=switch)
    node.signal_ref = ref


def _boot(node: Node, fact: f.NodeBooted, now: float, ref: str, by: str) -> None:
    booted_at, before = now - fact.uptime, node.booted_at
    repeated, node.boot = node.boot == fact.boot, fact.boot
    if repeated or (before is not None and abs(booted_at - before) < min(_SAME_BOOT_WITHIN, fact.uptime / 2)):
        return  # sources have their own names for a boot
    node.booted_at, node.checked = booted_at, False

    def is_older(name: str, signal: Signal) -> bool:
        # What an agent could not send at the time comes late, but in order.
        return signal.since < booted_at or (before is not None and name.startswith(f"{by}:"))

    _end_latched(node, "rebooted", ref, is_older)


def _end_latched(
    node: Node, how: Literal["rebooted", "remedied"], ref: str, ends: Callable[[str, Signal], bool]
) -> None:
    for name, signal in node.signals.items():
        if signal.latched and not signal.over and ends(name, signal):
            node.signals[name] = replace(signal, over=(how, ref))


def drop_signal(cluster: Cluster, event: d.SignalDropped, ref: str) -> None:
    node = edit_node(cluster, event.node)
    signal = node.signals.get(event.signal)
    if signal is not None and signal.ref == event.raised:  # or it has come again since the decision
        del node.signals[event.signal]
        node.signal_ref = ref
        if signal.severity == "silent" and event.by_operator:
            node.checkers = tuple(each for each in node.checkers if not event.signal.startswith(f"{each}:"))


def order_remedy(cluster: Cluster, event: d.RemedyOrdered, ref: str) -> None:
    node = edit_node(cluster, event.node)
    node.remedy, node.remedied = Remedy(ref, cluster.time), True


def abandon_remedy(cluster: Cluster, event: d.RemedyAbandoned) -> None:
    node = edit_node(cluster, event.node)
    if node.remedy is not None and not node.remedy.runner:
        node.remedied = False  # it has not run, and now no claim on it can hold
    node.remedy = None
