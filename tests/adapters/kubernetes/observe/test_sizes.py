"""What `min-nodes` means for each kind of workload, and the size at which a gang is seen."""

import msgspec
import pytest

from rackward.adapters.kubernetes.api.objects import Workload
from rackward.adapters.kubernetes.observe.gang_members import PodSorter
from rackward.adapters.kubernetes.observe.terms import ignored_annotations, spec_of
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS, read_blueprint
from rackward.adapters.kubernetes.options import Options
from support.kube_objects import indexed_job, pod_template
from support.workloads import jobset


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
