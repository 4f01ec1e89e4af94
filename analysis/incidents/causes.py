"""Which faults are one incident: those of a switch, of a rack, or of a test that is broken."""

from collections import Counter
from collections.abc import Sequence

from rackward.analysis.incidents.outages import Case
from rackward.events.facts import GRAVE
from rackward.events.groups import grouped
from rackward.state.records import Node


def by_incident(cases: Sequence[Case]) -> dict[Case, list[Case]]:
    """By the case that names the incident. A rack's is a switch's if that caused half its faults or more."""
    heads: dict[Case, Case] = {}
    for first, own in grouped((case.group or case, case) for case in cases).items():
        causes = Counter(case.cause for case in own if case.cause).most_common(1)
        common = causes[0][0] if causes and 2 * causes[0][1] >= len(own) else None
        heads |= {case: (case.cause or common) if common else first for case in own}
    return grouped((heads[case], case) for case in cases)


def with_relatives(cases: Sequence[Case], some: set[Case]) -> set[Case]:
    """These, and all that share a rack's incident, a cause or a job's outage with any of them."""
    under = grouped((head, case) for case in cases for head in (case.group, case.cause) if head)
    found, rest = set(some), list(some)
    while rest:
        case = rest.pop()
        sharing = {*filter(None, (case.group, case.cause)), *under.get(case, ())}
        sharing.update(each for outage in case.outages for each in outage.cases)
        rest += sharing - found
        found |= sharing
    return found


def felt_at(node: Node, switch: str, now: float) -> float:
    """When the switch's failure reached the node. A mild signal may be far older than that."""
    signals = [each for each in node.signals.values() if each.switch == switch]
    latest = max((each.since for each in signals), default=now)
    return min((each.since for each in signals if each.severity in GRAVE), default=latest)


def switch_behind(node: Node, since: float) -> str:
    """The incident of a switch that has the node's links down, or has disturbed them since then."""
    felt = (each for each in node.signals.values() if each.severity in GRAVE or each.since >= since)
    return next((signal.switch for signal in felt if signal.switch), "")
