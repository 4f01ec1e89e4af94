"""Goodput and time lost when real training has a fault every minute: `launch`, torchft, NVRx and torchrun.

torch's stores and torchft's managers listen on every interface, and have no setting against it. So the run
has a network of its own with only loopback. It has its own process ids too, so that nothing outlives it.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec

from benchmarks.lab import LabError, call
from benchmarks.loopback import EXAMPLES
from benchmarks.scenarios import Options
from benchmarks.table import Row

ISOLATED = (
    *("unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"),
    # The shell stays as process 1, and collects the orphans.
    *("sh", "-ec", 'PATH=$PATH:/usr/sbin; ip link set lo up; hostname localhost; "$@"; exit', "sh"),
)


def obstacle() -> str:
    if not (find_spec("torch") and find_spec("numpy")):
        return "it needs torch, which `make setup-example` installs"
    try:
        call(*ISOLATED, "true")
    except LabError as error:
        return f"it needs `ip` and Linux's user namespaces: {error}"
    return ""


def measure(options: Options) -> Iterator[Row]:
    return isolated("hangs", options.length)


def isolated(package: str, argument: float) -> Iterator[Row]:
    """The rows that a package of the benchmarks prints as JSON."""
    if why := obstacle():
        yield Row(package, "can be measured", f"not measured: {why}", None)
        return
    command = (*ISOLATED, sys.executable, "-m", f"benchmarks.{package}", str(argument))
    done = subprocess.run(command, cwd=EXAMPLES.parent, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    if done.returncode:
        raise LabError("the run ended early, for the reason printed above")
    yield from (Row(*row) for row in json.loads(done.stdout.splitlines()[-1]))
