"""Injects seeded faults into real runs of `rackward launch`. No two processes may act as one rank."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from launch_faults.bugs import BUGS
from launch_faults.faults import KINDS
from launch_faults.storm import Storm
from rackward.runtime.embedded.server_binary import find_server


def main():
    parser = argparse.ArgumentParser(prog="make launch-faults ARGS=", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=1000, help="at least this many must hit something")
    parser.add_argument("--jobs", type=int, default=12, help="side by side; every second one has a server")
    parser.add_argument("--lease", type=float, default=4.0, help="in seconds")
    parser.add_argument("--kind", action="append", choices=KINDS, help="only this fault; it may repeat")
    parser.add_argument("--bug", choices=BUGS, help="break the fence, so that the run must fail")
    parser.add_argument("--keep", action="store_true", help="keep the run's folder even if it passes")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="rackward-faults-"))
    print(
        f"seed {options.seed}: follow it in {folder}/job*/faults.txt; touch `stop` there to end", flush=True
    )
    sizes = options.seed, options.faults, options.jobs, options.lease
    storm = Storm(folder, find_server(), *sizes, options.kind or tuple(KINDS), options.bug)
    failures = storm.play()
    print(*storm.report(), *failures, f"seed {options.seed} {'failed' if failures else 'passed'}", sep="\n")
    if not failures and not options.keep:
        shutil.rmtree(folder)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
