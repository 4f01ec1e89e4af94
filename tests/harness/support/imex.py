"""What nvidia-imex-ctl prints, and a node that has a stand-in for it."""

import json
import os
import time
from collections.abc import Collection
from pathlib import Path

_NAMES = {"C": "CONNECTED", "I": "INVALID", "D": "DISCONNECTED", "!V!": "VERSION_MISMATCH"}


def _cell(start: int, end: int, down: Collection[int], apart: Collection[int], lost: str) -> str:
    if start in down:
        return "I"
    return lost if end in down or (start in apart) != (end in apart) else "C"


def table(
    here: int | None = 0, down: Collection[int] = (), apart: Collection[int] = (), size: int = 18, lost="D"
) -> str:
    """Of -N. Those `apart` reach only one another. With no `here` it is as before version 580."""
    lines = ["Connectivity Table Legend:", "N - Never Connected", "!V! - Version mismatch", ""]
    lines += ["1/2/2027 03:04:05.678", "Nodes:"]
    for index in range(size):
        host = f"* 198.51.100.{index + 1} *" if index == here else f"- 198.51.100.{index + 1}"
        state, version = ("UNAVAILABLE", "") if index in down else ("READY", "580.95.05")
        lines.append(f"Node #{index:<3} {host:<20} - {state:<20} - Version: {version}")
    lines += ["", " Nodes From\\To  " + "   ".join(map(str, range(size)))]
    for start in range(size):
        lines.append(
            f"{start:8}        " + "   ".join(_cell(start, n, down, apart, lost) for n in range(size))
        )
    return "\n".join([*lines, f"Domain State: {'DEGRADED' if down or apart else 'UP'}", ""])


def document(down: Collection[int] = (), size: int = 18) -> str:
    """Of -N -j, which does not say which node asked."""
    nodes = {
        start: {
            "status": "UNAVAILABLE" if start in down else "READY",
            "host": f"198.51.100.{start + 1}",
            "connections": {
                end: {"host": f"198.51.100.{end + 1}", "status": _NAMES[_cell(start, end, down, (), "D")]}
                for end in range(size)
            },
        }
        for start in range(size)
    }
    return json.dumps({"nodes": nodes, "timestamp": "1/2/2027 03:04:05.678", "status": "UP"}, indent=1)


class ImexNode:
    """Its service is enabled, with a list of 18 nodes from before the boot. `bin` goes first on PATH."""

    def __init__(self, root: Path) -> None:
        self.root, self.bin = root, root / "bin"
        self.enabled = root / "etc/systemd/system/multi-user.target.wants/nvidia-imex.service"
        self.config = root / "etc/nvidia-imex/config.cfg"
        self.members = root / "etc/nvidia-imex/nodes_config.cfg"
        for folder in (self.bin, self.enabled.parent, self.config.parent):
            folder.mkdir(parents=True)
        self.enabled.symlink_to("/usr/lib/systemd/system/nvidia-imex.service")
        self.config.write_text("# IMEX_CMD_ENABLED=0\nIMEX_CMD_ENABLED=1\n")
        self.members.write_text("".join(f"198.51.100.{index}\n" for index in range(1, 19)))
        self.listed(after_boot=-60)
        self.answers("READY", table())

    def listed(self, after_boot: float) -> None:
        at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + after_boot
        os.utime(self.members, (at, at))

    def answers(self, state: str | None, domain: str | None = "") -> None:
        """To -q and to -N. With None it hangs."""
        cases = ""
        for option, answer in (("-q", state), ("-N", domain)):
            (self.root / option).write_text(f"{answer}\n")
            cases += f"{option}) {'sleep 600' if answer is None else f'cat {self.root}/{option}'};; "
        tool = self.bin / "nvidia-imex-ctl"
        tool.write_text(f'#!/bin/sh\ncase "$1" in {cases} esac\n')
        tool.chmod(0o755)
