"""What follows a verdict or a report on nodes: the health controller's judgement, and the jobs' repairs."""

from collections.abc import Sequence

from rackward.adapters.emulated.fleet import SOURCE as EMULATED
from rackward.adapters.emulated.memos import hang_memo
from rackward.analysis.explain.wait_reasons import Waiting
from rackward.analysis.text import called, full_stop
from rackward.controllers.health.comeback import Comeback
from rackward.controllers.health.verdicts import by_signals, is_new
from rackward.events.errors import InputError, UnreachableError
from rackward.events.facts import Fact
from rackward.files.hostlist import compress
from rackward.operations.names import refuse_unknown
from rackward.placement.outcome import Outcome
from rackward.runtime.log.follower import Log
from rackward.runtime.log.requests import PATIENCE, who, within
from rackward.runtime.loops.script import SOURCE
from rackward.state.doubt import runs_on
from rackward.state.records import Job, Node
from rackward.state.views import host_name, job_state

_REPAIR_PATIENCE = 2.0


class JobsHit:
    """The jobs on nodes that are about to fail."""

    def __init__(self, log: Log, names: list[str]) -> None:
        cluster = log.cluster
        self._log = log
        doubted = (job for name in names for job in cluster.nodes[name].occupants)
        running_on = {job for job in doubted if runs_on(cluster, cluster.jobs[job])}
        self._hit = cluster.in_order(running_on.union(*(cluster.nodes[name].jobs for name in names)))
        self._before = {job.id: list(job.nodes) for job in self._hit}
        occupants = {job for name in names for job in cluster.nodes[name].occupants}
        self._foreign = [called(job.id) for job in cluster.in_order(occupants) if not job.spec.managed]

    async def fates(self) -> list[str]:
        """A sentence for each, once it is repaired or clearly has to wait."""
        log = self._log
        await within(_REPAIR_PATIENCE, log, lambda: not any(_awaits_repair(log, job) for job in self._hit))
        foreign = (f"{name} is foreign, and is left to {host_name(log.cluster)}." for name in self._foreign)
        return [*(_fate(log, job, self._before[job.id]) for job in self._hit), *foreign]


def check_known(log: Log, names: list[str]) -> None:
    known = {node.name for node in log.cluster.nodes.values() if node.rack or node.seen_rack}
    if rack := log.cluster.racks.get(next((name for name in names if name not in known), "")):
        raise InputError(f"{rack.name} is a rack: name its nodes, {compress(rack.nodes)}.")
    refuse_unknown(log.stream.cluster, "node", names, known)


async def freeze_ranks(log: Log, names: list[str]) -> list[str]:
    """Hangs the emulated jobs on these nodes, and gives a sentence for each."""
    cluster = log.cluster
    if cluster.ledger.source is None or cluster.ledger.source.name != EMULATED:
        raise InputError("only an emulated fleet can be made to hang: try `rackward up --demo`.")
    if idle := [name for name in names if not cluster.nodes[name].occupants]:
        raise InputError(f"no job runs on {compress(idle)}: `rackward hosts JOB` names a job's nodes.")
    jobs = cluster.in_order({job for name in names for job in cluster.nodes[name].occupants})
    await log.report(SOURCE, [hang_memo(name, log.now()) for name in names], who())
    return [
        f"{called(job.id)} is frozen, with no signal. `rackward tail` shows what follows." for job in jobs
    ]


async def report_signals(log: Log, names: list[str], facts: Sequence[Fact]) -> None:
    """A signal that changes no verdict gets no answer, so this waits until none is due."""

    def is_due(node: Node) -> bool:
        cluster = log.cluster
        verdict = by_signals(node, node.pinned, cluster.pool_at(node).policy, cluster.time, Outcome())
        verdict = Comeback(cluster, cluster.time, Outcome()).review(node, verdict)
        return node.pinned != "failed" and is_new(node, verdict)

    await log.report(SOURCE, facts, who())
    if facts and not await within(
        PATIENCE, log, lambda: not any(is_due(log.cluster.nodes[n]) for n in names)
    ):
        raise UnreachableError(
            f"the report is recorded in cluster {log.stream.cluster}, but no health controller judges it.\n"
            "It takes effect when one does: check that `rackward run` is running."
        )


def _awaits_repair(log: Log, job: Job) -> bool:
    acts = log.cluster.pool_of(job).acts and not runs_on(log.cluster, job)
    coming = acts and (job.terms.repair != "none" or job.terms.launcher)
    return bool(job.lost and not job.plans and not job.placement.degraded_ranks and coming)


def _fate(log: Log, job: Job, before: list[str | None]) -> str:
    name, state = called(job.id), job_state(job)
    if job.phase != "placed" or job.lost:
        why = Waiting(log.cluster).reason(job)
        advised = job.lost and log.cluster.pool_of(job).mode == "observe" and job.terms.repair != "none"
        told = full_stop(f"{name} is {state}{why and ': '}{why}")
        return told + " `rackward status` shows what Rackward would do." * bool(advised)
    if len(job.nodes) != len(before):
        return f"{name} goes on with {len(job.nodes)} of its {job.spec.asked} nodes."
    if not (new := [node for node, old in zip(job.nodes, before, strict=True) if node and node != old]):
        return f"{name} keeps its nodes."
    how = ", by a requeue" if job.terms.repair == "requeue" else ""
    return f"{name} is repaired with {compress(new)}{how}."
