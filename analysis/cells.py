"""The character of a node on a rack map, in the terminal and in the console alike."""

from collections.abc import Iterator

from rackward.analysis.status import NodeStatus
from rackward.analysis.windows import WindowStatus

# ASCII, and each its own character, so that colour only repeats what they say.
IDLE, SPARE, STANDBY, HELD, FOREIGN, UNUSABLE = ".", "+", "=", "#", "*", "-"
PROVING = "^"
SHARED, SHARED_SPARE = "%", ":"
_OUT = {"failed": "!", "draining": "~", "suspect": "?", "unknown": "?", "proving": PROVING}


def is_lent(node: NodeStatus) -> bool:
    return node.lent and node.kept


def is_shared(node: NodeStatus) -> bool:
    return node.job in node.shared_by


def cell_of(node: NodeStatus, letter: str) -> str:
    """`letter` stands for the node's job."""
    if node.health in _OUT:
        return _OUT[node.health]
    if node.job is None and node.unusable:
        return UNUSABLE
    if node.job is None:
        return HELD if node.held_for else SPARE if node.kept else IDLE
    if is_shared(node):
        return SHARED_SPARE if is_lent(node) else SHARED
    if is_lent(node):
        return letter.lower()
    return STANDBY if node.kept and not node.held_for else letter


def rack_notes(window: WindowStatus | None, incident: bool, test_stuck: str, refusal: str) -> Iterator[str]:
    if window:
        yield "in maintenance" if window.open else f"maintenance from {window.opens_at[:19]}Z"
    if incident:
        yield "incident"
    if test_stuck:
        yield "its test is stuck"
    if refusal:
        yield f"its fence is refused: {refusal}"
