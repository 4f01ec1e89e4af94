"""Rackward's CPU time for each changed pod, on a large Kubernetes cluster and on a small one.

Each has a real API server and a Rackward of its own, in enforce mode. A managed gang runs on every rack, with
spares beside it, and pods with no GPUs make up the rest. Both clusters get the same changes at the same time,
slowly enough for each to be handled alone. All that the process does counts, periodic work included. NATS,
which is another process, does not.
"""

import json
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks.lab import LabError, call, wait_for
from benchmarks.parts.kubernetes import RACKWARD, TESTS, running_rackward
from benchmarks.scenarios import Options
from benchmarks.table import Row

SIZES = ((7, 547), (128, 10_000))  # racks, and pods in all. Seven are the most that 128 nodes make.
RACK, GANG = 18, 16
PAUSE = 0.2  # between two changes
SECONDS = 320.0  # long enough for the complete report that comes every five minutes
TARGET = 2.0
PATIENCE = 900.0
PODS = "/api/v1/namespaces/default/pods"
# In turn: a pod with no GPUs is created, a rank crashes, that pod is deleted, and the rank runs again.
KINDS = ("an unrelated pod", "a pod of a gang") * 2


@dataclass
class Spent:
    """CPU seconds from each change until the next."""

    seconds: list[float] = field(default_factory=list)
    commits: int = 0

    def mean(self) -> float:
        return statistics.fmean(self.seconds)

    def median(self, kind: str) -> float:
        return statistics.median(self.seconds[KINDS.index(kind) :: 2])


def measure(options: Options) -> Iterator[Row]:
    sys.path.append(str(TESTS))  # the lab is the tests' own
    labs = import_module("support.kubernetes")
    if reason := labs.obstacle() or ("this is a shortened run" if options.length < 1 else ""):
        yield Row("changed pods", "", f"not measured: {reason}", None)
        return
    with ExitStack() as stack:
        try:
            sites = [stack.enter_context(labs.kubernetes_lab(racks, RACK)) for racks, _ in SIZES]
            for lab, (_, pods) in zip(sites, SIZES, strict=True):
                fill(lab, pods)
            yield from compare(*spend(sites, SECONDS))
        except (AssertionError, labs.ApiError) as error:
            raise LabError(str(error).splitlines()[0]) from error


def compare(small: Spent, large: Spent) -> Iterator[Row]:
    (few, _), (many, pods) = SIZES
    scenario = f"{many * RACK:,} nodes and {pods:,} pods against {few * RACK} nodes"
    figures = {"mean of all changes": (large.mean(), small.mean())}
    figures |= {f"median for {kind}": (large.median(kind), small.median(kind)) for kind in KINDS}
    # Each change to a gang alters its terms, so fewer commits mean that changes were taken together.
    alone = all(each.commits >= 0.95 * (len(each.seconds) // 2) for each in (small, large))
    for what, (ours, base) in figures.items():
        measured = f"{ours * 1000:.2f} ms against {base * 1000:.2f} ms of CPU, {ours / base:.2f} times"
        measured += "" if alone else "; SOME CHANGES WERE TAKEN TOGETHER"
        yield Row(f"{scenario}, {what}", f"{TARGET:g} times", measured, alone and ours <= TARGET * base)


def fill(lab: Any, pods: int) -> None:
    """With pods as Rackward and the controllers would leave them, which is quicker than to wait for that."""
    lab.stop_controllers()
    objects, nodes = import_module("support.kube_objects"), [n for rack in lab.racks.values() for n in rack]

    def start_gang(rack: str) -> None:
        job = lab.submit(rack, GANG, slice=GANG, restart_safe=True)["metadata"]
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": rack, "uid": job["uid"], "controller": True}
        for index, node in enumerate(lab.racks[rack][:GANG]):
            notes = {objects.INDEX: str(index), "rackward.dev/job": rack}
            spec = {"nodeName": node, "nodeSelector": {objects.HOSTNAME: node}}
            pod = objects.pod_template(gated=False, annotations=notes, pod_spec=spec)
            pod["metadata"] |= {"name": f"{rack}-{index}", "ownerReferences": [owner]}
            lab.api.post(PODS, pod)
            _set_state(lab, f"{rack}-{index}", crashed=False)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(start_gang, lab.racks))
        others = range(pods - len(lab.racks) * GANG)
        list(pool.map(lambda n: _create_unrelated(lab, f"other-{n}", nodes[n % len(nodes)]), others))


def spend(sites: Sequence[Any], seconds: float) -> list[Spent]:
    with ExitStack() as stack:
        processes = [stack.enter_context(running_rackward(lab)) for lab in sites]
        for lab in sites:
            wait_for(partial(_is_settled, lab), "Rackward to adopt the gangs", PATIENCE, pause=5.0)
        spent, first = [Spent() for _ in sites], [_status(lab)["seq"] for lab in sites]
        used = [_cpu_seconds(process) for process in processes]
        step, end = 0, time.monotonic() + seconds
        while step % len(KINDS) or time.monotonic() < end:
            for lab in sites:
                _change(lab, step)
            time.sleep(PAUSE)
            step += 1
            before, used = used, [_cpu_seconds(process) for process in processes]
            for each, then, now in zip(spent, before, used, strict=True):
                each.seconds.append(now - then)
        for lab, each, seq in zip(sites, spent, first, strict=True):
            each.commits = _status(lab)["seq"] - seq
            if not _is_settled(lab):
                raise LabError("a gang has stopped running")
        return spent


def _change(lab: Any, step: int) -> None:
    turn, phase = divmod(step, len(KINDS))
    rack = list(lab.racks)[turn % len(lab.racks)]
    if phase == 0:
        _create_unrelated(lab, "passing", lab.racks[rack][turn % GANG])
    elif phase == 2:
        lab.api.delete(f"{PODS}/passing", gracePeriodSeconds=0)
    else:
        _set_state(lab, f"{rack}-{turn % GANG}", crashed=phase == 1)


def _create_unrelated(lab: Any, name: str, node: str) -> None:
    container = {"name": "main", "image": "server", "resources": {"requests": {"cpu": "1"}}}
    lab.api.post(PODS, {"metadata": {"name": name}, "spec": {"nodeName": node, "containers": [container]}})


def _set_state(lab: Any, pod: str, crashed: bool) -> None:
    state: dict[str, Any] = {"waiting": {"reason": "CrashLoopBackOff"}} if crashed else {"running": {}}
    container = {"name": "main", "image": "trainer", "imageID": "", "ready": not crashed, "state": state}
    lab.api.patch(f"{PODS}/{pod}/status", {"status": {"phase": "Running", "containerStatuses": [container]}})


def _status(lab: Any) -> Any:
    return json.loads(call(RACKWARD, "status", "--json", "--data-dir", lab.folder / "data"))


def _is_settled(lab: Any) -> bool:
    """Whether each gang runs, with its record written and its spares tainted."""
    status, records = _status(lab), lab.api.items("/api/v1/configmaps", labelSelector="rackward.dev/record")
    running = [job for job in status["jobs"].values() if job["state"] == "running"]
    fenced = [rack for rack in status["racks"].values() if rack["fenced"]]
    return len(running) == len(records) == len(fenced) == len(lab.racks)


def _cpu_seconds(process: int) -> float:
    """Of all its threads, to the nanosecond. This is the number of Linux's CPU clock for a process."""
    return time.clock_gettime(~process << 3 | 2)
