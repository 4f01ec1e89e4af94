"""The stand-ins for Kueue, JobSet and LeaderWorkerSet do what the real programs do. Rackward is not run."""

import pytest

from support.controllers import add_queue, controllers, kueue_workload, queued, real_program, set_active
from support.kube_kinds import JOBSET, LWS, holds, labels, make, url, url_of
from support.kube_objects import indexed_job, is_running, pod_template
from support.kubernetes import kubernetes_lab

pytestmark = pytest.mark.full
NAMES = ("kueue", "jobset", "lws")


@pytest.fixture(scope="module", params=["stand-in", "real"])
def cluster(request):
    if request.param == "real" and not all(map(real_program, NAMES)):
        pytest.skip("needs kueue, jobset and lws on PATH")
    with kubernetes_lab(1, 12) as lab, controllers(lab, *NAMES, stand_ins=request.param == "stand-in"):
        yield lab


@pytest.fixture
def lab(cluster):
    cluster.reset()
    return cluster


def runs(lab, count, since=None, anew=()):
    """Waits until so many pods run and no other exists, with new pods for the names in `anew`."""

    def pods():
        found = {pod["metadata"]["name"]: pod for pod in lab.pods()}
        whole = len(found) == count and all(map(is_running, found.values()))
        return whole and renewed(since or {}, found) >= set(anew) and found

    return lab.wait(pods, f"{count} pods, with {anew} anew")


def renewed(before, after):
    uids = {pod["metadata"]["uid"] for pod in before.values()}
    return {name for name, pod in after.items() if pod["metadata"]["uid"] not in uids}


def marks(pod, prefix):
    return {key.removeprefix(prefix): value for key, value in labels(pod).items() if key.startswith(prefix)}


def serve(lab, groups, size, **more):
    template = pod_template(
        managed=False, grace=2, ignores_sigterm=True, pod_spec={"restartPolicy": "Always"}
    )
    group = {"size": size, "workerTemplate": template, **more}
    lab.create(make("LeaderWorkerSet", "llm", spec={"replicas": groups, "leaderWorkerTemplate": group}))
    return runs(lab, groups * size)


def jobset(name, **spec):
    role = {"name": "w", "replicas": 2, "template": {"spec": indexed_job("", 2, managed=False)["spec"]}}
    return make("JobSet", name, spec={"replicatedJobs": [role], **spec})


def test_a_group_is_a_leader_that_owns_its_workers_and_restarts_whole(lab):
    first = serve(lab, 2, 2)
    worker = first["llm-1-1"]
    found = marks(worker, LWS)
    assert found.pop("template-revision-hash") == marks(first["llm-1"], LWS)["template-revision-hash"]
    key = "group-key"
    assert found.pop(key) == marks(first["llm-1"], LWS)[key] != marks(first["llm-0"], LWS)[key]
    assert found == {"name": "llm", "group-index": "1", "worker-index": "1"}
    assert {f"{LWS}size": "2", f"{LWS}leader-name": "llm-1"}.items() <= worker["metadata"][
        "annotations"
    ].items()
    [owner] = lab.api.get(url("StatefulSet", "llm-1"))["metadata"]["ownerReferences"]
    assert owner["uid"] == first["llm-1"]["metadata"]["uid"]

    lab.evict(worker)
    second = runs(lab, 4, first, {"llm-1", "llm-1-1"})
    lab.kubelet.crash(second["llm-0-1"])
    third = runs(lab, 4, second, {"llm-0", "llm-0-1"})

    assert renewed(first, second) == {"llm-1", "llm-1-1"}
    assert renewed(second, third) == {"llm-0", "llm-0-1"}


def test_with_no_restart_policy_only_the_lost_worker_is_replaced(lab):
    before = serve(lab, 1, 3, restartPolicy="None")
    lab.evict(before["llm-0-2"])
    assert renewed(before, runs(lab, 3, before, {"llm-0-2"})) == {"llm-0-2"}


def test_a_resize_rolls_down_to_the_partition_and_scaling_keeps_the_other_groups(lab):
    first = serve(lab, 3, 2)

    def change(partition, **spec):
        rollout = {"type": "RollingUpdate", "rollingUpdateConfiguration": {"partition": partition}}
        lab.api.patch(url("LeaderWorkerSet", "llm"), {"spec": {"rolloutStrategy": rollout, **spec}})

    change(2, leaderWorkerTemplate={"size": 3})
    second = runs(lab, 7)
    change(0)
    third = runs(lab, 9)
    change(0, replicas=1)

    assert renewed(first, second) == {"llm-2", "llm-2-1", "llm-2-2"}
    assert [second[f"llm-{n}"]["metadata"]["annotations"][f"{LWS}size"] for n in range(3)] == ["2", "2", "3"]
    assert {name[:5] for name in renewed(second, third)} == {"llm-0", "llm-1"}
    assert not renewed(third, runs(lab, 3))


def test_a_group_that_restarts_below_the_partition_gets_the_old_leader_and_todays_workers(lab):
    before = serve(lab, 1, 2)
    rollout = {"type": "RollingUpdate", "rollingUpdateConfiguration": {"partition": 1}}
    spec = {"rolloutStrategy": rollout, "leaderWorkerTemplate": {"size": 3}}
    lab.api.patch(url("LeaderWorkerSet", "llm"), {"spec": spec})
    lab.evict(before["llm-0-1"])

    sizes = {name: pod["metadata"]["annotations"][f"{LWS}size"] for name, pod in runs(lab, 3).items()}
    assert sizes == {"llm-0": "2", "llm-0-1": "3", "llm-0-2": "3"}


def test_a_jobset_restarts_all_its_jobs_until_it_has_no_restart_left(lab):
    lab.create(jobset("train", failurePolicy={"maxRestarts": 1}))
    first = runs(lab, 4)
    found = marks(first[max(first)], JOBSET)
    assert found.pop("jobset-uid") == lab.api.get(url("JobSet", "train"))["metadata"]["uid"]
    assert len(found.pop("job-key")) == 40
    assert found == {"jobset-name": "train", "replicatedjob-name": "w", "restart-attempt": "0"} | {
        "group-name": "default",
        "priority": "0",
        **dict.fromkeys(("replicatedjob-replicas", "global-replicas", "group-replicas"), "2"),
        **dict.fromkeys(("job-index", "job-global-index", "job-group-index"), "1"),
    }

    lab.kubelet.crash(first[max(first)])
    lab.wait(lambda: {marks(pod, JOBSET)["restart-attempt"] for pod in lab.pods()} == {"1"}, "a restart")
    second = runs(lab, 4)
    lab.kubelet.crash(second[min(second)])

    failed = lab.wait(lambda: holds(lab.api.get(url("JobSet", "train")), "Failed"), "the JobSet to fail")
    assert failed["reason"] == "ReachedMaxRestarts"
    lab.wait(lambda: not any(map(is_running, lab.pods())), "its other Job to go")


def test_kueue_admits_within_quota_and_frees_that_of_an_inactive_workload(lab):
    add_queue(lab, "main", 16, dev=1)
    lab.create(queued(jobset("first"), "main", "dev"))
    runs(lab, 4)
    assert lab.create(queued(indexed_job("second", 3, managed=False), "main"))["spec"]["suspend"]

    def verdict():
        """Kueue 0.19 also says that the pods are not ready."""
        conditions = (kueue_workload(lab, "second") or {}).get("status", {}).get("conditions", ())
        return [(one["type"], one["status"]) for one in conditions if one["type"] != "PodsReady"]

    assert lab.wait(verdict, "Kueue's verdict") == [("QuotaReserved", "False")]
    assert kueue_workload(lab, "first")["spec"]["priority"] == 1

    set_active(lab, "first", False)
    lab.running("second", 3)
    lab.wait(lambda: "admission" not in kueue_workload(lab, "first")["status"], "its admission to end")
    assert holds(kueue_workload(lab, "first"), "Evicted")["reason"] == "Deactivated"
    assert lab.api.get(url("JobSet", "first"))["spec"]["suspend"]

    set_active(lab, "first", True)
    lab.end_job("second")
    lab.running("first-w-1", 2)
    assert holds(kueue_workload(lab, "second"), "Finished")


def test_kueue_preempts_and_requeues_by_priority_and_undoes_a_suspension(lab):
    add_queue(lab, "main", 8, preempts=True, dev=1, prod=1000)
    lab.create(queued(indexed_job("low", 2, managed=False), "main", "dev"))
    lab.running("low", 2)
    high = lab.create(queued(indexed_job("high", 2, managed=False), "main", "prod"))
    lab.running("high", 2)
    evicted = kueue_workload(lab, "low")
    assert holds(evicted, "Evicted")["reason"] == "Preempted" and holds(evicted, "Requeued")

    assert lab.api.patch(url_of("Job", high), {"spec": {"suspend": True}})["spec"]["suspend"]
    lab.wait(lambda: not lab.job("high")["spec"]["suspend"], "Kueue to resume it")

    lab.api.delete(url_of("Job", high))
    lab.running("low", 2)
