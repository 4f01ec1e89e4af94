"""Plays seeds of ordinary acts on a real scheduler, with Rackward enforcing and without it, and compares."""

import argparse
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from everyday.frame import SCHEDULERS, draw, play_seed
from rackward.runtime.embedded.server_binary import find_server

SEEDS, ACTS = "1-10", 30


def seeds(text):
    ranges = (part.partition("-") for part in text.split(","))
    return [seed for first, _, last in ranges for seed in range(int(first), int(last or first) + 1)]


def checkout(text):
    if not Path(text, "src/rackward").is_dir():
        raise argparse.ArgumentTypeError(f"{text} has no src/rackward")
    return Path(text).resolve()


def main():
    parser = argparse.ArgumentParser(prog="make everyday ARGS=", description=__doc__)
    parser.add_argument("scheduler", choices=SCHEDULERS)
    parser.add_argument("--seeds", type=seeds, default=SEEDS, help="such as 7, or 1-10,15 (default: 1-10)")
    parser.add_argument("--acts", type=int, default=ACTS, help="at least this many in a seed (default: 30)")
    parser.add_argument("--together", type=int, default=1, help="seeds to play side by side")
    parser.add_argument("--checkout", type=checkout, help="run the Rackward of this other checkout")
    parser.add_argument("--keep", action="store_true", help="keep a seed's folder even if it passes")
    parser.add_argument("--list", action="store_true", help="only print the acts")
    options = parser.parse_args()
    if options.list:
        for seed in options.seeds:
            print(f"seed {seed}", *draw(options.scheduler, seed, options.acts), sep="\n  ")
        return 0
    nats = find_server()

    missed = []

    def passes(seed):
        try:
            result = play_seed(options.scheduler, seed, options.acts, nats, options.checkout, options.keep)
        except Exception:
            print(f"seed {seed} could not be played:\n{traceback.format_exc()}", flush=True)
            return False
        print(result.report() + f"\n  kept in {result.folder}" * options.keep, flush=True)
        missed.append(result.enforced.missed)
        return not result.findings

    with ThreadPoolExecutor(options.together) as threads:
        passed = list(threads.map(passes, options.seeds))
    print(f"{sum(passed)} of {len(passed)} seeds passed")
    if never := missed and frozenset.intersection(*missed):
        print(f"These ran in no seed: {', '.join(sorted(never))}")
    whole = options.acts >= ACTS and {*seeds(SEEDS)} <= {*options.seeds}  # those must run every kind
    return 0 if all(passed) and not (whole and never) else 1


if __name__ == "__main__":
    sys.exit(main())
