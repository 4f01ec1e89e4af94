"""Reads what `ibstat` prints."""

import re
from collections.abc import Iterator

from rackward.adapters.signals.ports.port import MAX_PORTS, Port, UnreadableError

_WRITER = r"[\w.-]{1,64}:[ \t]"  # as pdsh and `srun --label` put before each line
_START = rf"^[ \t\ufeff]*+(?:{_WRITER}[ \t]*+)?"
_WRITERS = re.compile(rf"^ *+({_WRITER}) *+CA '", re.MULTILINE)
_CA = re.compile(_START + r"CA '([\w.:-]{1,64})'[ \t]*$", re.MULTILINE)
_PORT = re.compile(_START + r"Port ([0-9]{1,3}):[ \t]*$", re.MULTILINE)
_FIELDS = (
    "CA type|Number of ports|(?:Firm|Hard)ware version|(?:Node|System image|Port) GUID|State|Physical state"
    "|Rate|Base lid|LMC|SM lid|Capability mask|Link layer"
)
_FIELD = re.compile(rf"{_START}({_FIELDS}):(.*)$", re.MULTILINE)
_RATE = re.compile(r"[0-9]{1,6}(?:\.[0-9])?")


def has_ibstat(text: str) -> bool:
    return "CA '" in text and _CA.search(text) is not None


def without_ibstat(text: str) -> str:
    """What else the text has, with its lines' numbers kept."""
    return _FIELD.sub("", _PORT.sub("", _CA.sub("", text)))


def ports_in(text: str) -> list[Port]:
    if len(set(_WRITERS.findall(text))) > 1:
        raise UnreadableError("it has the `ibstat` of several nodes")
    _, *parts = _CA.split(text, MAX_PORTS + 1)
    ports = [
        port for device, block in zip(parts[::2], parts[1::2], strict=True) for port in _of(device, block)
    ]
    if len(ports) > MAX_PORTS:
        raise UnreadableError(f"it lists more than {MAX_PORTS} ports for one node")
    if len({port.key for port in ports}) < len(ports):
        raise UnreadableError("it lists a port twice, so it is not one `ibstat` of one node")
    return ports


def _of(device: str, block: str) -> Iterator[Port]:
    head, *parts = _PORT.split(block, MAX_PORTS + 1)
    card = _fields(head)
    cut = UnreadableError(f"what `ibstat` says of {device} is cut short")
    if card.get("Number of ports") != str(len(parts) // 2):
        raise cut
    for number, fields in zip(parts[::2], map(_fields, parts[1::2]), strict=True):
        state, layer, rate = (
            fields.get("State"),
            fields.get("Link layer"),
            _RATE.match(fields.get("Rate", "")),
        )
        if not state or not layer or layer not in ("infiniband", "ethernet", "unknown", "unspecified"):
            raise cut
        if state != "active":
            state = ", ".join(filter(None, (state, fields.get("Physical state"))))
        yield Port(
            device, int(number), state, layer, float(rate[0]) if rate else 0.0, card.get("CA type", "")
        )


def _fields(text: str) -> dict[str, str]:
    return {found[1]: found[2].strip().lower()[:40] for found in _FIELD.finditer(text)}
