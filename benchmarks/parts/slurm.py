"""From a fault to running again on real Slurm: with Rackward, and with Slurm's own requeue."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.lab import Lab, LabError, call, started, unpacked, wait_for
from benchmarks.scenarios import Options
from benchmarks.table import Row

RACKWARD = Path(sys.executable).with_name("rackward")
NODES = 32
TARGET = 20
PATIENCE = 300.0
STAGGER = 8.0  # between the labs' faults, so that no restart competes with another for this machine

# One step over all nodes, as a training job has. Each rank signs the file of its run.
JOB = """#!/bin/bash
srun bash -c 'hostname >>"run-${SLURM_RESTART_COUNT:-0}"; exec sleep 86400'
"""
# It ends before Slurm's requeue delay does, so the nodes that it takes cost Slurm no time.
RIVAL = "sleep 30"


@dataclass(frozen=True)
class Case:
    rackward: bool
    crash: bool


@dataclass(frozen=True)
class Outcome:
    seconds: float
    survivors: int  # nodes of the first run that are in the second
    same_rack: bool  # whether every new node is of the failed node's rack


# The longest first.
CASES = (Case(False, True), Case(False, False), Case(True, True), Case(True, False))


def measure(options: Options) -> Iterator[Row]:
    target = f"at least {TARGET} times faster than Slurm's requeue"
    if options.length < 1:
        yield Row("real Slurm", target, "not measured in a shortened run", None)
        return
    try:
        source = unpacked()
    except LabError as error:
        yield Row("real Slurm", target, f"not measured: {error}", None)
        return
    name = f"Slurm {(source / 'version').read_text().split()[1]}"
    try:
        outcomes = _run(source)
    except LabError as error:
        yield Row(name, target, f"failed: {error}", False)
        return
    yield compare(f"{name}, GPU fault", target, outcomes[Case(True, False)], outcomes[Case(False, False)])
    yield compare(f"{name}, crashed node", "", outcomes[Case(True, True)], outcomes[Case(False, True)])


def compare(scenario: str, target: str, ours: Outcome, own: Outcome) -> Row:
    """A quick restart meets the target only if it is a swap."""
    times, swapped = own.seconds / ours.seconds, ours.survivors == NODES - 1 and ours.same_rack
    where = "a spare of the same rack" if swapped else "NO SWAP"
    measured = (
        f"{ours.seconds:.1f} s against {own.seconds:.1f} s, {times:.1f} times; "
        f"{ours.survivors} survivors and {where}"
    )
    return Row(scenario, target, measured, (swapped and times >= TARGET) if target else None)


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
    """Two racks, with the job running on 16 nodes of each and a 12-node job waiting."""
    with started(source, racks=2) as lab, ExitStack() as stack:
        if case.rackward:
            stack.enter_context(_rackward(lab))
        (lab.work / "job.sh").write_text(JOB)
        submit = ("sbatch", "--parsable", "--exclusive", f"--chdir={lab.work}")
        comment = "--comment=rackward:slice=16,restart-safe"
        lab.run(*submit, f"-N{NODES}", "--segment=16", comment, str(lab.work / "job.sh"))
        wait_for(lambda: len(_ranks(lab, 0)) == NODES, "the job's first run", PATIENCE)
        lab.run(*submit, "-N12", f"--wrap={RIVAL}")
        if case.rackward:
            wait_for(lambda: _protected(lab), "Rackward's spares", PATIENCE)
        yield lab


@contextmanager
def _rackward(lab: Lab) -> Iterator[None]:
    config, output = lab.folder / "rackward.toml", lab.folder / "rackward.log"
    config.write_text('mode = "enforce"\n[backend]\nkind = "slurm"\n')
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
    return len(status["jobs"]) == 2 and all(rack["fenced"] == 2 for rack in status["racks"].values())


def _ranks(lab: Lab, run: int) -> set[str]:
    signed = lab.work / f"run-{run}"
    return set(signed.read_text().split()) if signed.exists() else set()


def _fault(lab: Lab, case: Case) -> Outcome:
    before = _ranks(lab, 0)
    node = sorted(before)[4]  # not the batch host
    if case.crash:
        lab.tool("crash", node)
    start = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        # `node fail` returns only once the repair is decided, so the clock is read beside it.
        if case.rackward:
            verdict = pool.submit(_ask, lab, "node", "fail", node)
        else:
            down = ("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=fault")
            verdict = pool.submit(lab.run, *down)
        wait_for(lambda: len(_ranks(lab, 1)) == NODES, f"the restart in {case}", PATIENCE, pause=0.05)
        seconds = time.monotonic() - start
        verdict.result()
    after, rack = _ranks(lab, 1), node.partition("n")[0]
    return Outcome(seconds, len(before & after), all(new.startswith(rack) for new in after - before))
