"""The emulated host scheduler: it carries out intents slowly or not at all, and places its own jobs."""

from random import Random
from typing import Literal

from msgspec.structs import replace

from rackward.adapters.base.protocol import JobIntent, RefusedError, ReleasedError
from rackward.adapters.emulated.fleet import Fleet
from rackward.adapters.emulated.memos import saves_on_stop
from rackward.adapters.emulated.watcher import saved_on_stop
from rackward.adapters.emulated.workload import Workload
from rackward.events.facts import Fact, JobExited
from rackward.events.jobs import JobSpec, Terms
from rackward.events.roles import Roles, limits_at, slices_of
from rackward.events.settings import DEFAULT_POOL
from rackward.state.borrowing import may_borrow
from rackward.state.fences import RackFence


class Host:
    def __init__(
        self,
        fleet: Fleet,
        delay: float = 0.0,
        refuse: float = 0.0,
        repair: Literal["rank", "requeue"] = "rank",
    ) -> None:
        self.fleet, self.delay, self.refuse, self.repair = fleet, delay, refuse, repair
        self.random = Random(0)
        self.fences: dict[str, RackFence] = {}
        self.released: set[str] = set()  # the marker, by pool
        self.writes = 0  # calls that asked for a change, refused ones too
        self.waiting: dict[str, Workload] = {}
        self.first_terms: dict[str, Terms] = {}  # by job, where it comes with limits of its own
        self._lapse_at: dict[str, float] = {}  # by pool

    def submit(self, job: str, spec: JobSpec, roles: Roles, pool: str) -> Workload:
        """Takes a hosted or foreign job into the host's own queue."""
        work = self.fleet.jobs[job] = self.waiting[job] = Workload(job, spec, roles, pool, "pending")
        self.fleet.set_terms(work, self._terms_of(job))
        self.fleet.changed = True
        return work

    def requeue(self, job: Workload, now: float) -> None:
        """The host's own choice, as when it preempts a job."""
        self._back_to_queue(job, now)
        self.fleet.tell(job, now)

    def start(self, job: Workload, nodes: list[str], now: float) -> None:
        """The host's own placement."""
        self.waiting.pop(job.id, None)
        self.fleet.put_on(job, nodes, now)
        self.fleet.tell(job, now)
        job.own_start = job.revision

    def next_time(self) -> float | None:
        times = [at for at in (self.fleet.next_timer(), *self._lapse_at.values()) if at is not None]
        return min(times, default=None)

    def advance(self, now: float) -> list[Fact]:
        """Lets time pass until `now`, and hands over what there is to report."""
        fleet = self.fleet
        while (at := fleet.next_timer()) is not None and at <= now:
            job = fleet.pop_timer()
            if at == job.finish_at:
                fleet.exit(job, "finished", at)
            elif job.intent is not None and at == job.act_at:
                self._act(job, at)
            elif fleet.watch(job, at):
                self.requeue(job, at)
        for pool in [pool for pool, at in self._lapse_at.items() if at <= now]:
            self._undo(pool, now)
        if fleet.changed and self.waiting:
            self._place_waiting(now)
        fleet.changed = False
        facts, fleet.outbox = fleet.outbox, []
        return facts

    def reconcile(self, intent: JobIntent | RackFence, now: float) -> None:
        if intent.pool in self.released:
            raise ReleasedError(intent.pool)
        if isinstance(intent, RackFence):
            self._fence(intent, now)
            return
        job = self.fleet.jobs.get(intent.job)
        if job is None and intent.spec.placed_by_rackward and intent.want != "end":
            terms = self._terms_of(intent.job)
            job = Workload(intent.job, intent.spec, intent.roles, intent.pool, "held", terms)
            self.fleet.jobs[job.id] = job
        if job is None:
            self.fleet.outbox.append(JobExited(intent.job, intent.generation, intent.basis + 1, "cancelled"))
        elif intent.generation <= job.generation:
            self.fleet.outbox.append(job.report(now))
        elif job.intent is None or job.intent.generation < intent.generation:
            self._accept(job, intent, now)

    def release(self, pool: str, now: float, return_nodes: bool = False) -> None:
        self._ask()
        self.released.add(pool)
        self._undo(pool, now, return_nodes)

    def resume(self, pool: str) -> None:
        self._ask()
        self.released.discard(pool)

    def _terms_of(self, job: str) -> Terms:
        return self.first_terms.get(job) or Terms(repair=self.repair)

    def _ask(self) -> None:
        self.writes += 1
        if self.refuse and self.random.random() < self.refuse:
            raise RefusedError("the emulated scheduler refused")

    def _fence(self, fence: RackFence, now: float) -> None:
        if not fence.empty or fence.rack in self.fences:
            self._ask()
            self.fences.pop(fence.rack, None)
            self.fleet.changed = True
        if not fence.empty:
            self.fences[fence.rack] = fence
            if fence.lapse_after:
                self._lapse_at[fence.pool] = now + fence.lapse_after

    def _undo(self, pool: str, now: float, return_nodes: bool = False) -> None:
        """Drops the pool's fences, and lets the host's jobs go on as they would without Rackward."""
        self._lapse_at.pop(pool, None)
        for rack, fence in list(self.fences.items()):
            if fence.pool == pool:
                faulty = () if return_nodes else fence.faulty
                barred = {node: fence.barred[node] for node in faulty}
                closes_at = None if pool in self.released else fence.closes_at  # a window does not lapse
                self.fences[rack] = RackFence(
                    rack=rack, pool=pool, barred=barred, faulty=faulty, closes_at=closes_at
                )
                if self.fences[rack].empty:
                    del self.fences[rack]
        self.fleet.changed = True
        for job in self.fleet.jobs.values():
            if job.pool == pool and (job.spec.hosted or pool in self.released):
                job.intent = None
                if job.spec.hosted and (job.state == "held" or None in job.nodes):
                    self.requeue(job, now)
                elif job.saving:
                    self._stop_saving(job, now)

    def _accept(self, job: Workload, intent: JobIntent, now: float) -> None:
        job.spec, job.pool = intent.spec.resized(job.spec.nodes), intent.pool
        if self._is_so(job, intent):
            job.intent = intent
            self._act(job, now)
            return
        if intent.want == "run" and (obstacles := self._obstacles(job, intent)):
            raise RefusedError(next(iter(obstacles.values())), obstacles)
        self._ask()
        job.intent, job.act_at = intent, now + self.delay
        if intent.want == "stop" and not intent.force:
            if job.ignores_stop:
                job.act_at = float("inf")
                return
            self.fleet.halt(job, now)
            job.saving, job.act_at = True, max(job.act_at, intent.due)
        elif intent.want == "run" and (job.terms.repair == "requeue" or job.state == "pending"):
            self.waiting.pop(job.id, None)
            if job.state in ("pending", "on_nodes"):
                self.fleet.take_off(job, "held", now)  # until it starts again, only a fence keeps its nodes
                self.fleet.tell(job, now)
        self.fleet.set_timer(job.act_at, job)

    def _is_so(self, job: Workload, intent: JobIntent) -> bool:
        """Whether nothing needs doing, or the intent has been overtaken."""
        if job.state == "exited":
            return not (
                intent.want != "end" and job.outcome == "failed" and intent.restarted > job.generation
            )
        if intent.want == "end":
            return False
        if job.state == "on_nodes" and job.own_start > intent.basis:
            return True
        if intent.want == "run":
            return job.nodes == intent.nodes
        return job.state == ("pending" if intent.want == "queue" and job.spec.hosted else "held")

    def _obstacles(self, job: Workload, intent: JobIntent) -> dict[str, str]:
        """The nodes that do not take the job, and why."""
        found, own = {}, set(job.nodes)
        for node in filter(None, intent.nodes):
            if self.fleet.on_node.get(node) != (job,) and not self.fleet.has_room(job, node):
                found[node] = f"{node} is in use"
            elif node not in own and (node in self.fleet.down or node not in self.fleet.rack_of):
                found[node] = f"{node} is down"
        return found

    def _act(self, job: Workload, now: float) -> None:
        intent, fleet = job.intent, self.fleet
        assert intent is not None
        job.intent = None
        if self._is_so(job, intent):
            if job.saving:
                self._stop_saving(job, now)
        elif intent.want == "end":
            job.generation = intent.generation
            self.waiting.pop(job.id, None)
            fleet.exit(job, "cancelled", now)
            return
        elif intent.want == "run":
            if self._obstacles(job, intent):
                return  # the next call is refused, with the reason
            self._run(job, intent, now)
        elif intent.want == "queue":
            self._back_to_queue(job, now)
        else:
            if job.saving and not job.lost_on and saves_on_stop(job.spec):
                job.saved = job.done
                fleet.outbox += filter(None, [saved_on_stop(job, now)])
            self.waiting.pop(job.id, None)
            fleet.take_off(job, "held", now)
        job.generation = intent.generation
        fleet.tell(job, now)

    def _run(self, job: Workload, intent: JobIntent, now: float) -> None:
        self.waiting.pop(job.id, None)
        whole = None not in intent.nodes
        if any(intent.nodes) and (whole or (job.terms.repair == "rank" and job.state == "on_nodes")):
            self.fleet.put_on(job, intent.nodes, now)
        else:
            self.fleet.take_off(job, "held", now)

    def _stop_saving(self, job: Workload, now: float) -> None:
        job.saving = False
        if self.fleet.is_whole(job) and job.hang is None:
            self.fleet.proceed(job, now)

    def _back_to_queue(self, job: Workload, now: float) -> None:
        self.fleet.take_off(job, "held" if job.spec.placed_by_rackward else "pending", now)
        if job.state == "pending":
            self.waiting[job.id] = job
            self.fleet.changed = True

    def _place_waiting(self, now: float) -> None:
        for job in sorted(self.waiting.values(), key=lambda job: -job.spec.priority):
            if job.state != "pending":
                del self.waiting[job.id]
            elif job.terms.blocked_by in ("", "resources") and job.intent is None:
                nodes = self._first_fit(job, now)
                if nodes:
                    self.start(job, nodes, now)
                self.fleet.set_terms(job, replace(job.terms, blocked_by="" if nodes else "resources"))

    def _first_fit(self, job: Workload, now: float) -> list[str] | None:
        """The host knows racks, and of spares only those that are fenced."""
        if job.spec.gpus and (shared := self._fullest_shared_node(job, now)):
            return [shared]
        chosen = [""] * job.spec.nodes
        left = sorted(slices_of(job.roles, job.spec.nodes), key=len, reverse=True)
        for rack, nodes in self.fleet.racks.items():
            if self.fleet.pool_of_rack.get(rack, DEFAULT_POOL) != job.pool:
                continue
            free = [node for node in nodes if self._may_use(job, node, now)]
            while taken := _next_slice(job, left, rack, free):
                ranks, own = taken
                left.remove(ranks)
                chosen[ranks.start : ranks.stop] = own
                free = [] if job.spec.spread else [node for node in free if node not in own]
            if not left:
                return chosen
        return None

    def _fullest_shared_node(self, job: Workload, now: float) -> str:
        fleet = self.fleet
        offers = (
            (fleet.gpus_left(node), node)
            for node in fleet.partly_used
            if fleet.on_node[node][0].pool == job.pool and self._may_use(job, node, now)
        )
        return min(offers, default=(0, ""))[1]

    def _may_use(self, job: Workload, node: str, now: float) -> bool:
        if node in self.fleet.on_node and not (
            node in self.fleet.partly_used and self.fleet.has_room(job, node)
        ):
            return False
        if node in self.fleet.down or node in job.terms.excluded:
            return False
        rack = self.fleet.rack_of.get(node)
        if rack is None or (job.terms.racks is not None and rack not in job.terms.racks):
            return False
        fence, limit = self.fences.get(rack), job.spec.time_limit
        if fence is None:
            return True
        if fence.closes_at is not None and (limit is None or now + limit > fence.closes_at):
            return False
        if node in fence.barred or fence.held.get(node, job.id) != job.id:
            return False
        return node not in fence.spares or (
            job.spec.hosted and may_borrow(job.spec, job.terms, fence.lend_up_to)
        )


def _next_slice(
    job: Workload, left: list[range], rack: str, free: list[str]
) -> tuple[range, list[str]] | None:
    """The first of these slices that the rack's free nodes take, and its nodes."""
    for ranks in left:
        own = free
        if job.terms.roles:
            own = [node for node in free if limits_at(job.terms, job.roles, ranks.start).allows(rack, node)]
        if len(ranks) <= len(own):
            return ranks, own[: len(ranks)]
    return None
