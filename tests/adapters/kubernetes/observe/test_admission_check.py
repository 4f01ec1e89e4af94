"""What Rackward makes of a gang whose Workload has its AdmissionCheck, and what `doctor` says of queues."""

import json

import msgspec
import pytest

from rackward.adapters.kubernetes.act.check_fallback import ClusterQueue
from rackward.adapters.kubernetes.act.check_states import backoff_after, is_backing_off, seconds_at
from rackward.adapters.kubernetes.api.objects import Pod, Workload
from rackward.adapters.kubernetes.observe.admission_check import (
    CLAIM,
    CONTROLLER,
    AdmissionCheck,
    Flavor,
    as_admitted,
    checks_in,
)
from rackward.adapters.kubernetes.observe.gang_members import PodSorter
from rackward.adapters.kubernetes.observe.kueue import Quota, Quotas
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS, read_blueprint
from rackward.adapters.kubernetes.options import Options
from rackward.adapters.kubernetes.queue_checks import judge_queues
from support.kube_kinds import KUEUE, make
from support.kube_objects import GPU, condition, indexed_job, pod_template
from support.workloads import gang_pod, jobset, leader_worker_set

FLAVORS = [
    make("ResourceFlavor", "gb200", spec={"nodeLabels": {"gpu": "gb200"}}),
    make("ResourceFlavor", "gb300", spec={"nodeLabels": {"gpu": "gb300"}}),
    make("ResourceFlavor", "tas", spec={"topologyName": "racks"}),
]
CLAIMED = json.dumps(
    {"retries": 1, "until": seconds_at("2030-01-01T00:00:30Z"), "flavors": {"main": ["gb300"]}}
)


def checks(controller=CONTROLLER, active=True, **annotations):
    check = make("AdmissionCheck", "rackward", spec={"controllerName": controller})
    check["metadata"]["annotations"], check["status"] = (
        annotations,
        {"conditions": [condition("Active", str(active))]},
    )
    return checks_in([msgspec.convert(check, AdmissionCheck)], msgspec.convert(FLAVORS, list[Flavor]))


def quota(*conditions, claim="", active=True, flavors=None, given=None, **status):
    sets = flavors or {"main": "gb200"}
    status |= {"conditions": [condition(each, "True") for each in conditions]}
    status |= {"admissionChecks": [{"name": "rackward", "state": "Pending"}]}
    if "QuotaReserved" in conditions:
        each = [{"name": name, "flavors": {GPU: sets[name]}, "count": 2} | (given or {}) for name in sets]
        status["admission"] = {"podSetAssignments": each}
    spec = {"active": active, "podSets": [{"name": name, "count": 2} for name in sets]}
    meta = {"annotations": {CLAIM: claim} if claim else {}}
    return msgspec.convert({"metadata": meta, "spec": spec, "status": status}, Quota)


def gangs_of(workload):
    kind = next(kind for kind in KINDS if kind.name == workload["kind"])
    workload["metadata"] |= {"namespace": "default", "uid": "u"}
    return PodSorter(Options()).sort([], [read_blueprint(kind, msgspec.convert(workload, Workload))], 4).gangs


def suspended_job(**pod):
    return gangs_of(indexed_job("llm", 2, spec={"suspend": True}, **pod))[0]


@pytest.mark.parametrize(
    ("workload", "flavor"),
    [
        (quota(), None),
        (quota("QuotaReserved"), "gb200"),
        (quota("QuotaReserved", "Admitted"), "gb200"),  # Kueue has yet to resume it
        (quota("QuotaReserved", "Evicted"), None),
        (quota("QuotaReserved", "Evicted", claim=CLAIMED), "gb300"),
        (quota(claim=CLAIMED), "gb300"),
        (quota("QuotaReserved", claim=CLAIMED), "gb200"),
        (quota(claim=CLAIMED, active=False), None),
        (quota("Finished", claim=CLAIMED), None),
        (quota(claim='{"retries": "many"'), None),
        (quota("QuotaReserved", given={"topologyAssignment": {"levels": ["rack"]}}), None),
        (quota("QuotaReserved", given={"delayedTopologyRequest": "Pending"}), None),
        (quota("QuotaReserved", given={"count": 1}), None),
    ],
)
def test_a_suspended_job_wants_nodes_of_its_flavor_while_it_has_quota_or_retries(workload, flavor):
    gang = as_admitted(suspended_job(), workload, checks(), None)

    assert (gang.at_check, gang.suspended) == (bool(flavor), not flavor)
    assert gang.templates[0].spec.node_selector.get("gpu") == flavor


def test_anothers_check_changes_nothing():
    gang = suspended_job()
    assert as_admitted(gang, quota("QuotaReserved"), checks("example.org/other"), None) is gang


def test_a_template_with_the_label_alone_waits_for_nodes_only_where_the_gate_is_injected():
    gang, injecting = suspended_job(gated=False), checks(**{"rackward.dev/gate": "injected"})

    assert not as_admitted(gang, quota("QuotaReserved"), checks(), None).at_check
    assert as_admitted(gang, quota("QuotaReserved"), injecting, None).at_check
    assert not as_admitted(suspended_job(managed=False), quota("QuotaReserved"), injecting, None).at_check


def test_each_role_has_the_flavor_of_its_own_pod_set():
    [gang] = gangs_of(jobset("set", dict.fromkeys(("prefill", "decode"), (1, 2, pod_template()))))
    flavors = {"prefill": "gb200", "decode": "gb300"}

    found = as_admitted(gang, quota("QuotaReserved", flavors=flavors), checks(), None)

    assert {role.name: role.template.spec.node_selector["gpu"] for role in found.roles} == flavors


@pytest.mark.parametrize("where", ["labels", "annotations"])
def test_pods_name_their_workload_in_a_label_or_as_newer_kueues_do_in_an_annotation(where):
    pod = gang_pod("bare", 1, 0)
    pod["metadata"] |= {"namespace": "default"}
    pod["metadata"][where][f"{KUEUE}pod-group-name"] = "group"
    [gang] = PodSorter(Options()).sort([msgspec.convert(pod, Pod)], [], 4).gangs
    own = msgspec.convert({"metadata": {"name": "group", "namespace": "default"}}, Quota)

    assert Quotas([own]).of(gang) is own


@pytest.mark.parametrize(
    ("gates", "placer"), [(["admission", "topology"], "rackward"), (["topology"], "kueue")]
)
def test_kueues_topology_gate_means_nothing_until_its_admission_gate_is_off(gates, placer):
    pod = gang_pod("bare", 1, 0)
    pod["spec"]["schedulingGates"] += [{"name": f"{KUEUE}{gate}"} for gate in gates]

    [gang] = PodSorter(Options()).sort([msgspec.convert(pod, Pod)], [], 4).gangs

    assert gang.placer == placer


def test_a_group_with_no_pods_has_its_own_workload_and_not_its_neighbours():
    owners = [{"kind": "LeaderWorkerSet", "uid": "u"}]
    meta = {"name": "leaderworkerset-llm-1-3f2a1", "namespace": "default", "ownerReferences": owners}
    own = msgspec.convert({"metadata": meta}, Quota)

    gangs = gangs_of(leader_worker_set("llm", 2, 2, pod_template()))

    assert {gang.name: Quotas([own]).of(gang) for gang in gangs} == {
        "default/llm-0": None,
        "default/llm-1": own,
    }


def test_the_back_off_doubles_up_to_ten_minutes_whatever_a_claim_says():
    assert list(map(backoff_after, (-1, 0, 1, 2, 5, 10**18))) == [30, 30, 60, 120, 600, 600]


@pytest.mark.parametrize(
    ("until", "claim", "ours"), [("00:30", CLAIMED, True), ("05:00", CLAIMED, False), ("00:30", "", False)]
)
def test_only_a_back_off_that_rackward_asked_for_may_be_cut_short(until, claim, ours):
    waiting = quota(claim=claim, requeueState={"requeueAt": f"2030-01-01T00:{until}Z"})
    assert is_backing_off(waiting, seconds_at("2030-01-01T00:00:00Z")) is ours


def queue(name, flavors, resource=GPU, *rules):
    groups = [{"coveredResources": [resource], "flavors": [{"name": each} for each in flavors]}]
    spec = {"resourceGroups": groups, "admissionChecksStrategy": {"admissionChecks": rules}}
    return msgspec.convert(make("ClusterQueue", name, spec=spec), ClusterQueue)


def test_doctor_names_the_queues_for_gpus_that_have_neither_the_check_nor_a_topology():
    fine = [
        queue("checked", ["gb200"], GPU, {"name": "rackward"}),
        queue("cpus", ["gb200"], "cpu"),
        queue("mixed", ["tas", "gb200"], GPU, {"name": "rackward", "onFlavors": ["gb200"]}),
    ]
    lacking = [
        queue("bare", ["gb200"], GPU, {"name": "other"}),
        queue("half", ["gb200", "gb300"], GPU, {"name": "rackward", "onFlavors": ["gb200"]}),
    ]
    answering = Options(admission_check=True)

    assert [each.result for each in judge_queues(fine, checks(), answering)] == ["ok"]
    [found] = judge_queues(fine + lacking, checks(), answering)
    assert found.result == "warning" and found.found.endswith("quota: bare, half.")


@pytest.mark.parametrize(
    ("found", "answers", "results"),
    [
        (checks(), False, ["failed"]),
        (checks(active=False), True, ["warning"]),
        (checks("example.org/other"), True, ["warning"]),
        (checks("example.org/other"), False, []),
    ],
)
def test_doctor_says_when_the_check_and_the_config_disagree(found, answers, results):
    assert [each.result for each in judge_queues([], found, Options(admission_check=answers))] == results
