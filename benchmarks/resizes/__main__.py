"""Plays the rounds in its argument, and prints the rows as JSON. See benchmarks/parts/resizes.py."""

import json
import sys
from dataclasses import astuple

from benchmarks.resizes.play import play
from benchmarks.resizes.rows import rows

if __name__ == "__main__":
    print(json.dumps([astuple(row) for row in rows(play(int(sys.argv[1])))]))
