"""How often a real fleet's faults interrupt 16-node jobs of a day, with and without `prefer_reliable`."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, Literal, NamedTuple

import msgspec

from benchmarks.draws import DAY, submission
from benchmarks.figures import occupancy
from benchmarks.scenarios import Options
from benchmarks.table import Row
from rackward.events.settings import Policy, Settings
from rackward.files.faults import Fault
from rackward.files.topology import emulated_topology
from rackward.sim.runs import in_processes
from rackward.sim.simulation import Scenario, simulate

TRACE = "faults/infinitehbd_fault_trace.json"
SERVERS, DAYS = 400, 348  # of the trace, which names only the servers that failed
RACKS, DEALS = 22, 6
_TARGET = "12% fewer interruptions, with occupancy within half a point"


class _Event(msgspec.Struct):
    node_id: str
    event_time: float  # in days
    event_type: Literal["fault_start", "fault_end"]


class Half(NamedTuple):
    interruptions: int
    occupancy: float


def read_trace(path: Path) -> list[Fault]:
    """By server. A fault of one that is down already only keeps it down."""
    faults, open_faults, since = [], Counter[str](), dict[str, float]()
    for event in msgspec.json.decode(path.read_bytes(), type=list[_Event]):
        server, at = event.node_id, float(round(event.event_time * DAY))
        open_faults[server] += 1 if event.event_type == "fault_start" else -1
        start = since.setdefault(server, at)
        if not open_faults[server]:
            faults.append(Fault(server, since.pop(server), max(at, start + 1)))
    return faults + [Fault(server, start, None) for server, start in since.items()]


def scenario(trace: Sequence[Fault], deal: int, days: float, **policy: Any) -> Scenario:
    """The servers are dealt to the nodes at random, and a job always waits for each rack."""
    fleet = emulated_topology(RACKS)
    servers = sorted({fault.node for fault in trace})
    servers += [""] * (SERVERS - len(servers))
    Random(f"risk/{deal}").shuffle(servers)
    node_of = dict(zip(servers, sorted(fleet.nodes), strict=False))
    faults = [Fault(node_of[each.node], each.start, each.end) for each in trace if each.node in node_of]
    jobs = [submission(f"j{number}", 0, 16, 16, DAY) for number in range(RACKS * ceil(days + 1))]
    # Among jobs that are all alike no defrag or hold helps, and looking for one takes most of the time.
    settings = Settings(policy=Policy(defrag=False, hold_after=days * DAY, **policy))
    return Scenario(fleet, jobs, faults, settings, until=days * DAY)


def halves(case: Scenario) -> list[Half]:
    """An interruption is a fault of a node that a job has. The second half has the first as its history."""
    stays, end = simulate(case, allocations=True).allocations, case.until or 0.0
    faults = {(fault.node, fault.start) for fault in case.faults}
    hits = {(stay.job, stay.end) for stay in stays if (stay.node, stay.end) in faults}
    return [
        Half(sum(start <= at < stop for _, at in hits), occupancy(case, stays, start, stop))
        for start, stop in ((0.0, end / 2), (end / 2, end))
    ]


def measure(options: Options) -> Iterator[Row]:
    if not (path := options.data / TRACE).is_file():
        yield Row("22 racks, real faults", _TARGET, f"not measured, since --data has no {TRACE}", None)
        return
    trace, deals = read_trace(path), range(1, ceil(DEALS * options.length) + options.draws + 1)
    runs = [
        partial(halves, scenario(trace, deal, DAYS * options.length, prefer_reliable=prefers))
        for deal in deals
        for prefers in (True, False)
    ]
    results = in_processes(runs, os.cpu_count() or 1)
    for half, name in enumerate(("first half (tuned on)", "second half")):
        measured, met = compare([run[half] for run in results[::2]], [run[half] for run in results[1::2]])
        yield Row(f"22 racks, real faults, {name}", _TARGET, measured, met if half else None)


def compare(own: Sequence[Half], plain: Sequence[Half]) -> tuple[str, bool]:
    """The figures of all deals together, and whether they meet the target."""
    hits, plain_hits = (fmean(run.interruptions for run in runs) for runs in (own, plain))
    used, plain_used = (fmean(run.occupancy for run in runs) for runs in (own, plain))
    gain = _fewer(hits, plain_hits)
    gains = [_fewer(ours.interruptions, other.interruptions) for ours, other in zip(own, plain, strict=True)]
    measured = (
        f"{gain:.1%} fewer ({min(gains):.1%} to {max(gains):.1%} in {len(gains)} deals): "
        f"{hits:.1f} against {plain_hits:.1f}; occupancy {used:.2%} against {plain_used:.2%}"
    )
    return measured, gain >= 0.12 and used >= plain_used - 0.005


def _fewer(own: float, other: float) -> float:
    return 1 - own / other if other else 0.0
