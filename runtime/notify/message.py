"""A message: one thing that needs a person, or the sum of many of one kind."""

import hashlib
from collections.abc import Sequence

from msgspec import Struct, structs

from rackward.analysis.attention import Item
from rackward.analysis.attention_kinds import Kind
from rackward.analysis.attention_since import CLEARED, NOTHING_LEFT
from rackward.analysis.command_lines import in_text, with_flags
from rackward.analysis.text import plain
from rackward.events.subjects import DEFAULT_CLUSTER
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


def _clipped(text: str) -> str:
    line = plain(text[: MAX_PART + 1])
    return line if len(line) <= MAX_PART else f"{line[: MAX_PART - 1]}…"


def _for_cluster(line: str, cluster: str) -> str:
    if cluster == DEFAULT_CLUSTER:
        return line
    if line.startswith("Command: "):  # backticks there are part of a name, and stay as they are
        return "Command: " + with_flags(line.removeprefix("Command: "), "--cluster", cluster)
    return in_text(line, lambda each: f"`{with_flags(each, '--cluster', cluster)}`")


def fit_to_send(item: Item) -> Item:
    """Each part is one line of bounded length. A command or a link that is cut would be wrong."""
    texts = ("subject", "title", "happened", "affects", "done", "todo")
    return structs.replace(
        item,
        **{part: _clipped(getattr(item, part)) for part in texts},
        id="",
        command=item.command if _clipped(item.command) == item.command else "rackward status",
        link=item.link if len(item.link) <= MAX_PART else "#/",
    )


def compose(batch: Batch, items: Sequence[Item], cluster: str, console: str, news: Sequence[str]) -> Message:
    """`news` says of each item what has become of it, if anything."""
    count = len(items) + batch.more
    told = sorted(zip(items, map(_clipped, news), strict=True), key=lambda each: each[1] in NOTHING_LEFT)
    first, since = told[0]
    is_over = since in NOTHING_LEFT and not batch.more
    todo = "To do: Nothing." if is_over else f"To do: {first.todo}"
    done = "" if since in NOTHING_LEFT else f"{since and 'At the time: '}{first.done}"
    if count == 1:
        title, link, command = first.title, first.link, first.command
        lines, rest = [since, first.happened, f"Affects: {first.affects}", done, todo], []
    else:
        title, link, command = f"{count:,} {_MANY[first.kind]}", "#/", "rackward status"
        parts = (f"The first: {first.title}.", first.happened, done, "" if is_over else since)
        lines = [CLEARED if is_over else "", " ".join(filter(None, parts)), todo]
        rest = [f"{item.title}. {'' if is_over else since}".rstrip() for item, since in told[1:LISTED]]
        if count > (shown := min(len(items), LISTED)):
            rest.append(f"And {count - shown:,} more.")
    lines = [_for_cluster(line, cluster) for line in (*lines, f"Command: {command}", *rest) if line]
    subjects = tuple(item.subject for item in items)
    return Message(
        batch.id, first.kind, cluster, title, lines, console and console + link, batch.ids, subjects
    )
