"""What `exclusive-topology` and `starts-with` make of a JobSet or a LeaderWorkerSet."""

import msgspec
import pytest

from rackward.adapters.kubernetes.api.objects import Node, Pod, Workload
from rackward.adapters.kubernetes.observe.exclusive import left_behind, with_kin
from rackward.adapters.kubernetes.observe.gang_members import PodSorter
from rackward.adapters.kubernetes.observe.identity import identify
from rackward.adapters.kubernetes.observe.partners import STARTS_WITH, partners_of
from rackward.adapters.kubernetes.observe.terms import ignored_annotations, spec_of
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS, read_blueprint
from rackward.adapters.kubernetes.options import Options
from rackward.events.jobs import Terms
from support.kube_objects import CLIQUE, HOSTNAME, node, pod_template
from support.workloads import JOBSET, LWS, jobset, leader_worker_set, pod

BY_JOB, BY_GROUP = f"alpha.{JOBSET}exclusive-topology", f"{LWS}exclusive-topology"
NODES = {name: msgspec.convert(node(name, name[0]), Node) for name in ("a1", "a2", "a3", "b1", "b2")}


def gang_of(workload, notes=None, pods=(), namespace="default", **options):
    kind = next(kind for kind in KINDS if kind.name == workload["kind"])
    workload["metadata"] |= {"namespace": namespace, "uid": "u", "annotations": notes or {}}
    blueprint = read_blueprint(kind, msgspec.convert(workload, Workload))
    [gang] = PodSorter(Options(**options)).sort(msgspec.convert(pods, list[Pod]), [blueprint], 4).gangs
    return gang


def two_jobs(size=8, **pod):
    return jobset("set", {"w": (2, size, pod_template(**pod))})


def group(size, **fields):
    workload = leader_worker_set("llm", 1, size, pod_template())
    workload["spec"]["leaderWorkerTemplate"] |= fields
    return workload


def member(index, size, gpus=4, gated=True, **spec):
    marks = {f"{LWS}name": "llm", f"{LWS}group-index": "0", f"{LWS}worker-index": str(index)}
    notes = {f"{LWS}size": str(size), BY_GROUP: CLIQUE}
    made = pod(
        f"llm-0-{index}", pod_template(gpus=gpus, gated=gated, labels=marks, annotations=notes, pod_spec=spec)
    )
    made["metadata"] |= {"namespace": "default", "uid": f"p{index}"}
    return made


def cut(gang):
    spec = spec_of(gang)[0]
    return [(role.nodes, role.slice) for role in spec.roles] or [(spec.nodes, spec.slice)]


def clash(one, other):
    return with_kin(Terms(), one).kin.clashes(with_kin(Terms(), other).kin)


@pytest.mark.parametrize("asked", [None, 4, 16])
def test_each_exclusive_job_is_a_slice_whatever_its_annotation_says(asked):
    assert cut(gang_of(two_jobs(slice=asked), {BY_JOB: CLIQUE})) == [(16, 8)]


@pytest.mark.parametrize(
    ("size", "kind", "leader_gpus", "expected"),
    [
        (8, "LeaderWorker", 4, [(4, 4), (4, 4)]),
        (8, "LeaderWorker", 0, [(3, 3), (4, 4)]),
        (13, "LeaderWorker", 4, [(5, 5), (8, 4)]),
        (9, "LeaderExcluded", 4, [(1, None), (8, 4)]),
        (9, "LeaderExcluded", 0, [(8, 4)]),
        (4, "LeaderWorker", 4, [(4, 4)]),
    ],
)
def test_each_exclusive_subgroup_is_a_slice(size, kind, leader_gpus, expected):
    policy = {"subGroupSize": 4, "subGroupPolicyType": kind}
    workload = group(size, subGroupPolicy=policy, leaderTemplate=pod_template(gpus=leader_gpus))

    assert cut(gang_of(workload, {f"{LWS}subgroup-exclusive-topology": CLIQUE})) == expected


def test_subgroups_with_no_topology_do_not_cut_a_group():
    assert cut(gang_of(group(8, subGroupPolicy={"subGroupSize": 2}))) == [(8, None)]


def test_a_group_excludes_those_of_its_namespace_and_a_job_those_of_every_jobset():
    alone, job = gang_of(group(4), {BY_GROUP: CLIQUE}), gang_of(two_jobs(), {BY_JOB: CLIQUE})

    assert clash(alone, gang_of(group(4))) and clash(job, gang_of(two_jobs(), namespace="other"))
    assert not clash(alone, gang_of(group(4), {BY_GROUP: CLIQUE}, namespace="other"))
    assert not clash(alone, job) and not clash(gang_of(group(4)), gang_of(group(4)))


@pytest.mark.parametrize(
    ("size", "notes", "options", "placer"),
    [
        (8, {BY_JOB: "rack"}, {"rack_label": "rack"}, "rackward"),
        (8, {BY_JOB: "rack"}, {}, "kube-scheduler"),
        (8, {BY_JOB: CLIQUE, f"alpha.{JOBSET}node-selector": ""}, {}, "kube-scheduler"),
        (1, {BY_JOB: HOSTNAME}, {}, "rackward"),
    ],
)
def test_rackward_places_only_where_the_domains_are_racks(size, notes, options, placer):
    assert gang_of(two_jobs(size), notes, **options).placer == placer


def test_a_workers_selector_limits_no_repair_and_it_is_replaced_once_its_leader_has_moved():
    gang = gang_of(group(2), {BY_GROUP: CLIQUE}, [member(0, 2), member(1, 2, nodeSelector={CLIQUE: "a"})])

    assert not any(spec.node_selector for spec in gang.shapes.values())
    assert not left_behind(gang, ["a1", "a2"], NODES)
    assert not left_behind(gang, ["a1", "b1"], NODES)  # its next pod would select the same
    assert [each.metadata.name for each in left_behind(gang, ["b1", "b2"], NODES)] == ["llm-0-1"]


def test_a_leader_with_no_gpus_that_runs_in_another_rack_is_replaced():
    leader = member(0, 3, gpus=0, gated=False, nodeName="a3")
    gang = gang_of(group(3, leaderTemplate=pod_template(gpus=0)), {BY_GROUP: CLIQUE}, [leader])

    assert not left_behind(gang, ["a1", "a2"], NODES)
    assert left_behind(gang, ["b1", "b2"], NODES) == gang.followers != []


def test_a_group_that_returns_with_only_such_a_leader_is_a_new_job():
    workload = group(3, leaderTemplate=pod_template(gpus=0))
    ended = identify(gang_of(workload), [], lambda _: False)

    assert identify(gang_of(workload, pods=[member(0, 3, gpus=0)]), [], ended.__eq__) != ended


def test_partners_are_of_its_own_namespace_and_in_a_disaggregated_set_of_its_own_revision():
    assert partners_of(gang_of(group(2), {STARTS_WITH: "llm, decode,decode"})) == ("default/decode",)
    role = group(2)
    marks = {"disaggregatedset.x-k8s.io/name": "chat", "disaggregatedset.x-k8s.io/revision": "1f"}
    role["metadata"] |= {"name": "chat-1f-prefill", "labels": marks}
    assert partners_of(gang_of(role, {STARTS_WITH: "prefill,decode"})) == ("default/chat-1f-decode",)


def test_the_owner_of_another_kind_is_told_that_it_has_no_partners():
    [said] = ignored_annotations(gang_of(two_jobs(), {STARTS_WITH: "decode"}))

    assert said.startswith(STARTS_WITH) and "LeaderWorkerSets" in said
