"""Which gangs and ranks the pods of StatefulSets, Jobs and labels make, and what a pod with none is told."""

from itertools import count

import msgspec
import pytest

from rackward.adapters.kubernetes.api.objects import Pod, Workload
from rackward.adapters.kubernetes.observe.changes import Changed
from rackward.adapters.kubernetes.observe.identity import identify
from rackward.adapters.kubernetes.observe.pod_index import PodIndex
from rackward.adapters.kubernetes.observe.terms import spec_of
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS, read_blueprint
from rackward.adapters.kubernetes.options import Options
from support.kube_builtins import in_gang, plain_job, replica_set, stateful_set
from support.kube_objects import INDEX, indexed_job, pod_template
from support.workloads import LWS, jobset

RANK = "rackward.dev/rank"


class Objects:
    """A namespace as the adapter sees it. Each pod is younger than those before it."""

    def __init__(self):
        self.index, self._blueprints, self._clock = PodIndex(Options()), {}, count()

    def put(self, workload):
        name = workload["metadata"]["name"]
        workload["metadata"] |= {"namespace": "default", "uid": f"uid-{name}"}
        for kind in (kind for kind in KINDS if kind.name == workload["kind"]):
            new = read_blueprint(kind, msgspec.convert(workload, Workload))
            self.index.put_workload(self._blueprints.get(name), new)
            self._blueprints[name] = new
        return workload

    def delete(self, name):
        if name in self._blueprints:
            self.index.put_workload(self._blueprints.pop(name), None)
        else:
            self.index.put_pod(("default", name), None, Changed())

    def pod(self, name, owner, node="", phase="Running", notes=None, template=None, **meta):
        template = template or owner["spec"]["template"]
        reference = {key: owner[key] for key in ("apiVersion", "kind")} | owner["metadata"]
        meta |= template["metadata"] | {"name": name, "namespace": "default", "uid": name}
        meta["annotations"] = meta["annotations"] | (notes or {})
        meta["ownerReferences"] = [reference | {"controller": True}]
        meta["creationTimestamp"] = f"2030-01-01T00:00:{next(self._clock):02}Z"
        spec = template["spec"] | ({"nodeName": node, "schedulingGates": []} if node else {})
        pod = msgspec.convert({"metadata": meta, "spec": spec, "status": {"phase": phase}}, Pod)
        self.index.put_pod(("default", name), pod, Changed())

    @property
    def gangs(self):
        self.index.settle(4, Changed())
        return {name.removeprefix("default/"): gang for name, gang in self.index.gangs.now.items()}

    def ranks(self, name):
        return {pod.metadata.name: rank for rank, pod in self.gangs[name].live}


@pytest.fixture
def seen():
    return Objects()


def given(index):
    return {"rackward.dev/job": "work", "rackward.dev/index": str(index), RANK: str(index)}


@pytest.mark.parametrize("make", [plain_job, stateful_set])
@pytest.mark.parametrize(
    ("template", "jobs"),
    [
        ({}, ["work-0", "work-1"]),
        ({"annotations": {"rackward.dev/nodes": "2"}}, ["work"]),
        ({"gpus": 1}, ["work-0", "work-1"]),
        ({"gpus": 1, "slice": 2}, ["work"]),
        ({"annotations": {"rackward.dev/nodes": "1"}}, ["work-0", "work-1"]),
    ],
)
def test_pods_that_may_be_independent_are_a_gang_only_if_they_ask_to_be(seen, make, template, jobs):
    owner = seen.put(make("work", 2, **template))
    for name in ("work-0", "work-1"):
        seen.pod(name, owner)

    assert {name: gang.problem for name, gang in seen.gangs.items()} == dict.fromkeys(jobs, "")


@pytest.mark.parametrize(("policy", "staged"), [("OrderedReady", True), ("Parallel", False)])
@pytest.mark.parametrize("replicas", [2, 4, 8])
def test_a_stateful_set_that_is_a_gang_by_label_has_the_size_of_its_replicas(seen, policy, staged, replicas):
    seen.pod("set-0", seen.put(stateful_set("set", replicas, policy, **in_gang("serve", 4))))

    assert {name: (g.size, g.staged) for name, g in seen.gangs.items()} == {"serve": (replicas, staged)}


def test_two_stateful_sets_with_one_label_are_one_gang(seen):
    for name in "ab":
        seen.pod(f"{name}-0", seen.put(stateful_set(name, 2, **in_gang("serve", 4))))

    [gang] = seen.gangs.values()
    assert (gang.size, gang.staged, seen.ranks("serve")) == (4, True, {"a-0": 0, "b-0": 1})


def test_ranks_count_from_the_first_ordinal_and_another_start_is_another_job(seen):
    owner = seen.put(stateful_set("set", 2, slice=1))
    for ordinal in range(3):
        seen.pod(f"set-{ordinal}", owner)
    before = identify(seen.gangs["set"], [], lambda _: False)

    owner["spec"]["ordinals"] = {"start": 1}
    seen.put(owner)

    assert seen.ranks("set") == {"set-1": 0, "set-2": 1}
    assert identify(seen.gangs["set"], [before], lambda _: False) != before


def test_a_gang_that_returns_to_a_size_again_and_again_is_a_new_job_each_time(seen):
    seen.pod("set-0", seen.put(stateful_set("set", 1, slice=1)), "n0")
    spent = set()

    for _ in range(4):
        spent.add(identify(seen.gangs["set"], [], spent.__contains__))

    assert len(spent) == 4


def test_the_stateful_sets_of_a_leader_worker_set_are_no_gangs(seen):
    workers = stateful_set("serve-0", 3)
    workers["metadata"]["labels"] = {f"{LWS}name": "serve"}
    seen.put(workers)

    assert not seen.gangs


@pytest.mark.parametrize(
    "owner", [plain_job("work", 3, slice=1), replica_set("own", 3, **in_gang("work", 3))]
)
def test_a_replacement_takes_the_free_rank_whatever_the_ages_of_the_others(seen, owner):
    seen.put(owner)
    seen.pod("failed", owner, "n1", "Failed", given(1))
    seen.pod("old", owner, "n2", notes=given(2))
    seen.pod("new", owner)
    seen.pod("young", owner, "n0", notes=given(0))

    assert seen.ranks("work") == {"young": 0, "new": 1, "old": 2}
    [new] = seen.gangs["work"].gated
    assert seen.gangs["work"].marks(new)[RANK] == "1" and not seen.gangs["work"].mismarked


def test_a_pod_that_has_succeeded_keeps_its_rank(seen):
    owner = seen.put(plain_job("work", 2, slice=1))
    seen.pod("done", owner, "n0", "Succeeded", given(0))
    seen.pod("new", owner)

    assert seen.ranks("work") == {"new": 1}


def test_pods_that_rackward_may_not_mark_keep_their_ranks_when_one_goes(seen):
    owner = seen.put(plain_job("work", 3, managed=False))
    for name in "abc":
        seen.pod(name, owner, f"node-{name}")
    assert seen.ranks("work") == {"a": 0, "b": 1, "c": 2}

    seen.delete("a")
    seen.pod("d", owner, "node-d")

    assert seen.ranks("work") == {"d": 0, "b": 1, "c": 2}


def test_a_pod_whose_rank_is_gone_after_a_resize_is_given_a_free_one(seen):
    owner = seen.put(plain_job("work", 2, slice=1))
    seen.pod("a", owner, "n1", notes=given(1))
    seen.pod("b", owner, "n3", notes=given(3))

    assert seen.ranks("work") == {"b": 0, "a": 1}
    assert [pod.metadata.name for pod in seen.gangs["work"].mismarked] == ["b"]


@pytest.mark.parametrize("how", ["job", "jobset", "stateful-set", "by-label", "scaled-to-0"])
def test_the_pods_of_a_workload_that_has_gone_are_what_is_left_of_its_one_job(seen, how):
    top = owner = indexed_job("work", 2, managed=False)
    if how == "jobset":
        top = jobset("work", {"r": (1, 2, pod_template(managed=False))})
        owner["metadata"]["name"] = "work-r-0"
        reference = {"apiVersion": top["apiVersion"], "kind": "JobSet", "uid": "uid-work", "controller": True}
        owner["metadata"]["ownerReferences"] = [reference]
        owner["spec"]["template"]["metadata"]["labels"]["jobset.sigs.k8s.io/replicatedjob-name"] = "r"
    elif how != "job":
        labelled = in_gang("work", 2) if how == "by-label" else {}
        top = owner = stateful_set("set" if labelled else "work", 2, managed=False, **labelled)
    seen.put(top), seen.put(owner)
    for n in range(2):
        seen.pod(f"work-{n}", owner, f"n{n}", notes={INDEX: str(n)})
    assert seen.ranks("work") == {"work-0": 0, "work-1": 1}

    if how == "scaled-to-0":
        seen.put(top | {"spec": top["spec"] | {"replicas": 0}})
    else:
        seen.delete(top["metadata"]["name"])

    assert not seen.gangs
    assert {name: len(pods) for name, pods in seen.index.others().leftovers.items()} == {"default/work": 2}


def test_a_pod_alone_that_is_killed_by_its_deletion_has_not_failed(seen):
    owner = seen.put(replica_set("own", 2))
    seen.pod("deleted", owner, "n0", "Failed", deletionTimestamp="2030-01-01T00:01:00Z")
    seen.pod("crashed", owner, "n1", "Failed")

    assert {name: gang.ending for name, gang in seen.gangs.items()} == {"deleted": "", "crashed": "failed"}


def test_a_gated_pod_whose_workload_is_unseen_unreadable_or_deleted_says_so(seen):
    owner = indexed_job("work", 2, slice=2)
    owner["metadata"]["uid"] = "uid-work"
    seen.pod("pod", owner)
    assert "Job work" in seen.gangs["pod"].problem and "watch jobs.batch" in seen.gangs["pod"].problem
    assert spec_of(seen.gangs["pod"])[0].slice is None  # or it would be rejected for that

    seen.put(owner | {"spec": {"parallelism": "two"}})
    assert "cannot read" in seen.gangs["pod"].problem and "parallelism" in seen.gangs["pod"].problem

    seen.put(owner)
    assert list(seen.gangs) == ["work"]

    seen.delete("work")
    assert "is deleted" in seen.gangs["pod"].problem and not seen.gangs["pod"].is_wanted


@pytest.mark.parametrize(
    ("rank", "hint"),
    [
        (None, "has its 1 pod already"),
        ("0", "first has that rank, so use another or leave it out"),
        ("7", "use 0 to 0"),
        ("x", "use 0 to 0"),
    ],
)
def test_a_pod_too_many_or_with_a_wrong_rank_waits_alone_and_its_gang_runs_on(seen, rank, hint):
    owner = seen.put(replica_set("own", 2, **in_gang("work", 1)))
    seen.pod("second", owner, notes=rank and {RANK: rank})
    seen.pod("first", owner, "n0", notes={RANK: "0"})

    assert hint in seen.gangs["second"].problem
    assert (seen.gangs["work"].problem, seen.ranks("work")) == ("", {"first": 0})


@pytest.mark.parametrize("size", [None, "four", "0"])
def test_pods_whose_gang_has_no_size_are_one_job_that_names_the_annotation(seen, size):
    owner = seen.put(replica_set("own", 3, **in_gang("work", size)))
    for name in "abc":
        seen.pod(name, owner)

    [gang] = seen.gangs.values()
    assert "rackward.dev/nodes" in gang.problem and len(gang.gated) == 3


def test_a_pod_with_no_gpus_says_that_it_waits_for_the_rest_of_its_gang(seen):
    seen.pod("launcher", seen.put(replica_set("own", 1, **in_gang("work", 4, gpus=0))))

    assert "no pod with GPUs yet" in seen.gangs["launcher"].problem


def test_a_gated_pod_beyond_its_jobs_size_says_so(seen):
    seen.pod("late", seen.put(indexed_job("work", 2)), notes={INDEX: "2"})

    assert "Job work, which has no rank for it" in seen.gangs["late"].problem
