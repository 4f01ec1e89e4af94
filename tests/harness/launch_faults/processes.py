"""Finds the processes of a pretended node by the variables that they inherit, and freezes or kills them."""

import os
import signal
from pathlib import Path

from support.launching import send

_seen = {}  # by pid: its site and its node. A storm has too many processes to read them all each time.


def _read(pid, name):
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _place(pid):
    """None while it has no variables, as in the middle of an exec."""
    variables = dict(each.partition(b"=")[::2] for each in _read(pid, "environ").split(b"\0") if each)
    return (
        tuple(os.fsdecode(variables.get(n, b"")) for n in (b"TEST_SITE", b"TEST_NODE")) if variables else None
    )


def find(home: Path, node=None):
    """Those of the site, or of one of its nodes. Each is read anew, so a pid that was reused is not taken."""
    places = {
        pid: _seen.get(pid) or _place(pid) for pid in map(int, filter(str.isdigit, os.listdir("/proc")))
    }
    _seen.clear()
    _seen.update(places)

    def belongs(place):
        return place and place[0] == str(home) and node in (None, place[1])

    return [pid for pid, place in places.items() if belongs(place) and belongs(_place(pid))]


def parent_of(pid):
    fields = _read(pid, "stat").rpartition(b") ")[2].split()
    return int(fields[1]) if fields else None


def command_of(pid):
    return os.fsdecode(_read(pid, "cmdline")).replace("\0", " ")


def stop(home, node):
    """Stops every process of the node, and gives those that were not stopped already."""
    found, stopped = set(), []
    while new := [pid for pid in find(home, node) if pid not in found]:
        running = [pid for pid in new if _read(pid, "stat").rpartition(b") ")[2][:1] != b"T"]
        send(running, signal.SIGSTOP)
        found.update(new)
        stopped += running
    return stopped


def kill(home, node=None):
    """All at once, so that none sees another end."""
    stop(home, node)
    send(pids := find(home, node), signal.SIGKILL)
    return pids
