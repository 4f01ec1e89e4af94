"""Placing and repairing an Indexed Job on a real control plane: with Rackward, and with Kubernetes alone."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.lab import LabError, call, wait_for
from benchmarks.scenarios import Options
from benchmarks.table import Row

RACKWARD = Path(sys.executable).with_name("rackward")
TESTS = Path(__file__).resolve().parents[2] / "tests" / "harness"
RACKS, PODS, SLICE = 128, 128, 16
INDEX = 37  # the one that loses its node
PATIENCE = 300.0
# The lab's method for each. Each gets a new Job, since a Job's back-off doubles with every failure.
FAULTS = {"GPU fault": "gpu_fault", "dead node": "kill_node"}


@dataclass(frozen=True)
class Outcome:
    racks: int  # that the Job first ran on
    seconds: float  # from the fault until the index runs again
    survivors: int  # pods that ran on
    same_rack: bool  # whether the new node is of the failed node's rack


def measure(options: Options) -> Iterator[Row]:
    if options.length < 1:
        yield Row("real Kubernetes", "", "not measured in a shortened run", None)
        return
    sys.path.append(str(TESTS))  # the lab is the tests' own
    labs = import_module("support.kubernetes")
    if reason := labs.obstacle():
        yield Row("real Kubernetes", "", f"not measured: {reason}", None)
        return
    name = f"Kubernetes {labs.VERSION}"
    try:
        with labs.kubernetes_lab(RACKS) as lab:
            own = [_trial(lab, fault, managed=False) for fault in FAULTS.values()]
            lab.reset()
            with running_rackward(lab):
                ours = [_trial(lab, fault, managed=True) for fault in FAULTS.values()]
    except (LabError, AssertionError, labs.ApiError) as error:
        yield Row(name, "", f"failed: {str(error).splitlines()[0]}", False)
        return
    yield compare_racks(f"{name}, {PODS} pods on {RACKS} racks", ours, own)
    for fault, with_rackward, without in zip(FAULTS, ours, own, strict=True):
        yield compare_repairs(f"{name}, {fault}", with_rackward, without)


def compare_racks(scenario: str, ours: list[Outcome], own: list[Outcome]) -> Row:
    used, spread = (" and ".join(str(outcome.racks) for outcome in side) for side in (ours, own))
    met = all(outcome.racks == PODS // SLICE for outcome in ours)
    return Row(scenario, f"{PODS // SLICE} racks", f"{used} racks against kube-scheduler's {spread}", met)


def compare_repairs(scenario: str, ours: Outcome, own: Outcome) -> Row:
    measured = (
        f"{ours.seconds:.1f} s against an eviction's {own.seconds:.1f} s, "
        f"{own.seconds / ours.seconds:.1f} times; {ours.survivors} survivors and "
        f"{'a spare of the same rack' if ours.same_rack else 'ANOTHER RACK'}"
    )
    met = ours.survivors == PODS - 1 and ours.same_rack and ours.seconds < own.seconds
    return Row(scenario, "a swap, sooner than an eviction", measured, met)


@contextmanager
def running_rackward(lab: Any, folder: str = "data") -> Iterator[int]:
    """Gives the id of its process."""
    config, output, data = (lab.folder / name for name in ("rackward.toml", "rackward.log", folder))
    kubeconfig = json.dumps(str(lab.chart_kubeconfig(mode="enforce")))
    config.write_text(f'mode = "enforce"\n[backend]\nkind = "kubernetes"\nkubeconfig = {kubeconfig}\n')
    command = [str(RACKWARD), "up", "--config", str(config), "--data-dir", str(data)]
    with output.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            url = data / "nats-url"
            wait_for(lambda: url.exists() or process.poll() is not None, "Rackward's start", PATIENCE)
            if process.poll() is not None:
                raise LabError(output.read_text().strip())
            yield process.pid
        finally:
            process.terminate()


def _trial(lab: Any, fault: str, managed: bool) -> Outcome:
    """Both sides get the same Job, with the default `backoffLimit`: at 0 an eviction would fail it."""
    job = fault.replace("_", "-")
    lab.submit(job, PODS, managed=managed, slice=SLICE, restart_safe=True, spec={"backoffLimit": 6})
    wait_for(lambda: len(lab.placement(job)) == PODS, f"the pods of {job}", PATIENCE)
    before = lab.pods(job)
    racks, node = {rack_of(pod["spec"]["nodeName"]) for pod in before}, before[INDEX]["spec"]["nodeName"]
    if managed:
        wait_for(lambda: _protected(lab, racks), "Rackward's spares", PATIENCE)

    start = time.monotonic()
    getattr(lab, fault)(node)
    if not managed:  # as by a health agent that takes no time
        lab.api.patch(f"/api/v1/nodes/{node}", {"spec": {"unschedulable": True}})
        lab.evict(before[INDEX])
    wait_for(lambda: _replacement(lab, job, node), f"index {INDEX} of {job}", PATIENCE, pause=0.05)
    seconds = time.monotonic() - start

    same_rack = rack_of(_replacement(lab, job, node)) == rack_of(node)
    survivors = running_uids(before) & running_uids(lab.pods(job))
    lab.end_job(job)
    return Outcome(len(racks), seconds, len(survivors - running_uids([before[INDEX]])), same_rack)


def _protected(lab: Any, racks: set[str]) -> bool:
    status = json.loads(call(RACKWARD, "status", "--json", "--data-dir", lab.folder / "data"))
    return all(status["racks"][rack]["fenced"] for rack in racks)


def _replacement(lab: Any, job: str, failed: str) -> str:
    """The other node on which the index runs, if any."""
    labels = f"batch.kubernetes.io/job-name={job},batch.kubernetes.io/job-completion-index={INDEX}"
    fields = f"status.phase=Running,spec.nodeName!={failed}"
    # From the API server's cache, so that asking often does not slow what is measured.
    query = {"labelSelector": labels, "fieldSelector": fields, "resourceVersion": "0"}
    pods = lab.api.items("/api/v1/namespaces/default/pods", **query)
    return str(pods[0]["spec"]["nodeName"]) if pods else ""


def running_uids(pods: list[Any]) -> set[str]:
    alive = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
    return {pod["metadata"]["uid"] for pod in alive if pod["status"]["phase"] == "Running"}


def rack_of(node: str) -> str:
    return node.partition("-")[0]
