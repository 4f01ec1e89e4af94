"""A launcher's turn at a job that others may have before and after it: what it inherits, and leaves."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from rackward.adapters.base.waiting import wait_at_most
from rackward.node.launch import supervisor
from rackward.node.launch.output import tell
from rackward.node.launch.rank_table import RankTable
from rackward.node.launch.step import Step
from rackward.node.launch.step_group import StepGroup
from rackward.node.launch.survey import Answer, Note, answer_of, has_quorum, newest_note
from rackward.node.launch.tenure import DeposedError, Tenure
from rackward.runtime.tasks import tasks


class Turn(NamedTuple):
    tenure: Tenure
    note: Note | None  # None: there is nothing to inherit
    logged: bool  # whether the log has its claim


class Succession:
    def __init__(self, turn: Turn, group: StepGroup, table: RankTable, leaving: Callable[[], bool]) -> None:
        tenure = self._tenure = turn.tenure
        self._turn, self._group, self._table, self._leaving = turn, group, table, leaving
        self._now = asyncio.get_running_loop().time
        self.inherits = self._inheriting = turn.note is not None
        self._announced = (0, list[str]())  # no generation is noted before its old ranks have ended
        self._note: Note | None = None
        self._count, self._line, self._due = 0, "", False
        self._noted = dict[str, Step]()
        tenure.steps, group.on_announce = group.steps, self._announce
        tenure.ranks, tenure.standbys = tuple(table.ranks), tuple(table.standbys)

    async def keep(self) -> None:
        """Raises once the job is another's."""
        async with tasks() as start:
            start(self._tenure.keep())
            while True:
                await asyncio.sleep(self._tenure.keeper.tick)
                self._leave_note()
                self._hold_ended_steps()

    def _hold_ended_steps(self) -> None:
        """They ask for no beats, so their nodes would take this launcher for gone. This renews no lease."""
        for step in self._group.steps.values():
            if step.status is not None:
                step.send("beat 0")

    def _announce(self) -> None:
        """Steps that start together share one note. None of them runs before it has been answered."""
        self._announced = (self._group.generation, self._group.ranks)
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._leave_note)

    def _leave_note(self) -> None:
        tenure, steps, (generation, ranks) = self._tenure, self._group.steps, self._announced
        self._due, table, taken = False, self._table, set(ranks)
        if self._inheriting or not ranks:
            return
        standbys = tuple(node for node in table.standbys if node not in taken)
        ended = {n: (s.status, s.left) for n, s in steps.items() if s.status is not None and not s.killed}
        asked = any(s.knows_of_save and (s.asked_until or 0) > self._now() for s in steps.values())
        note = Note(
            tenure.job,
            generation,
            tuple(ranks),
            standbys,
            ended,
            asked,
            self._leaving(),
            table.rejoins,
            table.saves,
        )
        if note != self._note:
            self._note, self._count, self._noted = note, self._count + 1, {}
            self._line = msgspec.json.encode(
                replace(note, written=(tenure.keeper.epoch, self._count))
            ).decode()
            tenure.ranks, tenure.standbys = ranks, standbys
        for node, step in steps.items():
            if step.dialled and self._noted.get(node) is not step:
                self._noted[node] = step
                step.send(f"note {self._line}")

    async def inherit(self) -> Note | None:
        """Attaches to the steps that run. It returns once those that cannot be reached have ended."""
        tenure, group, note = self._tenure, self._group, self._turn.note
        if note is None:
            await tenure.confirm()
            return None
        began, answers, won = self._now(), dict[str, Answer](), asyncio.Event()
        group.ranks, first = list(note.ranks), note
        tenure.ranks, tenure.standbys = note.ranks, note.standbys

        async def claim(node: str) -> None:
            while (answer := await answer_of(tenure, node, tenure.keeper.claim(node))) is None:  # noqa: ASYNC110
                await asyncio.sleep(2 * tenure.keeper.tick)
            answers[node] = answer
            if not won.is_set() and has_quorum(first, answers, self._turn.logged):
                tenure.held_at = began
                tell(f"taking the job over, in epoch {tenure.keeper.epoch}")
                won.set()
            await won.wait()
            if answer.standing != "none":
                step = group.add(node, answer.step)
                if first.asked:
                    step.asked_until, step.knows_of_save = self._now() + tenure.keeper.lease, True
                await step.attach()

        async with tasks() as start:
            claims = {node: start(claim(node)) for node in note.nodes}
            if not await wait_at_most(tenure.keeper.lease, won.wait()):
                tenure.lose("too few of the job's nodes answer for a takeover")
                raise DeposedError(tenure.lost)
            with suppress(TimeoutError):
                async with asyncio.timeout(supervisor.dead_after(tenure.keeper.lease)):
                    while True:  # the last launcher may have moved ranks since the nodes were first asked
                        await asyncio.wait(claims.values())
                        note = newest_note(answers.values(), note.job) or note
                        if not (others := note.nodes - claims.keys()):
                            break
                        claims |= {node: start(claim(node)) for node in others}
        await self._go_on_from(note := newest_note(answers.values(), note.job) or note, answers)
        return note

    async def _go_on_from(self, note: Note, answers: dict[str, Answer]) -> None:
        group = self._group
        group.ranks, group.generation, group.ever_up = list(note.ranks), note.generation, True
        self._table.restore(note.ranks, note.standbys)
        self._table.learn(note.rejoins, note.saves)
        await group.fence(group.steps.keys() - note.nodes)
        for node in note.ranks:
            if node not in group.steps:
                group.add(node).stand_for_absent(node in answers, note.ended.get(node))
        for node in {*note.standbys} - answers.keys():
            group.add(node).stand_for_absent(False, None)
        group.saving, self._inheriting = note.leaving, False
        group.announce()
