"""Gangs other than an Indexed Job. The objects are those of JobSet, LeaderWorkerSet, Kubeflow and Kueue,
but a stand-in creates them: none of those controllers runs."""

import pytest

from support import workloads
from support.kube_api import path, path_of
from support.kube_objects import CLIQUE, GATE, HOSTNAME, index_of, is_gated, is_running, pod_template
from support.kube_site import changes, control_plane, lab, rack_of, site
from support.workloads import JOBSET, gang_pod, jobset, leader_worker_set, mpi_job, pytorch_job, train_job

__all__ = ["control_plane", "lab", "site"]

pytestmark = pytest.mark.full

TOPOLOGY_GATE = "kueue.x-k8s.io/topology"


@pytest.fixture(scope="module", autouse=True)
def definitions(control_plane):
    workloads.install(control_plane)


@pytest.fixture
def operator(lab):
    with workloads.Operator(lab) as operator:
        yield operator


def trainer(slice):
    return pod_template(slice=slice, restart_safe=True)


def key_of(pod):
    """A pod's name, without the random end that a Job adds."""
    name = pod["metadata"]["name"]
    return name.rpartition("-")[0] if index_of(pod) >= 0 else name


def runs(site, job, ranks, without=None):
    """Waits until these pods run, off that node, where Rackward has the job's ranks. Returns their nodes."""

    def nodes():
        placed = {key_of(one): one["spec"]["nodeName"] for one in site.lab.pods() if is_running(one)}
        found = [placed.get(name, without) for name in ranks]
        return without not in found and found

    found = site.lab.wait(nodes, f"the pods of {job} to run")
    assert site.job(job, "running")["nodes"] == found
    return found


def swaps(site, job, ranks, rank):
    """The rank's node dies. Only its pod may be replaced, on a node of the same rack."""
    before, uids = runs(site, job, ranks), site.uids()

    site.lab.kill_node(before[rank])

    [(moved, spare)] = changes(before, runs(site, job, ranks, without=before[rank])).items()
    assert (moved, rack_of(spare), len(uids - site.uids())) == (rank, rack_of(before[rank]), 1)
    return spare


def racks_by_slice(nodes, slice):
    return [len(set(map(rack_of, nodes[first : first + slice]))) for first in range(0, len(nodes), slice)]


def jobset_ranks(role, jobs, size):
    return [f"set-{role}-{job}-{index}" for job in range(jobs) for index in range(size)]


def test_a_jobsets_jobs_are_one_gang_which_is_repaired_and_ends_with_the_set(site, lab, operator):
    ranks = jobset_ranks("train", 2, 16)
    with site.up():
        url = operator.create(jobset("set", {"train": (2, 16, trainer(16))}))
        assert racks_by_slice(runs(site, "set", ranks), 16) == [1, 1]

        spare = swaps(site, "set", ranks, 20)

        assert site.tells("set", spare)["involvedObject"]["kind"] == "JobSet"
        for job in ("set-train-0", "set-train-1"):
            lab.end_job(job)
        operator.conclude(url, "Completed")
        assert site.job("set", "finished")["outcome"] == "finished"


def test_roles_with_the_same_slice_form_one_job_and_cancel_deletes_the_set(site, lab, operator):
    with site.up():
        url = operator.create(jobset("set", {"lead": (1, 2, trainer(8)), "follow": (1, 14, trainer(8))}))

        nodes = runs(site, "set", jobset_ranks("lead", 1, 2) + jobset_ranks("follow", 1, 14))

        assert racks_by_slice(nodes, 8) == [1, 1]
        site.cli.run("cancel", "default/set")
        lab.wait(lambda: not lab.api.find(url), "the JobSet to go")


def test_roles_with_other_slices_are_one_job_which_holds_no_node_until_all_fit(site, lab, operator):
    site.leave_only("r001")
    roles = {
        "train": (1, 16, trainer(16)),
        "sample": (1, 8, trainer(4)),
        "watch": (1, 1, pod_template(gpus=0)),
    }
    ranks = jobset_ranks("train", 1, 16) + jobset_ranks("sample", 1, 8)
    with site.up():
        operator.create(jobset("set", roles))
        lab.wait(lambda: sum(map(is_gated, lab.pods())) == 25, "the pods")
        site.job("set", "queued")
        site.submit("eval", 8)  # it would not fit beside the role that has room
        lab.running("eval", 8)
        assert sum(map(is_gated, lab.pods())) == 25

        site.vacate(lab.racks["r002"])

        nodes = runs(site, "set", ranks)
        assert (racks_by_slice(nodes[:16], 16), racks_by_slice(nodes[16:], 4)) == ([1], [1, 1])
        assert site.cli.run("hosts", "default/set", "--role", "sample").stdout.split() == nodes[16:]
        lab.running("set-watch-0", 1)
        assert HOSTNAME not in lab.pods("set-watch-0")[0]["spec"].get("nodeSelector", {})
        swaps(site, "set", ranks, 20)


def test_each_role_gets_the_nodes_of_its_own_selector_but_not_a_pool_of_its_own(site, lab, operator):
    def on(rack, slice):
        clique = lab.api.get(path("nodes", lab.racks[rack][0]))["metadata"]["labels"][CLIQUE]
        return pod_template(slice=slice, restart_safe=True, pod_spec={"nodeSelector": {CLIQUE: clique}})

    def in_pool(pool, slice):
        return pod_template(slice=slice, annotations={"rackward.dev/pool": pool})

    ranks = jobset_ranks("prefill", 1, 8) + jobset_ranks("decode", 1, 16)
    with site.up():
        operator.create(jobset("set", {"prefill": (1, 8, on("r001", 4)), "decode": (1, 16, on("r002", 16))}))
        operator.create(jobset("two", {"a": (1, 2, in_pool("default", 2)), "b": (1, 1, in_pool("other", 1))}))

        assert list(map(rack_of, runs(site, "set", ranks))) == ["r001"] * 8 + ["r002"] * 16
        swaps(site, "set", ranks, 20)
        assert "names the pools default, other" in site.job("two", "rejected")["reason"]
        site.tells("two", "names the pools default, other", "rackward.dev/pool")
        assert sum(map(is_gated, lab.pods())) == 3


def test_a_jobset_that_restarts_its_jobs_runs_again_on_the_same_nodes(site, lab, operator):
    ranks = jobset_ranks("train", 2, 8)
    with site.up(restart_failed=True):
        url = operator.create(jobset("set", {"train": (2, 8, trainer(16))}))
        nodes, uids = runs(site, "set", ranks), site.uids()
        lab.end_pod(lab.pods("set-train-1")[0], success=False)
        lab.wait(lambda: lab.job("set-train-1")["status"].get("conditions"), "a Job of the set to fail")

        lab.api.patch(url, {"status": {"restarts": 1}})
        for job in ("set-train-0", "set-train-1"):
            lab.api.delete(path("jobs", job, "default"))

        lab.wait(lambda: not uids & site.uids(), "the first attempt's pods to go")
        assert runs(site, "set", ranks) == nodes
        assert lab.job("set-train-1")["metadata"]["labels"][f"{JOBSET}restart-attempt"] == "1"


def group_ranks(group, size):
    return [f"serve-{group}", *(f"serve-{group}-{index}" for index in range(1, size))]


@pytest.mark.parametrize("startup", ["LeaderCreated", "LeaderReady"])
def test_each_group_of_a_leader_worker_set_is_a_job_even_if_its_workers_appear_late(
    site, lab, operator, startup
):
    with site.up():
        url = operator.create(leader_worker_set("serve", 2, 8, trainer(8), startup))
        for group in (0, 1):
            assert racks_by_slice(runs(site, f"serve-{group}", group_ranks(group, 8)), 8) == [1]

        spare = swaps(site, "serve-1", group_ranks(1, 8), 3)

        assert site.tells("serve", "Group serve-1", spare)["involvedObject"]["kind"] == "LeaderWorkerSet"
        lab.api.patch(url, {"spec": {"replicas": 1}})
        lab.api.patch(path("statefulsets", "serve", "default"), {"spec": {"replicas": 1}})
        site.status_when(
            lambda status: {node["job"] for node in status["nodes"].values()} == {None, "default/serve-0"},
            "the second group to give up its nodes",
        )


def test_a_group_whose_leader_dies_is_created_anew_on_its_survivors_and_a_spare(site, lab, operator):
    ranks = group_ranks(0, 8)
    with site.up():
        operator.create(leader_worker_set("serve", 1, 8, trainer(8), "LeaderReady"))
        before, uids = runs(site, "serve-0", ranks), site.uids()

        lab.kill_node(before[0])

        lab.wait(lambda: not uids & site.uids(), "the workers to go with their leader")
        assert list(changes(before, runs(site, "serve-0", ranks, without=before[0]))) == [0]


def test_a_pytorch_jobs_master_is_rank_0_of_its_workers_slice(site, lab, operator):
    ranks = ["torch-master-0", *(f"torch-worker-{index}" for index in range(15))]
    with site.up():
        url = operator.create(pytorch_job("torch", 15, trainer(16)))
        assert racks_by_slice(runs(site, "torch", ranks), 16) == [1]

        swaps(site, "torch", ranks, 11)

        for one in lab.pods():
            lab.end_pod(one)
        operator.conclude(url, "Succeeded")
        assert site.job("torch", "finished")["outcome"] == "finished"


def test_a_pytorch_job_that_would_not_come_back_is_never_stopped_and_borrows_no_spare(site, lab, operator):
    ranks = ["torch-master-0", "torch-worker-0"]
    rack = site.leave_only("r001")
    with site.up():
        site.train("llm")
        operator.create(pytorch_job("torch", 1, trainer(2), restart="Never"))
        site.job("torch", "queued")
        site.vacate(lab.racks["r002"])
        nodes, uids = runs(site, "torch", ranks), site.uids()
        assert not set(nodes) & set(rack)
        assert site.tells("torch", "restartPolicy", "Never", "OnFailure")

        site.cli.run("node", "drain", nodes[0])
        lab.gpu_fault(nodes[1])

        site.job("torch", "degraded")
        site.submit("next", 2)  # by the time this runs, a stop would have been made
        lab.running("next", 2)
        assert uids <= site.uids()


def test_a_gang_whose_budget_would_allow_no_eviction_borrows_no_spare(site, lab):
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "kept"}}}
    lab.create(
        {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "pdb"}, "spec": spec}
    )
    site.leave_only("r001")
    with site.up():
        site.train("llm")
        site.submit("kept", 1, labels={"app": "kept"})
        site.job("kept", "queued")

        site.submit("plain", 1)

        lab.running("plain", 1)
        site.waits_at_gate("kept", 1)


def test_cancel_ends_a_train_job_and_not_only_its_jobset(site, lab, operator):
    with site.up():
        url = operator.create(train_job("set", 4, trainer(4)))
        runs(site, "set", jobset_ranks("node", 1, 4))
        assert site.tells("set", "4 pods")["involvedObject"]["kind"] == "TrainJob"

        site.cli.run("cancel", "default/set")

        lab.wait(lambda: not lab.api.find(url) and not lab.pods(), "the TrainJob and its pods to go")
        site.job("set", "cancelled")


def test_an_mpi_jobs_launcher_starts_unpinned_with_its_workers(site, lab, operator):
    ranks = [f"mpi-worker-{index}" for index in range(16)]
    site.occupy(site.leave_only("r001")[:3])
    with site.up():
        operator.create(mpi_job("mpi", 16, trainer(16)))
        site.job("mpi", "queued")
        site.waits_at_gate("mpi-launcher", 1)

        site.vacate(lab.racks["r001"][:3])

        launched_on = lab.running("mpi-launcher", 1)
        [launcher] = lab.pods("mpi-launcher")
        assert HOSTNAME not in launcher["spec"].get("nodeSelector", {})
        nodes = runs(site, "mpi", ranks)
        swaps(site, "mpi", ranks, 1 if nodes[:1] == launched_on else 0)


def test_plain_pods_are_a_gang_by_their_label_and_a_replacement_gets_the_spare(site, lab):
    ranks = [f"bare-{rank}" for rank in range(8)]
    with site.up():
        for rank in reversed(range(8)):
            lab.create(gang_pod("bare", 8, rank, restart_safe=True))
        before = runs(site, "bare", ranks)
        assert racks_by_slice(before, 8) == [1]

        lab.kill_node(before[2])
        site.status_when(lambda status: status["nodes"][before[2]]["health"] == "failed", "a verdict")
        # No controller would replace the pod, so Rackward leaves that to its owner.
        lab.api.delete(path_of(lab.api.get(path("pods", "bare-2", "default"))), gracePeriodSeconds=0)
        lab.create(gang_pod("bare", 8, 2, restart_safe=True))

        [(rank, spare)] = changes(before, runs(site, "bare", ranks)).items()
        assert (rank, rack_of(spare)) == (2, rack_of(before[2]))
        for one in filter(is_running, lab.pods()):
            lab.end_pod(one)
        site.job("bare", "finished")


def test_a_gang_that_kueue_places_with_no_workload_only_loses_rackwards_gate(site, lab):
    gates = {"schedulingGates": [{"name": GATE}, {"name": TOPOLOGY_GATE}]}
    topology = {"kueue.x-k8s.io/podset-required-topology": CLIQUE}
    nodes = lab.racks["r002"][:8]
    with site.up():
        site.submit("tas", 8, annotations=topology, pod_spec=gates)

        def left_to_kueue():
            return [one["spec"]["schedulingGates"] for one in lab.pods("tas")] == [
                [{"name": TOPOLOGY_GATE}]
            ] * 8

        lab.wait(left_to_kueue, "Rackward to remove its gate")
        for one, node in zip(lab.pods("tas"), nodes, strict=True):
            assert "nodeSelector" not in one["spec"]
            lab.api.patch(path_of(one), {"spec": {"nodeSelector": {HOSTNAME: node}, "schedulingGates": None}})
        assert lab.running("tas", 8) == nodes
        uids = site.uids("tas")

        lab.gpu_fault(nodes[0])

        status = site.status_when(lambda status: status["nodes"][nodes[0]]["health"] == "failed", "a verdict")
        assert status["jobs"][status["nodes"][nodes[1]]["job"]]["kind"] == "hosted"
        site.train("llm")
        assert (site.uids("tas"), site.status()["totals"]["swaps"]) == (uids, 0)
        assert "Kueue" in site.cli.run("doctor", "--config", "rackward.toml").stdout
