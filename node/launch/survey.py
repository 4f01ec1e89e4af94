"""What a job's nodes know of it, which is all that a launcher leaves to its successor."""

import asyncio
import random
import re
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import msgspec

from rackward.adapters.base.waiting import wait_at_most
from rackward.node.launch.connection import TURNED_AWAY, ask
from rackward.node.launch.tenure import Tenure
from rackward.runtime.tasks import tasks

_ANSWER = rb" (none|done|alone|led) ([0-9a-z]{1,32}) ([0-9]{1,9}) ([0-9]{1,9}) ([0-9]{1,3}) (.*)\n"


class Note(msgspec.Struct, frozen=True):
    job: str
    generation: int
    ranks: tuple[str, ...]
    standbys: tuple[str, ...]
    ended: dict[str, tuple[int, bool]]  # by node: the status, and whether it left on a request to save
    asked: bool  # the ranks have been asked to save, and may exit
    leaving: bool
    rejoins: bool
    saves: bool
    written: tuple[int, int] = (0, 0)  # the epoch, and a count

    @property
    def nodes(self) -> set[str]:
        return {*self.ranks, *self.standbys}


class Answer(NamedTuple):
    standing: str  # of its step: none, led (by a launcher), or with no launcher: alone (it runs) or done
    step: str
    epoch: int
    ended_in: int  # the last epoch in which the job has ended, or 0
    status: int
    note: Note | None


async def answer_of(tenure: Tenure, node: str, line: str) -> Answer | None:
    """None if the node cannot be reached."""
    me = tenure.keeper.launcher.encode()
    while True:
        said, complaint = await ask([*tenure.reach(node), line])
        if tenure.is_refused_in(said):
            return None
        if found := re.search(me + _ANSWER, said):
            try:
                note = msgspec.json.decode(found[6], type=Note | None)
            except msgspec.DecodeError:
                note = None
            epoch, ended_in, status = map(int, found.groups()[2:5])
            return Answer(found[1].decode(), found[2].decode(), epoch, ended_in, status, note)
        if TURNED_AWAY not in complaint:
            return None
        await asyncio.sleep(random.uniform(0.05, 0.5))


async def survey(
    tenure: Tenure, nodes: Collection[str], patience: float, enough: Callable[[dict[str, Answer]], bool]
) -> dict[str, Answer]:
    """Once it has `enough`, it waits only a moment for the rest."""
    answers, waiting, news = dict[str, Answer](), set(nodes), asyncio.Event()

    async def look(node: str) -> None:
        if answer := await answer_of(tenure, node, tenure.keeper.look(node)):
            answers[node] = answer
        waiting.remove(node)
        news.set()

    async def until(done: Callable[[], bool]) -> None:
        while waiting and not done():
            news.clear()
            await news.wait()

    async with tasks() as start:
        for node in nodes:
            start(look(node))
        if await wait_at_most(patience, until(lambda: enough(answers))):
            await wait_at_most(tenure.keeper.tick / 2, until(lambda: False))
    return answers


def newest_note(answers: Iterable[Answer], job: str) -> Note | None:
    """Of that job, or of one whose steps are still there. Other notes are left from earlier runs."""
    answers = list(answers)
    jobs = {job, *(answer.note.job for answer in answers if answer.note and answer.standing != "none")}
    notes = [answer.note for answer in answers if answer.note and answer.note.job in jobs]
    return max(notes, key=lambda note: note.written, default=None)


def has_quorum(note: Note, reached: Collection[str], logged: bool) -> bool:
    """Whether the last launcher cannot go on without these nodes. `Tenure` has the other half of the rule."""
    count = len(note.nodes.intersection(reached))
    if not logged:
        return count == len(note.nodes)
    return 2 * count >= len(note.nodes) and any(node in reached for node in note.ranks)
