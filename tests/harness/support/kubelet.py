"""A stand-in for the kubelets of all nodes. It runs nothing, and reports as if it did."""

import threading
import time
from contextlib import suppress

from support.kube_api import STRATEGIC, UNREACHABLE, Api, ApiError, Object, path, path_of
from support.kube_objects import IGNORES_SIGTERM, condition, timestamp

_SIGTERM, _SIGKILL = 143, 137
_RETRY = 0.1
POD_IP = "127.0.0.1"  # of every pod, as they share this machine's network


class Kubelet:
    def __init__(self, api: Api) -> None:
        self._api = api
        self.dead: set[str] = set()  # nodes that nobody serves
        self.stubborn: set[str] = set()  # uids of pods that ignore SIGTERM
        self._pending: dict[str, Object] = {}  # by uid: bound pods that may need a step
        self._kill_at: dict[str, float] = {}
        self._changed, self._stopping = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._watch, self._serve)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            while thread.is_alive():
                self._api.close()
                thread.join(_RETRY)

    def end(self, pod: Object, code: int, reason: str = "") -> None:
        """Reports that the pod's containers have exited."""
        ended = pod["status"].get("containerStatuses", [{}])[0].get("state", {}).get("running", {}) | {
            "exitCode": code,
            "reason": reason or ("Error" if code else "Completed"),
            "finishedAt": timestamp(),
        }
        self._report(pod, "Failed" if code else "Succeeded", {"terminated": ended})

    def crash(self, pod: Object) -> None:
        """Its containers exit with an error, and start again in place if the pod's policy says so."""
        if pod["spec"]["restartPolicy"] == "Never":
            self.end(pod, 1)
        else:
            self._report(pod, "Running", {"running": {"startedAt": timestamp()}}, restarted=True)

    def _watch(self) -> None:
        bound = {"fieldSelector": "spec.nodeName!="}
        while not self._stopping.is_set():
            with suppress(ApiError, *UNREACHABLE):
                listed = self._api.get(path("pods"), **bound)
                with self._lock:
                    self._pending = {pod["metadata"]["uid"]: pod for pod in listed["items"]}
                for event, pod in self._api.watch(
                    path("pods"), listed["metadata"]["resourceVersion"], **bound
                ):
                    with self._lock:
                        self._pending[pod["metadata"]["uid"]] = pod
                        if event == "DELETED":
                            del self._pending[pod["metadata"]["uid"]]
                    if event == "DELETED":
                        self._gone(pod)
                    self._changed.set()
            self._stopping.wait(_RETRY)

    def _gone(self, pod: Object) -> None:
        """The API server no longer has it."""

    def _serve(self) -> None:
        while not self._stopping.is_set():
            self._changed.wait(_RETRY)
            self._changed.clear()
            with self._lock:
                uids = list(self._pending)
            for uid in uids:
                with suppress(ApiError, *UNREACHABLE):  # it stays pending, and is tried again
                    if (pod := self._pending.get(uid)) and self._step(pod):
                        with self._lock:
                            if self._pending.get(uid) is pod:
                                del self._pending[uid]

    def _step(self, pod: Object) -> bool:
        """Whether nothing is left to do until the pod changes."""
        meta, phase = pod["metadata"], pod["status"]["phase"]
        if pod["spec"]["nodeName"] in self.dead:
            return False
        if "deletionTimestamp" not in meta:
            ready = any(
                c["type"] == "Ready" and c["status"] == "True" for c in pod["status"].get("conditions", ())
            )
            if phase == "Pending" or (phase == "Running" and not ready):
                self._report(pod, "Running", {"running": {"startedAt": timestamp()}}, guarded=True)
            return True
        if phase in ("Pending", "Running"):
            stubborn = meta["uid"] in self.stubborn or IGNORES_SIGTERM in meta.get("annotations", {})
            if stubborn and phase == "Running":
                # A second deletion can shorten the grace.
                due = time.monotonic() + meta["deletionGracePeriodSeconds"]
                due = self._kill_at[meta["uid"]] = min(due, self._kill_at.get(meta["uid"], due))
                if time.monotonic() < due:
                    return False
            self.end(pod, _SIGKILL if stubborn else _SIGTERM)
        if meta["deletionGracePeriodSeconds"]:
            self._api.delete(path_of(pod), gracePeriodSeconds=0, preconditions={"uid": meta["uid"]})
        return True

    def _report(
        self, pod: Object, phase: str, state: Object, guarded: bool = False, restarted: bool = False
    ) -> None:
        """`guarded` keeps a stale view from bringing back a pod that has ended."""
        ready = phase == "Running"
        restarts = restarted + pod["status"].get("containerStatuses", [{}])[0].get("restartCount", 0)
        containers = [
            {"name": one["name"], "image": one["image"], "imageID": "", "restartCount": restarts}
            | {"ready": ready, "started": ready, "state": state}
            for one in pod["spec"]["containers"]
        ]
        status = {
            "phase": phase,
            "podIP": POD_IP,
            "startTime": pod["status"].get("startTime") or timestamp(),
            "conditions": [condition(kind, str(ready)) for kind in ("ContainersReady", "Ready")],
            "containerStatuses": containers,
        }
        guard = {key: pod["metadata"][key] for key in (("uid", "resourceVersion") if guarded else ("uid",))}
        self._api.patch(f"{path_of(pod)}/status", {"metadata": guard, "status": status}, STRATEGIC)
