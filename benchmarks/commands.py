"""Client commands as a user runs them, from the start of the process to its end."""

import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.lab import LabError
from benchmarks.site import RACKWARD


def timed(server: Sequence[str | Path], commands: Sequence[str]) -> dict[str, float]:
    seconds = {}
    for command in commands:
        began = time.perf_counter()
        done = subprocess.run(
            [RACKWARD, *command.split(), *server],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        if done.returncode:
            raise LabError(f"rackward {command}: {done.stderr.decode()[-300:]}")
        seconds[command.split()[0]] = time.perf_counter() - began
    return seconds


def compared(large: dict[str, float], small: dict[str, float]) -> str:
    return ", ".join(
        f"`{name}` {large[name]:.1f} s ({large[name] / small[name]:.1f} times)" for name in large
    )
