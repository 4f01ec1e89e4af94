"""A network port as any reader gives it, and which of a node's ports carry its jobs."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.signals.findings import Finding
from rackward.adapters.signals.gpu_state import pci_address

MAX_PORTS = 256  # of one node, without its virtual functions
PORT_RULES = "port-"  # how their names start
_SLOWEST_ROCE = 100.0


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

    def carries_jobs(port: Port) -> bool:
        if port.layer == "infiniband" or best is None:
            return True
        alike = port.is_like(best) and (bool(port.model) or port.rate == best.rate or not port.up)
        return alike and (port if port.up else best).rate >= _SLOWEST_ROCE

    return [port for port in ports if carries_jobs(port)]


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
