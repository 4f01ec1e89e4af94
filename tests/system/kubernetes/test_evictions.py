"""Drains, taints and health monitors: a rank that loses its pod runs again, and no other is touched."""

import pytest
import yaml

from support.kube_api import STRATEGIC, path
from support.kube_objects import CLIQUE, condition, is_gated
from support.kube_site import changes, control_plane, lab, rack_of, site
from support.kubernetes import CHART

__all__ = ["control_plane", "lab", "site"]

pytestmark = pytest.mark.full

RETRIES = {"backoffLimit": 6}


def moved(site, before, rank):
    """Waits until the rank runs elsewhere. It must be the only one, and stay in its rack."""
    lab = site.lab
    lab.wait(lambda: lab.placement("llm").get(rank, before[rank]) != before[rank], f"rank {rank} to move")
    after = lab.running("llm", len(before))
    assert list(changes(before, after)) == [rank] and rack_of(after[rank]) == rack_of(before[rank])
    assert site.job("llm", "running")["nodes"] == after
    return after


def report(lab, node, kind, status, reason, message):
    patch = {"status": {"conditions": [condition(kind, status, reason) | {"message": message}]}}
    lab.api.patch(path("nodes", f"{node}/status"), patch, STRATEGIC)


def test_the_guides_job_is_repaired_after_a_gpu_fault_and_survives_a_drain_and_a_taint(site, lab):
    _, job = yaml.safe_load_all((CHART.parents[1] / "kubernetes" / "indexed-job.yaml").read_text())
    with site.up():
        lab.create(job)
        nodes, uids = site.protects("llm", 32), site.uids("llm")

        lab.gpu_fault(broken := nodes[3])
        nodes = moved(site, nodes, 3)
        assert site.tells("llm", broken, nodes[3], "Xid 79")["reason"] == "NodeSwapped"
        assert site.tells(broken, "Xid 79")["reason"] == "NodeFailed"
        assert "Xid 79" in lab.kubectl("describe", "node", broken).partition("Events:")[2]

        lab.kubectl("drain", drained := nodes[20], "--ignore-daemonsets")
        nodes = moved(site, nodes, 20)
        site.tells("llm", f"Rank 20 from {drained} to {nodes[20]}", "cordoned")

        lab.kubectl("taint", "node", nodes[21], "example.org/repair=now:NoExecute")
        moved(site, nodes, 21)
        site.tells("llm", f"{nodes[21]} no longer takes its pods")
        assert len(uids & site.uids("llm")) == 29 and not lab.job("llm")["status"].get("failed")


def test_a_rank_whose_node_is_drained_with_no_spare_left_is_not_called_running(site, lab):
    rack = site.leave_only("r001")
    with site.up():
        nodes = site.train("llm", spec=RETRIES)
        spares = sorted(set(rack) - set(nodes))
        lab.kubectl("cordon", *spares)

        lab.kubectl("drain", nodes[2])

        site.job("llm", "degraded")
        lab.wait(lambda: any(map(is_gated, lab.pods("llm"))), "the replacement to wait at the gate")
        lab.kubectl("uncordon", spares[0])
        assert moved(site, nodes, 2)[2] == spares[0]


def test_alarms_that_are_the_applications_cost_no_node_and_a_suspect_node_takes_its_rank_back(site, lab):
    with site.up():
        nodes = site.train("llm", spec=RETRIES)
        report(lab, nodes[0], "AcceleratedHardwareReady", "False", "DCGMError", "failed to initialize DCGM")
        report(lab, nodes[1], "SysLogsXIDError", "True", "SysLogsXIDErrorIsNotHealthy", "ErrorCode:45 PCI:2;")
        report(lab, nodes[2], "AcceleratedHardwareReady", "False", "NvidiaXID121Error", "detected XID-121")
        status = site.status_when(lambda status: status["nodes"][nodes[2]]["health"] == "suspect", "a doubt")
        assert [status["nodes"][node]["health"] for node in nodes[:2]] == ["healthy"] * 2
        lab.wait(lambda: nodes[2] in lab.tainted(), "the suspect node to be fenced")

        lab.end_pod(lab.pods("llm")[2], success=False)
        lab.gpu_fault(nodes[9])

        moved(site, nodes, 9)


def test_a_job_that_no_node_matches_waits_says_why_and_runs_once_nodes_join(site, lab):
    with site.up():
        site.submit("llm", 4, pod_spec={"nodeSelector": {"gpu": "gb300"}})

        assert site.tells("llm", "nodeSelector gpu=gb300")["reason"] == "Waiting"

        site.job("llm", "queued")
        lab.kubectl("label", "nodes", f"--selector={CLIQUE}=r003", "gpu=gb300")
        assert set(map(rack_of, lab.running("llm", 4))) == {"r003"}


def test_scaling_a_job_up_and_down_stops_none_of_the_pods_that_it_keeps(site, lab):
    def scale(size):
        lab.api.patch(path("jobs", "llm", "default"), {"spec": {"completions": size, "parallelism": size}})
        nodes = lab.running("llm", size)
        site.status_when(lambda status: status["jobs"]["default/llm"]["nodes"] == nodes, "the new size")
        site.job("llm", "running")

    with site.up():
        site.submit("llm", 4, restart_safe=False)
        lab.running("llm", 4)
        site.job("llm", "running")
        uids = site.uids("llm")

        scale(8)
        scale(4)

        assert site.uids("llm") == uids and list(site.status()["jobs"]) == ["default/llm"]


def test_a_job_that_is_deleted_as_soon_as_it_succeeds_has_finished(site, lab):
    with site.up():
        site.submit("llm", 2)
        lab.running("llm", 2)
        site.job("llm", "running")
        url = path("jobs", "llm", "default")
        version = lab.api.get(url)["metadata"]["resourceVersion"]

        lab.end_job("llm")
        next(job for _, job in lab.api.watch(path("jobs"), version) if job["status"].get("completionTime"))
        lab.api.delete(url)

        assert site.job("llm", "finished")["outcome"] == "finished"


def test_healthy_pods_keep_their_grace_when_a_drain_moves_their_slice(site, lab):
    with site.up():
        nodes = site.train("llm", spec=RETRIES, pod_spec={"terminationGracePeriodSeconds": 600})
        rack = rack_of(nodes[0])
        version = lab.api.get(path("pods", namespace="default"))["metadata"]["resourceVersion"]
        lab.kubectl("cordon", *sorted(set(lab.racks[rack]) - set(nodes)))

        lab.kubectl("drain", nodes[2])

        changed = (pod for _, pod in lab.api.watch(path("pods"), version))
        peer = next(
            pod["metadata"]
            for pod in changed
            if pod["spec"].get("nodeName") == nodes[0] and "deletionTimestamp" in pod["metadata"]
        )
        assert peer["deletionGracePeriodSeconds"] == 600
        lab.wait(lambda: rack not in map(rack_of, lab.running("llm", 16)), "the slice to move")


def test_a_job_scaled_to_less_than_its_slice_is_still_repaired(site, lab):
    with site.up():
        site.train("llm", spec=RETRIES)
        lab.api.patch(path("jobs", "llm", "default"), {"spec": {"completions": 12, "parallelism": 12}})
        nodes = lab.running("llm", 12)
        site.status_when(lambda status: status["jobs"]["default/llm"]["nodes"] == nodes, "the new size")

        lab.gpu_fault(nodes[0])

        moved(site, nodes, 0)


def test_a_borrower_whose_owner_takes_back_its_consent_is_not_evicted(site, lab):
    site.leave_only("r001")
    with site.up():
        nodes = site.train("llm", spec=RETRIES)
        site.submit("eval", 2)
        lab.running("eval", 2)
        uids = site.uids("eval")
        lab.kubectl("annotate", "job", "eval", "rackward.dev/interactive=true")
        site.tells("eval", "added interactive to")

        lab.gpu_fault(nodes[0])

        site.tells("llm", "has lost")
        assert site.job("llm", "degraded") and site.uids("eval") == uids
