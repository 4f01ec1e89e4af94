"""Gangs with `min-nodes`, in two racks that take one slice each, and have no node to spare."""

import pytest

from support.controllers import add_queue, controllers, kueue_workload, queued
from support.kube_api import path
from support.kube_builtins import stateful_set
from support.kube_kinds import holds, url, url_of
from support.kube_objects import indexed_job, is_gated, is_running, pod_template
from support.kube_site import lab, rack_of, site
from support.kubernetes import kubernetes_lab
from support.ray_and_kubeflow import elastic_job
from support.workloads import jobset

__all__ = ["lab", "site"]

pytestmark = pytest.mark.full

POLICY = {
    "rack_size": 2,
    "max_slice": 2,
    "spares": 0,
    "restart_time": 1,
    "resize_time": 1,
    "move_cooldown": 1,
}
SIZE = "rackward.dev/size"
NOTES = {"rackward.dev/min-nodes": "2", SIZE: "4"}  # the size is for where Rackward writes none
POD = {"slice": 2, "restart_safe": True, "annotations": NOTES}
JOB = path("jobs", "llm", "default")


@pytest.fixture(scope="module")
def control_plane():
    with (
        kubernetes_lab(racks=2, rack_size=2) as started,
        controllers(started, "kueue", "jobset", "training-operator"),
    ):
        yield started


def is_ours(pod):
    return pod["metadata"]["name"].startswith("llm-")


def pods_run(lab, size, gated):
    """Waits until so many of its pods run, all told that size, and the rest are gated. Returns the nodes."""

    def nodes():
        pods = sorted(filter(is_ours, lab.pods()), key=lambda one: one["metadata"]["name"])
        first, rest = pods[:size], pods[size:]
        told = all(is_running(one) and one["metadata"]["annotations"].get(SIZE) == str(size) for one in first)
        whole = len(pods) == size + gated and told and all(map(is_gated, rest))
        return whole and [one["spec"]["nodeName"] for one in first]

    return lab.wait(nodes, f"{size} pods to run, and {gated} to wait", 120)


def runs(site, size, gated=0):
    nodes = pods_run(site.lab, size, gated)

    def agrees(status):
        job = status["jobs"].get("default/llm", {})
        return (job.get("state"), job.get("nodes")) == ("running", nodes)

    site.status_when(agrees, f"llm to run on {nodes}")
    return nodes


def start_small(site, workload=None):
    """Returns its nodes, and those that keep it small."""
    site.occupy(taken := site.lab.racks["r002"])
    site.status_when(lambda status: all(status["nodes"].get(n, {}).get("job") for n in taken), "the others")
    site.lab.create(workload or indexed_job("llm", 4, **POD))
    return runs(site, 2, gated=2), taken


def watchdog(site):
    """With the chart's rights for it, which are fewer than Rackward's."""
    site.lab.kubeconfig_for("rackward", "rackward-watchdog")
    config = (site.cli.home / "rackward.toml").read_text()
    site.cli.write("watchdog.toml", config.replace(".rackward.kube", ".rackward-watchdog.kube"))
    return site.cli.started("watchdog", "--config", "watchdog.toml", "--every", "1s", "--ungate")


def finish(lab):
    for one in filter(is_running, lab.pods()):
        if is_ours(one):
            lab.end_pod(one)


def test_a_job_goes_on_without_a_slice_through_a_restart_of_rackward_and_grows_back(site, lab):
    with site.up(**POLICY) as running:
        lab.submit("llm", 4, **POD)  # its backoffLimit is 0
        before = runs(site, 4)

        lab.kill_node(before[0])

        assert runs(site, 2, gated=2) == before[2:]
        assert site.tells("llm", "2 of its 4 pods", "wait at the gate")["reason"] == "Resized"
        uids = site.uids()
        site.kill_9(running)
    with site.up(**POLICY):
        assert runs(site, 2, gated=2) == before[2:] and site.uids() == uids

        lab.mend_node(before[0])
        site.cli.run("node", "return", before[0])

        after = runs(site, 4)
        assert (after[:2], {*after[2:]}) == (before[2:], {*before[:2]})
        assert site.tells("llm", "all its 4 pods")["reason"] == "Resized"
        job = lab.job("llm")
        assert (job["metadata"]["generation"], job["status"].get("failed", 0)) == (1, 0)


@pytest.mark.parametrize(
    "workload",
    [
        stateful_set("llm", 4, "Parallel", **POD),
        jobset("llm", {"workers": (2, 2, pod_template(**POD))}),
        elastic_job("llm", 4, 2, **POD),
    ],
    ids=lambda workload: workload["kind"],
)
def test_another_kind_starts_small_grows_and_shrinks(site, lab, workload):
    with site.up(**POLICY):
        small, taken = start_small(site, workload)

        site.vacate(taken)
        assert runs(site, 4)[:2] == small

        lab.gpu_fault(small[1])
        assert {*runs(site, 2, gated=2)} == {*taken}


@pytest.mark.parametrize("kind", ["Job", "JobSet"])
def test_a_workload_that_finishes_while_it_is_small_completes(site, lab, kind):
    workload = jobset("llm", {"workers": (2, 2, pod_template(**POD))}) if kind == "JobSet" else None
    with site.up(**POLICY):
        start_small(site, workload)

        finish(lab)

        site.job("llm", "finished")
        own, done = (url(kind, "llm"), "Completed") if workload else (JOB, "Complete")
        lab.wait(lambda: holds(lab.api.get(own), done), f"the {kind} to complete")


def test_a_size_that_its_owner_sets_stands(site, lab):
    def scale(size):
        lab.api.patch(JOB, {"spec": {"completions": size, "parallelism": size}})

    with site.up(**POLICY):
        small, taken = start_small(site)
        uids = site.uids("llm")

        scale(6)
        assert runs(site, 2, gated=4) == small and site.uids("llm") == uids

        scale(4)
        site.vacate(taken)
        runs(site, 4)

        scale(2)
        assert runs(site, 2) == small
        assert not lab.job("llm")["status"].get("failed")


def test_a_release_brings_back_the_full_size_in_whole_slices_once_there_is_room(site, lab):
    def release(*more):
        return site.cli.run("release", "--config", "rackward.toml", *more).stdout

    with site.up(**POLICY):
        small, taken = start_small(site)
        uids = site.uids("llm")

        assert "the racks have no room for its other slices" in release().partition("Left as it is")[2]
        assert pods_run(lab, 2, gated=2) == small and site.uids("llm") == uids

        site.vacate(taken)
        assert "by starting all its pods again" in release("--dry-run") and site.uids("llm") == uids
        release()

        assert runs(site, 4) == [*small, *taken]
        assert not lab.job("llm")["status"].get("failed")


def test_a_job_whose_pods_cannot_be_created_again_does_not_hold_up_a_release(site, lab):
    limits = {"limits": [{"type": "Container", "max": {"cpu": "100m"}}]}
    with site.up(**POLICY):
        small, taken = start_small(site)
        site.cli.run("node", "fail", taken[0], "--reason", "a test")
        lab.wait(lambda: taken[0] in lab.tainted(), "the taint")
        site.vacate(taken)
        lab.api.post(path("limitranges", "", "default"), {"metadata": {"name": "tiny"}, "spec": limits})

        with site.cli.started("release", "--return-nodes", "--config", "rackward.toml"):
            try:
                lab.wait(lambda: not any(map(is_running, lab.pods())), "its pods to stop")
                lab.wait(lambda: not lab.tainted(), "the taint to go")
            finally:
                lab.api.delete(path("limitranges", "tiny", "default"))

            assert pods_run(lab, 4, gated=0) == [*small, *taken]


def test_the_watchdog_keeps_a_small_job_small_and_lets_it_complete(site, lab):
    with site.up(**POLICY, fail_open_after=6) as running:
        small, taken = start_small(site, indexed_job("llm", 4, spec={"backoffLimit": 6}, **POD))
        site.kill_9(running)
    site.vacate(taken)

    with watchdog(site):
        lab.evict(evicted := lab.pods("llm")[1])
        lab.wait(lambda: evicted["metadata"]["uid"] not in site.uids(), "the pod to go")
        assert pods_run(lab, 2, gated=2) == small

        finish(lab)

        lab.wait(lambda: holds(lab.job("llm"), "Complete"), "the Job to complete")


@pytest.mark.parametrize("heir", ["rackward", "watchdog"])
def test_a_growth_that_rackward_dies_in_is_finished(site, lab, heir):
    slow = POD | {"ignores_sigterm": True, "annotations": NOTES | {"rackward.dev/checkpoint": "8s"}}
    with site.up(**POLICY, fail_open_after=6) as running:
        _, taken = start_small(site, indexed_job("llm", 4, **slow))
        site.vacate(taken)

        def saving():
            return sum("deletionTimestamp" in one["metadata"] for one in lab.pods() if is_ours(one)) == 2

        lab.wait(saving, "both ranks to be evicted")
        site.kill_9(running)

    with site.up(**POLICY) if heir == "rackward" else watchdog(site):
        pods_run(lab, 4, gated=0)
        assert not lab.job("llm")["status"].get("failed")


def test_a_small_job_that_is_suspended_comes_back_at_the_size_that_fits(site, lab):
    with site.up(**POLICY):
        _, taken = start_small(site)

        lab.api.patch(JOB, {"spec": {"suspend": True}})
        lab.wait(lambda: not any(map(is_ours, lab.pods())), "its pods to go")
        site.vacate(taken)
        lab.api.patch(JOB, {"spec": {"suspend": False}})

        runs(site, 4)


@pytest.mark.parametrize(
    ("pod", "why"),
    [
        ({"restart_safe": False}, "it is not restart-safe"),
        ({"annotations": NOTES | {"rackward.dev/checkpoint": "5m"}}, "longer to save"),
        ({"grace": 300}, "longer to save"),
    ],
    ids=["unsafe", "checkpoint", "grace"],
)
def test_a_release_stops_no_small_job_that_might_lose_work(site, lab, pod, why):
    with site.up(**POLICY):
        small, taken = start_small(site, indexed_job("llm", 4, **POD | pod))
        uids = site.uids("llm")
        site.cli.run("release", "--config", "rackward.toml")
        site.vacate(taken)

        printed = site.cli.run("release", "--config", "rackward.toml").stdout

        assert why in " ".join(printed.partition("Left as it is")[2].split())
        assert pods_run(lab, 2, gated=2) == small and site.uids("llm") == uids


@pytest.mark.parametrize("awaited", [False, True])
def test_under_kueue_it_shrinks_unless_kueue_would_evict_it_for_that(site, lab, awaited):
    add_queue(lab, "main", gpus=16)
    with site.up(**POLICY):
        lab.create(queued(indexed_job("llm", 4, **POD), "main"))
        before = runs(site, 4)
        workload = kueue_workload(lab, "llm")
        conditions = workload["status"]["conditions"]
        if any(one["type"] == "PodsReady" for one in conditions):  # a real Kueue with waitForPodsReady
            awaited = True
        elif awaited:
            ready = conditions[0] | {"type": "PodsReady", "status": "True", "reason": "Started"}
            status = {"status": {"conditions": [*conditions, ready]}}
            lab.api.patch(f"{url_of('Workload', workload)}/status", status)
        if awaited:
            assert site.tells("llm", "waitForPodsReady")["reason"] == "FixedSize"

        lab.gpu_fault(before[0])

        if awaited:
            assert len(site.job("llm", "degraded")["nodes"]) == 4
        else:
            assert {*map(rack_of, runs(site, 2, gated=2))} == {rack_of(before[2])}
        now = kueue_workload(lab, "llm")
        assert now["metadata"]["uid"] == workload["metadata"]["uid"] and not holds(now, "Evicted")


def test_its_owner_is_told_of_a_bad_value_and_of_a_workload_that_keeps_its_size(site, lab):
    with site.up(**POLICY):
        lab.submit("big", 2, annotations={"rackward.dev/min-nodes": "3"})
        lab.create(stateful_set("set", 2, **POD))

        assert site.tells("big", "min-nodes=3", "no more than")["reason"] == "AnnotationIgnored"
        assert site.tells("set", "podManagementPolicy")["reason"] == "FixedSize"
        site.job("big", "running")
