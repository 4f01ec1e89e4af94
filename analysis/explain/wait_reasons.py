"""Why a job is not running, from the state alone."""

from rackward.analysis.explain.blockers import Blocking
from rackward.analysis.explain.deadlines import deadline_of
from rackward.analysis.explain.slurm_reasons import slurm_says
from rackward.analysis.explain.stalls import hang_told, why_stalled
from rackward.analysis.pools import why_not_acting
from rackward.analysis.text import called, host_list, listed, ranks_listed, to_the_second
from rackward.controllers.health.breaker import confirmations
from rackward.events.times import rough_duration
from rackward.placement.repair.lost_ranks import planned_ranks
from rackward.state.cluster import Cluster
from rackward.state.doubt import runs_on
from rackward.state.hangs import stopped_for_hang
from rackward.state.index.queue import need_of
from rackward.state.records import Job, Plan
from rackward.state.views import host_name, job_state


class Waiting:
    """Good for one state of the cluster: make a new one after each fold."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._host = cluster, host_name(cluster)
        self._blocking: dict[str, Blocking] = {}
        self._confirmed_at: dict[str, dict[str, float]] = {}  # by pool and node

    def doubt_ends(self, job: Job) -> float | None:
        """When the breaker will believe a verdict on one of the job's nodes, unless more nodes fail."""
        pool = self._cluster.pool_of(job)
        if pool.name not in self._confirmed_at:
            self._confirmed_at[pool.name] = {each.node: at for at, each in confirmations(self._cluster, pool)}
        due = self._confirmed_at[pool.name]
        return min((due[loss.node] for loss in job.lost.values() if loss.node in due), default=None)

    def reason(self, job: Job) -> str:
        """What goes after "JOB waits: ", also for its owner. Empty while it runs; once ended, why it did."""
        if job.phase == "ended":
            return job.reason
        if (state := job_state(job)) == "running":
            return ""
        if state == "stalled":
            return "; ".join(why_stalled(self._cluster, job))
        if job.phase == "placed":
            clauses = self._placed(job)
        else:
            clauses = self._queued(job) if state == "queued" else [self._not_running(job)]
        refusal = job.intent.refusal and f"{self._host} refuses: {job.intent.refusal}"
        deadline = deadline_of(self._cluster, job)
        return "; ".join(filter(None, [*clauses, refusal, deadline and deadline.text]))

    def _queued(self, job: Job) -> list[str]:
        cluster = self._cluster
        pool = cluster.pool_of(job)
        if job.phase == "submitted":
            return [self._unready() or "Rackward has yet to admit it"]
        if job.exit is not None:
            return [self._exit(job)]
        if job.not_before is not None:
            return [job.reason, _avoided(job)]
        if job.plans:
            return [self._plan(cluster.plans[plan], job) for plan in job.plans]
        if not job.wants_nodes:
            return self._pending(job)
        if job.spec.placed_by_rackward and (halt := why_not_acting(cluster, pool) or self._unready()):
            return [halt]
        if pool.name not in self._blocking:
            self._blocking[pool.name] = Blocking(cluster, pool)
        why = self._blocking[pool.name].why(job, need_of(job))
        if job.retry.attempts:
            return [why, "it did not start on the nodes that it last had", _avoided(job)]
        return [why, job.reason and f"it waits again because {job.reason}", _avoided(job)]

    def _pending(self, job: Job) -> list[str]:
        blocked_by = job.terms.blocked_by
        if said := slurm_says(blocked_by, job.name):
            return list(said)
        if blocked_by in ("", "resources"):
            return [f"{self._host} has yet to {'find nodes for' if blocked_by else 'start'} it"]
        return [f"it is pending, blocked by {blocked_by}"]

    def _placed(self, job: Job) -> list[str]:
        cluster = self._cluster
        plans = dict.fromkeys([*job.plans, *(job.stop.plans if job.stop else ())])
        clauses = [told for plan in plans if (told := self._plan(cluster.plans[plan], job))]
        if hang := stopped_for_hang(job):
            clauses.append(f"{self._host} has yet to stop it, since {hang_told(hang)}")
        if job.lost:
            if job.stop and not job.lost.keys() <= planned_ranks(cluster, job).keys():
                clauses.append("its repair waits for that stop")
            return [self._loss(job), self._exit(job), *(clauses or self._unrepaired(job))]
        if job.exit is not None:
            return [self._exit(job)]
        if clauses:
            return clauses
        if job.settled and job.observed.nodes:
            return [self._not_running(job), "" if job.terms.not_running else self._left_alone(job)]
        if not job.run.was_whole:
            return [f"{self._host} has yet to start it on its nodes"]
        new = host_list(job.nodes[rank] for rank in sorted(job.placement.unconfirmed))
        return [f"{self._host} has yet to run it again{new and f', with {new}'}"]

    def _exit(self, job: Job) -> str:
        if job.exit is None:
            return ""
        if job.exit.outcome == "requeued":
            return f"{self._host} took it off its nodes"
        return "it has crashed" if job.exit.outcome == "failed" else f"it has ended as {job.exit.outcome}"

    def _not_running(self, job: Job) -> str:
        """Of a job that has its nodes."""
        if why := job.terms.not_running:
            plainly = "has suspended it" if why == "suspended" else "is still starting it"
            return job.terms.why_not_running or f"{self._host} {plainly}"
        ranks = [rank for rank, name in enumerate(job.observed.nodes) if name is None]
        where = host_list(name for rank in ranks for name in job.nodes[rank : rank + 1])
        return f"{self._host} is not running its {ranks_listed(ranks)}{where and f', on {where}'}"

    def _loss(self, job: Job) -> str:
        names = [job.lost[rank].node for rank in sorted(job.lost)]
        failed = all(self._cluster.nodes[name].health == "failed" for name in names)
        if failed and job.settled and set(job.observed.nodes).issuperset(names):
            has = "has" if len(names) == 1 else "have"
            return f"{self._host} still has it on {host_list(names)}, which {has} failed"
        return f"it has lost {host_list(names)}"

    def _left_alone(self, job: Job) -> str:
        """Why Rackward gives no missing rank of the job another node, or nothing if it would."""
        if job.terms.launcher == "lost":
            return "its launcher is gone"
        if job.terms.launcher:
            return "its launcher has yet to start the rank on a standby"
        if job.terms.repair == "none":
            why = job.terms.protection or f"{self._host} would not start it again on other nodes"
            return f"Rackward will not repair it: {why}"
        return why_not_acting(self._cluster, self._cluster.pool_of(job))

    def _unrepaired(self, job: Job) -> list[str]:
        pool = self._cluster.pool_of(job)
        if why := self._left_alone(job):
            return [why]
        if runs_on(self._cluster, job):
            doubts = f"the breaker of pool {pool.name} doubts that"
            if (at := self.doubt_ends(job)) is None:
                return [f"{doubts}, so it is left to run until `rackward resume`"]
            return [f"{doubts} until {to_the_second(at)}, when it is repaired unless more nodes have failed"]
        if job.placement.degraded_at is None:
            return [self._unready() or ("" if job.exit else "its repair has yet to be decided")]
        return [job.reason, _avoided(job)]

    def _plan(self, plan: Plan, job: Job) -> str:
        cluster, started = self._cluster, plan.started
        if started.job != job.id:
            return f"it is stopped by a {started.purpose} for {called(started.job)}"
        stops = [stop for name in started.stops if name in cluster.jobs and (stop := cluster.jobs[name].stop)]
        left = max((stop.due for stop in stops), default=0.0) - cluster.time
        when = f"in about {rough_duration(left)}" if left > 0 else f"once {self._host} confirms the stop"
        own = [name for move in started.moves if move.job == job.id for name in move.nodes]
        moved = {move.job for move in started.moves}
        others = [name for name in started.stops if name != job.id]
        if job.id in plan.dropped:
            return f"its {started.purpose} is being called off"
        if started.purpose == "grow":
            return f"it saves, and grows by {host_list(own)} {when}" if job.stop else ""
        if started.drops:
            gone = host_list(job.node_at(rank) for first in started.drops for rank in job.ranks_of(first))
            moves = f"moves to {host_list(own)}, " if own else ""
            return f"it saves, {moves}and goes on without {gone} {when}" if job.stop else f"it leaves {gone}"
        if not others:
            ranks = (rank for rank, name in planned_ranks(cluster, job).items() if name == started.plan)
            old = host_list(map(job.node_at, ranks))
            verb = "stops" if job.stop and job.stop.force else "saves"
            return f"it {verb}, and moves from {old} to {host_list(own)} {when}"
        verb = "moving" if moved.issuperset(others) else "stopping"
        busy = [name for name in own if cluster.nodes[name].tenant not in ("", job.id)] or own
        cleared = host_list(
            sorted({plan.racks[name] for name in busy}) if started.purpose == "defrag" else busy
        )
        return f"{verb} {listed([called(name) for name in others])} will clear {cleared} {when}"

    def _unready(self) -> str:
        source = self._cluster.ledger.source
        if self._cluster.ready:
            return ""
        if source is not None and source.lost:
            return f"{self._host} does not answer"
        return f"{self._host} has yet to report the fleet"


def _avoided(job: Job) -> str:
    if not job.retry.avoided:
        return ""
    until = to_the_second(job.retry.avoid_until)
    what = "hung or did not start" if job.training.blames else "did not start"
    return f"it is kept off {host_list(job.retry.avoided)}, where it {what}, until {until}"
