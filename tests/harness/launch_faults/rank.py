"""A rank that only notes what it does, run as `rank.py RUN`. It never gives up its rank by itself.

Each turn is a `run`, which asks nobody, and then one act that `rejoin` may refuse. A line of the file `acts`
is the kind, process, node, run, generation, rank, size, the time before the check and the time of the act.
"""

import itertools
import os
import sys
import time

from rackward.node import rejoin

TURN = 0.1


def confirm(held):
    rejoin.confirm_checkpoint()
    return held


CHECKS = {
    "step": lambda held: rejoin.current(),
    "join": lambda held: rejoin.join(timeout=0),
    "confirm": confirm,
}


def main(run):
    acts = os.open("acts", os.O_WRONLY | os.O_APPEND)
    me = f"{os.getpid()}@{time.monotonic_ns()} {os.environ['RACKWARD_NODE']} {run}"

    def note(kind, held, began):
        where = f"{held.number} {held.rank} {len(held.hosts)}"
        os.write(acts, f"{kind} {me} {where} {began:.6f} {time.monotonic():.6f}\n".encode())

    began, held = time.monotonic(), rejoin.join()
    note("join", held, began)
    for turn, kind in enumerate(itertools.cycle(["step", "step", "join", "step", "confirm"])):
        works_first = turn % 2  # so half of the freezes come between a check and its act
        time.sleep(TURN if works_first else 0)
        began = time.monotonic()
        note("run", held, began)
        try:
            allowed = CHECKS[kind](held)
        except (OSError, RuntimeError):
            allowed = None
        time.sleep(0 if works_first else TURN)
        if allowed:
            note(kind, held := allowed, began)
            if turn % 5 == 0:
                rejoin.progress(int(began / TURN))


if __name__ == "__main__":
    main(sys.argv[1])
