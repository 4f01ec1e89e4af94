"""Repairs under the real Kueue's topology-aware scheduling (TAS): with Rackward, and with Kueue alone.

Kueue alone gets a health agent that takes no time. It taints the node, and detaches the pod from its Job
before it deletes it, as Rackward does, so that the Job's back-off does not count. On both sides the gang
outranks the jobs that fill the fleet, and may preempt them.
"""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from benchmarks.lab import LabError, wait_for
from benchmarks.parts.kubernetes import PATIENCE, TESTS, rack_of, running_rackward, running_uids
from benchmarks.scenarios import Options
from benchmarks.table import Row

RACKS, RACK_SIZE, PODS, SLICE = 3, 18, 32, 16
# How many nodes of one rack have an Xid 79 at once, and whether jobs of one node fill the fleet.
SCENARIOS = {"one fault": (1, False), "two faults at once": (2, False), "one fault, full fleet": (1, True)}
_CALM = 3.0  # Kueue batches what follows from a change for up to two seconds


@dataclass(frozen=True)
class Outcome:
    racks: int  # that the gang first ran on
    seconds: float  # from the fault until all its pods run on healthy nodes
    restarted: int  # of its healthy pods
    others: int  # the jobs that ran beside it
    preempted: int  # of those


def measure(options: Options) -> Iterator[Row]:
    sys.path.append(str(TESTS))  # the lab is the tests' own
    if options.length < 1:
        yield Row("real Kueue", "", "not measured in a shortened run", None)
        return
    labs, controllers = import_module("support.kubernetes"), import_module("support.controllers")
    if reason := labs.obstacle() or ("" if controllers.real_program("kueue") else "kueue is not on PATH"):
        yield Row("real Kueue", "", f"not measured: {reason}", None)
        return
    try:
        with labs.kubernetes_lab(RACKS) as lab, controllers.controllers(lab, "kueue"):
            for name, (faults, full) in SCENARIOS.items():
                lab.reset()
                alone = _trial(lab, faults, full, managed=False)
                lab.reset()
                with running_rackward(lab, f"data-{faults}-{full}"):
                    ours = _trial(lab, faults, full, managed=True)
                yield compare(f"Kueue's TAS, {name}", ours, alone)
    except (LabError, AssertionError, labs.ApiError) as error:
        yield Row("Kueue's TAS", "", f"failed: {str(error).splitlines()[0]}", False)


def compare(scenario: str, ours: Outcome, alone: Outcome) -> Row:
    def told(side: Outcome) -> str:
        others = f", {side.preempted} of {side.others} other jobs preempted" if side.others else ""
        return f"{side.seconds:.1f} s, {side.racks} racks, {side.restarted} healthy pods restarted{others}"

    met = ours.racks <= alone.racks and not (ours.restarted or ours.preempted)
    return Row(scenario, "no other pod stops", f"{told(ours)}; Kueue alone: {told(alone)}", met)


def _trial(lab: Any, faults: int, full: bool, managed: bool) -> Outcome:
    tas = import_module("support.kueue_tas")
    tas.add_tas_queue(lab, preempts=True, training=1000)
    own = tas.own_taint("llm") if managed else ()
    spec = {"backoffLimit": 6}
    lab.create(tas.tas_job("llm", PODS, SLICE, "training", own, managed=managed, spec=spec))
    nodes, spares = lab.running("llm", PODS), managed * PODS // SLICE * (RACK_SIZE - SLICE)
    wait_for(lambda: len(lab.tainted()) == spares, "Rackward's spares", PATIENCE)
    free = RACKS * RACK_SIZE - PODS
    for number in range(free * full):
        lab.create(tas.tas_job(f"small-{number}", 1, managed=False))
    wait_for(lambda: len(running_uids(lab.pods())) == PODS + (free - spares) * full, "a full fleet", PATIENCE)
    time.sleep(_CALM)
    pods, failed = lab.pods("llm"), nodes[5 : 5 + faults]
    healthy, others = (
        running_uids(pods[:5] + pods[5 + faults :]),
        running_uids(lab.pods()) - running_uids(pods),
    )

    start = time.monotonic()
    for node in failed:
        lab.gpu_fault(node)
    for pod in () if managed else pods[5 : 5 + faults]:
        _as_health_agent(lab, pod)
    wait_for(lambda: _runs_without(lab, failed), "the gang to run again", PATIENCE, pause=0.1)
    seconds = time.monotonic() - start

    time.sleep(_CALM)  # an eviction may still follow a replacement, and then counts
    if not _runs_without(lab, failed):
        wait_for(lambda: _runs_without(lab, failed), "the gang to run once more", PATIENCE, pause=0.1)
        seconds = time.monotonic() - start
    now = running_uids(lab.pods())
    return Outcome(len({*map(rack_of, nodes)}), seconds, len(healthy - now), len(others), len(others - now))


def _as_health_agent(lab: Any, pod: Any) -> None:
    taint = {"key": "example.org/faulty", "effect": "NoSchedule"}
    lab.api.patch(f"/api/v1/nodes/{pod['spec']['nodeName']}", {"spec": {"taints": [taint]}})
    path = f"/api/v1/namespaces/default/pods/{pod['metadata']['name']}"
    detached = dict.fromkeys(("batch.kubernetes.io/controller-uid", "controller-uid"))
    lab.api.patch(path, {"metadata": {"labels": detached}})
    lab.api.delete(path, gracePeriodSeconds=1)


def _runs_without(lab: Any, failed: list[str]) -> bool:
    # From the API server's cache, so that asking often does not slow what is measured.
    query = {"labelSelector": "batch.kubernetes.io/job-name=llm", "resourceVersion": "0"}
    pods = lab.api.items("/api/v1/namespaces/default/pods", **query)
    return len(running_uids([pod for pod in pods if pod["spec"].get("nodeName") not in failed])) == PODS
