"""The owners and the operator. Each public method is the verb of an act, and says what came of it."""

import math
from contextlib import suppress
from typing import Any

from everyday.kubernetes import manifests
from everyday.kubernetes.checker import DEADLINE, OVER, Checker
from everyday.kubernetes.record import OPERATORS, Trouble, Work, gang_of, node_of, rank_of
from everyday.kubernetes.watch import Watch
from everyday.sidecar import Sidecar
from support.controllers import set_active
from support.kube_api import JSON_PATCH, ApiError, Object, path, path_of
from support.kube_kinds import is_going, labels, url
from support.kube_objects import GATE, is_gated, is_running
from support.kubernetes import KubernetesLab

FAIL_OPEN_AFTER = 12
_SERVICES = ("LeaderWorkerSet", "StatefulSet", "Deployment", "RayCluster")  # which never end by themselves
_TO_START = 3.0  # how long an act waits for the job that it is aimed at


class People:
    def __init__(self, lab: KubernetesLab, watch: Watch, checker: Checker, rackward: Sidecar | None) -> None:
        self._lab, self._watch, self._checker, self._rackward = lab, watch, checker, rackward
        self._record = checker.record
        self._homes: dict[str, dict[tuple[str, ...], str]] = {}  # of the gangs that ran when Rackward died
        self._died_at = 0.0

    # Owners

    def submit(self, verb: str, name: str, **asked: Any) -> None:
        kind = manifests.KINDS[verb]
        self._record.work[name] = Work(name, kind, asked)
        for thing in manifests.manifests(kind, name, asked, managed=bool(self._rackward)):
            self._lab.create(thing)

    def finish(self, name: str) -> str:
        """A job that runs comes to its end. Anything else is deleted."""
        work, scene = self._record.work[name], self._watch.scene()
        pods = scene.pods_of(work)
        served = not self._lab.kubelet.dead & set(map(node_of, pods))
        if work.kind in _SERVICES or not scene.runs_whole(work) or not served:
            return self.delete(name)
        work.ended = True
        if work.kind == "RayJob":  # it ends with its submitter
            pods = [pod for pod in pods if "job-name" in labels(pod)]
        for pod in pods:
            with suppress(ApiError):
                self._lab.end_pod(pod)
        # A pod that was being stopped just then is created again, and the job would go on.
        if not self._watch.until(lambda: work.kind == "Pod" or self._watch.scene().has_ended(work), 5):
            return self.delete(name)
        return "completed"

    def delete(self, name: str) -> str:
        work = self._record.work[name]
        work.ended = True
        self._lab.api.delete(url(work.kind, name))
        return "deleted"

    def cancel(self, name: str, again: bool = False) -> str:
        """With `rackward cancel`, for one of its gangs. With `again`, its controller brings the pods back."""
        work = self._record.work[name]
        self._watch.until(lambda: work.suspended or self._watch.scene().runs_whole(work), _TO_START)
        if self._record.rackward != "enforcing" or not (job := self._job_of(work)):
            return "Rackward is not there for it" if again else self.delete(name)
        pods, work.ended = self._watch.scene().pods_of(work), not again
        if "groups" in work.asked and again:
            nodes = self._rackward.status()["jobs"][job]["nodes"]
            pods = [pod for pod in pods if node_of(pod) in nodes and manifests.AIDE not in labels(pod)]
        self._record.hurt.update(map(gang_of, pods))
        self._command("cancel", job)
        doomed = {pod["metadata"]["uid"] for pod in pods}

        def left() -> list[str]:
            staying = (pod["metadata"] for pod in self._watch.scene().pods if not is_going(pod))
            return [meta["name"] for meta in staying if meta["uid"] in doomed]

        if not self._watch.until(lambda: not left(), DEADLINE):
            self._checker.find("cancel", name, f"{left()} outlived `rackward cancel {job}`")
        return job

    def suspend(self, name: str, suspended: bool = True) -> str | None:
        work = self._record.work[name]
        if self._watch.scene().has_ended(work):
            return "it has ended"
        work.suspended = suspended
        self._forget_homes(name)
        if work.asked.get("queue"):
            return set_active(self._lab, name, not suspended)
        spec = {"suspend": suspended}
        self._patch(name, **{"runPolicy": spec} if work.kind == "PyTorchJob" else spec)
        return None

    def resume(self, name: str) -> str | None:
        return self.suspend(name, False)

    def scale(self, name: str, **asked: int) -> None:
        """To so many `groups`, or to a `size`."""
        work, [count] = self._record.work[name], asked.values()
        work.asked |= asked
        if work.kind == "LeaderWorkerSet":
            self._change(name, count, replicas=count)
        elif work.kind == "RayCluster":
            self._forget_homes(name)
            change = {"op": "replace", "path": "/spec/workerGroupSpecs/0/replicas", "value": count}
            self._lab.api.patch(url(work.kind, name), [change], JSON_PATCH)
        elif work.kind == "PyTorchJob":
            self._patch(name, pytorchReplicaSpecs={"Worker": {"replicas": count}})
        elif work.kind == "Deployment":
            self._record.hurt.add(name)
            notes = {"metadata": {"annotations": {"rackward.dev/nodes": str(count)}}}
            self._patch(
                name, replicas=count, template=notes, strategy={"type": "Recreate", "rollingUpdate": None}
            )
        else:
            self._patch(name, replicas=count)

    def roll(self, name: str) -> None:
        """A StatefulSet or a Deployment replaces its pods one by one."""
        self._record.hurt.add(name)
        paced = {"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}
        self._patch(
            name, template=self._version(), **paced if self._record.work[name].kind == "Deployment" else {}
        )

    def resize(self, name: str, size: int, partition: int = 0) -> None:
        notes = {"metadata": {"annotations": {"rackward.dev/slice": str(size)}}}
        self._roll_out(name, partition, size=size, workerTemplate=notes)

    def update(self, name: str, partition: int = 0) -> None:
        self._roll_out(name, partition, workerTemplate=self._version())

    def budget(self, name: str) -> None:
        if self._record.work[name].budget_since == math.inf:
            self._lab.create(manifests.budget(name))
            self._record.work[name].budget_since = self._watch.now

    def evict(self, name: str, rank: int) -> str:
        return self._evict(pod) if (pod := self._pod(name, rank)) else "it does not run"

    def crash(self, name: str, rank: int) -> str:
        return self._crash(pod) if (pod := self._pod(name, rank)) else "it does not run"

    # The operator

    def cordon(self, name: str, **target: Any) -> str:
        node = self._node(**target)
        self._lab.api.patch(path("nodes", node), {"spec": {"unschedulable": True}})
        self._record.troubles[name] = Trouble("cordon", node, self._watch.now)
        return node

    def drain(self, name: str, **target: Any) -> str:
        """As `kubectl drain --force` does, but it gives up on a budget at once."""
        node = self.cordon(name, **target)
        return ", ".join([node, *map(self._evict, self._pods_on(node))])

    def taint(self, name: str, effect: str, **target: Any) -> str:
        node = self._node(**target)
        self._retaint(node, name, effect)
        self._record.troubles[name] = Trouble("taint", node, self._watch.now)
        return node

    def reopen(self, name: str) -> str:
        trouble = self._record.troubles.pop(name)
        if trouble.kind == "taint":
            self._retaint(trouble.node, name)
        else:
            self._lab.api.patch(path("nodes", trouble.node), {"spec": {"unschedulable": None}})
        return trouble.node

    def label(self) -> None:
        for node in self._watch.scene().nodes:
            self._lab.api.patch(path("nodes", node), {"metadata": {"labels": {manifests.PICKED: "true"}}})

    def fault(self, name: str, kind: str, crash: str = "", **target: Any) -> str:
        node = self._node(**target)
        pods = self._pods_on(node)
        self._record.hurt.update(map(gang_of, pods))
        self._record.once_faulty.add(node)
        if crash == "before":
            list(map(self._crash, pods))
            self._watch.pause(0.5)
            self._record.hurt.update(map(gang_of, self._pods_on(node)))
        if kind == "verdict" and self._record.rackward == "enforcing":
            self._command("node", "fail", node, "--reason", "a bad GPU")
        else:
            (self._lab.kill_node if kind == "dead" else self._lab.gpu_fault)(node)
        trouble = self._record.troubles[name] = Trouble("fault", node, self._watch.now)
        if crash == "after":
            self._watch.pause(0.3)
            list(map(self._crash, pods))
        if not self._rackward:  # the site's own health checks empty the node
            self._retaint(node, name, "NoSchedule")
            trouble.known_since = self._watch.now
            for pod in self._pods_on(node):
                self._lab.api.delete(path_of(pod), gracePeriodSeconds=0)
        return node

    def mend(self, *names: str) -> str:
        nodes = [self._record.troubles.pop(name).node for name in names]
        for name, node in zip(names, nodes, strict=True):
            self._lab.mend_node(node)
            if not self._rackward:
                self._retaint(node, name)
        if self._rackward and nodes:
            self._command("node", "return", *nodes)
        return ", ".join(nodes)

    # Rackward itself

    def kill(self) -> None:
        if self._rackward:
            gangs = self._watch.scene().gangs
            settled = self._record.rackward == "enforcing" and not self._checker.doubts
            self._homes = {
                name: {rank_of(pod): node_of(pod) for pod in gang.pods}
                for name, gang in gangs.items()
                if settled
                and gang.is_whole
                and all("nodeSelector" in pod["spec"] and rank_of(pod) for pod in gang.pods)
            }
            self._record.rackward, self._died_at = "dead", self._watch.now
            self._rackward.kill()

    def watchdog(self) -> str | None:
        """One pass, once Rackward has been dead for long enough to fail open."""
        if not self._rackward:
            return None
        self._watch.pause(self._died_at + FAIL_OPEN_AFTER + 2 - self._watch.now)
        scene, owed = self._watch.scene(), list[Object]()
        for name, homes in self._homes.items():
            if (gang := scene.gangs.get(name)) and gang.running and not self._record.work[gang.work].ended:
                owed += [
                    pod for pod in gang.pods if _at_our_gate(pod) and homes.get(rank_of(pod)) in scene.idle
                ]
        said = self._rackward.command("watchdog").stdout
        for pod in owed:
            if (after := self._lab.api.find(path_of(pod))) and is_gated(after):
                text = f"the watchdog left pod {pod['metadata']['name']} gated, though its old node is idle"
                self._checker.find("down", gang_of(pod), text)
        return " ".join(said.split())

    def release(self) -> None:
        if self._rackward:
            self._record.rackward = "released"
            self._command("release")

    def enforce(self) -> None:
        if self._rackward:
            self._rackward.start()
            if self._record.rackward == "released":
                self._command("resume")
            self._record.rackward = "enforcing"

    def _command(self, *words: str) -> None:
        done = self._rackward.command(*words)
        # `node` gives up waiting for a verdict while Rackward is dead, but its word is in the log.
        # A mended node's condition may reach Rackward after `node return`, and then returns it by itself.
        early = "while it reports kubernetes:" in done.stderr
        if done.returncode and self._record.rackward != "dead" and not early:
            text = f"`rackward {' '.join(words)}` exited with {done.returncode}: {done.stdout}{done.stderr}"
            self._checker.find("command", words[0], text)

    def _job_of(self, work: Work) -> str | None:
        """The name in `rackward status` of a gang of it, and one that runs if there is any."""
        jobs = self._rackward.status()["jobs"]
        own = [name for name in jobs if name.removeprefix("default/").partition("-")[0] == work.name]
        own = [name for name in own if jobs[name]["state"] not in OVER and jobs[name]["kind"] != "foreign"]
        return min(own, key=lambda name: (jobs[name]["state"] != "running", name), default=None)

    def _version(self) -> Object:
        return {"metadata": {"annotations": {"example.org/version": str(self._watch.now)}}}

    def _forget_homes(self, name: str) -> None:
        self._homes = {gang: homes for gang, homes in self._homes.items() if gang.partition("-")[0] != name}

    def _patch(self, name: str, **spec: Any) -> None:
        self._forget_homes(name)
        self._lab.api.patch(url(self._record.work[name].kind, name), {"spec": spec})

    def _change(self, name: str, from_group: int, **spec: Any) -> None:
        """The controller will restart or remove the groups from that one on."""
        self._record.hurt.update(f"{name}-{group}" for group in range(from_group, 3))
        self._patch(name, **spec)

    def _roll_out(self, name: str, partition: int, **group: Any) -> None:
        rollout = {"type": "RollingUpdate", "rollingUpdateConfiguration": {"partition": partition}}
        self._change(name, partition, leaderWorkerTemplate=group, rolloutStrategy=rollout)

    def _pod(self, name: str, rank: int) -> Object | None:
        work = self._record.work[name]
        self._watch.until(lambda: work.suspended or self._watch.scene().runs_whole(work), _TO_START)
        pods = [
            pod
            for pod in self._watch.scene().pods_of(work)
            if is_running(pod) and manifests.AIDE not in labels(pod)
        ]
        pods = [pod for pod in pods if node_of(pod) not in self._lab.kubelet.dead]
        return sorted(pods, key=lambda pod: (gang_of(pod), rank_of(pod)))[rank % len(pods)] if pods else None

    def _node(self, job: str, rank: int, otherwise: str) -> str:
        """One that has no other trouble."""
        pod, troubled = self._pod(job, rank), {one.node for one in self._record.troubles.values()}
        nodes = (*[node_of(pod) for pod in [pod] if pod], otherwise, *sorted(self._watch.scene().nodes))
        return next(node for node in nodes if node not in troubled)

    def _pods_on(self, node: str) -> list[Object]:
        return [pod for pod in self._watch.scene().pods if node_of(pod) == node and not is_going(pod)]

    def _evict(self, pod: Object) -> str:
        was_hurt = gang_of(pod) in self._record.hurt
        self._record.hurt.add(gang_of(pod))
        try:
            self._lab.evict(pod)
        except ApiError as error:
            if error.status == 429 and not was_hurt:
                self._record.hurt.discard(gang_of(pod))
            return f"{pod['metadata']['name']} is not evicted ({error.status})"
        return f"{pod['metadata']['name']} is evicted"

    def _crash(self, pod: Object) -> str:
        self._record.hurt.add(gang_of(pod))
        with suppress(ApiError):  # it has gone already
            self._lab.kubelet.crash(pod)
        return f"{pod['metadata']['name']} crashes"

    def _retaint(self, node: str, name: str, effect: str = "") -> None:
        """With no effect, removes the taint."""

        def written() -> bool:
            found = self._lab.node(node)
            taints = [one for one in found["spec"].get("taints", ()) if one["key"] != OPERATORS + name]
            taints += [{"key": OPERATORS + name, "effect": effect}] if effect else []
            guard = {"resourceVersion": found["metadata"]["resourceVersion"]}
            with suppress(ApiError):
                return bool(
                    self._lab.api.patch(
                        path_of(found, "nodes"), {"metadata": guard, "spec": {"taints": taints}}
                    )
                )
            return False

        assert self._watch.until(written, DEADLINE), f"could not change the taints of {node}"


def _at_our_gate(pod: Object) -> bool:
    return {"name": GATE} in pod["spec"].get("schedulingGates", ())
