"""A stand-in kubelet that runs the command of each pod's first container, and serves its log and exec."""

import re
import shutil
import signal
import time
from pathlib import Path

from support.kube_api import Api, Object, path, path_of
from support.kube_containers import Container
from support.kube_objects import GPU, index_of, timestamp
from support.kubelet import POD_IP, Kubelet
from support.kubelet_server import KubeletServer

NO_SUCH_IMAGE = "missing"
_NODE_GPUS = 4


def _expanded(text: str, env: dict[str, str]) -> str:
    """As a kubelet reads a command or a variable's value."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else env.get(m[1], m[0]), text)


def _gpus(pod: Object) -> int:
    return int(pod["spec"]["containers"][0].get("resources", {}).get("limits", {}).get(GPU, 0))


class ProcessKubelet(Kubelet):
    def __init__(self, api: Api, port: int, certificate: Path, key: Path) -> None:
        super().__init__(api)
        self.server = KubeletServer(port, certificate, key, self._find)
        self._running: dict[str, tuple[Object, Container]] = {}  # by the pod's uid
        self.hung: set[str] = set()  # uids of pods whose process no signal ends, as in a driver's call
        self.rejected: list[str] = []  # pods whose GPUs were still in use

    def start(self) -> None:
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.server.port}},
        }
        for node in self._api.items(path("nodes")):
            self._api.patch(path("nodes", f"{node['metadata']['name']}/status"), {"status": status})
        self.server.start()
        super().start()

    def stop(self) -> None:
        super().stop()
        self.server.stop()
        for _, container in self._running.values():
            container.kill()

    def container(self, pod: Object) -> Container:
        return self._running[pod["metadata"]["uid"]][1]

    def _find(self, namespace: str, name: str, container_name: str) -> tuple[Container, str]:
        for pod, container in list(self._running.values()):
            meta, first = pod["metadata"], pod["spec"]["containers"][0]
            if (meta["namespace"], meta["name"], first["name"]) == (namespace, name, container_name):
                return container, first["image"]
        raise KeyError(name)

    def _gone(self, pod: Object) -> None:
        uid = pod["metadata"]["uid"]
        if uid not in self.hung and (found := self._running.pop(uid, None)):
            found[1].kill()

    def _run(self, pod: Object) -> None:
        first = pod["spec"]["containers"][0]
        env: dict[str, str] = {}
        for one in first.get("env", ()):
            if "value" in one:
                env[one["name"]] = _expanded(one["value"], env)
            elif one.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath") == "status.podIP":
                env[one["name"]] = POD_IP
        command = [_expanded(word, env) for word in (*first["command"], *first.get("args", ()))]
        env["JOB_COMPLETION_INDEX"] = str(index_of(pod))
        self._running[pod["metadata"]["uid"]] = (pod, Container(command, env))

    def _cannot_start(self, pod: Object) -> bool:
        """Reports why not, in a kubelet's words."""
        first, node = pod["spec"]["containers"][0], pod["spec"]["nodeName"]
        alive = (other for other, container in list(self._running.values()) if container.exit_code is None)
        if (
            _gpus(pod) + sum(_gpus(other) for other in alive if other["spec"]["nodeName"] == node)
            > _NODE_GPUS
        ):
            self.rejected.append(pod["metadata"]["name"])
            status = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "Allocate failed"}
            self._api.patch(f"{path_of(pod)}/status", {"status": status})
        elif first["image"] == NO_SUCH_IMAGE:
            if "containerStatuses" not in pod["status"]:
                self._report(pod, "Pending", {"waiting": {"reason": "ImagePullBackOff"}})
        elif not shutil.which(first["command"][0]):
            self.end(pod, 128, "StartError")
        else:
            return False
        return True

    def _step(self, pod: Object) -> bool:
        meta, phase = pod["metadata"], pod["status"]["phase"]
        uid, deleted = meta["uid"], "deletionTimestamp" in meta
        if phase == "Pending" and not deleted and uid not in self._running:
            if self._cannot_start(pod):
                return True
            self._run(pod)
        if phase not in ("Pending", "Running") or not (found := self._running.get(uid)):
            return super()._step(pod)
        container = found[1]
        if deleted:
            if uid in self.hung:
                return False
            if uid not in self._kill_at:
                container.signal(signal.SIGTERM)
            due = time.monotonic() + meta["deletionGracePeriodSeconds"]
            due = self._kill_at[uid] = min(due, self._kill_at.get(uid, due))
            if time.monotonic() >= due:
                container.kill()
        elif phase == "Pending":
            self._report(pod, "Running", {"running": {"startedAt": timestamp()}}, guarded=True)
            return True
        if (code := container.exit_code) is None:
            return False
        if code and not deleted and pod["spec"]["restartPolicy"] != "Never":
            self._run(pod)
            self.crash(pod)
        else:
            self.end(pod, code)
        return True
