"""Beside a real Kubernetes control plane and stand-in kubelets, with the rights that the chart gives."""

import pytest

from support import kube_objects
from support.kube_api import path
from support.kube_objects import CLIQUE, HOSTNAME, is_gated, is_running, pod_template
from support.kube_site import changes, control_plane, lab, rack_of, site
from support.workloads import pod

__all__ = ["control_plane", "lab", "site"]

IGNORES_DISRUPTION = {
    "podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
}


def test_a_job_is_placed_in_one_rack_and_a_dead_nodes_index_runs_again_on_a_spare(site, lab):
    with site.up():
        before = site.train("llm")
        uids, dead = site.uids("llm"), before[5]
        [rack] = set(map(rack_of, before))

        lab.kill_node(dead)

        [(rank, spare)] = changes(before, site.runs_again("llm", without=dead)).items()
        assert (rank, rack_of(spare), len(uids & site.uids("llm"))) == (5, rack, 15)
        status = site.status()
        assert (status["totals"]["swaps"], status["drift"]) == (1, [])
        assert site.tells("llm", spare)["involvedObject"]["uid"] == lab.job("llm")["metadata"]["uid"]
        assert spare in lab.kubectl("describe", "job", "llm").partition("Events:")[2]


@pytest.mark.full
@pytest.mark.parametrize("spec", [{}, IGNORES_DISRUPTION], ids=["backoff-limit-0", "pod-failure-policy"])
def test_128_pods_land_on_8_racks_in_rank_order_and_127_run_on_when_a_node_dies(site, lab, spec):
    for rack in (f"r{number:03}" for number in range(4, 13)):
        for number in range(1, 19):
            lab.api.post(path("nodes"), kube_objects.node(f"{rack}-n{number:02}", rack))
    with site.up():
        before = site.train("llm", 128, spec=spec)
        racks = list(map(rack_of, before))
        assert len(set(racks)) == 8 and racks == [rack for rack in racks[::16] for _ in range(16)]
        uids, dead = site.uids("llm"), before[77]

        lab.kill_node(dead)

        [(rank, spare)] = changes(before, site.runs_again("llm", 128, without=dead)).items()
        assert (rank, rack_of(spare), len(uids & site.uids("llm"))) == (77, rack_of(dead), 127)
        status = lab.job("llm")["status"]
        assert not status.get("failed") and not status.get("conditions")


@pytest.mark.full
def test_a_borrower_is_reclaimed_at_the_second_fault_and_a_slice_moves_at_the_third(site, lab):
    site.occupy(lab.racks["r003"])
    with site.up():
        nodes = site.train("llm", 32)
        first, other = rack_of(nodes[0]), rack_of(nodes[16])
        lab.gpu_fault(nodes[0])
        nodes = site.runs_again("llm", 32, without=nodes[0])
        site.submit("pair", 2, pod_spec={"nodeSelector": {CLIQUE: other}})
        lab.running("pair", 2)
        site.submit("eval", 1)
        [lent] = lab.running("eval", 1)
        assert rack_of(lent) == first and site.sees("default/eval", "running")["nodes"][lent]["lent"]

        lab.gpu_fault(nodes[1])

        before, nodes = nodes, site.runs_again("llm", 32, without=nodes[1])
        assert changes(before, nodes) == {1: lent}
        site.job("eval", "queued")
        site.waits_at_gate("eval", 1)
        assert not lab.job("eval")["status"].get("failed")
        site.tells("eval", "default/llm")

        lab.api.delete(path("jobs", "eval", "default"))
        site.job("eval", "cancelled")
        site.vacate(lab.racks["r003"])
        uids = site.uids("llm")
        lab.kill_node(nodes[2])

        moved = changes(nodes, site.runs_again("llm", 32, without=nodes[2]))
        assert list(moved) == list(range(16)) and set(map(rack_of, moved.values())) == {"r003"}
        assert len(uids & site.uids("llm")) == 16
        totals = site.status()["totals"]
        assert (totals["reclaims"], totals["slice_moves"]) == (1, 1)


def fragment(site):
    """Leaves 38 nodes idle, no 16 of them in one rack, and only the Job `small` in r001."""
    lab = site.lab
    site.occupy([*lab.racks["r001"][:8], *lab.racks["r002"][:6], *lab.racks["r003"][:6]])
    site.status_when(lambda status: status["racks"]["r003"]["free"] == 12, "the other pods")
    site.submit("small", 4)
    assert set(map(rack_of, lab.running("small", 4))) == {"r001"}
    site.job("small", "running")
    site.vacate(lab.racks["r001"][:8])


@pytest.mark.full
def test_defrag_clears_a_rack_by_eviction_and_tells_the_moved_job_why(site, lab):
    with site.up(defrag_after=1):
        fragment(site)
        others, asked = site.uids() - site.uids("small"), lab.writes()

        assert set(map(rack_of, site.train("large"))) == {"r001"}

        assert "r001" not in set(map(rack_of, lab.running("small", 4)))
        assert others <= site.uids() and not lab.job("small")["status"].get("failed")
        assert len({request for request in lab.requests()[asked:] if "/eviction" in request}) == 4
        site.tells("small", "default/large")
        assert site.status()["totals"]["defrag_moves"] == 1


@pytest.mark.full
@pytest.mark.parametrize(("allowed", "cleared"), [(0, "r002"), (2, "r002"), (4, "r001")])
def test_a_budget_keeps_the_cheaper_job_out_of_a_plan_unless_all_its_pods_may_go(site, lab, allowed, cleared):
    budget = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "small"},
        "spec": {"minAvailable": 4 - allowed, "selector": {"matchLabels": {"app": "small"}}},
    }
    site.occupy([*lab.racks["r001"][:9], *lab.racks["r003"][:6]])
    with site.up(defrag_after=1):
        site.submit("small", 4, labels={"app": "small"})
        assert set(map(rack_of, lab.running("small", 4))) == {"r001"}
        site.occupy(lab.racks["r002"][:12])
        site.status_when(lambda status: status["racks"]["r002"]["free"] == 6, "the pods in r002")
        site.submit("medium", 6)
        assert set(map(rack_of, lab.running("medium", 6))) == {"r002"}
        lab.create(budget)
        url = path("poddisruptionbudgets", "small", "default")
        lab.wait(lambda: lab.api.get(url)["status"]["currentHealthy"] == 4, "the budget to count its pods")
        site.vacate([*lab.racks["r001"][:9], *lab.racks["r002"][:12]])
        uids = site.uids("small")

        assert set(map(rack_of, site.train("large"))) == {cleared}

        lab.running("small", 4)
        lab.running("medium", 6)
        assert len(site.uids("small") & uids) == 4 * (cleared == "r002")


@pytest.mark.full
def test_observe_mode_advises_a_swap_with_no_right_to_write_and_never_tries(site, lab):
    site.submit("llm", 16, slice=16, gated=False, pod_spec={"nodeSelector": {CLIQUE: "r002"}})
    nodes, uids, asked = lab.running("llm", 16), site.uids("llm"), lab.writes()

    with site.up(mode="observe"):
        assert site.job("llm", "running")["nodes"] == nodes
        lab.gpu_fault(nodes[3])
        status = site.status_when(lambda status: status["advice"]["latest"], "advice")
        [advice] = site.events("--type", "action_advised")

    assert [one["job"] for one in status["advice"]["latest"]] == ["default/llm"]
    assert any(spare in str(advice) for spare in set(lab.racks["r002"]) - set(nodes))
    assert (lab.requests()[asked:], site.uids("llm")) == ([], uids)


def label(lab, nodes, **labels):
    for node in nodes:
        lab.api.patch(path("nodes", node), {"metadata": {"labels": labels}})


def requiring(*terms):
    required = {"nodeSelectorTerms": [{"matchExpressions": list(terms)}]}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}}


@pytest.mark.full
def test_selectors_and_node_affinity_bind_the_placement_and_the_choice_of_a_spare(site, lab):
    label(lab, lab.racks["r003"][4:8], fabric="fast")
    shunned = [lab.racks["r002"][0]]
    terms = (
        {"key": CLIQUE, "operator": "In", "values": ["r002"]},
        {"key": HOSTNAME, "operator": "NotIn", "values": shunned},
    )
    with site.up():
        site.submit("selects", 4, pod_spec={"nodeSelector": {"fabric": "fast"}})
        nodes = site.train("prefers", pod_spec=requiring(*terms))
        assert sorted(lab.running("selects", 4)) == lab.racks["r003"][4:8]

        lab.gpu_fault(nodes[0])

        assert {*nodes, *site.runs_again("prefers", without=nodes[0])} == set(lab.racks["r002"][1:])


@pytest.mark.full
def test_a_tainted_rack_takes_only_the_job_that_tolerates_it(site, lab):
    taint = {"key": "team", "value": "vision", "effect": "NoSchedule"}
    for node in lab.racks["r001"]:
        lab.api.patch(path("nodes", node), {"spec": {"taints": [taint]}})
    site.occupy(lab.racks["r003"])
    with site.up():
        assert set(map(rack_of, site.train("first"))) == {"r002"}
        site.submit("second", 16)
        site.job("second", "queued")

        assert set(map(rack_of, site.train("vision", pod_spec={"tolerations": [taint]}))) == {"r001"}

        site.waits_at_gate("second", 16)
        assert lab.tainted("team") == {node: [taint] for node in lab.racks["r001"]}


@pytest.mark.full
def test_a_node_whose_cpus_are_taken_is_passed_over(site, lab):
    rack = site.leave_only("r001")
    hungry = {"name": "main", "image": "loader", "resources": {"requests": {"cpu": "143500m"}}}
    site.occupy(rack[:14], pod_spec={"containers": [hungry]})
    with site.up():
        site.submit("small", 4)

        assert sorted(lab.running("small", 4)) == rack[14:]


@pytest.mark.full
@pytest.mark.parametrize("mark", ["priority", "label"])
def test_preemptible_pods_count_as_idle_and_give_way(site, lab, mark):
    rack = site.leave_only("r001")
    if mark == "priority":
        lab.api.post(path("priorityclasses"), {"metadata": {"name": "burn-in"}, "value": -10})
        site.occupy(rack, pod_spec={"priorityClassName": "burn-in"})
    else:
        site.occupy(rack, labels={"rackward.dev/preemptible": "true"})
    with site.up():
        assert site.status()["racks"]["r001"]["free"] == 18

        nodes = site.train("llm")

        left = {one["metadata"]["name"] for one in lab.pods() if is_running(one)}
        assert left & set(rack) == set(rack) - set(nodes)


@pytest.mark.full
def test_spares_keep_other_pods_off_but_one_that_tolerates_everything_is_foreign(site, lab):
    rack = site.leave_only("r001")
    with site.up():
        nodes = site.train("llm")
        taken, spare = sorted(set(rack) - set(nodes))
        lab.create(pod("ordinary", pod_template(managed=False)))
        pushy = {"tolerations": [{"operator": "Exists"}], "nodeSelector": {HOSTNAME: taken}}
        lab.create(pod("pushy", pod_template(managed=False, pod_spec=pushy)))
        status = site.status_when(lambda status: status["nodes"][taken]["job"], "the pod on the spare")
        assert status["jobs"][status["nodes"][taken]["job"]]["kind"] == "foreign"

        lab.kill_node(nodes[0])

        assert changes(nodes, site.runs_again("llm", without=nodes[0])) == {0: spare}
        assert is_running(lab.api.get(path("pods", "pushy", "default")))
        assert "nodeName" not in lab.api.get(path("pods", "ordinary", "default"))["spec"]


@pytest.mark.full
def test_a_suspended_job_holds_no_node_and_is_placed_whenever_it_is_resumed(site, lab):
    """This is all that Kueue's quota does to a Job: its flavor's selector comes with each admission."""
    url = path("jobs", "llm", "default")
    site.submit("llm", 16, slice=16, spec={"suspend": True})
    with site.up(fault_window=600):  # a suspension is no crash, so no verdict is waited for
        assert not any(node["job"] for node in site.status()["nodes"].values())
        lab.api.patch(url, {"spec": {"template": {"spec": {"nodeSelector": {CLIQUE: "r002"}}}}})
        lab.api.patch(url, {"spec": {"suspend": False}})
        assert set(map(rack_of, site.protects("llm"))) == {"r002"}

        lab.api.patch(url, {"spec": {"suspend": True}})

        site.status_when(lambda status: status["racks"]["r002"]["free"] == 18, "the rack to be free")
        lab.wait(lambda: not lab.tainted() and not lab.pods(), "the spares and the pods to go")
        lab.api.patch(f"{url}/status", {"status": {"startTime": None}})
        lab.api.patch(url, {"spec": {"template": {"spec": {"nodeSelector": {CLIQUE: "r003"}}}}})
        lab.api.patch(url, {"spec": {"suspend": False}})
        assert set(map(rack_of, site.protects("llm"))) == {"r003"}


@pytest.mark.full
def test_the_priority_class_orders_the_queue_and_a_finished_job_makes_room(site, lab):
    site.leave_only("r001")
    lab.api.post(path("priorityclasses"), {"metadata": {"name": "urgent"}, "value": 100})
    with site.up():
        site.train("first")
        site.submit("early", 16)
        site.job("early", "queued")
        site.submit("urgent", 16, pod_spec={"priorityClassName": "urgent"})
        assert site.job("urgent", "queued")["priority"] == 100
        site.waits_at_gate("urgent", 16)  # until it has its pods, others may pass it

        lab.end_job("first")

        site.job("first", "finished")
        site.protects("urgent")
        assert list(map(is_gated, lab.pods("early"))) == [True] * 16
