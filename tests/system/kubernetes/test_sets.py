"""JobSets and LeaderWorkerSets: with the real controllers if they are on PATH, and else with stand-ins."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from support.controllers import controllers, real_program
from support.kube_kinds import JOBSET, LWS, labels, make, url
from support.kube_objects import CLIQUE, index_of, indexed_job, is_gated, is_running, pod_template
from support.kube_site import changes, lab, rack_of, site
from support.kubernetes import kubernetes_lab

__all__ = ["lab", "site"]

pytestmark = pytest.mark.full
EXAMPLES = Path(__file__).parents[3] / "deploy" / "kubernetes"
BY_JOB = {f"alpha.{JOBSET}exclusive-topology": CLIQUE}
BY_GROUP = {f"{LWS}exclusive-topology": CLIQUE}
SMALL = {"rack_size": 6, "max_slice": 4, "spares": 0}


@pytest.fixture(scope="module")
def control_plane():
    with kubernetes_lab(3, 6) as started, controllers(started, "jobset", "lws"):
        yield started


def annotated(thing, notes):
    return thing | {"metadata": thing.get("metadata", {}) | {"annotations": notes or {}}}


def jobs(name, replicas, size, notes=None, **pod):
    template = annotated({"spec": indexed_job("", size, **pod)["spec"]}, notes)
    return {"name": name, "replicas": replicas, "template": template}


def jobset(lab, *roles, notes=None, **spec):
    lab.create(annotated(make("JobSet", "set", spec={"replicatedJobs": roles, **spec}), notes))


def server(**pod):
    return pod_template(pod_spec={"restartPolicy": "Always"}, **pod)


def serve(lab, groups, size, notes=None, name="llm", group=None, **spec):
    template = {"size": size, "workerTemplate": server(), **(group or {})}
    spec |= {"replicas": groups, "leaderWorkerTemplate": template}
    lab.create(annotated(make("LeaderWorkerSet", name, spec=spec), notes))


def rolling(**words):
    return {"type": "RollingUpdate", "rollingUpdateConfiguration": words}


def roll(lab, **group):
    """To a template with the label `version`."""
    group["workerTemplate"] = {"metadata": {"labels": {"version": "2"}}}
    lab.api.patch(url("LeaderWorkerSet", "llm"), {"spec": {"leaderWorkerTemplate": group}})


def rolled(lab):
    return {one["metadata"]["name"] for one in lab.pods() if is_running(one) and "version" in labels(one)}


def runs(site, sizes, without=()):
    """Waits until just these gangs run whole, off those nodes. Returns the nodes of each."""

    def nodes(status):
        placed = {
            name: job for name, job in status["jobs"].items() if job["kind"] == "placed" and job["nodes"]
        }
        found = {name[8:]: job["nodes"] for name, job in placed.items() if job["state"] == "running"}
        used = {node for own in found.values() for node in own}
        bound = {one["spec"]["nodeName"] for one in site.lab.pods() if is_running(one)}
        whole = {name: len(own) for name, own in found.items()} == sizes and len(placed) == len(sizes)
        return whole and used.isdisjoint(without) and used <= bound and found

    return nodes(site.status_when(nodes, f"{sizes} to run"))


def racks(nodes, *sizes):
    """The one rack of each run of so many ranks."""
    left = iter(nodes)
    return [rack for size in sizes for [rack] in [{rack_of(next(left)) for _ in range(size)}]]


def rest_of_rack(lab, nodes):
    return [node for node in lab.racks[rack_of(nodes[0])] if node not in nodes]


# JobSet


def test_each_job_of_an_exclusive_jobset_has_a_rack_through_repairs_until_it_is_cancelled(site, lab):
    with site.up(**SMALL):
        jobset(lab, jobs("w", 2, 3), notes=BY_JOB)
        first = runs(site, {"set": 6})["set"]
        assert len({*racks(first, 3, 3)}) == 2
        followers = [one for one in lab.pods() if index_of(one)]
        assert len(followers) == 4 and all(CLIQUE in one["spec"]["nodeSelector"] for one in followers)

        lab.gpu_fault(first[0])
        second = runs(site, {"set": 6}, [first[0]])["set"]
        lab.gpu_fault(first[4])
        third = runs(site, {"set": 6}, [first[4]])["set"]
        assert [*changes(first, second), *changes(second, third)] == [0, 4]
        assert racks(third, 3, 3) == racks(first, 3, 3)

        # The other Job's rack has room, but it must go to the empty one.
        site.occupy(node for node in rest_of_rack(lab, third[3:]) if node != first[4])
        site.status_when(lambda status: not status["racks"][rack_of(third[3])]["free"], "a full rack")
        lab.gpu_fault(third[5])
        fourth = runs(site, {"set": 6}, [third[5]])["set"]
        assert fourth[:3] == third[:3] and racks(fourth, 3, 3)[1] not in racks(first, 3, 3)

        site.cli.run("cancel", "default/set")
        lab.wait(lambda: not lab.api.find(url("JobSet", "set")), "the JobSet to go")


def test_an_exclusive_jobset_keeps_its_racks_through_a_restart(site, lab):
    with site.up(**SMALL):
        jobset(lab, jobs("w", 2, 2), notes=BY_JOB, failurePolicy={"maxRestarts": 1})
        before, old = runs(site, {"set": 4}), site.uids()

        lab.kubelet.crash(lab.pods("set-w-1")[1])

        lab.wait(lambda: not old & site.uids(), "the old pods to go")
        assert runs(site, {"set": 4}) == before


def test_an_exclusive_replicated_job_shares_no_rack_with_the_others_which_do(site, lab):
    with site.up(**SMALL):
        jobset(lab, jobs("decode", 2, 2, slice=2), jobs("prefill", 2, 2, BY_JOB))

        one, two, *own = racks(runs(site, {"set": 8})["set"], 2, 2, 2, 2)

        assert one == two and len({one, *own}) == 3


def test_prefill_holds_nothing_while_decode_does_not_fit_and_then_they_start_together(site, lab):
    blockers = [nodes[n] for nodes in [*lab.racks.values()][1:] for n in range(3)]
    site.occupy(blockers)
    with site.up(**SMALL):
        jobset(lab, jobs("prefill", 1, 2, slice=2), jobs("decode", 2, 4, slice=4))
        site.tells("set", "role decode")
        site.waits_at_gate("set-prefill-0", 2)
        assert not site.job("set", "queued")["nodes"] and not lab.tainted()

        site.submit("other", 4)
        lab.running("other", 4)
        lab.end_job("other")
        site.vacate(blockers)

        runs(site, {"set": 10})
        assert [one["job"].startswith("default/set") for one in placements(site)] == [False, True]


def placements(site):
    return [one.get("event", one) for one in site.events("--type", "job_placed")]


def test_kube_scheduler_places_a_gang_whose_domains_are_not_racks_and_its_owner_is_told(site, lab):
    with site.up(**SMALL):
        jobset(lab, jobs("w", 1, 2), notes=dict.fromkeys(BY_JOB, "kubernetes.io/os"))

        lab.running("set-w-0", 2)

        site.tells("set", "kube-scheduler places it", "kubernetes.io/os", CLIQUE)


# LeaderWorkerSet


def test_each_exclusive_group_has_a_rack_through_repairs_and_one_too_many_is_told_why(site, lab):
    both = {"llm-0": 2, "llm-1": 2}
    with site.up(**SMALL):
        serve(lab, 2, 2, BY_GROUP)
        first = runs(site, both)
        assert racks(first["llm-0"], 2) != racks(first["llm-1"], 2)

        lab.gpu_fault(first["llm-0"][0])
        second = runs(site, both, first["llm-0"][:1])
        assert second["llm-0"][1] == first["llm-0"][1] and second["llm-1"] == first["llm-1"]

        site.occupy(rest_of_rack(lab, first["llm-1"]))
        site.status_when(
            lambda status: not status["racks"][rack_of(first["llm-1"][0])]["free"], "a full rack"
        )
        lab.gpu_fault(first["llm-1"][1])
        third = runs(site, both, first["llm-1"])
        assert racks(third["llm-1"], 2) != racks(third["llm-0"], 2)

        lab.kubectl("scale", "leaderworkerset/llm", "--replicas=4")
        site.tells("llm", f"{LWS}exclusive-topology keeps it out of")


@pytest.mark.parametrize(
    ("size", "kind", "slices"), [(4, "Worker", (2, 2)), (5, "Worker", (3, 2)), (5, "Excluded", (1, 2, 2))]
)
def test_each_exclusive_subgroup_is_a_slice_in_a_rack_of_its_own(site, lab, size, kind, slices):
    policy = {"subGroupPolicy": {"subGroupSize": 2, "subGroupPolicyType": f"Leader{kind}"}}
    with site.up(**SMALL):
        serve(lab, 1, size, {f"{LWS}subgroup-exclusive-topology": CLIQUE}, group=policy)
        before = runs(site, {"llm-0": size})["llm-0"]
        lab.gpu_fault(before[-1])

        after = runs(site, {"llm-0": size}, before[-1:])["llm-0"]

        assert len({*racks(after, *slices)[-2:]}) == 2 and after[:-1] == before[:-1]


def test_a_leader_with_no_gpus_goes_where_its_exclusive_workers_will_be(site, lab):
    site.occupy(lab.racks["r001"][:5])
    with site.up(**SMALL):
        serve(lab, 1, 3, BY_GROUP, group={"leaderTemplate": server(gpus=0), "restartPolicy": "None"})
        before = runs(site, {"llm-0": 2})["llm-0"]
        site.occupy(rest_of_rack(lab, before))
        site.status_when(lambda status: not status["racks"][rack_of(before[0])]["free"], "a full rack")

        lab.gpu_fault(before[1])

        after = runs(site, {"llm-0": 2}, before)["llm-0"]
        assert [rack_of(lab.api.get(url("Pod", "llm-0"))["spec"]["nodeName"])] == racks(after, 2)


def test_a_service_scales_to_zero_and_back_and_a_cancelled_group_returns(site, lab):
    def scale(replicas):
        lab.kubectl("scale", "leaderworkerset/llm", f"--replicas={replicas}")

    with site.up(**SMALL):
        serve(lab, 1, 2, startupPolicy="LeaderReady")
        runs(site, {"llm-0": 2})
        first = site.uids()
        scale(2)
        runs(site, {"llm-0": 2, "llm-1": 2})
        second = site.uids() - first

        site.cli.run("cancel", "default/llm-1")
        lab.wait(lambda: not second & site.uids(), "its pods to go")
        runs(site, {"llm-0": 2, "llm-1": 2})
        assert first < site.uids()

        scale(0)
        site.status_when(
            lambda status: all(rack["free"] == 6 for rack in status["racks"].values()), "all free"
        )
        scale(1)
        runs(site, {"llm-0": 2})


@pytest.mark.parametrize("startup", ["LeaderCreated", "LeaderReady"])
def test_on_a_full_fleet_a_roll_keeps_each_groups_nodes_from_a_waiting_job(site, lab, startup):
    sizes = {"llm-0": 3, "llm-1": 3}
    site.leave_only("r001")
    with site.up(**SMALL):
        serve(lab, 2, 3, startupPolicy=startup, rolloutStrategy=rolling(partition=1))
        before = runs(site, sizes)
        site.submit("waiting", 3)
        site.job("waiting", "queued")

        roll(lab)
        lab.wait(lambda: rolled(lab) == {"llm-1", "llm-1-1", "llm-1-2"}, "the group above the partition")
        lab.api.patch(url("LeaderWorkerSet", "llm"), {"spec": {"rolloutStrategy": rolling(partition=0)}})
        lab.wait(lambda: len(rolled(lab)) == 6, "both groups")

        assert runs(site, sizes) == before and all(map(is_gated, lab.pods("waiting")))


def test_on_a_full_fleet_a_group_that_rolls_to_another_size_goes_before_a_waiting_job(site, lab):
    site.leave_only("r001")
    with site.up(**SMALL):
        serve(lab, 1, 4)
        runs(site, {"llm-0": 4})
        site.submit("waiting", 4)
        site.job("waiting", "queued")

        roll(lab, size=3)

        runs(site, {"llm-0": 3})
        assert all(map(is_gated, lab.pods("waiting")))


def test_a_surge_group_is_placed_in_the_free_rack_and_gives_it_back(site, lab):
    sizes = {"llm-0": 2, "llm-1": 2}
    with site.up(**SMALL):
        serve(lab, 2, 2, BY_GROUP, rolloutStrategy=rolling(maxSurge=1, maxUnavailable=0))
        before = runs(site, sizes)

        roll(lab)

        lab.wait(lambda: rolled(lab) == {"llm-0", "llm-0-1", "llm-1", "llm-1-1"}, "the roll to end")
        assert runs(site, sizes) == before
        assert [one["job"][:13] for one in placements(site)][2:] == ["default/llm-2"]


def test_on_a_full_fleet_a_surge_group_waits_without_harm_and_the_roll_ends_once_there_is_room(site, lab):
    sizes = {"llm-0": 3, "llm-1": 3}
    site.leave_only("r001")
    with site.up(**SMALL):
        serve(lab, 2, 3, rolloutStrategy=rolling(maxSurge=1, maxUnavailable=1))
        before, old = runs(site, sizes), site.uids()

        roll(lab)  # the leaders' StatefulSet updates no pod while a later one is not ready

        site.tells("llm", "llm-2", "needs 3 nodes")
        assert site.uids() == old
        site.vacate(lab.racks["r002"])
        lab.wait(lambda: {name[:5] for name in rolled(lab)} == {"llm-0", "llm-1"}, "the roll to end")
        assert runs(site, sizes) == before


@pytest.mark.skipif(not real_program("lws"), reason="needs lws on PATH")
def test_the_roles_of_a_disaggregated_set_start_together_and_roll(site, lab):
    def apply(version):
        template = server(labels={"version": version})
        roles = [
            annotated({"name": name}, {"rackward.dev/starts-with": "prefill,decode"})
            | {"spec": {"replicas": 1, "leaderWorkerTemplate": {"size": size, "workerTemplate": template}}}
            for name, size in (("prefill", 2), ("decode", 4))
        ]
        head = {"apiVersion": "disaggregatedset.x-k8s.io/v1", "kind": "DisaggregatedSet"}
        thing = head | {"metadata": {"name": "chat"}, "spec": {"roles": roles}}
        lab.kubectl("apply", "-f", "-", stdin=yaml.safe_dump(thing))

    def all_run(version):
        return [labels(one)["version"] for one in lab.pods() if is_running(one)] == [version] * 6

    blockers = [nodes[n] for nodes in lab.racks.values() for n in range(3)]
    site.occupy(blockers)
    with site.up(**SMALL), ExitStack() as stack:
        apply("1")
        stack.callback(lab.kubectl, "delete", "disaggregatedset", "chat")
        site.status_when(lambda status: "for role chat-" in str(status["jobs"]), "decode not to fit")
        assert not placements(site)

        site.vacate(blockers)
        lab.wait(lambda: not any(one["metadata"]["name"] in blockers for one in lab.pods()), "room")
        lab.wait(lambda: all_run("1"), "both roles")
        apply("2")
        lab.wait(lambda: all_run("2"), "both roles to roll")


def test_two_services_that_name_each_other_start_together_or_not_at_all(site, lab):
    pair = {"rackward.dev/starts-with": "prefill, decode"}
    blockers = [nodes[n] for nodes in lab.racks.values() for n in range(3)]
    site.occupy(blockers)
    with site.up(**SMALL):
        serve(lab, 2, 2, pair, "prefill")
        site.tells("prefill", "starts with default/decode")
        serve(lab, 1, 4, pair, "decode")
        site.tells("decode", "starts with default/prefill", "for role decode")
        assert not placements(site)

        site.vacate(blockers[:3])

        runs(site, {"prefill-0": 2, "prefill-1": 2, "decode-0": 4})


@pytest.mark.parametrize("name", ["jobset", "leader-worker-sets"])
def test_the_examples_are_accepted(lab, name):
    file = EXAMPLES / f"{name}.yaml"
    made = lab.kubectl("create", "--dry-run=server", "-o", "name", "-f", file)
    assert len(made.split()) == len([*yaml.safe_load_all(file.read_text())])
