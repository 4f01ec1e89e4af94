"""A message: one thing that needs a person, or the sum of many of one kind."""

import hashlib
from collections.abc import Sequence

from msgspec import Struct, structs

from rackward.analysis.attention import Item
from rackward.analysis.attention_kinds import Kind
from rackward.analysis.text import plain
from rackward.runtime.notify.delivery import Message

MAX_PART = 400  # characters of a title or a sentence, since those have users' text
LISTED = 20  # in the text of a summary

_MANY: dict[Kind, str] = {
    "backend_silent": "silences of the backend",
    "breaker_tripped": "trips of a breaker",
    "rack_incident": "rack incidents",
    "job_lost": "jobs are lost",
    "job_hung": "hangs of jobs",
    "job_degraded": "jobs are degraded or down",
    "test_broken": "tests are broken",
    "test_failed": "nodes have failed their test",
    "node_quarantined": "nodes are kept out",
    "node_down": "nodes are down",
}


class Batch(Struct, frozen=True):
    """What one message tells. It is stored before the first try, so that each try has the same id."""

    ids: tuple[str, ...]
    more: int = 0  # that were only counted

    @property
    def id(self) -> str:
        alone = len(self.ids) == 1 and not self.more
        return self.ids[0] if alone else digest("summary", *self.ids, str(self.more))


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:16]


def fit_to_send(item: Item) -> Item:
    """Each part is one line of bounded length. A command or a link that is cut would be wrong."""

    def clipped(text: str) -> str:
        line = plain(text[: MAX_PART + 1])
        return line if len(line) <= MAX_PART else f"{line[: MAX_PART - 1]}…"

    texts = ("subject", "title", "happened", "affects", "done", "todo")
    return structs.replace(
        item,
        **{part: clipped(getattr(item, part)) for part in texts},
        id="",
        command=item.command if clipped(item.command) == item.command else "rackward status",
        link=item.link if len(item.link) <= MAX_PART else "#/",
    )


def compose(batch: Batch, items: Sequence[Item], cluster: str, console: str, over: bool) -> Message:
    first, count = items[0], len(items) + batch.more
    if count == 1:
        title, link = first.title, first.link
        lines = [first.happened, f"Affects: {first.affects}", first.done, f"To do: {first.todo}"]
        lines.append(f"Command: {first.command}")
    else:
        title, link = f"{count:,} {_MANY[first.kind]}", "#/"
        lines = [f"The first: {first.title}. {first.happened} {first.done}", f"To do: {first.todo}"]
        lines += ("Command: rackward status", *(f"{item.title}." for item in items[1:LISTED]))
        if count > (shown := min(len(items), LISTED)):
            lines.append(f"And {count - shown:,} more.")
    if over:
        lines.insert(0, "This has cleared since.")
    subjects = tuple(item.subject for item in items)
    return Message(
        batch.id, first.kind, cluster, title, lines, console and console + link, batch.ids, subjects
    )
