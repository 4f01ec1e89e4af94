"""A jobs file and a faults file as one list of timed requests, for `up` and the simulator to play."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from hashlib import sha256

import msgspec

from rackward.adapters.emulated.memos import hang_memo
from rackward.events.facts import Fact, JobSubmitted, VerdictRequested
from rackward.events.jobs import job_id
from rackward.events.reasons import PLAYERS
from rackward.files.faults import Fault
from rackward.files.jobs import Submission

MAX_BATCH = 1000
PLAYER = PLAYERS[0]  # who asks, as `tail` tells it


class Script:
    def __init__(
        self, submissions: Sequence[Submission], faults: Sequence[Fault], epoch: float | None = None
    ) -> None:
        self.epoch = epoch  # the timestamp of time zero, if the files have timestamps
        # The same files have the same name, so a restart goes on where they were left.
        digest = sha256()
        for item in (*submissions, *faults):
            digest.update(msgspec.json.encode(item).replace(b',"kind":"announced"', b""))
        self.name = digest.hexdigest()[:8]
        hangs = [fault for fault in faults if fault.kind == "hang"]
        faults = [fault for fault in faults if fault.kind != "hang"]
        steps: list[tuple[float, Fact]] = [
            (fault.start, VerdictRequested(fault.node, "fail")) for fault in faults
        ]
        steps += (
            (fault.end, VerdictRequested(fault.node, "return", repaired=True))
            for fault in faults
            if fault.end is not None
        )
        for hang in hangs:
            seconds = None if hang.end is None else hang.end - hang.start
            steps.append((hang.start, hang_memo(hang.node, hang.start, seconds)))
        self.jobs = [job_id(item.spec.name, self.name) for item in submissions]
        steps += (
            (item.at, JobSubmitted(job, item.spec)) for job, item in zip(self.jobs, submissions, strict=True)
        )
        steps.sort(key=lambda step: step[0])  # stable, so at one instant faults come before submissions
        self.times = [at for at, _ in steps]
        self.written = self.times  # as the files have them
        self.facts = [fact for _, fact in steps]

    def __len__(self) -> int:
        return len(self.facts)

    def pass_over(self, played: Collection[int], elapsed: float) -> None:
        """Puts the steps with these indexes first. A fault that is overdue keeps its length."""
        times = list(self.times)
        rest = [index for index in range(len(self)) if index not in played]
        late: dict[str, float] = {}  # by how much each node's latest failure is put off
        back: dict[str, float] = {}  # when it returns from that
        for index in rest:
            at, fact = times[index], self.facts[index]
            if isinstance(fact, VerdictRequested) and fact.verdict == "fail":
                times[index] = max(at, back.get(fact.node, at))
                late[fact.node] = max(times[index], elapsed) - at
            elif isinstance(fact, VerdictRequested):
                times[index] = back[fact.node] = at + late.get(fact.node, 0.0)
        order = [*sorted(played), *sorted(rest, key=times.__getitem__)]
        self.times, self.written = [times[index] for index in order], [self.written[index] for index in order]
        self.facts = [self.facts[index] for index in order]

    def due(self, played: int, elapsed: float) -> list[Fact]:
        """The next facts, after the first `played`, whose time has come: one commit's worth at most."""
        return self.facts[played : min(bisect_right(self.times, elapsed, played), played + MAX_BATCH)]
