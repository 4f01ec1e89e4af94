"""Beside Kueue's topology-aware scheduling: the real Kueue if it is on PATH, and else its stand-in."""

import pytest

from support.controllers import controllers, kueue_workload, real_program
from support.kube_api import path_of
from support.kube_kinds import holds
from support.kube_site import changes, lab, rack_of, site
from support.kubernetes import kubernetes_lab
from support.kueue_tas import add_tas_queue, own_taint, tas_job
from support.stand_ins.kueue_topology import KueueWithTopology, assigned_nodes

__all__ = ["lab", "site"]

pytestmark = pytest.mark.full

SIZE = 4  # in racks of six, which leaves two spares
POLICY = {"rack_size": 6, "max_slice": 4, "protect_from": 3, "incident_size": 4}
ON_SPARES = ({"key": "rackward.dev/spare", "operator": "Exists"},)
with_and_without_toleration = pytest.mark.parametrize("own", [own_taint("llm"), ()], ids=["own", "none"])


@pytest.fixture(scope="module")
def control_plane():
    with kubernetes_lab(racks=2, rack_size=6) as started, controllers(started, "kueue"):
        yield started


def train(site, size=SIZE, **more):
    """Returns its nodes once its spares are fenced."""
    site.lab.create(tas_job("llm", size, **more))
    nodes = site.protects("llm", size)
    assert len(site.lab.tainted()) == size // SIZE * 2
    return nodes


def fill_other_rack(site, nodes):
    site.leave_only(rack_of(nodes[0]))


def waits(lab, name, size, **more):
    lab.create(tas_job(name, size, managed=False, **more))
    lab.wait(lambda: kueue_workload(lab, name), f"the Workload of {name}")


def was_evicted(lab, name):
    conditions = kueue_workload(lab, name)["status"]["conditions"]
    return any(one["type"] == "Evicted" for one in conditions)


def runs_without(site, nodes, size=SIZE):
    def placed():
        found = list(site.lab.placement("llm").values())
        return len(found) == size and {*nodes}.isdisjoint(found)

    site.lab.wait(placed, f"llm to run without {nodes}", 120)
    return site.runs_again("llm", size, without=nodes[0])


@with_and_without_toleration
def test_an_xid_has_kueue_replace_one_node_with_a_spare_that_waiting_work_does_not_get(site, lab, own):
    add_tas_queue(lab)
    with site.up(**POLICY):
        before = train(site, tolerations=own)
        uids = site.uids("llm")
        fill_other_rack(site, before)
        waits(lab, "rival", 1 if own else 2)  # with no toleration, one spare is open to all for a moment

        lab.gpu_fault(before[1])

        after = runs_without(site, before[1:2])
        [(rank, spare)] = changes(before, after).items()
        assert (rank, rack_of(spare), len(uids & site.uids("llm"))) == (1, rack_of(before[1]), SIZE - 1)
        assert not was_evicted(lab, "llm")
        site.tells("llm", f"Kueue is to replace {before[1]}", "79")
        site.tells("llm", f"Kueue has given it {spare} in place of {before[1]}", "Xid 79")
        lab.wait(lambda: all("NodeSwapped" in str(pod["status"]) for pod in lab.pods("llm")), "the condition")
        fenced = {*lab.racks[rack_of(spare)]} - {*after}
        lab.wait(lambda: lab.tainted().keys() == fenced, "only the failed node and the spare to be tainted")
        assert not assigned_nodes(kueue_workload(lab, "rival"))


def test_node_fail_and_drains_each_cost_one_rank_of_a_gang_in_slices(site, lab):
    add_tas_queue(lab)
    with site.up(**POLICY):
        nodes = train(site, 2 * SIZE, slice=SIZE, tolerations=own_taint("llm"))
        assert site.job("llm", "running")["slice"] == SIZE
        acts = {
            0: lambda node: site.cli.run("node", "fail", node, "--reason", "a GPU fault"),
            5: lambda node: site.cli.run("node", "drain", node, "--reason", "firmware"),
            6: lambda node: lab.kubectl("drain", node, "--ignore-daemonsets"),
        }
        for rank, act in acts.items():
            before, uids = nodes, site.uids("llm")

            act(before[rank])

            nodes = runs_without(site, [before[rank]], 2 * SIZE)
            assert list(changes(before, nodes)) == [rank]
            assert rack_of(nodes[rank]) == rack_of(before[rank])
            assert len(uids - site.uids("llm")) == 1
            site.tells("llm", f"{nodes[rank]} in place of {before[rank]} ({before[rank]}", f"for rank {rank}")


def test_a_gang_that_asks_only_for_slices_gets_its_racks_back_and_is_told_what_it_lacks(site, lab):
    add_tas_queue(lab)
    job = tas_job("llm", 2 * SIZE, slice=SIZE, tolerations=own_taint("llm"))
    del job["spec"]["template"]["metadata"]["annotations"]["kueue.x-k8s.io/podset-preferred-topology"]
    with site.up(**POLICY):
        lab.create(job)
        before = site.protects("llm", 2 * SIZE)

        lab.gpu_fault(before[0])

        assert len({*runs_without(site, before[:1], 2 * SIZE)} - {*before}) == 1
        site.tells("llm", "Rackward deactivates its Workload", "podset-preferred-topology")


def test_with_no_node_left_in_its_rack_it_is_admitted_again_in_another(site, lab):
    add_tas_queue(lab)
    with site.up(**POLICY):
        before = train(site, tolerations=own_taint("llm"))
        for spare in lab.tainted():
            site.cli.run("node", "fail", spare, "--reason", "a GPU fault")

        lab.gpu_fault(before[0])

        assert {*map(rack_of, runs_without(site, before[:1]))} == lab.racks.keys() - {rack_of(before[0])}
        site.tells("llm", f"has no node for {before[0]}'s rank")


def test_two_gpu_faults_are_replaced_one_after_the_other(site, lab):
    add_tas_queue(lab)
    with site.up(**POLICY):
        before = train(site, tolerations=own_taint("llm"))
        uids = site.uids("llm")

        for node in before[:2]:
            lab.gpu_fault(node)

        after = runs_without(site, before[:2])
        assert {*map(rack_of, after)} == {rack_of(before[0])}
        assert (len(uids & site.uids("llm")), was_evicted(lab, "llm")) == (SIZE - 2, False)


@with_and_without_toleration
def test_a_gang_that_kueue_evicts_for_two_dead_nodes_gets_its_rack_back(site, lab, own):
    add_tas_queue(lab, urgent=1000)
    with site.up(**POLICY):
        before = train(site, tolerations=own)
        fill_other_rack(site, before)
        waits(lab, "rival", SIZE, priority="urgent" if own else "")

        for node in before[:2]:
            lab.kill_node(node)

        after = runs_without(site, before[:2])
        assert {*map(rack_of, after)} == {rack_of(before[0])}
        assert was_evicted(lab, "llm")
        assert not assigned_nodes(kueue_workload(lab, "rival"))


@pytest.mark.parametrize("through_kueue", [False, True])
def test_a_borrower_gives_its_spare_back(site, lab, through_kueue):
    add_tas_queue(lab)
    with site.up(**POLICY):
        before = train(site)
        uids = site.uids("llm")
        fill_other_rack(site, before)
        if through_kueue:
            lab.create(tas_job("small", 2, slice=1, tolerations=ON_SPARES))
        else:
            site.submit("small", 2, slice=1)
        lent = site.job("small", "running")["nodes"]

        lab.gpu_fault(before[0])

        assert runs_without(site, before[:1])[0] in lent
        assert len(uids & site.uids("llm")) == SIZE - 1
        site.vacate(name for rack in lab.racks.values() for name in rack if rack_of(name) != rack_of(lent[0]))
        lab.running("small", 2)


def test_a_rule_opts_a_gang_in_and_without_one_only_its_node_is_tainted(site, lab):
    add_tas_queue(lab)
    with site.up(**POLICY):
        lab.create(tas_job("llm", SIZE, managed=False, labels={"team": "a"}))
        before, uids = lab.running("llm", SIZE), site.uids("llm")

        lab.gpu_fault(before[0])

        site.tells(before[0], "79")
        lab.wait(lambda: list(lab.tainted()) == before[:1], "a taint on the failed node alone")
        assert site.uids("llm") == uids
        assert site.status()["jobs"]["default/llm"]["kind"] == "foreign"

        config = site.configure(**POLICY)
        config.write_text(config.read_text() + '\n[[rules]]\nlabels = {team = "a"}\n')
        site.cli.run("policy", "apply", config)

        assert list(changes(before, runs_without(site, before[:1]))) == [0]


def test_a_pod_that_crashes_on_a_node_that_is_owed_as_a_spare_comes_back_there(site, lab):
    add_tas_queue(lab)
    site.leave_only("r001")
    lab.create(tas_job("other", 2, managed=False, spec={"backoffLimit": 3}))
    nodes = lab.running("other", 2)
    with site.up(**POLICY):
        lab.create(tas_job("llm", SIZE))
        site.job("llm", "running")
        lab.wait(lambda: "rackward.dev/fence" in str(lab.node(nodes[0])), "the fence")
        uids = site.uids("other")

        lab.api.delete(path_of(lab.pods("other")[0]))

        lab.wait(lambda: len(site.uids("other") - uids) == 1, "its replacement")
        assert (lab.running("other", 2), was_evicted(lab, "other")) == (nodes, False)
        lab.end_job("other")
        lab.wait(lambda: lab.tainted().keys() == {*nodes}, "its nodes to be fenced")


def test_the_nodes_of_a_gang_that_kueue_preempts_go_to_the_preemptor(site, lab):
    add_tas_queue(lab, gpus=4 * SIZE, preempts=True, urgent=1000)
    with site.up(**POLICY, fault_window=600):
        before = train(site, tolerations=own_taint("llm"))
        fill_other_rack(site, before)

        waits(lab, "urgent", SIZE, priority="urgent")

        assert {*map(rack_of, lab.running("urgent", SIZE))} == {rack_of(before[0])}
        assert not was_evicted(lab, "urgent")


@pytest.mark.skipif(bool(real_program("kueue")), reason="only the stand-in can play an older Kueue")
def test_a_kueue_that_ignores_taints_is_made_to_admit_the_gang_again(site, lab, monkeypatch):
    monkeypatch.setattr(KueueWithTopology, "heeds_taints", False)
    add_tas_queue(lab)
    with site.up(**POLICY, start_timeout=30):
        before = train(site, tolerations=own_taint("llm"))

        lab.gpu_fault(before[0])

        assert {*map(rack_of, runs_without(site, before[:1]))} == {rack_of(before[0])}
        site.tells("llm", f"Kueue has not replaced {before[0]} in time")


def test_a_repair_is_finished_after_rackward_is_killed_in_its_midst(site, lab):
    add_tas_queue(lab)
    with site.up(**POLICY) as running:
        before = train(site, tolerations=own_taint("llm"))
        lab.gpu_fault(before[0])
        site.tells("llm", "Kueue is to replace")
        running.process.kill()
        running.process.wait()

    with site.up(**POLICY):
        assert {*map(rack_of, runs_without(site, before[:1]))} == {rack_of(before[0])}


@pytest.mark.parametrize("way_out", ["release", "watchdog"])
def test_a_workload_that_rackward_has_deactivated_is_active_again_without_it(site, lab, way_out):
    add_tas_queue(lab)
    with site.up(**POLICY, checkpoint_time=300, fail_open_after=6) as running:
        before = train(site)
        fill_other_rack(site, before)
        lab.create(tas_job("small", 2, slice=1, tolerations=ON_SPARES, ignores_sigterm=True, grace=300))
        site.job("small", "running")
        lab.gpu_fault(before[0])
        lab.wait(lambda: holds(kueue_workload(lab, "small"), "Evicted"), "the borrower's stop")
        site.tells("small", "Rackward deactivates its Workload")

        running.process.kill()
        running.process.wait()

        lab.kubeconfig_for("rackward", "rackward-watchdog")
        config = site.cli.home / "rackward.toml"
        if way_out == "watchdog":  # with its own rights
            config.write_text(config.read_text().replace(".rackward.kube", ".rackward-watchdog.kube"))

        def active():
            site.cli.run(way_out, "--config", config)
            return kueue_workload(lab, "small")["spec"]["active"]

        lab.wait(active, "its Workload to be active")
        assert "rackward.dev/paused" not in str(kueue_workload(lab, "small")["metadata"].get("annotations"))
        assert [taint["key"] for taint in lab.tainted()[before[0]]] == ["rackward.dev/barred"]
