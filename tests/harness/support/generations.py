"""Runs a program that rejoins with no launcher, so that a test writes each generation itself."""

import json
import os
import re
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.loopback import Nodes, free_ports

TRAPPED = Path(__file__).with_name("trapped.py")
NEEDS_TORCH = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("numpy")),
    reason="needs torch and numpy, which `make setup-example` installs",
)


@dataclass
class Generations:
    nodes: Nodes
    slice: int
    number: int = -1

    def __post_init__(self) -> None:
        self._port = free_ports()
        for fifo in ("in", "progress"):
            os.mkfifo(self.nodes.folder / fifo)

    def begin(self, hosts: str) -> None:
        """A letter for each node."""
        self.number += 1
        state = {"generation": self.number, "hosts": list(hosts), "slice": self.slice, "save": False}
        new = self.nodes.folder / "new"
        new.write_text(
            json.dumps(state | {"master_addr": "127.0.0.1", "master_port": self._port + self.number})
        )
        new.replace(self.nodes.folder / "state")

    def start(self, hosts: str, *program: str | Path) -> None:
        for node in hosts:
            variables = f"RACKWARD_NODE={node}", f"RACKWARD_CONTROL={self.nodes.folder}"
            self.nodes.run(node, "env", *variables, sys.executable, *program)


def losses(nodes: Nodes) -> dict[int, float]:
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", nodes.output)}


def origins(nodes: Nodes) -> list[str]:
    """Where each generation that came to train took its state from."""
    return re.findall(r"generation \d+ of \d+ processes .*(beginning|checkpoint|memory)", nodes.output)
