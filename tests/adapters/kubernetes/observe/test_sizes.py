"""What `min-nodes` means for each kind of workload, and the size at which a gang is seen."""

import msgspec
import pytest

from rackward.adapters.kubernetes.api.objects import Workload
from rackward.adapters.kubernetes.observe.gang_members import PodSorter
from rackward.adapters.kubernetes.observe.terms import ignored_annotations, spec_of
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS, read_blueprint
from rackward.adapters.kubernetes.options import Options
from support.kube_builtins import plain_job, stateful_set
from support.kube_objects import indexed_job, pod_template
from support.ray_and_kubeflow import elastic_job
from support.workloads import jobset, mpi_job, pytorch_job


def least(value, **pod):
    return pod | {"annotations": {"rackward.dev/min-nodes": str(value)}}


def gang_of(workload):
    workload["metadata"] |= {"namespace": "default", "uid": "uid"}
    kind = next(kind for kind in KINDS if kind.name == workload["kind"])
    blueprint = read_blueprint(kind, msgspec.convert(workload, Workload))
    return PodSorter(Options()).sort([], [blueprint], 4).gangs[0]


@pytest.mark.parametrize("value", ["9", "0", "-2", "half", "1.5", "", "9" * 30])
def test_a_bad_least_size_is_ignored_and_named(value):
    gang = gang_of(indexed_job("llm", 8, **least(value)))

    assert spec_of(gang)[0].min_nodes is None
    assert ignored_annotations(gang) == [
        f"rackward.dev/min-nodes={value} (it takes a number of nodes, no more than the workload has)"
    ]


def test_a_job_with_roles_has_no_least_size():
    roles = {"a": (1, 4, pod_template(**least(2, slice=2))), "b": (1, 4, pod_template(slice=4))}

    spec, _ = spec_of(gang_of(jobset("llm", roles)))

    assert (len(spec.roles), spec.min_nodes) == (2, None)


@pytest.mark.parametrize(
    ("workload", "why"),
    [
        (indexed_job("llm", 4, **least(2)), ""),
        (stateful_set("llm", 4, "Parallel", **least(2)), ""),
        (jobset("llm", {"workers": (2, 2, pod_template(**least(2)))}), ""),
        (elastic_job("llm", 4, 2, **least(2)), ""),
        (plain_job("llm", 4, **least(2)), "no Indexed Job"),
        (stateful_set("llm", 4, **least(2)), "not Parallel"),
        (pytorch_job("llm", 4, pod_template(**least(2))), "elasticPolicy.minReplicas"),
        (mpi_job("llm", 4, pod_template(**least(2))), "no PyTorchJob"),
    ],
    ids=lambda each: each["kind"] if isinstance(each, dict) else each,
)
def test_only_a_workload_whose_last_pods_can_wait_is_resized_and_told_its_size(workload, why):
    gang = gang_of(workload)

    assert why in gang.rigid and bool(gang.rigid) == bool(why)
    assert gang.tells_size == (not why)
