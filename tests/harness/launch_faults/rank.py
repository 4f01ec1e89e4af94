"""A rank that only notes what it does. It never gives up its rank by itself.

Each turn is a `run`, which asks nobody, and then one act that `rejoin` may refuse. A line of the file `acts`
is the kind, process, node, generation, rank, size, the time before the check and the time of the act.
"""

import itertools
import os
import time

from rackward.node import rejoin

TURN = 0.1


def ask(kind, held):
    """The generation in which it may act, if any."""
    try:
        if kind == "confirm":
            rejoin.confirm_checkpoint()
            return held
        return rejoin.current() if kind == "step" else rejoin.join(timeout=0)
    except (OSError, RuntimeError):
        return None


def main():
    acts = os.open("acts", os.O_WRONLY | os.O_APPEND)
    me = f"{os.getpid()}@{time.monotonic_ns()} {os.environ['RACKWARD_NODE']}"

    def note(kind, held, began):
        where = f"{held.number} {held.rank} {len(held.hosts)}"
        os.write(acts, f"{kind} {me} {where} {began:.6f} {time.monotonic():.6f}\n".encode())

    held = None
    while held is None:  # a standby waits here
        began = time.monotonic()
        if (held := ask("join", None)) is None:
            time.sleep(TURN)
    note("join", held, began)
    for turn, kind in enumerate(itertools.cycle(["step", "step", "join", "step", "confirm"])):
        works_first = turn % 2  # so half of the freezes come between a check and its act
        time.sleep(TURN if works_first else 0)
        began = time.monotonic()
        note("run", held, began)
        allowed = ask(kind, held)
        time.sleep(0 if works_first else TURN)
        if allowed:
            note(kind, held := allowed, began)
            if turn % 5 == 0:
                rejoin.progress(int(began / TURN))


if __name__ == "__main__":
    main()
