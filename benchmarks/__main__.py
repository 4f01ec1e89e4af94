"""Prints each target, the measured figure, and whether it is met. Exits with 1 if one is missed."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.lab import LabError
from benchmarks.parts import (
    agent,
    backlog,
    carry_on,
    churn,
    console,
    crowd,
    defrag,
    goodput,
    growth,
    hangs,
    kubernetes,
    kueue,
    latency,
    launch,
    memory,
    pod_changes,
    rate,
    rebuild,
    resizes,
    risk,
    scale,
    slurm,
    speed,
    standby,
    streams,
    week,
    weeks,
)
from benchmarks.scenarios import DATA, Options
from benchmarks.table import Row, render

PARTS: dict[str, Callable[[Options], Iterable[Row]]] = {
    "backlog": backlog.measure,
    "week": week.measure,
    "weeks": weeks.measure,
    "churn": churn.measure,
    "defrag": defrag.measure,
    "goodput": goodput.measure,
    "carry-on": carry_on.measure,
    "risk": risk.measure,
    "growth": growth.measure,
    "speed": speed.measure,
    "latency": latency.measure,
    "rate": rate.measure,
    "scale": scale.measure,
    "crowd": crowd.measure,
    "rebuild": rebuild.measure,
    "memory": memory.measure,
    "streams": streams.measure,
    "console": console.measure,
    "agent": agent.measure,
    "slurm": slurm.measure,
    "tested-spare": slurm.measure_tested_spare,
    "standby": standby.measure,
    "launch": launch.measure,
    "hangs": hangs.measure,
    "resizes": resizes.measure,
    "kubernetes": kubernetes.measure,
    "kueue": kueue.measure,
    "pod-changes": pod_changes.measure,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parts, options = _parse(arguments)
    rows = []
    for part in parts:
        print(f"Measuring {part}", file=sys.stderr)
        for row in _measure(part, options):
            # A full run is long, and what it has measured should outlive an interrupt.
            print(f"  {row.scenario}: {row.measured}", file=sys.stderr)
            rows.append(row if options.length == 1 else replace(row, met=None))
    print(render(rows))
    print()
    simulated = (
        "backlog",
        "week",
        "weeks",
        "churn",
        "defrag",
        "goodput",
        "carry-on",
        "risk",
        "growth",
        "speed",
    )
    if set(simulated) & set(parts):
        print("The rows that name a scenario are simulated.")
    if {"latency", "rate", "scale", "crowd", "rebuild", "memory", "streams", "console", "agent"} & set(parts):
        print("NATS is real, and syncs each write; the fleets that run on it are emulated.")
    if "console" in parts:
        print("Chromium is real; the twenty pages are HTTP clients that ask as it does, and draw nothing.")
    if {"slurm", "tested-spare", "standby"} & set(parts):
        print("slurmctld and slurmd are real; Slurm's nodes are processes on this machine, with no GPUs.")
    if {"launch", "hangs", "resizes"} & set(parts):
        print("The training is real, with gloo on CPUs; its nodes are processes on this machine.")
    if {"kubernetes", "kueue"} & set(parts):
        print("The Kubernetes control plane is real; its kubelets are stand-ins that start pods at once.")
    if "pod-changes" in parts:
        print("The API server is real; the pods are written into it, with no controllers or kubelets.")
    if options.length < 1:
        print(f"The runs were cut to {options.length:g} of their length, so no target is judged.")
    return int(any(row.met is False for row in rows))


def _measure(part: str, options: Options) -> Iterator[Row]:
    try:
        yield from PARTS[part](options)
    except LabError as error:
        yield Row(part, "can be measured", f"failed: {error}", False)


def _parse(arguments: Sequence[str] | None) -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    add("--draws", type=int, default=0, metavar="N", help="also run N seeded draws of each scenario")
    add("--length", type=float, default=1.0, metavar="SHARE", help="run only this share, such as 0.1")
    add("--data", type=Path, default=DATA, metavar="DIR", help="shared/data; without it all is drawn")
    given = parser.parse_intermixed_args(arguments)
    if unknown := [part for part in given.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    if given.draws < 0:
        parser.error("give --draws 0 or more")
    if not 0.001 <= given.length <= 1:
        parser.error("give a --length from 0.001 to 1")
    return given.parts or list(PARTS), Options(given.data, given.draws, given.length)


if __name__ == "__main__":
    sys.exit(main())
