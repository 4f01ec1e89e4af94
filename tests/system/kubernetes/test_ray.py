"""Ray's clusters, jobs and services, beside a stand-in for KubeRay."""

import pytest

from support.controllers import controllers
from support.kube_api import path_of
from support.kube_kinds import labels, make, url
from support.kube_objects import HOSTNAME, indexed_job, is_running, pod_template
from support.kube_site import changes, lab, rack_of, site
from support.kubernetes import kubernetes_lab
from support.ray_and_kubeflow import ray_spec, worker_group
from support.stand_ins.kuberay import HOST, UNINDEXED

__all__ = ["lab", "site"]

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def control_plane():
    with kubernetes_lab(racks=2) as started, controllers(started, "kuberay"):
        yield started


def workers(lab):
    """Those that run, by node."""
    pods = (one for one in lab.pods() if labels(one).get("ray.io/node-type") == "worker")
    return {one["spec"]["nodeName"]: one for one in pods if is_running(one)}


def uids_on(lab, nodes):
    return {one["metadata"]["uid"] for node, one in workers(lab).items() if node in nodes}


def runs(site, *numbers, without=None):
    """Waits until just these replicas have nodes, and run there, each in one rack. Returns their nodes."""

    def nodes(status):
        jobs = {name: job for name, job in status["jobs"].items() if "-gpu-" in name and job["nodes"]}
        found = {int(name.rpartition("-")[2]): job["nodes"] for name, job in jobs.items()}
        used = {node for own in found.values() for node in own}
        settled = all(job["state"] == "running" for job in jobs.values()) and without not in used
        return settled and sorted(found) == list(numbers) and used == workers(site.lab).keys() and found

    found = nodes(site.status_when(nodes, f"the replicas {numbers} to run"))
    assert all(len(set(map(rack_of, own))) == 1 for own in found.values())
    return found


def rescale(lab, group, replicas, deleting=()):
    """As Ray's autoscaler does."""
    names = [workers(lab)[node]["metadata"]["name"] for node in deleting]
    group = group | {"replicas": replicas, "scaleStrategy": {"workersToDelete": names}}
    lab.api.patch(url("RayCluster", "ray"), {"spec": {"workerGroupSpecs": [group]}})


def holds_no_node(site):
    site.status_when(lambda status: not any(node["job"] for node in status["nodes"].values()), "idle nodes")


def test_replicas_of_several_hosts_are_placed_scaled_and_repaired_one_by_one(site, lab):
    group = worker_group("gpu", 2, hosts=4)
    with site.up():
        lab.create(make("RayCluster", "ray", spec=ray_spec(group, enableInTreeAutoscaling=True)))
        first = runs(site, 0, 1)
        assert [labels(workers(lab)[node])[HOST] for node in first[1]] == ["0", "1", "2", "3"]
        [head] = (one for one in lab.pods() if labels(one)["ray.io/node-type"] == "head")
        assert is_running(head) and HOSTNAME not in head["spec"].get("nodeSelector", {})
        staying = uids_on(lab, first[1])

        rescale(lab, group, 3)
        last = runs(site, 0, 1, 2)[2]
        rescale(lab, group, 2, deleting=first[0][:1])
        assert runs(site, 1, 2) == {1: first[1], 2: last}

        old, dead = uids_on(lab, last), next(node for node in last if node != head["spec"]["nodeName"])
        lab.kill_node(dead)  # KubeRay creates the whole replica again, and gives it the free number 0

        assert list(changes(last, runs(site, 1, 2, without=dead)[2])) == [last.index(dead)]
        assert not old & site.uids() and uids_on(lab, first[1]) == staying
        assert site.tells("ray", "ray-gpu-2", dead)["involvedObject"]["kind"] == "RayCluster"


def test_a_replica_that_loses_a_pod_keeps_its_nodes_until_it_is_suspended(site, lab):
    site.occupy(site.leave_only("r001")[4:])
    with site.up(spares=0):
        lab.create(make("RayCluster", "ray", spec=ray_spec(worker_group("gpu", 1, hosts=4))))
        before = runs(site, 0)
        old = uids_on(lab, before[0])
        lab.create(indexed_job("next", 4))
        site.job("next", "queued")

        lab.api.delete(path_of(workers(lab)[before[0][2]]))

        lab.wait(lambda: not old & site.uids(), "KubeRay to delete the whole replica")
        assert runs(site, 0) == before
        lab.api.patch(url("RayCluster", "ray"), {"spec": {"suspend": True}})
        assert sorted(lab.running("next", 4)) == sorted(before[0])
        lab.end_job("next")
        lab.api.patch(url("RayCluster", "ray"), {"spec": {"suspend": False}})
        assert sorted(runs(site, 0)[0]) == sorted(before[0])


@pytest.mark.parametrize(
    "group", [worker_group("gpu", 2, hosts=4), worker_group("gpu", 8, slice=4)], ids=["hosts", "slices"]
)
def test_pods_with_no_index_are_dealt_to_replicas_and_only_a_failed_one_is_replaced(site, lab, group):
    cluster, each = make("RayCluster", "ray", spec=ray_spec(group)), group["replicas"] // 2
    cluster["metadata"]["labels"] = {UNINDEXED: "true"} if each == 1 else {}
    with site.up():
        lab.create(cluster)
        before, uids = runs(site, 0, 1), site.uids()
    with site.up():  # the pods say where they belong
        rescale(lab, group, 3 * each)
        assert before.items() <= runs(site, 0, 1, 2).items()

        lab.gpu_fault(before[1][2])

        assert list(changes(before[1], runs(site, 0, 1, 2, without=before[1][2])[1])) == [2]
        assert len(uids - site.uids()) == 1
        rescale(lab, group, 2 * each, deleting=before[0])
        runs(site, 1, 2)
        assert len(uids - site.uids()) == 5


def ray_job(name, **more):
    spec = {"rayClusterSpec": ray_spec(worker_group("gpu", 2, hosts=2))}
    return make("RayJob", name, spec=spec | {"submitterPodTemplate": pod_template(gpus=0)} | more)


@pytest.mark.parametrize("outcome", ["finished", "failed"])
def test_a_ray_job_is_repaired_and_its_replicas_end_as_it_does(site, lab, outcome):
    with site.up():
        lab.create(ray_job("tune", shutdownAfterJobFinishes=True, submitterConfig={"backoffLimit": 0}))
        before = runs(site, 0, 1)
        lab.running("tune", 1)
        [submitter] = lab.pods("tune")
        assert HOSTNAME not in submitter["spec"].get("nodeSelector", {})
        lab.gpu_fault(before[0][1])
        assert runs(site, 0, 1, without=before[0][1])[1] == before[1]
        [cluster] = lab.api.items(url("RayCluster"))

        lab.end_pod(submitter, success=outcome == "finished")

        for number in (0, 1):
            name = f"{cluster['metadata']['name']}-gpu-{number}"
            assert site.job(name, "finished")["outcome"] == outcome
        holds_no_node(site)


def test_cancel_deletes_a_ray_job_but_only_one_replicas_pods_of_a_service(site, lab):
    def cancel_first():
        [cluster] = lab.api.items(url("RayCluster"))
        site.cli.run("cancel", f"default/{cluster['metadata']['name']}-gpu-0")

    with site.up():
        lab.create(ray_job("tune"))
        runs(site, 0, 1)
        assert site.tells("tune", "2 pods")["involvedObject"]["kind"] == "RayJob"

        cancel_first()

        lab.wait(lambda: not lab.api.items(url("RayJob")) and not lab.pods(), "the RayJob and its pods to go")
        holds_no_node(site)
        lab.create(
            make("RayService", "serve", spec={"rayClusterConfig": ray_job("")["spec"]["rayClusterSpec"]})
        )
        before = runs(site, 0, 1)
        assert rack_of(before[0][0]) != rack_of(before[1][0])
        going, staying = uids_on(lab, before[0]), uids_on(lab, before[1])

        cancel_first()

        lab.wait(lambda: not going & site.uids(), "the replica's pods to go")
        assert uids_on(lab, runs(site, 0, 1)[1]) == staying
        assert site.tells("serve", "2 pods")["involvedObject"]["kind"] == "RayService"
