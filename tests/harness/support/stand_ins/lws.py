"""LeaderWorkerSet: groups, subgroups, exclusive placement, rolling updates with surge, and restarts."""

import json
import math
from collections import deque
from hashlib import sha1
from typing import ClassVar

from support.kube_api import Api, Object
from support.kube_kinds import LWS, holds, is_going, labels
from support.stand_ins.controller import Controller, keep_apart, marked, tried_again

NAME, GROUP, WORKER, KEY = (LWS + key for key in ("name", "group-index", "worker-index", "group-key"))
REVISION = f"{LWS}template-revision-hash"
EXCLUSIVE, SUB_EXCLUSIVE = f"{LWS}exclusive-topology", f"{LWS}subgroup-exclusive-topology"


class LeaderWorkerSets(Controller):
    follows = ("LeaderWorkerSet", "StatefulSet", "Pod", "Node")
    admits: ClassVar = {"LeaderWorkerSet": "", "Pod": NAME}

    def __init__(self, api: Api, kinds: set[str]) -> None:
        super().__init__(api, kinds)
        self._templates: dict[str, Object] = {}  # by revision
        self._troubled: deque[Object] = deque()  # pods that were deleted, or whose container restarted

    def admit(self, kind: str, thing: Object) -> None:
        if kind == "Pod":
            _admit_pod(thing)
            return
        spec = thing["spec"]
        spec.setdefault("replicas", 1)
        spec.setdefault("startupPolicy", "LeaderCreated")
        spec["leaderWorkerTemplate"].setdefault("size", 1)
        spec["leaderWorkerTemplate"].setdefault("restartPolicy", "RecreateGroupOnPodRestart")
        rollout = spec.setdefault("rolloutStrategy", {"type": "RollingUpdate"})
        rolling = rollout.get("rollingUpdateConfiguration", {})
        rollout["rollingUpdateConfiguration"] = {"maxUnavailable": 1, "maxSurge": 0, "partition": 0} | rolling

    def notice(self, kind: str, event: str, thing: Object) -> None:
        if kind == "Pod" and event != "DELETED" and NAME in labels(thing):
            containers = thing["status"].get("containerStatuses", ())
            if is_going(thing) or any(one["restartCount"] for one in containers):
                self._troubled.append(thing)

    def reconcile(self) -> None:
        while self._troubled:
            self._restart_group(self._troubled[0])
            self._troubled.popleft()
        for lws in self.seen["LeaderWorkerSet"]:
            if not is_going(lws):
                with tried_again():
                    self._keep_leaders(lws)

    def _restart_group(self, pod: Object) -> None:
        namespace, name = pod["metadata"]["namespace"], labels(pod)[NAME]
        lws = self.seen.named("LeaderWorkerSet", name, namespace)
        leader = self.seen.named("Pod", f"{name}-{labels(pod)[GROUP]}", namespace)
        if not lws or not leader or is_going(leader):
            return
        if lws["spec"]["leaderWorkerTemplate"]["restartPolicy"] == "RecreateGroupOnPodRestart":
            group = {one["metadata"]["uid"] for one in (leader, *self.seen.owned("StatefulSet", leader))}
            if group & {one["uid"] for one in (pod["metadata"], *pod["metadata"].get("ownerReferences", ()))}:
                self.delete("Pod", leader)

    def _keep_leaders(self, lws: Object) -> None:
        """One StatefulSet has the leaders of all groups, and its partition paces an update."""
        name, spec = lws["metadata"]["name"], lws["spec"]
        group, rolling = spec["leaderWorkerTemplate"], spec["rolloutStrategy"]["rollingUpdateConfiguration"]
        revision = _digest(json.dumps(group, sort_keys=True))[:10]
        self._templates[revision] = group
        selector = {NAME: name, WORKER: "0"}
        template = group.get("leaderTemplate") or group["workerTemplate"]
        template = marked(template, selector | {REVISION: revision}, _notes(lws))
        marks, notes = {NAME: name, REVISION: revision}, {f"{LWS}replicas": str(spec["replicas"])}
        if not (found := self.seen.owned("StatefulSet", lws)):
            wanted = _set(name, 0, spec["replicas"], selector, template) | _strategy(rolling["partition"])
            self.create(
                "StatefulSet", name, ("LeaderWorkerSet", lws), wanted, labels=marks, annotations=notes
            )
            return
        [leaders] = found
        pods = {int(labels(pod)[GROUP]): pod for pod in self.seen.owned("Pod", leaders)}
        for leader in pods.values():
            with tried_again():
                self._keep_workers(lws, leader)
        had = leaders["spec"]["replicas"]
        states = [self._state(lws, pods.get(index), revision) for index in range(had)]
        before = leaders["spec"]["updateStrategy"]["rollingUpdate"]["partition"]
        rescaled = leaders["metadata"]["annotations"] != notes
        partition, replicas = _pace(
            spec["replicas"], rolling, states, before, labels(leaders) != marks, rescaled
        )
        partition = max(partition, rolling["partition"])
        if rescaled or (labels(leaders), had, before) != (marks, replicas, partition):
            changes = {"replicas": replicas, "template": template} | _strategy(partition)
            metadata = leaders["metadata"] | {"labels": marks, "annotations": notes}
            self.update("StatefulSet", leaders, metadata=metadata, spec=leaders["spec"] | changes)
        ready, updated = (sum(state[column] for state in states) for column in (0, 1))
        self.report("LeaderWorkerSet", lws, replicas=len(pods), readyReplicas=ready, updatedReplicas=updated)

    def _keep_workers(self, lws: Object, leader: Object) -> None:
        """Each leader pod owns the StatefulSet of its workers, which is never changed."""
        # The template is that of the leader's revision, but the size is today's.
        size, name = lws["spec"]["leaderWorkerTemplate"]["size"], leader["metadata"]["name"]
        waits = lws["spec"]["startupPolicy"] == "LeaderReady" and not holds(leader, "Ready")
        taken = self.seen.named("StatefulSet", name, leader["metadata"]["namespace"])
        if size == 1 or waits or taken or is_going(leader):
            return
        selector = {key: labels(leader)[key] for key in (NAME, GROUP, KEY)}
        marks = selector | {REVISION: labels(leader)[REVISION]}
        notes = _notes(lws) | {f"{LWS}leader-name": name}
        template = marked(self._templates[marks[REVISION]]["workerTemplate"], marks, notes)
        if topology := notes.get(EXCLUSIVE):
            if not (node := self.seen.named("Node", leader["spec"].get("nodeName", ""))):
                return
            domain = template["spec"].get("nodeSelector", {}) | {topology: labels(node)[topology]}
            template["spec"] = template["spec"] | {"nodeSelector": domain}
        spec = _set(marks[NAME], 1, size - 1, selector, template)
        self.create("StatefulSet", name, ("Pod", leader), spec, labels=marks)

    def _state(self, lws: Object, leader: Object | None, revision: str) -> tuple[bool, bool]:
        """Whether the group is ready, and whether it is updated."""
        workers = self.seen.owned("StatefulSet", leader) if leader else []
        if not leader or not (workers or lws["spec"]["leaderWorkerTemplate"]["size"] == 1):
            return False, False
        whole = all(one["status"].get("availableReplicas") == one["spec"]["replicas"] for one in workers)
        return whole and bool(holds(leader, "Ready")), labels(leader)[REVISION] == revision


def _notes(lws: Object) -> Object:
    """The annotations of its pods."""
    group, asked = lws["spec"]["leaderWorkerTemplate"], lws["metadata"].get("annotations", {})
    notes = {f"{LWS}size": str(group["size"]), EXCLUSIVE: asked.get(EXCLUSIVE)}
    if policy := group.get("subGroupPolicy"):
        notes[f"{LWS}subgroup-size"] = str(policy["subGroupSize"])
        notes[f"{LWS}subgroup-policy-type"] = policy.get("subGroupPolicyType", "LeaderWorker")
        notes[SUB_EXCLUSIVE] = asked.get(SUB_EXCLUSIVE)
    return {key: value for key, value in notes.items() if value}


def _admit_pod(pod: Object) -> None:
    meta, marks, notes = pod["metadata"], pod["metadata"]["labels"], pod["metadata"]["annotations"]
    leads = marks.get(WORKER) == "0"
    marks[GROUP if leads else WORKER] = meta["name"].rpartition("-")[2]
    marks.setdefault(KEY, _digest(f"{meta['namespace']}/{meta['name']}"))
    if leads and EXCLUSIVE in notes:
        keep_apart(pod, notes[EXCLUSIVE], KEY)
    each = int(notes.get(f"{LWS}subgroup-size", 0))
    if each and not (leads and notes[f"{LWS}subgroup-policy-type"] == "LeaderExcluded"):
        extra_leader = (int(notes[f"{LWS}size"]) - 1) % each == 0
        index = marks[f"{LWS}subgroup-index"] = str(max(int(marks[WORKER]) - extra_leader, 0) // each)
        marks[f"{LWS}subgroup-key"] = _digest(f"{notes.get(f'{LWS}leader-name', meta['name'])}/{index}")
        if SUB_EXCLUSIVE in notes:
            keep_apart(pod, notes[SUB_EXCLUSIVE], f"{LWS}subgroup-key")


def _pace(
    wanted: int,
    rolling: Object,
    states: list[tuple[bool, bool]],
    partition: int,
    updated: bool,
    rescaled: bool,
) -> tuple[int, int]:
    """The next partition and number of the leaders."""
    had, surge = len(states), min(math.ceil(_share(rolling["maxSurge"], wanted)), wanted)
    unavailable = math.floor(_share(rolling["maxUnavailable"], wanted))

    def with_surge(unready: int) -> int:
        return wanted + (surge if unready > surge else max(unready - unavailable, 0))

    if updated:
        return min(wanted, had), wanted if had < wanted else with_surge(wanted)
    if had < wanted or (had, partition) == (wanted, 0):
        return partition, wanted
    lowest = wanted + surge if rescaled else _next_partition(states, unavailable + had - wanted)
    return min(partition, lowest), with_surge(sum(not all(state) for state in states[:wanted]))


def _share(amount: int | str, of: int) -> float:
    return amount if isinstance(amount, int) else int(amount.removesuffix("%")) * of / 100


def _next_partition(states: list[tuple[bool, bool]], step: int) -> int:
    """Groups are updated from the last, with at most `step` unavailable."""
    left = len(states)
    while left and all(states[left - 1]):
        left -= 1
    lowest = max(left - step, 0)
    partition = lowest + sum(not ready for ready, _ in states[:lowest])
    for index in range(min(partition, len(states) - 1), lowest - 1, -1):
        if states[index] == (True, False):
            break
        partition = index
    return partition


def _set(service: str, first: int, replicas: int, selector: Object, template: Object) -> Object:
    return {
        "serviceName": service,
        "replicas": replicas,
        "ordinals": {"start": first},
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": selector},
        "template": template,
    }


def _strategy(partition: int) -> Object:
    return {"updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": partition}}}


def _digest(text: str) -> str:
    return sha1(text.encode()).hexdigest()
