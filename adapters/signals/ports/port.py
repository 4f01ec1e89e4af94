"""A network port as any reader gives it, and which of a node's ports carry its jobs."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.signals.findings import Finding
from rackward.adapters.signals.gpu_state import pci_address
from rackward.events.groups import grouped

MAX_PORTS = 256  # of one node, without its virtual functions
PORT_RULES = "port-"  # how their names start
_SLOWEST_ROCE, _NEVER_MANAGEMENT = 100.0, 400.0
_CONNECTX = re.compile(r"mt(41[0-9]{2})", re.IGNORECASE)  # a later model has a higher number


class UnreadableError(Exception):
    """Nothing reliable can be said of the node's ports."""


class Port(Struct, frozen=True, omit_defaults=True):
    device: str
    number: int = 1
    state: str = "active"  # or why not, such as "down, polling"
    layer: str = ""  # "infiniband" or "ethernet". node_exporter does not say.
    rate: float = 0.0  # in Gb/s
    model: str = ""
    address: str = ""  # on PCIe
    guid: str = ""  # of its device
    width: int = 0  # in PCIe lanes
    max_width: int = 0
    counters: dict[str, int] = {}  # by their names in sysfs
    has_interface: bool = False  # in the reader's network namespace
    lent: bool = False  # a pod or a virtual machine has it, so its state is not the node's

    @property
    def up(self) -> bool:
        return self.state == "active"

    @property
    def name(self) -> str:
        return self.device if self.number == 1 else f"{self.device}:{self.number}"

    @property
    def key(self) -> str:
        """A device's name can change at a boot, and its address does not."""
        return f"{self.address or self.device}/{self.number}"

    def is_like(self, other: "Port") -> bool:
        return (self.layer, self.model) == (other.layer, other.model)


def for_jobs(ports: Sequence[Port]) -> list[Port]:
    """Every InfiniBand port, and the fastest kind of Ethernet port if it is faster than those.

    The others are for management. A port that is down reports a rate that means nothing.
    """
    up = [port for port in ports if port.up]
    best = max(up, key=lambda port: (port.rate, port.layer == "infiniband"), default=None)
    if best and (dead := _dead_network(ports, best)):
        return [port for port in ports if port.layer == "infiniband" or port in dead]

    def carries_jobs(port: Port) -> bool:
        if port.layer == "infiniband" or best is None:
            return True
        alike = port.is_like(best) and (bool(port.model) or port.rate == best.rate or not port.up)
        return alike and (port if port.up else best).rate >= _SLOWEST_ROCE

    return [port for port in ports if carries_jobs(port)]


def _dead_network(ports: Sequence[Port], best: Port) -> list[Port]:
    """The ports of jobs, if they are all down and `best`, the fastest that is left, is for management."""
    if best.layer != "ethernet" or best.rate >= _NEVER_MANAGEMENT:
        return []
    least = max(2, sum(port.is_like(best) for port in ports))
    dead = (
        kind
        for (layer, model), kind in grouped(((port.layer, port.model), port) for port in ports).items()
        if len(kind) >= least
        and not any(port.up for port in kind)
        and (layer == "infiniband" or _generation(model) > _generation(best.model))
    )
    return max(dead, key=len, default=[])


def _generation(model: str) -> int:
    return int(found[1]) if (found := _CONNECTX.fullmatch(model)) else 0


def printable(device: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in device[:64])


def is_ignored(device: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(device, pattern) for pattern in patterns)


def management_cards(ports: Sequence[Port], of_jobs: Sequence[Port]) -> set[str]:
    """Their addresses. The two ports of a card share its firmware."""
    cards = {_card(port.address) for port in ports if port.address}
    return cards - {_card(port.address) for port in of_jobs}


def _card(address: str) -> str:
    return pci_address(address).partition(".")[0]


def excused(finding: Finding, cards: set[str]) -> Finding:
    """What the kernel says of a management card is only a note."""
    if finding.rule.startswith("nic-") and _card(finding.gpu) in cards:
        return replace(finding, severity=None, action="It is a management adapter, which jobs do not use.")
    return finding
