"""A jobs file and a faults file as one list of timed requests, for `up` and the simulator to play."""

from bisect import bisect_right
from collections.abc import Sequence
from hashlib import sha256

import msgspec

from rackward.events.facts import Fact, JobSubmitted, VerdictRequested
from rackward.events.jobs import job_id
from rackward.files.faults import Fault
from rackward.files.jobs import Submission

MAX_BATCH = 1000
PLAYER = "the script"  # who asks, as `tail` tells it


class Script:
    def __init__(self, submissions: Sequence[Submission], faults: Sequence[Fault]) -> None:
        # The same files have the same name, so a restart goes on where they were left.
        digest = sha256()
        for item in (*submissions, *faults):
            digest.update(msgspec.json.encode(item))
        self.name = digest.hexdigest()[:8]
        steps: list[tuple[float, Fact]] = [
            (fault.start, VerdictRequested(fault.node, "fail")) for fault in faults
        ]
        steps += (
            (fault.end, VerdictRequested(fault.node, "return")) for fault in faults if fault.end is not None
        )
        self.jobs = [job_id(item.spec.name, self.name) for item in submissions]
        steps += (
            (item.at, JobSubmitted(job, item.spec)) for job, item in zip(self.jobs, submissions, strict=True)
        )
        steps.sort(key=lambda step: step[0])  # stable, so at one instant faults come before submissions
        self.times = [at for at, _ in steps]
        self.facts = [fact for _, fact in steps]

    def __len__(self) -> int:
        return len(self.facts)

    def due(self, played: int, elapsed: float) -> list[Fact]:
        """The next facts, after the first `played`, whose time has come: one commit's worth at most."""
        return self.facts[played : min(bisect_right(self.times, elapsed, played), played + MAX_BATCH)]
