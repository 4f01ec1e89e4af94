"""`launch --job`: runs a job that Rackward has placed, wherever the log says that it is to be."""

import signal

from msgspec.structs import replace

from rackward.adapters.base.intents import intent_of
from rackward.adapters.base.protocol import JobIntent
from rackward.adapters.base.rank_layout import Layout
from rackward.adapters.base.waiting import wait_at_most
from rackward.analysis.explain.wait_reasons import Waiting
from rackward.events.jobs import Terms
from rackward.node.launch.assignment import Assignment
from rackward.node.launch.launcher import Launch, Rules
from rackward.node.launch.output import tell
from rackward.node.launch.rank_table import RankTable
from rackward.node.launch.step import Work
from rackward.node.launch.step_group import StepGroup
from rackward.runtime.loops.notices import LOOK_EVERY, notice_of
from rackward.state.records import Job

_LAST_REPORT = 10.0


class PlacedLaunch(Launch):
    _placed = True

    def __init__(self, work: Work, rules: Rules, assignment: Assignment) -> None:
        super().__init__(StepGroup(work, ()), RankTable(Layout((), ()), {}), rules, None)
        self._assignment = assignment
        self._answered = -1  # the generation
        self._retry_at: float | None = None
        self._topic, self._notice_at = "", 0.0
        assignment.send_from(self._table.outbox)
        assignment.on_change = self._group.wakeup.set

    async def run(self) -> int:
        status = 1
        try:
            status = await super().run()
            return status
        finally:
            if not self._assignment.is_anothers:
                self._assignment.answer(max(self._answered, 0), "failed" if status else "finished")
                await wait_at_most(_LAST_REPORT, self._assignment.sent())

    async def _work(self) -> int:
        group, assignment = self._group, self._assignment
        last = assignment.job.observed.launch if assignment.job else None
        group.slice = assignment.job.slice if assignment.job else 1
        if self._succession and self._succession.inherits:
            if assignment.job:  # a takeover by itself changes nothing in how the job stands
                assignment.show(terms := assignment.job.terms)
                self._table.show(Terms(not_running=terms.not_running, why_not_running=terms.why_not_running))
            assignment.answer(last.generation if last else 0, "running")
            await self._inherit()
        else:
            # Before anything runs, so that the backend waits for this launcher from the first process on.
            assignment.may_wait = False
            assignment.answer(0, "stopped")
            await assignment.sent()
        while True:
            group.wakeup.clear()
            job, cluster = assignment.job, assignment.log.cluster
            if job is None or job.phase == "ended":
                status = await self._stop(
                    f"the job has ended: {job.reason if job else ''}", 128 + signal.SIGTERM
                )
                await group.fence(group.steps)
                assignment.answer(job.intent.generation if job else 0, "stopped")
                return status
            pool, group.slice = cluster.pool_of(job), job.slice
            self._table.verdicts_due, self._table.acts = (
                pool.policy.fault_window,
                pool.acts and assignment.in_touch,
            )
            self._show()
            self._pass_on_notice(job)
            # After a release, nothing would start a job again that stops now.
            may_act = pool.writes or job.stop is None or not group.steps
            if job.intent.generation > self._answered and may_act:
                done = await self._apply_intent(intent_of(cluster, job))
            else:
                done = await self._supervise(job)
            if done is not None:
                return done
            await self._pause()

    def _show(self) -> None:
        super()._show()
        self._assignment.show(replace(self._table.readiness, carries_on=self.carries_on))

    def _pass_on_notice(self, job: Job) -> None:
        """The launcher's output is where the owner of a cloud's job looks."""
        if self._now() < self._notice_at:
            return
        cluster, self._notice_at = self._assignment.log.cluster, self._now() + LOOK_EVERY
        notice = notice_of(cluster, job, Waiting(cluster))
        if notice.topic and notice.topic != self._topic:
            tell(f"the job is {notice.topic}: {notice.text}")
        self._topic = notice.topic

    def _may_restart(self) -> bool:
        return super()._may_restart() and self._assignment.in_touch

    async def _apply_intent(self, intent: JobIntent) -> int | None:
        group, why = self._group, intent.reason and f": {intent.reason.removeprefix('stopped: ')}"
        if intent.want != "run":
            if intent.want == "stop" and group.steps and not intent.force and not self._has_saved(intent):
                return None
            if group.finished:
                return 0
            tell(f"the job {'is stopped' if group.steps else 'waits for its nodes'}{why}")
            await group.fence(group.steps)
            self._watch_stop()
            group.saving, self._crash = False, None
        elif None in intent.nodes:
            tell(f"the job waits for a node{why}")
            await group.fence(node for node in group.steps if node not in intent.nodes)
            self._watch_stop()
        else:
            await self._go_to([node for node in intent.nodes if node])
        self._answered = intent.generation
        self._show()
        self._assignment.answer(intent.generation, "running" if group.steps else "stopped")
        return None

    def _watch_stop(self) -> None:
        if self._watch:
            self._watch.end()

    def _has_saved(self, intent: JobIntent) -> bool:
        if not self._group.saving:
            self._request_checkpoint(max(intent.due - self._assignment.log.now(), 0))
        ended = not any(step.running for step in self._group.steps.values())
        return ended or self._group.has_saved or self._assignment.log.now() >= intent.due

    async def _go_to(self, ranks: list[str]) -> None:
        group, self._retry_at = self._group, None
        if group.saving and not self.leaving:  # the stop was called off
            group.ask_to_save(False)
        if not group.steps:
            group.generation += bool(group.ranks)
            group.ranks, self._given_up = ranks, set()
            await group.start(ranks)
            self._watch_start()
            return
        had, resized = set(group.ranks), len(ranks) != len(group.ranks)
        for rank, (old, new) in enumerate(zip(group.ranks, ranks, strict=False)):
            if new not in had:
                tell(f"rank {rank} moves from {old} to {new}")
        if resized:
            tell(f"the job goes from {len(group.ranks)} to {len(ranks)} nodes")
        gone = self._given_up | (had - group.steps.keys())
        ending = {rank for rank, node in enumerate(group.ranks) if node in gone}
        if ending or ranks != group.ranks:
            self._given_up = set()
            await self._move(ranks, ending)

    async def _supervise(self, job: Job) -> int | None:
        group = self._group
        if not group.steps or any(node not in group.steps for node in group.ranks):
            return None
        if group.finished or (self.leaving and group.has_saved):
            return 0
        limit, now = job.spec.time_limit, self._assignment.log.now()
        if limit is not None and job.observed.nodes and now >= job.run.started_at + limit:
            return await self._stop("the job has reached its time limit", 128 + signal.SIGTERM)
        if not self._assignment.in_touch and any(step.broken for step in group.of_ranks):
            return None
        lost, cut = await self._losses()
        if lost:
            self._report_dead(lost)
            await self._lose(lost)
        if cut:
            await self._move(list(group.ranks), set(cut))
        elif self._retry_at is not None and self._now() >= self._retry_at and not job.lost:
            await self._go_to(list(group.ranks))
        elif not (self._given_up or job.lost):  # else a rank that has crashed waits for the repair
            if not (hang := self._look()):
                return await self._handle_crashes()
            if hang.hopeless:
                return await self._give_up(hang)
            await self._mend(hang)
        return None

    async def _lose(self, lost: dict[int, str]) -> None:
        """Rackward finds them other nodes."""
        self._watch_stop()
        for rank, why in lost.items():
            tell(f"rank {rank} has lost {self._group.ranks[rank]}: {why}")
            self._given_up.add(self._group.ranks[rank])
        self._retry_at = self._now() + self._window
