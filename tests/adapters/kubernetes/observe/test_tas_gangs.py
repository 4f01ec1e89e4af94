"""What is read from the Workloads and templates of gangs that Kueue's topology-aware scheduling places."""

from types import SimpleNamespace

import msgspec
import pytest

from rackward.adapters.kubernetes.api.objects import Node, Workload
from rackward.adapters.kubernetes.observe.changes import Changed
from rackward.adapters.kubernetes.observe.gang_members import PodSorter
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.kueue_assigned import AssignedNodes
from rackward.adapters.kubernetes.observe.tas_gangs import own_taint_value, standing_of
from rackward.adapters.kubernetes.observe.tas_terms import tas_spec, tas_terms
from rackward.adapters.kubernetes.observe.terms import spec_of
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS, read_blueprint
from rackward.adapters.kubernetes.options import Options
from rackward.events.jobs import Terms
from support.kube_kinds import KUEUE
from support.kube_objects import CLIQUE, GPU, HOSTNAME, node, pod_template
from support.kueue_tas import own_taint, tas_job
from support.workloads import jobset

PACKED = {
    "slices": [
        {"valuesPerLevel": [{"individual": {"prefix": "n", "suffix": ".x", "roots": ["1", "2"]}}]},
        {"valuesPerLevel": [{"universal": "m"}]},
    ]
}
LISTED = {"domains": [{"values": [name], "count": 1} for name in ("n1.x", "n2.x", "m")]}


def quota(assignment=PACKED, levels=(HOSTNAME,), resource=GPU, evicted="", active=True, paused=False):
    placed = {"flavors": {resource: "f"}, "topologyAssignment": {"levels": levels, **assignment}}
    conditions = [{"type": "Evicted", "status": "True", "reason": evicted}] * bool(evicted)
    status = {"admission": {"podSetAssignments": [placed]}, "conditions": conditions}
    meta = {"uid": "u", "annotations": {"rackward.dev/paused": "llm"} if paused else {}}
    return msgspec.convert({"metadata": meta, "spec": {"active": active}, "status": status}, Quota)


def gang_of(workload):
    kind = next(kind for kind in KINDS if kind.name == workload["kind"])
    workload["metadata"] |= {"namespace": "default", "uid": "u"}
    [gang] = (
        PodSorter(Options()).sort([], [read_blueprint(kind, msgspec.convert(workload, Workload))], 4).gangs
    )
    return gang


def spec(workload):
    gang, quotas = gang_of(workload), SimpleNamespace(of=lambda _: quota())
    nodes = {"m": msgspec.convert(node("m", "r"), Node)}
    return tas_spec(
        spec_of(gang)[0], gang, SimpleNamespace(rack_labels={CLIQUE}, nodes=nodes, quotas=quotas), Options()
    )


def asking(**annotations):
    asked = {f"{KUEUE}podset-{key.replace('_', '-')}": value for key, value in annotations.items()}
    return pod_template(gated=False, annotations=asked)


@pytest.mark.parametrize("assignment", [PACKED, LISTED])
def test_both_versions_of_an_assignment_name_its_nodes(assignment):
    assert quota(assignment).hostnames == ["n1.x", "n2.x", "m"]


@pytest.mark.parametrize("how", [{"levels": [CLIQUE]}, {"resource": "cpu"}])
def test_an_assignment_to_racks_or_of_pods_with_no_gpus_takes_no_node(how):
    assert quota(**how).hostnames == []


def test_an_evicted_workload_gives_up_its_nodes():
    assigned, changed = AssignedNodes(), Changed()
    assigned.follow(None, quota(), Changed())
    assert [*assigned.get("m").values()] == ["u"]

    assigned.follow(quota(), quota(evicted="Preempted"), changed)

    assert (assigned.snapshot(), changed.nodes) == ({}, {"n1.x", "n2.x", "m"})


@pytest.mark.parametrize(
    ("how", "standing"),
    [
        ({}, "admitted"),
        ({"evicted": "NodeFailures"}, "returning"),
        ({"evicted": "Preempted"}, "out"),
        ({"evicted": "Deactivated", "active": False}, "out"),
        ({"evicted": "Deactivated", "active": False, "paused": True}, "paused"),
    ],
)
def test_only_a_fault_or_rackwards_own_stop_earns_a_gang_its_nodes_back(how, standing):
    assert standing_of(quota(**how)) == standing


@pytest.mark.parametrize(
    ("roles", "slice", "expected"),
    [
        ({"a": (2, 4, asking(required_topology=CLIQUE))}, 8, []),
        ({"a": (2, 4, asking(slice_required_topology=CLIQUE))}, 4, []),
        ({"a": (2, 4, asking(preferred_topology=CLIQUE))}, 1, []),
        ({"a": (2, 4, asking(required_topology="block"))}, 1, []),
        (
            {
                "a": (1, 8, asking(required_topology=CLIQUE)),
                "b": (1, 8, asking(slice_required_topology=CLIQUE, slice_size="4")),
            },
            None,
            ["a:8:8", "b:8:4"],
        ),
        (
            {
                "lead": (1, 1, asking(required_topology=CLIQUE, group_name="g")),
                "follow": (1, 7, asking(required_topology=CLIQUE, group_name="g")),
            },
            8,
            [],
        ),
    ],
)
def test_kueues_annotations_give_the_slices(roles, slice, expected):
    found = spec(jobset("set", roles))

    assert (found.kind, found.slice, [*map(str, found.roles)]) == ("hosted", slice, expected)


def test_pods_that_kueue_may_pack_on_one_node_are_left_alone():
    found = spec(tas_job("llm", 4, gpus=2))

    assert (found.kind, found.partial) == ("foreign", True)


@pytest.mark.parametrize(
    ("tolerations", "value"),
    [(own_taint("a.llm"), "a.llm"), ((), ""), (own_taint("idle"), ""), (own_taint("no good"), "")],
)
def test_a_gangs_toleration_gives_the_value_of_its_taint_if_a_taint_can_have_it(tolerations, value):
    assert own_taint_value(gang_of(tas_job("llm", 4, tolerations=tolerations))) == value


@pytest.mark.parametrize(("tolerations", "repair"), [((), "rank"), (({"operator": "Exists"},), "none")])
def test_a_gang_that_tolerates_a_failed_node_is_not_repaired(tolerations, repair):
    assert tas_terms(Terms(), gang_of(tas_job("llm", 4, tolerations=tolerations)), quota()).repair == repair
