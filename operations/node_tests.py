"""Asks for the site's test on nodes, and follows it to its end."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.validation import Result
from rackward.runtime.log.follower import Log, until
from rackward.runtime.log.requests import ask, within


class Answer(Struct, frozen=True):
    result: Result | Literal["refused", "called_off", "pending"]
    detail: str = ""
    bandwidth: float | None = None  # in GB/s


async def run_tests(
    log: Log, names: list[str], note: str, patience: float | None, tell: Callable[[dict[str, Answer]], object]
) -> dict[str, Answer]:
    """With no `patience` it waits for every test. `tell` gets the answers as they come."""
    waiting: set[str] = set()
    reports: dict[str, f.ValidationFinished] = {}
    ended: dict[str, Answer] = {}
    answers: dict[str, Answer] = {}

    def follow(_: object) -> None:
        assert log.last_entry
        for event in log.last_entry.commit.events:
            match event:
                case d.ValidationQueued():
                    waiting.add(event.node)
                    ended.pop(event.node, None)  # that was an earlier test
                case f.ValidationFinished():
                    reports.setdefault(event.test, event)
                case d.ValidationEnded(nodes=(name,)) if name in waiting:
                    ended[name] = _answer(event, reports.get(event.test))
        for node in map(log.cluster.nodes.__getitem__, waiting & log.cluster.changes.nodes):
            if not (node.test_asked or node.test):
                waiting.remove(node.name)
                why = "a job has taken it" if node.tenant else "it can no longer be tested"
                answers[node.name] = ended.get(node.name, Answer("called_off", why))

    told: dict[str, Answer] = {}

    def is_over() -> bool:
        if news := {name: answers[name] for name in names if name in answers and name not in told}:
            told.update(news)
            tell(news)
        return len(told) == len(names)

    with log.listen(follow):
        requests = [f.ValidationRequested(name, note=note) for name in names]
        refused = {}
        for name, [first, *_] in zip(names, await ask(log, requests, "health controller"), strict=True):
            if isinstance(first, d.RequestDeclined):
                refused[name] = Answer("refused", first.reason.text)
        answers |= refused
        tell({name: Answer("pending") for name in names if name not in refused})
        if not is_over() and patience != 0:
            await (until(log, is_over) if patience is None else within(patience, log, is_over))
    return {name: told.get(name, Answer("pending")) for name in names}


def _answer(ended: d.ValidationEnded, report: f.ValidationFinished | None) -> Answer:
    if ended.result is None or report is None:
        return Answer(ended.result or "called_off", ended.reason.text)
    return Answer(ended.result, report.detail, report.bandwidth or None)
