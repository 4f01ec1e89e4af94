"""Gangs of an uneven size or with no GPUs, and the room that a release keeps for pods that are to come."""

import msgspec
import pytest

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act.gates import split_by_capacity
from rackward.adapters.kubernetes.act.release import marks_in
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.terms import spec_of, uneven_slices
from rackward.adapters.kubernetes.options import Options
from support.kube_builtins import in_gang, replica_set, stateful_set
from support.kube_objects import HOSTNAME, INDEX, indexed_job, node, pod_template
from support.workloads import JOBSET, LWS, jobset, leader_worker_set


class Site:
    def __init__(self, nodes=8):
        self.cache = ClusterCache(Options())
        for number in range(nodes):
            self._put(self.cache.nodes, node(f"n{number}", "a"))

    def _put(self, informer, made):
        made["metadata"] |= {"uid": made["metadata"]["name"], "resourceVersion": "1"}
        informer._apply("MODIFIED", msgspec.convert(made, informer.kind))

    def add(self, workload):
        workload["metadata"] |= {"namespace": "default", "uid": workload["metadata"]["name"]}
        for kind, informer in self.cache.workloads.items():
            if kind.name == workload["kind"]:
                self._put(informer, workload)
        return workload

    def pod(self, owner, index, on="", template=None):
        template, name = template or owner["spec"]["template"], owner["metadata"]["name"]
        reference = {key: owner[key] for key in ("apiVersion", "kind")} | owner["metadata"]
        meta = template["metadata"] | {"name": f"{name}-{index}", "namespace": "default"}
        meta["ownerReferences"] = [reference | {"controller": True}]
        meta["annotations"] = meta["annotations"] | {INDEX: str(index)} | ({names.PINNED: name} if on else {})
        bound = {"nodeName": on, "nodeSelector": {HOSTNAME: on}, "schedulingGates": []} if on else {}
        self._put(self.cache.pods, {"metadata": meta, "spec": template["spec"] | bound})

    def gated(self, name, size):
        job = self.add(indexed_job(name, size))
        for index in range(size):
            self.pod(job, index)

    @property
    def view(self):
        return self.cache._read()

    def ungated(self, pinned=()):
        view = self.view
        gated = [gang for gang in view.gated if gang.name not in pinned]
        return [gang.meta.name for gang in split_by_capacity(view, gated, lambda _: True, pinned)[0]]


@pytest.mark.parametrize(
    ("size", "cut"), [(5, [(4, 4), (1, 1)]), (10, [(8, 4), (2, 2)]), (8, [(8, 4)]), (3, [(3, 3)])]
)
def test_a_scaled_gang_keeps_its_whole_slices(size, cut):
    site = Site()
    site.pod(site.add(stateful_set("db", size, "Parallel", slice=4)), 0, "n0")

    spec = spec_of(site.view.gangs["default/db"])[0]

    assert ([(role.nodes, role.slice) for role in spec.roles] or [(spec.nodes, spec.slice)]) == cut
    assert (f"{size} pods do not divide into slices of 4" in uneven_slices(spec)) == (len(cut) > 1)


@pytest.mark.parametrize(("size", "goes"), [(8, []), (7, ["one"]), (5, ["one", "two"])])
@pytest.mark.parametrize("state", ["runs", "gated", "just pinned"])
def test_room_is_kept_for_the_pods_that_an_ordered_set_has_yet_to_create(size, goes, state):
    site = Site()
    site.pod(site.add(stateful_set("a", size, slice=1)), 0, "n0" if state == "runs" else "")
    site.gated("one", 1)
    site.gated("two", 2)

    assert site.ungated(["default/a"] * (state == "just pinned")) == ["a"] * (state == "gated") + goes


def test_a_release_names_each_workload_whose_next_pods_will_be_gated():
    site = Site()
    site.pod(site.add(replica_set("rs", 1, **in_gang("rs", 1))), 0, "n0")
    member = pod_template(labels={f"{LWS}name": "llm", f"{LWS}group-index": "0", f"{LWS}worker-index": "0"})
    site.pod(site.add(leader_worker_set("llm", 1, 1, pod_template())), 0, "n1", member)
    paused = jobset("set", {"w": (1, 2, pod_template())})
    paused["spec"]["suspend"] = True
    site.add(paused)
    site.add(indexed_job("theirs", 2, managed=False))

    listed = {mark.text.partition(":")[0] for mark in marks_in(site.view) if "pod template" in mark.text}

    assert listed == {"default/rs", "default/llm-0", "default/set"}


@pytest.mark.parametrize("kind", ["Job", "JobSet"])
def test_the_pods_of_a_workload_with_no_gpus_are_ungated_and_hold_no_node(kind):
    site, template = Site(), pod_template(gpus=0, slice=3, labels={f"{JOBSET}replicatedjob-name": "w"})
    job = indexed_job("cpu", 3, gpus=0, slice=3)
    owner = site.add(job if kind == "Job" else jobset("cpu", {"w": (1, 3, template)}))
    for index in range(3):
        site.pod(owner, index, template=template)

    gangs = site.view.gangs.values()

    assert [(len(g.forerunners), g.pods, g.gpuless.kind.name) for g in gangs] == [(1, [], kind)] * 3
