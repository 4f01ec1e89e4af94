"""The launcher's optional link to the log. It reads verdicts, and reports a job that no backend has."""

import asyncio
import secrets
from contextlib import suppress

from msgspec.structs import replace

from rackward.adapters.base.changes import new_facts
from rackward.adapters.base.waiting import wait_at_most
from rackward.events import facts as f
from rackward.events.errors import RackwardError
from rackward.events.jobs import JobSpec, Terms, job_id
from rackward.node.launch.free_nodes import FreeNodes
from rackward.node.launch.log_connection import keep_following
from rackward.node.launch.output import tell
from rackward.node.launch.rank_table import Health, RankTable, Verdict
from rackward.node.launch.tenure import Tenure
from rackward.runtime.log.client import FindServer
from rackward.runtime.log.follower import Log
from rackward.runtime.log.requests import who
from rackward.state.cluster import Changes, Cluster
from rackward.state.doubt import drains_in_burst, is_doubted
from rackward.state.records import Node

SOURCE = "launch"
BEAT = 40.0  # the longest that a launcher which has a job in the log is silent: 90 commits an hour

_EPOCH = 10**9  # revisions, so that the log ignores the reports of a launcher that has been taken over
_FIRST_CONTACT = 5.0
_LAST_REPORT = 3.0
_SELF_REPAIRING = {"stoppable": False, "repair": "none", "launcher": "present"}


def beat_for(lease: float) -> float:
    """Of a launcher that may have a backup. A short lease goes with a short `launcher_timeout`."""
    return min(lease * 4 / 3, BEAT)


class Link:
    def __init__(self, find: FindServer) -> None:
        self._find = find
        self.log: Log | None = None
        self._tried, self._serving = asyncio.Event(), asyncio.Event()
        self._table: RankTable | None = None
        self._spec: JobSpec | None = None
        self._tenure: Tenure | None = None
        self._hosted = ""
        self._news, self._sending = asyncio.Event(), asyncio.Lock()
        self._job, self._token = "", secrets.token_hex(8)
        self._exited = False  # a report after that would pass for a job that was cut off, and start anew

    async def run(self) -> None:
        await keep_following(self._find, self._on_connect, self._on_disconnect, "running without a server")

    async def _on_connect(self, log: Log) -> None:
        self.log = log
        self._tried.set()
        await self._serving.wait()
        log.listen(self._notice)
        self._notice(Changes(everything=True))
        await self._report(log)

    def _on_disconnect(self, error: RackwardError) -> None:
        self.log = None
        if self._table is not None:
            self._table.verdicts_due = None
        self._tried.set()

    async def first_contact(self) -> Cluster | None:
        await wait_at_most(_FIRST_CONTACT, self._tried.wait())
        return self.log.cluster if self.log else None

    def serve(self, table: RankTable, job: JobSpec | str, tenure: Tenure | None = None) -> None:
        """With a spec, no backend has the job, so it is reported from here. Else it is Slurm's name."""
        spec, self._hosted = (None, job) if isinstance(job, str) else (job, "")
        self._table, self._spec = table, spec
        table.supply = FreeNodes(table, self._view) if spec else None
        table.outbox.on_urgent = table.on_revise = self._news.set
        self._job = job_id(spec.name, secrets.token_hex(4)) if spec else ""
        if tenure:
            self._tenure, self._job = tenure, tenure.job
            table.revision += (tenure.keeper.epoch - 1) * _EPOCH
        self._notice(Changes(everything=True))
        self._serving.set()

    def readiness_of(self, job: str) -> Terms:
        """As the last launcher has shown it. A takeover by itself changes nothing in that."""
        known = self.log.cluster.jobs.get(job) if self.log else None
        terms = known.terms if known else Terms()
        return Terms(not_running=terms.not_running, why_not_running=terms.why_not_running)

    def _notice(self, changes: Changes) -> None:
        if self.log is None or (table := self._table) is None:
            return
        cluster = self.log.cluster
        if self._tenure:
            self._tenure.is_named_in(cluster)
        job = cluster.jobs.get(self._job) if self._spec else None
        if job and job.outcome == "cancelled" and not table.cancelled:
            table.cancelled = job.reason
            table.on_change()
        if self._hosted and not self._job and self._id_in(cluster):
            self._news.set()
        if not (changes.everything or changes.pools or changes.nodes):
            return
        nodes = [cluster.nodes[name] for name in table.nodes if name in cluster.nodes]
        pools = {node.name: cluster.pool_at(node) for node in nodes if node.rack}
        table.verdicts_due = max((pool.policy.fault_window for pool in pools.values()), default=None)
        table.acts = all(pool.acts for pool in pools.values())
        # A node that the job has left may be taken back, but not if it is out of service or has other work.
        left = [
            cluster.nodes[name] for name in (table.rack_of.keys() & cluster.nodes.keys()) - {*table.nodes}
        ]
        verdicts = {
            node.name: Verdict(_health(cluster, node), node.reason)
            for node in (*nodes, *left)
            if node.rack and node.health != "healthy"
        }
        for node in left:
            if any(other != self._job for other in node.occupants):
                verdicts[node.name] = Verdict("unusable", "another job has it")
        table.judge("server", verdicts)

    def _view(self) -> tuple[Cluster, str] | None:
        job = self.log.cluster.jobs.get(self._job) if self.log else None
        return (self.log.cluster, job.id) if self.log and job and job.phase != "ended" else None

    def _id_in(self, cluster: Cluster) -> str:
        if self._hosted:
            job = cluster.find(self._hosted)
            self._job = job.id if job and job.phase != "ended" else ""
        elif self._spec and (known := cluster.jobs.get(self._job)) and known.outcome == "failed":
            self._job = job_id(self._spec.name, secrets.token_hex(4))  # it was cut off, and taken for dead
            if self._tenure:
                self._tenure.job = self._job
        return self._job

    async def _report(self, log: Log) -> None:
        while True:
            self._news.clear()
            try:
                await self._send(log)
            except RackwardError as error:
                if error.exit_status == 3:
                    raise
                tell(f"the job is not reported: {str(error).splitlines()[0]}")  # a viewer still gets verdicts
                return
            await wait_at_most(
                beat_for(self._tenure.keeper.lease) if self._tenure else BEAT, self._news.wait()
            )

    async def _send(self, log: Log, status: int | None = None) -> None:
        """With `status`, for the last time."""
        async with self._sending:
            if (tenure := self._tenure) and not await tenure.may_report(log):
                return
            table, spec, job = self._table, self._spec, self._id_in(log.cluster)
            if table is None or not job or self._exited:
                return
            self._exited = status is not None
            with table.outbox.taken(job) as facts:
                if spec is not None and status is not None:
                    facts.append(f.JobExited(job, 0, table.revision + 1, "failed" if status else "finished"))
                elif spec is not None:
                    terms = replace(table.readiness, standbys=tuple(table.standbys), **_SELF_REPAIRING)
                    seen = f.AllocationSeen(job, 0, table.revision, tuple(table.ranks))
                    known: list[f.Fact] = [
                        f.JobSubmitted(job, spec, terms),
                        f.JobChanged(job, table.revision, terms),
                        seen,
                    ]
                    beat = f.RanksLaunched(job, self._token, 0, "running")
                    beat = tenure.launched(0, "running") if tenure else beat
                    last = log.cluster.jobs[job].observed.launch if job in log.cluster.jobs else None
                    if last and last.launcher != beat.launcher:  # it took over while the server was away
                        beat = replace(beat, takes_over=True)
                    facts = [*new_facts(log.cluster, known), *facts, beat]
                if facts:
                    await log.report(SOURCE, facts, who())

    async def finish(self, status: int) -> None:
        if self.log is not None and self._job in self.log.cluster.jobs:
            with suppress(RackwardError):
                await wait_at_most(_LAST_REPORT, self._send(self.log, status))


def _health(cluster: Cluster, node: Node) -> Health:
    """Where Rackward does not act, or the breaker doubts it, a verdict stops nobody."""
    if node.health == "suspect":
        return "suspect"
    if is_doubted(cluster, node) or (node.evict and drains_in_burst(cluster, node)):
        return "doubted"
    if cluster.pool_at(node).acts and (node.health == "failed" or node.evict):
        return "failed" if node.health == "failed" else "draining"
    return "unusable"
