"""Judges a day by what Kubernetes shows. It reads Rackward's status only to compare it with that."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from everyday.frame import Finding
from everyday.kubernetes.acts import SPARES
from everyday.kubernetes.manifests import PRIORITIES, WORK
from everyday.kubernetes.record import (
    OPERATORS,
    RACKWARDS,
    RAYS,
    Gang,
    Record,
    Scene,
    Work,
    gang_of,
    node_of,
    rank_of,
    taints_of,
)
from support.kube_api import Object
from support.kube_kinds import holds, is_going, labels
from support.kube_objects import HOSTNAME, is_gated, is_running

DEADLINE = 20.0  # for whatever may be wrong for a moment
IN_FLIGHT = 3.0  # what was decided just before a change may still be carried out
_TO_BIND = 1.0
_BLOCKED = f"{RACKWARDS}blocked"
OVER = ("finished", "cancelled", "rejected")


class Checker:
    def __init__(self, record: Record) -> None:
        self.record, self.counts = record, Counter[str]()
        self.findings: dict[tuple[str, str], Finding] = {}
        self.doubts: dict[tuple[str, str], float] = {}  # what is wrong but not yet overdue, and since when
        self.gone: set[str] = set()  # the workloads that Kubernetes has deleted
        self.ran_whole: set[str] = set()
        self._gated: set[str] = set()
        self._bound: set[str] = set()
        self._preempted: dict[str, tuple[Object, float]] = {}  # by uid
        self._ran: dict[str, Object] = {}  # by name, the pods that were running when they were last deleted
        self._idle_since: dict[str, float] = {}
        self._unknown_since: dict[str, float] = {}

    def find(self, check: str, subject: str, text: str) -> None:
        self.findings.setdefault((check, subject), Finding(check, subject, text))

    # What is wrong at once

    def pod_changed(self, pod: Object, now: float) -> None:
        """For every version of every pod."""
        uid, name, node = pod["metadata"]["uid"], pod["metadata"]["name"], node_of(pod)
        troubles = [(key, one) for key, one in list(self.record.troubles.items()) if one.node == node]
        if node and uid not in self._bound:
            self._bound.add(uid)
            self.counts["pods bound"] += 1
            for key, trouble in troubles:
                if now > trouble.known_since + IN_FLIGHT:
                    self.find("faulty", key, f"pod {name} was bound to {node}, which has {key}")
                elif trouble.kind != "fault" and now > trouble.since + IN_FLIGHT:
                    self.find("closed", key, f"pod {name} was bound to {node}, against {key}")
        if troubles and any(trouble.kind == "fault" for _, trouble in troubles):
            self.record.hurt.add(gang_of(pod))
        if is_gated(pod):
            self._gated.add(uid)
        elif uid in self._gated:
            self._gated.remove(uid)
            # One that is pinned may have been placed just before.
            if (work := labels(pod)[WORK]) in self.gone and HOSTNAME not in pod["spec"].get(
                "nodeSelector", {}
            ):
                self.find("ended", work, f"pod {name} was handed to kube-scheduler after {work} was deleted")
        if is_running(pod):
            self._ran[name] = pod
        elif not node:
            self._ran.pop(name, None)
        mark = holds(pod, "DisruptionTarget")
        if mark and mark["reason"] in ("PreemptionByScheduler", "DeletionByTaintManager"):
            self.record.hurt.add(gang_of(pod))
        if mark and mark["reason"] == "PreemptionByScheduler" and uid not in self._preempted:
            self._preempted[uid] = pod, now
            self.counts["preemptions"] += 1

    def pod_stopped(self, name: str, scene: Scene, now: float) -> None:
        """For each pod that the audit log says that Rackward deleted or evicted."""
        if not (pod := self._ran.get(name)):
            return
        self.counts["pods stopped by Rackward"] += 1
        work, gang = self.record.work[labels(pod)[WORK]], gang_of(pod)
        if gang in self.record.hurt or work.ended or work.suspended:
            return
        said = f"Rackward stopped pod {name}, though nothing was wrong with {gang}, and"
        # A small gang may have borrowed spares, and a workload's groups are each other's rivals.
        rivals = [one for one in self._live(scene) if one.kind != "Pod"]
        rivals = [one for one in rivals if one is not work or "groups" in one.asked]
        if not work.asked.get("safe"):
            self.find("consent", work.name, f"{said} it is not restart-safe")
        elif now > work.budget_since + IN_FLIGHT:
            self.find("budget", work.name, f"{said} its disruption budget allows no eviction")
        elif work.asked["size"] > SPARES and all(one.priority < work.priority for one in rivals):
            self.find("priority", work.name, f"{said} all other work has a lower priority")

    # What is wrong once it lasts

    def look(self, scene: Scene, status: Mapping[str, Any] | None, now: float) -> None:
        """`status` is None while no Rackward runs."""
        self._idle_since = {node: self._idle_since.get(node, now) for node in scene.idle}
        self.ran_whole |= {work.name for work in self._live(scene) if scene.runs_whole(work)}
        self._learn_faults(scene, now)
        self._judge_preemptions(now)
        wrong = [*self._work(scene), *self._nodes(scene), *self._pending(scene)]
        wrong += [*self._silences(scene), *self._twins(scene)]
        wrong += self._disagreements(scene, status) if status is not None else ()
        self.doubts = {
            (one.check, one.subject): self.doubts.get((one.check, one.subject), now)
            for one in wrong
            if (one.check, one.subject) not in self.findings
        }
        for one in wrong:
            if now > self.doubts.get((one.check, one.subject), now) + DEADLINE:
                self.find(one.check, one.subject, f"for {DEADLINE:g} s, {one.text}")

    def _judge_preemptions(self, now: float) -> None:
        """A node counts as idle only if it stays so: kube-scheduler may have been binding a pod to it."""
        for pod, at in self._preempted.values():
            idle = sorted(node for node, since in self._idle_since.items() if since < at - IN_FLIGHT)
            if idle and now > at + _TO_BIND:
                text = f"pod {pod['metadata']['name']} was preempted while {idle} were idle"
                self.find("preempted", labels(pod)[WORK], text)

    def _learn_faults(self, scene: Scene, now: float) -> None:
        """A fault is known once its node is barred, or Rackward has had the time to bar it."""
        for key, trouble in list(self.record.troubles.items()):
            if trouble.kind != "fault" or trouble.known_since < math.inf:
                continue
            if self.record.rackward != "enforcing":
                self._unknown_since.pop(key, None)
                continue
            barred = f"{RACKWARDS}barred" in taints_of(scene.nodes[trouble.node])
            if barred or now > self._unknown_since.setdefault(key, now) + DEADLINE:
                trouble.known_since = now

    def _live(self, scene: Scene) -> list[Work]:
        return [one for one in list(self.record.work.values()) if not one.ended and not scene.has_ended(one)]

    def _work(self, scene: Scene) -> Iterator[Finding]:
        for work in list(self.record.work.values()):
            name, thing, pods = work.name, scene.object_of(work), scene.pods_of(work)
            doomed = name in self.record.hurt and (work.kind == "Pod" or work.asked.get("fragile"))
            if scene.has_ended(work) and not work.ended and not doomed:
                how = (holds(thing, "Failed") or {}).get("message", "it has ended") if thing else "it is gone"
                yield Finding("lost", name, f"{name} is lost: {how}")
            runs = [pod["metadata"]["name"] for pod in pods if node_of(pod) and not is_going(pod)]
            if runs and (work.suspended or work.ended):
                word = "ended" if work.ended else "suspended"
                yield Finding(word, name, f"{runs} ran, though the owner has {word} {name}")
            quota = scene.quota_of(work)
            hopeless = work.asked.get("oversliced") and self.record.rackward == "enforcing" and not work.ended
            if hopeless and quota and holds(quota, "QuotaReserved") and pods and all(map(is_gated, pods)):
                yield Finding("quota", name, f"{name}, which can never start, held quota in Kueue")

    def _nodes(self, scene: Scene) -> Iterator[Finding]:
        for key, trouble in list(self.record.troubles.items()):
            node = scene.nodes[trouble.node]
            shut = bool(node["spec"].get("unschedulable"))
            stands = {"cordon": shut, "taint": OPERATORS + key in taints_of(node)}
            if not stands.get(trouble.kind, True):
                yield Finding("undone", key, f"{key} was gone from {trouble.node}")
            if trouble.known_since < math.inf and not shut and not taints_of(node):
                yield Finding("faulty", key, f"{trouble.node} was open to any pod, though it has {key}")

    def _pending(self, scene: Scene) -> Iterator[Finding]:
        for pod in scene.pods:
            if node_of(pod) or is_going(pod) or is_gated(pod) or self.record.rackward != "enforcing":
                continue
            name, work = pod["metadata"]["name"], labels(pod)[WORK]
            conditions = pod["status"].get("conditions", ())
            why = next((one.get("message") for one in conditions if one["type"] == "PodScheduled"), "")
            if pinned := pod["spec"].get("nodeSelector", {}).get(HOSTNAME):
                yield Finding("pinned", work, f"pod {name} was pinned to {pinned}, and not bound: {why}")
            elif pod["spec"]["priority"] == PRIORITIES["urgent"] and scene.idle:
                yield Finding(
                    "urgent", work, f"pod {name} waited while {sorted(scene.idle)} were idle: {why}"
                )

    def _silences(self, scene: Scene) -> Iterator[Finding]:
        """A gated pod's gang has a condition that says why. After a release, an Event does."""
        if self.record.rackward not in ("enforcing", "released"):
            return
        told = {gang_of(pod) for pod in scene.pods if (holds(pod, _BLOCKED) or {}).get("message")}
        events = scene.named["Event"].values() if self.record.rackward == "released" else ()
        let_go = {_work_in(one["involvedObject"]["name"]) for one in events if one["reason"] == "Released"}
        for pod in scene.pods:
            name, work = pod["metadata"]["name"], labels(pod)[WORK]
            if is_gated(pod) and not is_going(pod) and gang_of(pod) not in told and work not in let_go:
                yield Finding("silent", gang_of(pod), f"pod {name} was gated, and its owner was told nothing")

    def _twins(self, scene: Scene) -> Iterator[Finding]:
        for name, gang in scene.gangs.items():
            ranks = list(filter(None, map(rank_of, gang.running)))
            if len(set(ranks)) < len(ranks):
                yield Finding("ranks", name, f"two pods of {name} ran with the same rank")

    def _disagreements(self, scene: Scene, status: Mapping[str, Any]) -> Iterator[Finding]:
        jobs = {name.removeprefix("default/"): job for name, job in status["jobs"].items()}
        for work in list(self.record.work.values()):
            if work.kind in RAYS:
                _rename_replicas(work, jobs, scene.gangs)
        faulty, live = self.record.faulty, {work.name for work in self._live(scene)}
        for name in jobs.keys() | scene.gangs.keys():
            work, job, gang = self.record.work.get(_work_in(name)), jobs.get(name), scene.gangs.get(name)
            if not work or work.kind == "Pod" or (job and job["kind"] == "foreign"):
                continue
            state, nodes = (job["state"], job["nodes"]) if job else ("not listed", [])
            if state == "running":
                agrees = gang and gang.is_whole and gang.runs_on(nodes)
            elif gang and gang.is_whole:  # a rank on a faulty node is as good as lost
                agrees = state in ("degraded", "moving") and faulty & set(gang.nodes)
            elif work.name not in live:
                agrees = not job or state in OVER or gang
            else:
                agrees = not gang or (job and state not in OVER) or state == "rejected"
            if not agrees:
                shown = f"{len(gang.running)} of {gang.size} pods on {gang.nodes}" if gang else "no pods"
                text = f"status had {name} {state} on {nodes}, and Kubernetes ran {shown}"
                yield Finding("status", name, text)
        for key, trouble in list(self.record.troubles.items()):
            if trouble.kind == "fault" and status["nodes"][trouble.node]["health"] == "healthy":
                yield Finding("status", key, f"status had {trouble.node} healthy, though it has {key}")


def _work_in(name: str) -> str:
    """Whatever belongs to a workload is named after it."""
    return name.partition("-")[0]


def _rename_replicas(work: Work, jobs: dict[str, Any], gangs: Mapping[str, Gang]) -> None:
    """Ray's replicas change their numbers. So each takes the job that has its nodes, or else any other."""
    own = {name: gang for name, gang in gangs.items() if gang.work == work.name}
    left = [name for name, job in jobs.items() if _work_in(name) == work.name and job["state"] not in OVER]
    shared = {(name, job): len({*own[name].nodes} & {*jobs[job]["nodes"]}) for name in own for job in left}
    for name, job in sorted(shared, key=shared.get, reverse=True):
        if name not in jobs and job in jobs:
            jobs[name] = jobs.pop(job)
