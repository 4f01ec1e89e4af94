"""The racks of a list of hosts, where nothing but their names and their order says so."""

import re
from collections.abc import Sequence

from rackward.events.groups import grouped

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)")


def racks_in(hosts: Sequence[str], slice: int, row: int) -> dict[str, str] | None:
    """Each host's rack, where a full one has `row` hosts. None if it is not clear where some are missing."""
    if len(hosts) % row == 0 or slice <= len(hosts) < row:
        return {host: str(at // row) for at, host in enumerate(hosts)}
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
    if any(len(rack) < slice for rack in racks):
        return None
    return {host: str(at) for at, rack in enumerate(racks) for host in rack}
