"""Rackward as Kueue's AdmissionCheck: with the real controllers if they are on PATH, and else stand-ins."""

import json

import pytest

from support.controllers import add_queue, controllers, kueue_workload, queued, set_active
from support.kube_kinds import KUEUE, holds, make, url, url_of
from support.kube_objects import CLIQUE, indexed_job, is_gated, is_running, pod_template
from support.kube_site import lab, rack_of, site
from support.kubernetes import kubernetes_lab
from support.workloads import gang_pod, jobset

__all__ = ["lab", "site"]

pytestmark = pytest.mark.full

CHECKED = {"admission_check": True, "rack_size": 6, "spares": 0}
CLAIM = "rackward.dev/retrying"


@pytest.fixture(scope="module")
def control_plane():
    with kubernetes_lab(racks=2, rack_size=6) as started, controllers(started, "kueue", "jobset", "lws"):
        yield started


def checked_queue(lab, nodes, preempts=False, **priorities):
    lab.create(make("AdmissionCheck", "rackward", spec={"controllerName": "rackward.dev/placement"}))
    add_queue(lab, "main", 4 * nodes, preempts, **priorities)
    strategy = {"admissionChecks": [{"name": "rackward"}]}
    lab.api.patch(url("ClusterQueue", "main"), {"spec": {"admissionChecksStrategy": strategy}})


def submit(lab, name, size, priority="", **more):
    lab.create(queued(indexed_job(name, size, **{"slice": size} | more), "main", priority))


def workload_when(lab, name, condition, what):
    return lab.wait(lambda: (one := kueue_workload(lab, name)) and condition(one) and one, f"{name} {what}")


def answer(workload):
    return next(iter(workload.get("status", {}).get("admissionChecks", ())), {"state": "", "message": ""})


def retries(workload):
    return json.loads(workload["metadata"].get("annotations", {}).get(CLAIM, "{}")).get("retries", 0)


def backs_off(lab, name):
    """Waits until it has been answered Retry, and has no quota."""

    def waits(one):
        status = one.get("status", {})
        return status.get("requeueState", {}).get("requeueAt") and "admission" not in status

    return workload_when(lab, name, waits, "to back off")


def admitted(lab, name):
    return workload_when(lab, name, lambda one: holds(one, "Admitted"), "to be admitted")


def fragment(site):
    """Takes a node of each rack, so that no slice of 6 fits. Returns those."""
    site.occupy(taken := [nodes[0] for nodes in site.lab.racks.values()])
    return taken


def test_a_gang_with_no_room_frees_its_quota_keeps_its_hold_and_is_let_in_once_its_rack_clears(site, lab):
    checked_queue(lab, 6)
    taken = fragment(site)
    with site.up(**CHECKED, hold_after=1):
        submit(lab, "big", 6)
        waiting = backs_off(lab, "big")
        assert "rack" in answer(waiting)["message"] and not lab.pods("big")
        held = lab.wait(lambda: len(found := lab.tainted()) >= 5 and found, "a hold")

        submit(lab, "small", 2)
        assert not held.keys() & lab.running("small", 2)
        assert "keeps 2 nodes" in answer(kueue_workload(lab, "small"))["message"]
        lab.end_job("small")

        # As if the back-off were over.
        lab.api.patch(url_of("Workload", waiting) + "/status", {"status": {"requeueState": None}})
        workload_when(lab, "big", lambda one: retries(one) >= 2, "to retry again")
        waiting = backs_off(lab, "big")
        assert held.keys() <= lab.tainted().keys() and not site.events("--type", "hold_released")

        site.vacate(taken)

        assert len(set(map(rack_of, lab.running("big", 6)))) == 1
        let_in = holds(kueue_workload(lab, "big"), "Admitted")["lastTransitionTime"]
        assert let_in < waiting["status"]["requeueState"]["requeueAt"]
        workload_when(lab, "big", lambda one: not retries(one), "to lose its claim")
        assert len(site.events("--type", "job_placed")) == 2


def test_defrag_clears_a_rack_for_a_gang_that_is_backing_off(site, lab):
    checked_queue(lab, 12, high=10)
    first, second = lab.racks.values()
    site.occupy(second[:3] + second[3:])
    with site.up(**CHECKED, defrag_after=20):
        submit(lab, "low", 2, restart_safe=True)
        assert set(lab.running("low", 2)) <= set(first)
        site.vacate(second[3:])
        submit(lab, "big", 6, "high")
        backs_off(lab, "big")

        assert set(lab.running("big", 6)) == set(first)
        lab.wait(lambda: len({*lab.placement("low").values()} & {*second}) == 2, "low to run again")


def test_what_never_fits_is_rejected_and_runs_once_its_owner_has_mended_it(site, lab):
    checked_queue(lab, 8)
    odd = queued(indexed_job("odd", 8), "main")
    odd["metadata"]["annotations"] = {"rackward.dev/slice": "8"}
    with site.up(**CHECKED):
        lab.create(odd)
        workload_when(lab, "odd", lambda one: one["spec"]["active"] is False, "to be deactivated")
        site.tells("odd", "cannot place it")
        assert not lab.pods("odd")

        lab.kubectl("annotate", "job", "odd", "--overwrite", "rackward.dev/slice=4")
        set_active(lab, "odd", True)
        lab.running("odd", 8)


def test_what_is_not_rackwards_passes_and_so_does_all_in_a_paused_or_released_pool(site, lab):
    checked_queue(lab, 40)
    fragment(site)
    with site.up(**CHECKED):
        submit(lab, "plain", 1, managed=False)
        submit(lab, "cpu", 1, gpus=0)
        for name in ("plain", "cpu"):
            assert "places only GPU pods" in answer(admitted(lab, name))["message"]
        submit(lab, "big", 6)
        backs_off(lab, "big")

        site.cli.run("pause")
        assert "paused" in answer(admitted(lab, "big"))["message"]
        site.cli.run("release")
        submit(lab, "late", 2)
        lab.running("late", 2)


def test_observe_mode_lets_all_pass(site, lab):
    checked_queue(lab, 6)
    fragment(site)
    with site.up(**CHECKED, mode="observe"):
        submit(lab, "big", 6)
        assert "observe mode" in answer(admitted(lab, "big"))["message"]


def test_it_is_placed_on_the_nodes_of_its_flavor_which_only_the_flavor_tolerates(site, lab):
    checked_queue(lab, 6)
    taint = {"key": "team", "value": "a", "effect": "NoSchedule"}
    for node in lab.racks["r002"]:
        lab.api.patch(url("Node", node), {"spec": {"taints": [taint]}})
    spec = {"nodeLabels": {CLIQUE: "r002"}, "tolerations": [taint | {"operator": "Equal"}]}
    lab.api.patch(url("ResourceFlavor", "main"), {"spec": spec})
    with site.up(**CHECKED):
        submit(lab, "llm", 4)
        assert set(map(rack_of, lab.running("llm", 4))) == {"r002"}
        assert "on rack r002" in answer(kueue_workload(lab, "llm"))["message"]
        assert len(site.events("--type", "job_placed")) == 1


def test_kueues_victim_gives_its_nodes_to_the_preemptor_and_is_admitted_again_later(site, lab):
    checked_queue(lab, 6, preempts=True, high=10)
    site.leave_only("r001")
    with site.up(**CHECKED):
        submit(lab, "low", 4, restart_safe=True, ignores_sigterm=True, grace=15)
        lab.running("low", 4)

        submit(lab, "big", 6, "high")

        lab.running("big", 6)
        assert not lab.pods("low")
        lab.end_job("big")
        lab.running("low", 4)
        assert len(site.events("--type", "job_placed")) == 3


def test_nodes_are_given_up_if_the_quota_has_gone_to_another_meanwhile(site, lab):
    checked_queue(lab, 6)
    taken = fragment(site)
    with site.up(**CHECKED, start_timeout=10):
        submit(lab, "big", 6)
        backs_off(lab, "big")
        submit(lab, "small", 2)
        lab.running("small", 2)

        site.vacate(taken)

        workload_when(lab, "big", lambda one: not retries(one), "to lose its claim")
        site.job("big", "queued")
        lab.wait(lambda: not lab.tainted(), "its nodes to be free")
        lab.end_job("small")
        lab.running("big", 6)


def test_a_jobset_a_group_of_a_service_and_a_group_of_pods_wait_for_nodes_without_quota(site, lab):
    checked_queue(lab, 12)
    site.occupy(taken := [node for nodes in lab.racks.values() for node in nodes[:5]])
    group = {"size": 2, "workerTemplate": pod_template(slice=2, pod_spec={"restartPolicy": "Always"})}
    with site.up(**CHECKED):
        lab.create(queued(jobset("set", {"train": (2, 2, pod_template(slice=2))}), "main"))
        lab.create(
            queued(
                make("LeaderWorkerSet", "llm", spec={"replicas": 2, "leaderWorkerTemplate": group}), "main"
            )
        )
        for rank in range(2):
            pod = queued(gang_pod("bare", 2, rank, slice=2), "main")
            pod["metadata"]["labels"][f"{KUEUE}pod-group-name"] = "bare"
            pod["metadata"]["annotations"][f"{KUEUE}pod-group-total-count"] = "2"
            lab.create(pod)
        for name in ("set", "llm", "bare"):
            backs_off(lab, name)
        assert all(is_gated(pod) for pod in lab.pods() if pod["metadata"]["name"] not in taken)

        site.vacate(taken)

        lab.wait(lambda: sum(map(is_running, lab.pods())) == 10, "all to run")
        for name in ("set", "llm-0", "llm-1", "bare"):
            assert site.job(name, "running")
        assert len(site.events("--type", "job_placed")) == 4

        # Kueue deletes the pods of a group that it evicts, and their successors must not keep the nodes.
        evicted = kueue_workload(lab, "llm")
        name = f"llm-{evicted['metadata']['name'].split('-')[2]}"
        lab.api.patch(url_of("Workload", evicted), {"spec": {"active": False}})
        assert not site.job(name, "queued")["nodes"]
        lab.api.patch(url_of("Workload", evicted), {"spec": {"active": True}})
        site.job(name, "running")


def test_it_goes_on_after_kill_9_in_a_back_off_and_between_nodes_and_quota(site, lab):
    def set_quota(nodes):
        gpus = "/spec/resourceGroups/0/flavors/0/resources/2/nominalQuota"
        steps = json.dumps([{"op": "replace", "path": gpus, "value": str(4 * nodes)}])
        lab.kubectl("patch", "clusterqueue", "main", "--type=json", "--patch", steps)

    checked_queue(lab, 6)
    taken = fragment(site)
    with site.up(**CHECKED) as running:
        submit(lab, "big", 6)
        backs_off(lab, "big")
        site.kill_9(running)
    set_quota(0)
    site.vacate(taken)
    with site.up(**CHECKED) as running:
        nodes = site.job("big", "starting")["nodes"]
        lab.wait(lambda: set(nodes) <= lab.tainted().keys(), "its nodes to be kept")
        site.kill_9(running)
    set_quota(6)
    with site.up(**CHECKED):
        assert lab.running("big", 6) == nodes


def test_the_watchdog_lets_all_pass_and_rackward_later_takes_back_the_quota_of_what_cannot_start(site, lab):
    checked_queue(lab, 12)
    taken = fragment(site)
    with site.up(**CHECKED, fail_open_after=6, start_timeout=10) as running:
        submit(lab, "big", 6)
        backs_off(lab, "big")
        site.kill_9(running)
    submit(lab, "plain", 1, managed=False)
    config = site.configure(**CHECKED)
    with site.cli.started("watchdog", "--config", config, "--every", "1s") as watchdog:
        assert "watchdog" in answer(admitted(lab, "plain"))["message"]
        site.waits_at_gate("big", 6)
        watchdog.wait_for_output("Answered Kueue for default/job-")
    with site.up(**CHECKED):
        backs_off(lab, "big")
        lab.wait(lambda: not lab.pods("big"), "its pods to go")
        lab.end_job("plain")
        site.vacate(taken)
        lab.running("big", 6)
