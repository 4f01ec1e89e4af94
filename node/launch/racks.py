"""The racks of a list of hosts, where nothing but their names and their order says so."""

import re
from collections import Counter
from collections.abc import Sequence

from rackward.events.groups import grouped
from rackward.files.hostlist import compress

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)")
_IN_RACK = re.compile(r"(.*[0-9])[^0-9]+[0-9]+[^0-9]*")


def racks_in(hosts: Sequence[str], slice: int, row: int) -> dict[str, str] | None:
    """Each host's rack, where a full one has `row` hosts. None if it is not clear where some are missing."""
    if len(hosts) % row == 0 or slice <= len(hosts) < row:
        return _named([hosts[at : at + row] for at in range(0, len(hosts), row)])
    parts = [match for host in hosts if (match := _NUMBERED.fullmatch(host))]
    if len(parts) < len(hosts):
        return None
    racks: list[list[str]] = []
    for alike in grouped((f"{part[1]} {part[3]}", part) for part in parts).values():
        numbers = {part[0]: int(part[2]) for part in alike}
        low, high = min(numbers.values()), max(numbers.values())
        if len(numbers) <= row:  # r1-n[01-18],r2-n[01-17]
            racks.append(list(numbers))
        elif (high - low + 1) % row == 0:  # gpu[01-04,06-36]
            racks += grouped((str((n - low) // row), host) for host, n in numbers.items()).values()
        else:
            return None
    return _named(racks) if any(len(rack) >= slice for rack in racks) else None


def _named(racks: Sequence[Sequence[str]]) -> dict[str, str]:
    """A rack is called as its hosts' names begin, where no other's begin so, or else by its hosts."""
    stems = [{found[1] if (found := _IN_RACK.fullmatch(host)) else "" for host in rack} for rack in racks]
    uses = Counter(stem for each in stems for stem in each)
    rack_of: dict[str, str] = {}
    for rack, (stem, *others) in zip(racks, stems, strict=True):
        rack_of |= dict.fromkeys(rack, stem if stem and not others and uses[stem] == 1 else compress(rack))
    return rack_of
