"""Which gangs a RayCluster's pods make, as they come and go."""

import msgspec
import pytest

from rackward.adapters.kubernetes.api.objects import Pod, Workload
from rackward.adapters.kubernetes.observe.gang_members import PodSorter
from rackward.adapters.kubernetes.observe.workloads.kinds import read_blueprint
from rackward.adapters.kubernetes.observe.workloads.ray import RAY_CLUSTER
from rackward.adapters.kubernetes.options import Options
from support.kube_objects import pod_template
from support.ray_and_kubeflow import ray_spec, worker_group
from support.stand_ins.kuberay import GROUP, HOST, NUMBER, REPLICA

SLICE = "rackward.dev/slice"
OWNER = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "uid": "ray", "controller": True}


def cluster(*groups, owner="", annotations=None, **more):
    owners = [{"apiVersion": "ray.io/v1", "kind": owner, "controller": True}] * bool(owner)
    meta = {"name": "ray", "uid": "ray", "ownerReferences": owners, "annotations": annotations or {}}
    workload = msgspec.convert({"metadata": meta, "spec": ray_spec(*groups, **more)}, Workload)
    return read_blueprint(RAY_CLUSTER, workload)


def worker(name, labels=None, job=None):
    """With `job`, Rackward has ungated it for that replica."""
    notes = {} if job is None else {"rackward.dev/job": f"ray-gpu-{job}"}
    pod = pod_template(gated=job is None, labels={GROUP: "gpu", **(labels or {})}, annotations=notes)
    pod["metadata"] |= {"name": name, "uid": name, "ownerReferences": [OWNER]}
    return msgspec.convert(pod, Pod)


def replica(name, number, job=None, hosts=2):
    marks = {REPLICA: name, NUMBER: str(number)}
    return [worker(f"{name}{host}", marks | {HOST: str(host)}, job) for host in range(hosts)]


def deals(hosts, *steps):
    """Each step is the replicas asked for and the pods. Returns the pods' names in each gang at the end."""
    dealt = {}
    for replicas, pods in steps:
        shares = RAY_CLUSTER.split(cluster(worker_group("gpu", replicas, hosts)), "gpu", pods, dealt)
        dealt = {name: own for name, (_, own) in shares.items()}
    return {name[4:]: " ".join(sorted(pod.metadata.name for pod in own)) for name, own in dealt.items()}


def test_a_replica_starts_with_kuberays_number():
    assert deals(2, (3, replica("a", 1) + replica("b", 0))) == {"0": "b0 b1", "1": "a0 a1", "2": ""}


def test_a_replica_that_is_scaled_away_leaves_no_gang_whatever_its_number():
    a, b = replica("a", 0, job=0), replica("b", 1, job=1)

    assert deals(2, (2, a + b), (1, a + b), (1, b)) == {"1": "b0 b1"}


def test_a_replica_that_is_created_again_under_another_number_is_the_same_gang():
    old, new = replica("a", 1, job=1), replica("b", 0)

    assert deals(2, (1, old), (1, [])) == {"1": ""}
    assert deals(2, (1, old), (1, []), (1, new[:1]), (1, new)) == {"1": "b0 b1"}


def test_a_replica_that_waits_does_not_take_the_place_of_one_that_is_created_again():
    waiting = replica("a", 1)
    steps = (2, replica("b", 0, job=0) + waiting), (2, waiting), (2, waiting + replica("c", 0))

    assert deals(2, *steps) == {"0": "c0 c1", "1": "a0 a1"}


def test_pods_with_no_index_fill_a_running_gang_first_also_after_a_restart():
    pods = [worker("a"), worker("b"), worker("c"), worker("z", job=1)]

    assert deals(2, (2, pods)) == {"0": "b c", "1": "a z"}


def test_gated_pods_with_no_index_close_ranks_when_some_are_scaled_away():
    pods = [worker(name) for name in "abcd"]

    assert deals(2, (2, pods), (1, pods[1:3])) == {"0": "b c"}


def test_replicas_that_the_autoscaler_has_yet_to_delete_stay_gangs():
    assert deals(1, (0, [worker("a", {NUMBER: "7"}, job=7)])) == {"7": "a"}


@pytest.mark.parametrize(
    ("fields", "gangs"),
    [
        ({"minReplicas": 4}, 4),
        ({"maxReplicas": 1}, 1),
        ({"replicas": None, "minReplicas": 3}, 3),
        ({"suspend": True}, 0),
        ({"replicas": 2**31 - 1}, 4096),
    ],
)
def test_a_group_has_as_many_replicas_as_kuberay_would_create(fields, gangs):
    assert len(RAY_CLUSTER.split(cluster(worker_group("gpu", 2, 4) | fields), "gpu", [], {})) == gangs


@pytest.mark.parametrize(
    ("hosts", "notes", "size", "slice"),
    [
        (4, {}, 4, "4"),
        (32, {SLICE: "16"}, 32, "16"),
        (1, {}, 1, None),
        (1, {SLICE: "8"}, 8, "8"),
        (1, {SLICE: "8", "rackward.dev/nodes": "32"}, 32, "8"),
        (1, {SLICE: "eight"}, 1, "eight"),
    ],
)
def test_a_replica_is_one_slice_unless_an_annotation_says_otherwise(hosts, notes, size, slice):
    [role] = cluster(worker_group("gpu", 32, hosts, annotations=notes)).group_roles["gpu"]

    assert (role.count, role.template.metadata.annotations.get(SLICE)) == (size, slice)


@pytest.mark.parametrize("hosts", [2, 8])
def test_a_running_replica_keeps_its_size_when_the_group_gets_another(hosts):
    blueprint = cluster(worker_group("gpu", 1, hosts)).of_group("gpu")

    [role] = RAY_CLUSTER.as_made(blueprint, replica("a", 0, job=0, hosts=4), 4).roles

    assert (role.count, role.template.metadata.annotations[SLICE]) == (4, "4")


@pytest.mark.parametrize(
    ("owner", "notes", "fragile"),
    [
        ("", {}, False),
        ("RayService", {}, False),
        ("RayJob", {}, True),
        ("", {"ray.io/disable-provisioned-head-restart": "true"}, True),
    ],
)
def test_a_head_that_would_not_come_back_is_never_deleted(owner, notes, fragile):
    [(head, _)] = RAY_CLUSTER.split(cluster(owner=owner, annotations=notes, head_gpus=4), "", [], {}).values()

    assert bool(head.fragile) == fragile


def gangs_with_pods(blueprint, pods):
    return [gang for gang in PodSorter(Options()).sort(pods, [blueprint], 4).gangs if gang.pods]


@pytest.mark.parametrize("group", ["", "gone"])
def test_a_pod_of_no_worker_group_is_a_job_of_its_own(group):
    [gang] = gangs_with_pods(cluster(worker_group("gpu", 1, 2), head_gpus=4), [worker("a", {GROUP: group})])

    assert gang.name == "/a"


def test_the_pods_of_a_cluster_that_cannot_be_read_say_which_field_is_wrong():
    [gang] = gangs_with_pods(cluster(worker_group("gpu", 1, "two")), [worker("a")])

    assert "numOfHosts" in gang.problem
