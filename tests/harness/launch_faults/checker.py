"""Judges what the ranks of one job have noted. It imports nothing from Rackward.

A holder is one process, as one rank, in one generation. The holders of a rank are in the order in which
their first checks began. A holder is replaced from the first act of any later holder that
is another process. After that moment:

- It must note nothing at all, unless its node was frozen at that moment.
- If its node was frozen, it may run until its supervisor stops it, but no act of it may pass its check. It
  may only finish the one act whose check began before that moment. No lease can prevent that one.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Act(NamedTuple):
    kind: str  # step, join or confirm; or run, which has no check and only shows that the process runs
    process: str
    node: str
    generation: int
    rank: int
    size: int
    began: float  # before its check
    at: float

    @classmethod
    def parse(cls, line):
        kind, process, node, *numbers, began, at = line.split()
        return cls(kind, process, node, *map(int, numbers), float(began), float(at))


class Freeze(NamedTuple):
    node: str
    since: float
    until: float


@dataclass
class Findings:
    violations: list[str] = field(default_factory=list)
    acts: int = 0
    handovers: int = 0  # processes that were replaced as a rank
    woken: int = 0  # of those, the ones that were frozen then, and ran again
    finished_late: int = 0  # acts that were frozen between the check and the act
    ran_on: float = 0.0  # the longest that a replaced process ran after it woke


def check(acts, freezes, found=None):
    found, ranks = found or Findings(), defaultdict(lambda: defaultdict(list))
    for act in sorted(acts, key=lambda act: act.at):
        ranks[act.rank][act.generation, act.process].append(act)
        found.acts += act.kind != "run"
    for holders in ranks.values():
        ordered = sorted(holders.values(), key=lambda own: own[0].began)
        for at, own in enumerate(ordered):
            later = [other[0] for other in ordered[at + 1 :]]
            if others := [first for first in later if first.process != own[0].process]:
                found.handovers += later[0].process != own[0].process
                _judge(own, min(others, key=lambda act: act.at), freezes, found)
    return found


def _judge(own, successor, freezes, found):
    if not (late := [act for act in own if act.at > successor.at]):
        return
    covering = (f.until for f in freezes if f.node == own[0].node and f.since <= successor.at <= f.until)
    if (woke := max(covering, default=-math.inf)) > -math.inf:
        found.woken += 1
        found.ran_on = max(found.ran_on, late[-1].at - woke)
        late = [act for act in late if act.kind != "run"]
        if late and late[0].began < successor.at:
            found.finished_late += 1
            del late[0]
    if late:
        wakes = [f.until for f in freezes if f.node == own[0].node and own[0].at < f.until < successor.at]
        found.violations.append(
            f"Two processes acted as rank {successor.rank}: {len(late)} times, for "
            f"{late[-1].at - successor.at:.3f} s after {successor}, from {late[0]}"
            + (f"; its node had woken {successor.at - max(wakes):.3f} s before" if wakes else "")
        )


def stepping(acts, since):
    """The last step of each rank, if all of the latest step's generation have begun one after `since`."""
    steps = [act for act in acts if act.kind == "step" and act.began > since]
    ranks = {act.rank: act for act in steps if act.generation == steps[-1].generation}
    return [ranks[rank] for rank in sorted(ranks)] if steps and len(ranks) == steps[-1].size else []
