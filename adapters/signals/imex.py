"""Judges a node's IMEX daemon by what `nvidia-imex-ctl` prints with -q, -N or -N -j."""

import re
from collections.abc import Callable, Iterator

import msgspec
from msgspec import Struct

from rackward.adapters.signals.findings import Finding, Reading
from rackward.adapters.signals.rules import Rules
from rackward.files.text import lines_of

DOWN, PEERS_LOST = "imex-down", "imex-peers-lost"
READY = "READY"
MAX_MEMBERS = 1024
NOT_CONFIGURED = "Failed to read node configuration file"

_STATES = (
    "READY|UNAVAILABLE|INITIALIZING|STARTING_AUTH_SERVER|WAITING_FOR_PEERS|WAITING_FOR_RECOVERY|INIT_GPU"
    "|SHUTTING_DOWN"
)
_STATE = re.compile(rf"^[ \t\ufeff]*+({_STATES})[ \t\r]*+$", re.MULTILINE)
# Newer versions mark the node that asked with stars in place of the dash. Monitoring marks changes so too.
_MEMBER = re.compile(r"Node #(\d{1,4})\s++([-*])\s++(\S++)(?:\s++\*)?\s++-\s++\*?([A-Z_]{1,40})\b")
_ROW = re.compile(r"(\d{1,4})((?:\s++\*?(?:[A-Z]|![A-Z]!)\*?)++)$")
_FRAME = re.compile(
    r"Connectivity Table Legend:|(?:[INRDAC]|![VMA]!) - |\d++/\d++/\d{4} [\d:.]++$|Nodes:$|Nodes From\\To"
    rf"|Domain State: |Node #\d|(?:{_STATES})$|READY stopAtReady|keepGoing: |Finishing subscription"
    rf"|.{{0,40}}{NOT_CONFIGURED}"
)
_TABLE = re.compile(rf"^[ \t\ufeff]{{0,12}}(?:Connectivity Table Legend:|Node #\d|{NOT_CONFIGURED})", re.M)
_JSON = re.compile(r'^[ \t\ufeff]{0,12}\{\s*+"nodes"\s*+:\s*+\{\s*+"\d', re.MULTILINE)
# The table's letters, as the JSON spells them.
_LINKS = {"C": "CONNECTED", "I": "INVALID", "R": "RECOVERING", "D": "DISCONNECTED"}


class _Link(Struct):
    status: str


class Member(Struct):
    host: str
    status: str
    connections: dict[int, _Link] = {}


class _Domain(Struct):
    nodes: dict[int, Member] = {}
    asker: int | None = None  # the node on which the command ran


def note(what: str) -> Reading:
    return Reading([Finding("imex-note", None, what)])


def daemon_state(text: str) -> str:
    """What -q printed last, if it did."""
    return str(states[-1]) if (states := _STATE.findall(text)) else ""


def split_imex(text: str) -> tuple[str, str]:
    """The lines of a saved file that are IMEX's, and the rest, in which all lines keep their numbers."""
    if found := _JSON.search(text):
        end = _end_of_object(text, found.start())
        mine, rest = text[found.start() : end], text[: found.start()]
        rest += "\n" * mine.count("\n") + text[end:]
        return "\n".join([*_STATE.findall(rest), mine]), _STATE.sub("", rest)
    if not _TABLE.search(text):
        return "\n".join(_STATE.findall(text)), _STATE.sub("", text)
    taken, left = [], []
    for line in lines_of(text):
        words = line.strip("\ufeff \t\r\n")
        is_mine = _FRAME.match(words) or _ROW.match(words)
        taken.append(f"{words}\n" if is_mine else "")
        left.append("\n" if is_mine else line)
    return "".join(taken), "".join(left)


def read_imex(text: str, rules: Rules, *, is_here: Callable[[Member], bool] | None = None) -> Reading:
    """`is_here` finds this node in a domain that is known to be meant to be whole. A saved file has none."""
    if NOT_CONFIGURED in text:
        return note("IMEX has no list of nodes here, so it is not in use")
    state = daemon_state(text)
    if state not in ("", READY):
        return _not_ready(state, rules)
    try:
        domain = _domain(text)
    except (ValueError, RecursionError) as error:
        return Reading(unknown=f"the output of nvidia-imex-ctl cannot be read: {str(error)[:100]}")
    nodes = domain.nodes
    if not nodes:
        only_state = state and is_here is None
        return Reading() if only_state else Reading(unknown="the output of nvidia-imex-ctl lists no node")
    if domain.asker is None and is_here is not None:
        here = [index for index, member in nodes.items() if is_here(member)]
        domain.asker = here[0] if len(here) == 1 else None
    live = {index for index, member in nodes.items() if member.status == READY}

    def judged(index: int) -> Reading:
        return _judged(nodes, live, index, rules, whole=is_here is not None)

    if domain.asker in nodes:
        return judged(domain.asker)
    # Whichever node asked, the verdict holds if it is that of all that could have.
    readings = [judged(index) for index in nodes if index in live or not state]
    if len({any(finding.severity for finding in each.findings) for each in readings}) == 1:
        return readings[0]
    return Reading(
        unknown="some nodes of the IMEX domain are down or cut off, and the output does not say which node "
        "it is from. Save `nvidia-imex-ctl -q` with it"
    )


def _not_ready(state: str, rules: Rules) -> Reading:
    rule = PEERS_LOST if state.startswith("WAITING_FOR_") else DOWN
    return Reading([rules.finding(rule, detail=f"it is {state}")])


def _judged(nodes: dict[int, Member], live: set[int], index: int, rules: Rules, *, whole: bool) -> Reading:
    """A peer that is down is its own fault. Of two sides that cannot talk, the smaller has lost its peers."""
    if index not in live:
        return _not_ready(re.sub(r"\W", "?", nodes[index].status[:40]), rules)

    def link(start: int, end: int) -> str:
        return found.status if (found := nodes[start].connections.get(end)) else "INVALID"

    peers = nodes.keys() - {index}
    reached = sum(
        link(index, peer) == "CONNECTED" and link(peer, index) in ("CONNECTED", "INVALID") for peer in peers
    )
    # NVIDIA's DRA driver fills a domain up with members that never come.
    had = len(peers) if whole else sum(link(index, peer) in ("RECOVERING", "DISCONNECTED") for peer in peers)
    detail = f"connected to {reached} of {len(peers)}"
    if 2 * (reached + 1) < len(live) or (not reached and had > 1):
        return Reading([rules.finding(PEERS_LOST, detail=detail)])
    return Reading() if reached == len(peers) else note(f"IMEX is up, and {detail} peers")


def _domain(text: str) -> _Domain:
    if found := _JSON.search(text):
        document = text[found.start() : _end_of_object(text, found.start())]
        try:
            domain = msgspec.json.decode(document.lstrip("\ufeff \t"), type=_Domain)
        except msgspec.DecodeError:
            raise ValueError("its JSON is cut off, or of another form") from None
    else:
        domain = _table(map(str.strip, lines_of(text)))
    if len(domain.nodes) > MAX_MEMBERS:
        raise ValueError(f"it lists more than {MAX_MEMBERS:,} nodes")
    return domain


def _table(lines: Iterator[str]) -> _Domain:
    """The last one, since monitoring prints one for each change."""
    domain = _Domain()
    for line in lines:
        if member := _MEMBER.match(line):
            index = int(member[1])
            if index in domain.nodes:
                domain = _Domain()
            domain.nodes[index] = Member(member[3], member[4])
            if member[2] == "*":
                domain.asker = index
        elif (row := _ROW.match(line)) and int(row[1]) in domain.nodes:
            cells = [_Link(_LINKS.get(cell, cell)) for cell in row[2].replace("*", "").split()]
            domain.nodes[int(row[1])].connections = dict(zip(domain.nodes, cells, strict=False))
    if any(len(member.connections) < len(domain.nodes) for member in domain.nodes.values()):
        raise ValueError("its table of connections is cut off")
    return domain


def _end_of_object(text: str, start: int) -> int:
    """No name or address in it has a brace."""
    depth = 0
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    return len(text)
