"""Shows the checker all that happens in a cluster, and keeps the time of the day."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from everyday.kubernetes.checker import Checker
from everyday.kubernetes.manifests import KINDS
from everyday.kubernetes.record import Scene, node_of, taints_of
from everyday.sidecar import Sidecar
from support.kube_api import Object
from support.kube_kinds import CUSTOM, is_going, url
from support.kube_mirror import Mirror
from support.kube_objects import HOSTNAME, is_gated
from support.kubernetes import RACKWARD, KubernetesLab

_TICK = 0.25
_RUNNABLE_PER_CORE = 4  # above this load, the day's clock slows down with the machine


class Watch:
    def __init__(self, lab: KubernetesLab, checker: Checker, rackward: Sidecar | None, log: TextIO) -> None:
        self._lab, self._checker, self._rackward, self._log = lab, checker, rackward, log
        absent = {kind for kinds in CUSTOM.values() for kind in kinds} - {*lab.custom}
        self._kinds = {*KINDS.values(), "Node", "Workload", "Event"} - absent
        self._mirror = Mirror(lab.client("kubelet"), {kind: url(kind) for kind in self._kinds}, self._changed)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._logged: dict[str, str] = {}
        self._audited = 0
        self.now = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._mirror:
            self._thread.start()
            try:
                yield
            finally:
                self._stopping.set()
                self._thread.join()

    def scene(self) -> Scene:
        with self._mirror.lock:
            return Scene(self._checker.record, {kind: self._mirror[kind] for kind in self._kinds})

    def until(self, condition: Callable[[], object], patience: float) -> bool:
        """Whether it came true in time."""
        deadline = self.now + patience
        while not condition():
            assert self._thread.is_alive(), "the checker has crashed"
            if self.now >= deadline:
                return False
            time.sleep(_TICK / 2)
        return True

    def pause(self, seconds: float) -> None:
        self.until(lambda: False, seconds)

    def write(self, line: str) -> None:
        print(time.strftime("%T"), f"{self.now:6.1f}", line, file=self._log, flush=True)

    def _serve(self) -> None:
        last = time.monotonic()
        while not self._stopping.wait(_TICK):
            slowness = max(1, os.getloadavg()[0] / (os.cpu_count() or 1) / _RUNNABLE_PER_CORE)
            self.now += min(-last + (last := time.monotonic()), 1) / slowness
            alive = self._rackward and self._checker.record.rackward != "dead"
            status = self._rackward.status() if alive else None
            with self._mirror.lock:
                scene = self.scene()
                for name in self._stopped():
                    self.write(f"  Rackward stops pod {name}")
                    self._checker.pod_stopped(name, scene, self.now)
                self._checker.look(scene, status, self.now)

    def _stopped(self) -> Iterator[str]:
        with (self._lab.folder / "audit.log").open("rb") as file:
            file.seek(self._audited)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._audited += len(whole + newline)
        for request in (json.loads(line) for line in whole.splitlines() if RACKWARD.encode() in line):
            about, real = request.get("objectRef", {}), "dryRun=" not in request["requestURI"]
            stops = request["verb"] == "delete" or about.get("subresource") == "eviction"
            if real and stops and about.get("resource") == "pods" and request["user"]["username"] == RACKWARD:
                yield about["name"]

    def _changed(self, kind: str, event: str, thing: Object) -> None:
        if kind == "Event":
            if event != "DELETED" and "rackward" in thing.get("reportingComponent", "") + str(
                thing["source"]
            ):
                self.write(f"  {thing['involvedObject']['name']} {thing['reason']}: {thing['message']}")
            return
        work = self._checker.record.work.get(thing["metadata"]["name"])
        if event == "DELETED" and work and work.kind == kind != "Pod":
            self._checker.gone.add(work.name)
        if kind == "Pod":
            self._checker.pod_changed(thing, self.now)
            pinned = thing["spec"].get("nodeSelector", {}).get(HOSTNAME)
            words = [thing["status"]["phase"], node_of(thing) or (pinned and f"pinned to {pinned}")]
            words += [is_gated(thing) and "gated", is_going(thing) and "terminating"]
        elif kind == "Node":
            words = sorted(taints_of(thing)) or ["open"]
        else:
            conditions = thing.get("status", {}).get("conditions") or ()
            words = [one["type"] for one in conditions if one["status"] == "True"]
        state = "gone" if event == "DELETED" else " ".join(filter(None, words))
        if self._logged.get(thing["metadata"]["uid"], "") != state:
            self._logged[thing["metadata"]["uid"]] = state
            self.write(f"    {kind} {thing['metadata']['name']}: {state}")
