"""The simulated goodput of a job that fills 128 racks and can shrink, and what each assumption is worth."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from random import Random
from statistics import fmean
from typing import Literal, NamedTuple

from benchmarks.draws import DAY
from benchmarks.parts.goodput import FAULTS_PER_NODE_DAY, HANG_SHARE, REPAIR
from benchmarks.parts.risk import DAYS as TRACE_DAYS
from benchmarks.parts.risk import SERVERS, TRACE, read_trace
from benchmarks.scenarios import Options
from benchmarks.table import Row
from rackward.adapters.emulated.physics import Physics, Showing
from rackward.events.jobs import JobSpec
from rackward.events.settings import Policy, Settings
from rackward.files.faults import Fault
from rackward.files.jobs import Submission
from rackward.files.topology import emulated_topology
from rackward.sim.runs import in_processes
from rackward.sim.simulation import Scenario, simulate
from rackward.state.fold.plans import HOUR

NODES, SLICE, DAYS, DRAWS = 2048, 16, 30, 5
TARGET = 0.97


@dataclass(frozen=True)
class Case:
    policy: str = "rackward"
    racks: int = 128
    least: int | None = 1792
    keeps_state: bool = True
    swap_time: float = 60.0
    restart_time: float = 300.0
    checkpoint_interval: float = HOUR
    hang_share: float = HANG_SHARE
    evidence: Showing = "hard"
    rate: float = 1.0  # times the trace's
    repair: float = 1.0  # times the trace's
    # drawn: at the trace's rate, each as long as one of its faults. mean: all as long as their mean.
    # replayed: each node has a month of one of its servers, so bursts and repeated faults are kept.
    faults: Literal["drawn", "mean", "replayed"] = "drawn"
    starts_healthy: bool = False  # else the nodes of earlier faults are still in repair


BASE = Case()
CASES = {
    "rackward": BASE,
    "rackward, no least size": replace(BASE, least=None),
    "block": replace(BASE, policy="block"),
    "block, no least size": replace(BASE, policy="block", least=None),
    "the job does not keep its state": replace(BASE, keeps_state=False),
    "swap_time 10 s": replace(BASE, swap_time=10),
    "swap_time 5 min": replace(BASE, swap_time=300),
    "no hangs": replace(BASE, hang_share=0),
    "three tenths hangs": replace(BASE, hang_share=0.3),
    "soft evidence of a hang's culprit": replace(BASE, evidence="soft"),
    "no evidence of a hang's culprit": replace(BASE, evidence="none"),
    "twice the faults": replace(BASE, rate=2),
    "repairs twice as long": replace(BASE, repair=2),
    "every repair takes the mean": replace(BASE, faults="mean"),
    "the trace replayed": replace(BASE, faults="replayed"),
    "every node healthy at the start": replace(BASE, starts_healthy=True),
    "least size 2,016": replace(BASE, least=2016),
    "130 racks": replace(BASE, racks=130),
    "restart_time 20 min": replace(BASE, restart_time=1200),
    "checkpoints every 10 min": replace(BASE, checkpoint_interval=600),
    "block, checkpoints every 10 min": replace(BASE, policy="block", checkpoint_interval=600),
}


class Draw(NamedTuple):
    goodput: float  # of the whole time, so that a late first start counts too
    faults: int
    shrinks: int


def faults_of(case: Case, trace: Sequence[Fault], seed: int, until: float) -> list[Fault]:
    """A node has the same faults in each case that leaves their rate and lengths alone."""
    nodes = sorted(emulated_topology(case.racks).nodes)
    if case.faults == "replayed":
        faults = _replayed(nodes, trace, seed, until)
    else:
        real = [fault.end - fault.start for fault in trace if fault.end] if case.faults == "drawn" else []
        lengths = [length * case.repair for length in real or [REPAIR]]
        faults = _drawn(nodes, FAULTS_PER_NODE_DAY * case.rate / DAY, lengths, seed, until)
    found = []
    for fault in faults:
        if fault.start >= 0 and Random(f"{seed}/{fault.node}/{fault.start}").random() < case.hang_share:
            found.append(Fault(fault.node, fault.start, None, "hang"))
        elif fault.start >= 0 or ((fault.end is None or fault.end > 0) and not case.starts_healthy):
            found.append(replace(fault, start=max(fault.start, 0.0)))
    return found


def _drawn(
    nodes: Sequence[str], rate: float, lengths: Sequence[float], seed: int, until: float
) -> Iterator[Fault]:
    uptime = 1 / rate - fmean(lengths)  # the rate is of all of a node's time, in repair or not
    for node in nodes:
        draw, back = Random(f"carry-on/{seed}/{node}"), -TRACE_DAYS * DAY * 1.0
        while (start := round(back + draw.expovariate(1 / uptime))) < until:
            yield Fault(node, start, back := start + lengths[int(draw.random() * len(lengths))])


def _replayed(nodes: Sequence[str], trace: Sequence[Fault], seed: int, until: float) -> Iterator[Fault]:
    """Each 400 nodes, taken at random, are the trace's servers from a day of their own."""
    draw = Random(f"carry-on/{seed}")
    nodes, servers = draw.sample(nodes, len(nodes)), sorted({fault.node for fault in trace})
    for first in range(0, len(nodes), SERVERS):
        own = [*nodes[first : first + SERVERS], *[""] * SERVERS][:SERVERS]
        node_of = dict(zip(servers, draw.sample(own, len(servers)), strict=True))
        zero = round(draw.uniform(0, TRACE_DAYS * DAY - until))
        for fault in trace:
            if node_of[fault.node] and fault.start - zero < until:
                yield Fault(node_of[fault.node], fault.start - zero, fault.end and fault.end - zero)


def play(case: Case, trace: Sequence[Fault], seed: int, until: float) -> Draw:
    figures = {
        "duration": 2 * until,
        "keeps_state": float(case.keeps_state),
        "checkpoint_interval": case.checkpoint_interval,
    }
    job = JobSpec(
        name="llm", nodes=NODES, min_nodes=case.least, slice=SLICE, restart_safe=True, emulated=figures
    )
    faults = faults_of(case, trace, seed, until)
    scenario = Scenario(
        emulated_topology(case.racks),
        [Submission(0, job)],
        faults,
        Settings(policy=Policy(restart_time=case.restart_time)),
        Physics(swap_time=case.swap_time, hang_evidence=case.evidence),
        until,
    )
    summary = simulate(scenario, case.policy).summary
    kept = summary.node_hours_by_cause["productive"] * HOUR / (NODES * until)
    return Draw(kept, sum(fault.start > 0 for fault in faults), summary.shrinks)


def measure(options: Options) -> Iterator[Row]:
    target = f"goodput of {TARGET:.0%} or more"
    if not (path := options.data / TRACE).is_file():
        yield Row("2,048 nodes of 128 racks", target, f"not measured, since --data has no {TRACE}", None)
        return
    trace, seeds = read_trace(path), range(1, ceil(DRAWS * options.length) + options.draws + 1)
    until = DAYS * DAY * options.length
    runs = [partial(play, case, trace, seed, until) for case in CASES.values() for seed in seeds]
    results = iter(in_processes(runs, os.cpu_count() or 1))
    for label, case in CASES.items():
        shares, faults, shrinks = zip(*(next(results) for _ in seeds), strict=True)
        measured = (
            f"{fmean(shares):.1%} ({min(shares):.1%} to {max(shares):.1%} in {len(shares)} draws), "
            f"{fmean(faults):.0f} faults, {fmean(shrinks):.0f} shrinks"
        )
        judged = (target, fmean(shares) >= TARGET) if case == BASE else ("goodput", None)
        yield Row(f"{NODES:,} nodes of {case.racks} racks, {label}", judged[0], measured, judged[1])
