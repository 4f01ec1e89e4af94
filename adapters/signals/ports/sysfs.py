"""Reads /sys/class/infiniband, or a copy of it."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from rackward.adapters.signals.ports.counters import LIMITS
from rackward.adapters.signals.ports.port import MAX_PORTS, Port, UnreadableError, printable

SYSFS = Path("/sys/class/infiniband")
_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d")
_STATE = re.compile(r"([0-9]):\s*(\w[\w <>]{0,40})")
_ACTIVE = ("4", "5")  # the second is ACTIVE_DEFER, while the link recovers from an error
_RATE = re.compile(r"([0-9]{1,6}(?:\.[0-9])?) Gb")
_WHOLE = re.compile(r"[0-9]{1,20}")
_MAX_BYTES = 4096


class Sysfs:
    """A read asks the adapter's firmware, which may not answer, so a thread reads, and only one at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._last: Future[list[Port]] | None = None

    def start(self, known: Sequence[Port] = ()) -> Future[list[Port]]:
        """The ports that are there, and those of `known` that are lent out."""
        if self._last is not None and not self._last.done():
            raise UnreadableError(f"an earlier reading of {self.folder} has not ended")
        result = self._last = Future()
        result.set_running_or_notify_cancel()

        def read() -> None:
            try:
                result.set_result(_read_ports(self.folder, known))
            except OSError as error:
                where = error.filename or self.folder
                result.set_exception(UnreadableError(f"cannot read {where}: {error.strerror}"))
            except UnreadableError as error:
                result.set_exception(error)

        # Not an executor, whose threads are waited for at exit.
        threading.Thread(target=read, daemon=True).start()
        return result

    def no_answer(self, timeout: float) -> UnreadableError:
        return UnreadableError(f"{self.folder} gave no answer within {timeout:g} s")


def _read_ports(folder: Path, known: Sequence[Port]) -> list[Port]:
    ports: list[Port] = []
    for name in _names(folder):
        try:
            ports += list(_of_device(folder / name))
        except (OSError, UnreadableError):
            if (folder / name).exists():  # or it went away while it was read
                raise
        if len(ports) > MAX_PORTS:
            raise UnreadableError(f"{folder} has more than {MAX_PORTS} ports")
    # A RoCE port follows its network interface, which a pod can take alone.
    had = {port.key for port in known if port.has_interface and port.layer == "ethernet"}
    ports = [
        port for port in ports if port.has_interface or port.key not in had or not _is_hidden(folder, port)
    ]
    here = {port.key for port in ports}
    bus = folder.parent.parent / "bus" / "pci" / "devices"
    gone = (port for port in known if port.address and port.key not in here)
    return ports + [replace(port, lent=True) for port in gone if _is_lent(bus / port.address)]


def _is_hidden(folder: Path, port: Port) -> bool:
    """The folder of its interfaces stays while one is in another namespace, and goes with the last one."""
    return (folder / port.device / "device" / "net").is_dir()


def _is_lent(pci: Path) -> bool:
    """A device in another network namespace is hidden, but its verbs device is not."""
    return bool(_names(pci / "infiniband_verbs")) or "vfio" in _target(pci / "driver")


def _of_device(device: Path) -> Iterator[Port]:
    pci = device / "device"
    if os.path.lexists(pci / "physfn"):  # a virtual function
        return
    target = _target(pci)
    if ".sf." in target:  # a subfunction
        return
    guid = _optional(device / "node_guid")[:64]
    card = Port(
        printable(device.name),
        model=_optional(device / "hca_type")[:64],
        address=target if _ADDRESS.fullmatch(target) else "",
        guid=guid if guid.strip("0:") else "",
        width=_lanes(pci / "current_link_width"),
        max_width=_lanes(pci / "max_link_width"),
        has_interface=bool(_names(pci / "net")),
    )
    for number in filter(_WHOLE.fullmatch, _names(device / "ports")):
        yield _of_port(replace(card, number=int(number[:6])), device / "ports" / number)


def _of_port(port: Port, folder: Path) -> Port:
    state, physical = _STATE.match(_text(folder / "state")), _STATE.match(_optional(folder / "phys_state"))
    if state is None:
        raise UnreadableError(f"{folder / 'state'} does not hold a port's state")
    why = ", ".join(found[2].lower() for found in (state, physical) if found)
    rate = _RATE.match(_optional(folder / "rate"))
    counters = {name: _optional(folder / "counters" / name) for name in LIMITS}
    return replace(
        port,
        state="active" if state[1] in _ACTIVE else why,
        layer=_optional(folder / "link_layer").lower()[:16],
        rate=float(rate[1]) if rate else 0.0,
        counters={name: int(text) for name, text in counters.items() if _WHOLE.fullmatch(text)},
    )


def _lanes(path: Path) -> int:
    """A device that does not answer reads as 63 or 255 lanes."""
    text = _optional(path)
    return int(text) if text in ("1", "2", "4", "8", "12", "16", "32") else 0


def _names(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _target(link: Path) -> str:
    return link.readlink().name if link.is_symlink() else ""


def _text(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(_MAX_BYTES).decode("utf-8-sig", errors="replace").strip()


def _optional(path: Path) -> str:
    with suppress(OSError):
        return _text(path)
    return ""
