"""What Kubeflow's jobs ask for."""

import msgspec
import pytest

from rackward.adapters.kubernetes.api.objects import Workload
from rackward.adapters.kubernetes.observe.gang_members import PodSorter
from rackward.adapters.kubernetes.observe.terms import spec_of
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS, read_blueprint
from rackward.adapters.kubernetes.options import Options
from support.kube_kinds import VERSIONS, make
from support.kube_objects import pod_template
from support.ray_and_kubeflow import elastic_job
from support.workloads import jobset


def read(workload, **meta):
    kind = next(kind for kind in KINDS if kind.name == workload["kind"])
    workload["metadata"] |= {"namespace": "default", "uid": kind.name} | meta
    return read_blueprint(kind, msgspec.convert(workload, Workload))


def sliced(size):
    return {"rackward.dev/slice": str(size)} if size else {}


@pytest.mark.parametrize(
    ("template", "own", "runtime", "namespace", "expected"),
    [(2, 4, 8, "default", 2), (0, 4, 8, "default", 4), (0, 0, 8, "default", 8), (0, 4, 8, "other", 8)],
)
def test_a_train_jobs_annotation_is_between_its_templates_and_its_runtimes(
    template, own, runtime, namespace, expected
):
    owner = {"apiVersion": VERSIONS["TrainJob"], "kind": "TrainJob", "uid": "TrainJob", "controller": True}
    made = jobset("llm", {"node": (1, 8, pod_template(slice=template))})
    blueprints = [
        read(make("TrainJob", "llm", spec={}), annotations=sliced(own), namespace=namespace),
        read(made, annotations=sliced(runtime), ownerReferences=[owner]),
    ]

    [gang] = PodSorter(Options()).sort([], blueprints, 4).gangs

    assert spec_of(gang)[0].slice == expected


def test_the_deadline_of_its_run_policy_is_the_time_limit():
    job = elastic_job("torch", 2, 2) | {"status": {"startTime": "1970-01-01T00:01:00Z"}}
    job["spec"]["runPolicy"] = {"activeDeadlineSeconds": 600}

    assert (read(job).time_limit, read(job).ends_at) == (600, 660)


def test_an_mpi_job_has_no_workers_unless_it_names_a_number():
    job = make("MPIJob", "mpi", spec={"mpiReplicaSpecs": {"Launcher": {}, "Worker": {}}})

    assert [(role.name, role.count) for role in read(job).roles] == [("launcher", 1)]


@pytest.mark.parametrize(("roles", "survives"), [(["Worker"], True), (["PS", "Worker"], False)])
def test_a_tf_job_outlives_only_a_dynamic_worker(roles, survives):
    spec = {"enableDynamicWorker": True, "tfReplicaSpecs": {role: {} for role in roles}}

    assert (not read({"kind": "TFJob", "metadata": {}, "spec": spec}).fragile) == survives
