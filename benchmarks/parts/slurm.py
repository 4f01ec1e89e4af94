"""From a fault to running again on real Slurm 26.05: with Rackward, and with each of Slurm's own requeues.

Each case has its own cluster, tuned to schedule at once. The waiting jobs are too large for the four idle
nodes, which is Slurm's best case, and run for 30 s; longer ones would add their length to the default
requeue. Detecting the fault, starting NCCL and loading a checkpoint are left out.

`measure_tested_spare` times Rackward's same swap onto an idle spare, and onto one that runs the site's test.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal

from benchmarks.lab import Lab, LabError, call, started, unpacked, wait_for
from benchmarks.scenarios import Options
from benchmarks.table import Row

RACKWARD = Path(sys.executable).with_name("rackward")
SUITE = "forky"  # Debian's suite with Slurm 26.05
NODES, SLICE = 32, 16
TARGET = 20
PATIENCE = 400.0
STAGGER = 12.0  # between the labs' faults, so that no restart competes with another for this machine

# Every lab has it. Slurm schedules as soon as it can, and lets a job ask for an expedited requeue.
CONF = """SlurmctldParameters=enable_expedited_requeue
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1"""
# One step over all nodes, as a training job has. Each rank signs the file of its run.
JOB = """#!/bin/bash
srun bash -c 'hostname >>"run-${SLURM_RESTART_COUNT:-0}"; exec sleep 86400'
"""
# They are too large for the four idle nodes, so Slurm has a node at hand for the repair. They end before
# its default delay does, so the nodes that they take cost it no time either.
RIVALS, RIVAL_SECONDS = (12, 8), 30
RIVAL = f"scontrol show hostnames >>taken; sleep {RIVAL_SECONDS}"

ROUNDS, TESTED_TARGET = 5, 2
# It ignores SIGTERM, so Slurm alone would take KillWait, 30 s, to end it.
SITE_TEST = "trap '' TERM; hostname >>{work}/tested; while :; do sleep 60; done"

Way = Literal["rackward", "expedited", "default"]
WAYS: dict[Way, str] = {
    "rackward": "Rackward",
    "expedited": "Slurm's expedited requeue",
    "default": "Slurm's default requeue",
}


@dataclass(frozen=True)
class Case:
    way: Way
    crash: bool
    spares: Literal["", "idle", "tested"] = ""  # either of the two is with `[validation]`


@dataclass(frozen=True)
class Outcome:
    seconds: float
    survivors: int  # nodes of the first run that are in the second
    whole_slices: bool  # whether each slice is in one rack
    taken: int  # nodes of the first run on which a waiting job started before the second
    onto_tested: bool = False  # whether the node that it gained was running the site's test


# The longest first.
CASES = tuple(Case(way, crash) for crash in (True, False) for way in reversed(WAYS))


def measure(options: Options) -> Iterator[Row]:
    return _on_slurm(options, _against_requeues)


def measure_tested_spare(options: Options) -> Iterator[Row]:
    return _on_slurm(options, _onto_tested_spare)


def _on_slurm(options: Options, rows: Callable[[Path, str], Iterator[Row]]) -> Iterator[Row]:
    if options.length < 1:
        yield Row("real Slurm", "", "not measured in a shortened run", None)
        return
    try:
        source = unpacked(SUITE)
    except LabError as error:
        yield Row("real Slurm", "", f"not measured: {error}", None)
        return
    name = f"Slurm {(source / 'version').read_text().split()[1]}"
    try:
        yield from rows(source, name)
    except LabError as error:
        yield Row(name, "", f"failed: {error}", False)


def _onto_tested_spare(source: Path, name: str) -> Iterator[Row]:
    """The cases take turns, each on a new cluster, so that the machine's load weighs on both alike."""
    idle, tested, load = list[Outcome](), list[Outcome](), os.getloadavg()[0]
    turns = ((Case("rackward", False, "idle"), idle), (Case("rackward", False, "tested"), tested))
    for case, outcomes in turns * ROUNDS:
        with _busy_lab(source, case) as lab:
            outcomes.append(_fault(lab, case))
    setting = f"{ROUNDS} runs each, on {os.cpu_count()} cores with a load of {load:.1f} before them"
    yield Row(f"{name}, each case", "", f"2 racks of 18 and a job of {NODES} nodes; {setting}", None)
    yield from compare_spares(name, idle, tested)


def compare_spares(scenario: str, idle: Sequence[Outcome], tested: Sequence[Outcome]) -> Iterator[Row]:
    """A quick restart meets the target only if it is a swap, and onto a node under test."""
    medians = []
    for spare, outcomes in (("an idle spare", idle), ("a spare under test", tested)):
        times = sorted(outcome.seconds for outcome in outcomes)
        medians.append(median(times))
        spread = f"median {medians[-1]:.1f} s, from {times[0]:.1f} to {times[-1]:.1f}"
        yield Row(f"{scenario}, swap onto {spare}", "", spread, None)
    swaps = all(outcome.survivors == NODES - 1 and outcome.whole_slices for outcome in (*idle, *tested))
    met = (
        swaps and all(outcome.onto_tested for outcome in tested) and medians[1] <= TESTED_TARGET * medians[0]
    )
    target = f"a swap, in at most {TESTED_TARGET} times the time"
    yield Row(f"{scenario}, tested against idle", target, f"{medians[1] / medians[0]:.2f} times", met)


def _against_requeues(source: Path, name: str) -> Iterator[Row]:
    load = os.getloadavg()[0]
    outcomes = _run(source)
    waiting = " and ".join(map(str, RIVALS))
    yield Row(
        f"{name}, each case",
        "",
        f"2 racks of 18, a job of {NODES} nodes, and jobs of {waiting} nodes that wait to run for "
        f"{RIVAL_SECONDS} s; one run, on {os.cpu_count()} cores with a load of {load:.1f} before it",
        None,
    )
    for fault, crash in (("GPU fault", False), ("crashed node", True)):
        yield from compare(f"{name}, {fault}", {way: outcomes[Case(way, crash)] for way in WAYS}, not crash)


def compare(scenario: str, outcomes: Mapping[Way, Outcome], judged: bool) -> Iterator[Row]:
    """The target is against the default requeue. A quick restart meets it only if it is a swap."""
    for way, outcome in outcomes.items():
        kept = (
            f"{outcome.seconds:.1f} s; {outcome.survivors} of {NODES - 1} survivors kept; "
            f"{'each slice in one rack' if outcome.whole_slices else 'A SLICE IS SPLIT'}; "
            f"waiting jobs took {outcome.taken} of its nodes"
        )
        yield Row(f"{scenario}, {WAYS[way]}", "", kept, None)
    ours, default = outcomes["rackward"], outcomes["default"]
    yield Row(f"{scenario}, against the expedited requeue", "", _ratio(ours, outcomes["expedited"]), None)
    met = ours.survivors == NODES - 1 and ours.whole_slices and default.seconds >= TARGET * ours.seconds
    target = f"a swap, at least {TARGET} times as fast" if judged else ""
    yield Row(
        f"{scenario}, against the default requeue", target, _ratio(ours, default), met if judged else None
    )


def _ratio(ours: Outcome, own: Outcome) -> str:
    quick, slow = sorted((ours.seconds, own.seconds))
    winner = "Rackward" if ours.seconds < own.seconds else "Slurm"
    return f"{winner} is {slow - quick:.1f} s sooner, {slow / quick:.2f} times as fast"


def _run(source: Path) -> dict[Case, Outcome]:
    with ExitStack() as stack:
        labs = [stack.enter_context(_busy_lab(source, case)) for case in CASES]
        pool = stack.enter_context(ThreadPoolExecutor(len(CASES)))
        faults = []
        for case, lab in zip(CASES, labs, strict=True):
            time.sleep(STAGGER)
            faults.append(pool.submit(_fault, lab, case))
        return {case: fault.result() for case, fault in zip(CASES, faults, strict=True)}


@contextmanager
def _busy_lab(source: Path, case: Case) -> Iterator[Lab]:
    """Two racks, with the job running on 16 nodes of each and its rivals waiting."""
    with started(source, racks=2, conf=CONF) as lab, ExitStack() as stack:
        if case.way == "rackward":
            stack.enter_context(_rackward(lab, case))
        (lab.work / "job.sh").write_text(JOB)
        submit = ("sbatch", "--parsable", "--exclusive", f"--chdir={lab.work}")
        requeue = "--requeue=expedite" if case.way == "expedited" else "--requeue"
        comment = f"--comment=rackward:slice={SLICE},restart-safe"
        lab.run(*submit, f"-N{NODES}", f"--segment={SLICE}", requeue, comment, str(lab.work / "job.sh"))
        wait_for(lambda: len(_signed(lab, "run-0")) == NODES, "the job's first run", PATIENCE)
        for size in RIVALS:
            lab.run(*submit, f"-N{size}", f"--wrap={RIVAL}")
        if case.way == "rackward":
            wait_for(lambda: _protected(lab), "Rackward's spares", PATIENCE)
        if case.spares == "tested":
            spares = set(lab.run("sinfo", "-h", "-N", "--format=%N").split()) - _signed(lab, "run-0")
            _ask(lab, "node", "test", "--no-wait", *sorted(spares))
            wait_for(lambda: _signed(lab, "tested") == spares, "the tests of the spares", PATIENCE)
        yield lab


@contextmanager
def _rackward(lab: Lab, case: Case) -> Iterator[None]:
    config, output = lab.folder / "rackward.toml", lab.folder / "rackward.log"
    test = json.dumps(["bash", "-c", SITE_TEST.format(work=lab.work)])
    validation = f"[validation]\ncommand = {test}\nmax_at_once = 4\nspares_every = 0\n" if case.spares else ""
    config.write_text(f'mode = "enforce"\n[backend]\nkind = "slurm"\n{validation}')
    command = [str(RACKWARD), "up", "--config", str(config), "--data-dir", str(lab.folder / "data")]
    with output.open("w") as log, subprocess.Popen(command, env=lab.env, stdout=log, stderr=log) as process:
        try:
            url = lab.folder / "data" / "nats-url"
            wait_for(lambda: url.exists() or process.poll() is not None, "Rackward's start", PATIENCE)
            if process.poll() is not None:
                raise LabError(output.read_text().strip())
            yield
        finally:
            process.terminate()


def _ask(lab: Lab, *arguments: str) -> str:
    return call(RACKWARD, *arguments, "--data-dir", lab.folder / "data")


def _protected(lab: Lab) -> bool:
    status = json.loads(_ask(lab, "status", "--json"))
    fenced = all(rack["fenced"] == 2 for rack in status["racks"].values())
    return fenced and len(status["jobs"]) == 1 + len(RIVALS)


def _signed(lab: Lab, name: str) -> set[str]:
    return set((lab.work / name).read_text().split()) if (lab.work / name).exists() else set()


def _fault(lab: Lab, case: Case) -> Outcome:
    before = _signed(lab, "run-0")
    node = sorted(before)[4]  # not the batch host
    if case.crash:
        lab.tool("crash", node)
    start = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        # `node fail` returns only once the repair is decided, so the clock is read beside it.
        if case.way == "rackward":
            verdict = pool.submit(_ask, lab, "node", "fail", node)
        else:  # a node that is set down starts an expedited requeue with no need of a failing epilog
            down = ("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=fault")
            verdict = pool.submit(lab.run, *down)
        wait_for(lambda: len(_signed(lab, "run-1")) == NODES, f"the restart in {case}", PATIENCE, pause=0.05)
        seconds, taken = time.monotonic() - start, _signed(lab, "taken")
        verdict.result()
    after = _signed(lab, "run-1")
    in_rack = Counter(name.partition("n")[0] for name in after)
    whole = all(count % SLICE == 0 for count in in_rack.values())
    onto_tested = bool((after - before) & _signed(lab, "tested"))
    return Outcome(seconds, len(before & after), whole, len(before & taken), onto_tested)
