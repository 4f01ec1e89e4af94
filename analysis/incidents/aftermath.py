"""What an outage goes on costing once its job runs again: its restart, and the nodes that it is without."""

from collections import defaultdict

from rackward.analysis.incidents.outages import Outage, Shortfall
from rackward.state.records import Job


class Aftermath:
    def __init__(self) -> None:
        self._shortfalls: defaultdict[str, list[Shortfall]] = defaultdict(list)  # those that last, by job
        self._resumed: dict[str, tuple[Outage, tuple[str | None, ...]]] = {}  # by job, with its nodes then

    def among(self, jobs: set[str]) -> set[str]:
        """Those to `follow`."""
        return (jobs & self._shortfalls.keys()) | (jobs & self._resumed.keys())

    def note_size(self, outage: Outage, now: float) -> None:
        """Of an outage that is open."""
        job = outage.job
        if job.spec.min_nodes and (size := len(job.observed.nodes)):
            if size < outage.size:
                outage.shortfalls.append(shortfall := Shortfall(outage.size, [(now, outage.size - size)]))
                self._shortfalls[job.id].append(shortfall)
            outage.size = size

    def resume(self, outage: Outage) -> None:
        self._resumed[outage.job.id] = (outage, outage.job.observed.nodes)

    def follow(self, name: str, job: Job | None, now: float) -> None:
        if job is not None and job.phase == "ended":
            now = job.observed.at if job.observed.outcome else now
            job = None
        if name in self._resumed:
            outage, nodes = self._resumed[name]
            if job is None or job.observed.nodes != nodes or job.terms.not_running:
                outage.ran_until = now
                del self._resumed[name]
        for each in self._shortfalls.pop(name, ()):
            # A later shrink is another's shortfall, so this one only ever gets smaller.
            missing = max(each.was - len(job.observed.nodes), 0) if job else 0
            if missing < each.changes[-1][1]:
                each.changes.append((now, missing))
            if missing:
                self._shortfalls[name].append(each)
