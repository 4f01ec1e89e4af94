"""The search of a rack for the node that makes its test fail."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

Group = tuple[str, ...]  # sorted


class Step(NamedTuple):
    what: Literal["test", "blame", "passed", "stuck"]
    nodes: Group


def next_step(members: Group, in_service: Sequence[str], passed: Mapping[Group, bool]) -> Step:
    """What follows from the results so far. Idle nodes that are `in_service` can be a suspect's partners.

    Once a node is blamed, the rest are tested together again. Halves that pass while the whole fails, as
    those of a rack with two NVLink domains do, blame nobody.
    """
    shown_good = {name for group, good in passed.items() if good for name in group}
    partners = [*(name for name in members if name in shown_good), *in_service]
    if len(members) == 1:  # a node that has come back after the others
        unshown = partners and members[0] not in shown_good
        return _with_partners(members[0], partners, passed) if unshown else Step("passed", members)
    if members not in passed:
        return Step("test", members)
    if passed[members]:
        return Step("passed", members)
    groups = [members]
    for group in groups:
        if len(group) > 1 and not shown_good.issuperset(group):
            if group not in passed:
                return Step("test", group)
            groups += (group[: len(group) // 2], group[len(group) // 2 :])
    suspect = next((name for name in members if name not in shown_good), None)
    return _with_partners(suspect, partners, passed) if suspect and partners else Step("stuck", members)


def _with_partners(suspect: str, partners: Sequence[str], passed: Mapping[Group, bool]) -> Step:
    """A node cannot be measured alone. It must fail with two partners, since one may be in another domain."""
    pairs = (tuple(sorted((suspect, partner))) for partner in (partners[0], partners[-1]))
    untried = next((pair for pair in pairs if pair not in passed), None)
    return Step("test", untried) if untried else Step("blame", (suspect,))
