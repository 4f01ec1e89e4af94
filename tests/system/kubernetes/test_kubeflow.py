"""TrainJobs, PyTorchJobs and MPIJobs, beside stand-ins for Kubeflow's operators."""

import pytest

from support.controllers import controllers
from support.kube_kinds import make, url
from support.kube_objects import HOSTNAME, is_running, pod_template
from support.kube_site import changes, lab, rack_of, site
from support.kubernetes import kubernetes_lab
from support.ray_and_kubeflow import elastic_job, train_job, training_runtime

__all__ = ["lab", "site"]

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def control_plane():
    with kubernetes_lab(racks=2) as started, controllers(started, "jobset", "trainer", "training-operator"):
        yield started


def runs(site, name, size, without=None):
    """Waits until the job runs with so many ranks, off that node. Returns its nodes."""

    def nodes(status):
        job = status["jobs"].get(f"default/{name}", {"nodes": []})
        pinned = (one for one in site.lab.pods() if HOSTNAME in one["spec"].get("nodeSelector", {}))
        used = {one["spec"]["nodeName"] for one in pinned if is_running(one)} - {without}
        return len(used) == size and used == set(job["nodes"]) and job["state"] == "running" and job["nodes"]

    return nodes(site.status_when(nodes, f"{name} to run on {size} nodes"))


def racks(nodes):
    return len(set(map(rack_of, nodes)))


def cancel(site, kind, name):
    site.cli.run("cancel", f"default/{name}")
    site.lab.wait(lambda: not site.lab.api.find(url(kind, name)) and not site.lab.pods(), f"the {kind} to go")
    site.job(name, "cancelled")


def test_a_train_jobs_own_annotations_count_and_it_is_repaired_suspended_and_cancelled(site, lab):
    for rack in lab.racks.values():
        site.occupy(rack[6:])
    job = train_job("llm", "torch", 8)
    job["metadata"]["annotations"] = {"rackward.dev/slice": "4"}  # without it, 8 nodes would need one rack
    lab.create(training_runtime("torch", pod_template()))
    with site.up(spares=0):
        lab.create(job)
        before = lab.running("llm-node-0", 8)
        assert (racks(before[:4]), racks(before[4:])) == (1, 1)
        site.job("llm", "running")

        lab.gpu_fault(before[5])

        assert list(changes(before, runs(site, "llm", 8, without=before[5]))) == [5]
        lab.api.patch(url("TrainJob", "llm"), {"spec": {"suspend": True}})
        site.job("llm", "queued")
        lab.api.patch(url("TrainJob", "llm"), {"spec": {"suspend": False}})
        lab.running("llm-node-0", 8)
        site.vacate(node for rack in lab.racks.values() for node in rack[6:])
        cancel(site, "TrainJob", "llm")


def test_an_initializer_runs_first_and_no_node_is_held_meanwhile(site, lab):
    lab.create(training_runtime("tune", pod_template(slice=4), initializer=pod_template(gpus=0)))
    with site.up():
        lab.create(train_job("llm", "tune", 4))
        lab.running("llm-dataset-initializer-0", 1)
        assert not any(node["job"] for node in site.status()["nodes"].values())

        lab.end_job("llm-dataset-initializer-0")

        assert racks(runs(site, "llm", 4)) == 1
        lab.end_job("llm-node-0")
        site.job("llm", "finished")


def test_an_elastic_pytorch_job_grows_and_shrinks_by_slices_and_no_other_restarts(site, lab):
    def scale(workers):
        spec = {"pytorchReplicaSpecs": {"Worker": {"replicas": workers}}}
        lab.api.patch(url("PyTorchJob", "torch"), {"spec": spec})

    with site.up():
        lab.create(elastic_job("torch", 4, least=2, slice=4))
        first, uids = runs(site, "torch", 4), site.uids()

        scale(12)

        grown = runs(site, "torch", 12)
        assert (grown[:4], racks(grown[4:8]), racks(grown[8:])) == (first, 1, 1)
        lab.kill_node(grown[7])
        after = runs(site, "torch", 12, without=grown[7])
        assert (list(changes(grown, after)), racks(after[4:8])) == ([7], 1)
        scale(8)
        assert runs(site, "torch", 8) == after[:8]
        assert uids <= site.uids()
        cancel(site, "PyTorchJob", "torch")


def test_an_mpi_job_is_scaled_repaired_and_cancelled(site, lab):
    workers = {"replicas": 4, "template": pod_template(slice=2)}
    roles = {"Launcher": {"template": pod_template(gpus=0)}, "Worker": workers}
    with site.up():
        lab.create(make("MPIJob", "mpi", spec={"mpiReplicaSpecs": roles}))
        first = runs(site, "mpi", 4)
        lab.running("mpi-launcher", 1)
        uids = site.uids()

        lab.api.patch(url("MPIJob", "mpi"), {"spec": {"mpiReplicaSpecs": {"Worker": {"replicas": 6}}}})

        grown = runs(site, "mpi", 6)
        assert (grown[:4], racks(grown[4:])) == (first, 1)
        lab.gpu_fault(first[1])
        assert list(changes(grown, runs(site, "mpi", 6, without=first[1]))) == [1]
        assert len(uids - site.uids()) == 1
        cancel(site, "MPIJob", "mpi")
