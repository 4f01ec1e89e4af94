"""Kueue, JobSet and LeaderWorkerSet in a lab: each the real program where there is one, or else a stand-in.

The real one is a program named `kueue`, `jobset` or `lws` on PATH. Beside it, the folder `NAME.manifests`
has the YAML of its custom resource definitions and webhook configurations. Kueue also reads a certificate
for its metrics, which are off here, from a fixed folder: /etc/kueue/metrics/certs.
"""

import base64
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import yaml

from support.kube_api import ApiError, Object
from support.kube_kinds import CUSTOM, JOBSET, KUEUE, LWS, VERSIONS, make, plural, url, url_of
from support.kube_objects import GPU, indexed_job, pod_template
from support.kubernetes import KubernetesLab
from support.nats import free_ports
from support.stand_ins import installation
from support.stand_ins.jobset import JobSets
from support.stand_ins.kubeflow import Trainer, TrainingOperator
from support.stand_ins.kuberay import KubeRay
from support.stand_ins.kueue_topology import KueueWithTopology
from support.stand_ins.lws import LeaderWorkerSets

_STAND_INS = {
    "jobset": JobSets,
    "lws": LeaderWorkerSets,
    "kueue": KueueWithTopology,
}  # Kueue looks for JobSet
_STAND_INS |= {"kuberay": KubeRay, "trainer": Trainer, "training-operator": TrainingOperator}
_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_ADMISSION = "admissionregistration.k8s.io/v1"
_CONFIGS = {
    "kueue": "config.kueue.x-k8s.io/v1beta2",
    "jobset": "config.jobset.x-k8s.io/v1alpha1",
    "lws": "config.lws.x-k8s.io/v1alpha1",
}
_CONVERTED = ("Workload", "LocalQueue", "ClusterQueue", "Cohort", "MultiKueueCluster")  # between versions
_POD_LABELS = {"jobset": f"{JOBSET}jobset-name", "lws": f"{LWS}name"}  # of the pods that a webhook sees


def real_program(name: str) -> Path | None:
    found = shutil.which(name)
    return Path(found) if found and name in _CONFIGS and Path(f"{found}.manifests").is_dir() else None


@contextmanager
def controllers(lab: KubernetesLab, *names: str, stand_ins: bool = False) -> Iterator[dict[str, bool]]:
    """Runs them, and says of each whether it is the real one. `lab.reset` leaves them running."""
    assert set(names) <= _STAND_INS.keys(), names
    programs = {name: None if stand_ins else real_program(name) for name in _STAND_INS if name in names}
    with ExitStack() as stack:
        for name, program in programs.items():
            stack.enter_context(_installed(lab, name, program))
        yield {name: program is not None for name, program in programs.items()}
        lab.remove_custom_objects()  # while their finalizers are still served


def add_queue(
    lab: KubernetesLab,
    name: str,
    gpus: int,
    preempts: bool = False,
    topology: Object | None = None,
    **priorities: int,
) -> None:
    """A Kueue queue for the namespace `default`, and WorkloadPriorityClasses with these values."""
    quotas = {"cpu": "10000", "memory": "10000Gi", GPU: str(gpus)}
    flavor = {"name": name, "resources": [{"name": key, "nominalQuota": n} for key, n in quotas.items()]}
    spec = {
        "namespaceSelector": {},
        "resourceGroups": [{"coveredResources": list(quotas), "flavors": [flavor]}],
        "preemption": {"withinClusterQueue": "LowerPriority" if preempts else "Never"},
    }
    lab.create(make("ResourceFlavor", name, spec=topology or {}))
    lab.create(make("ClusterQueue", name, spec=spec))
    lab.create(make("LocalQueue", name, spec={"clusterQueue": name}))
    for title, value in priorities.items():
        lab.create(make("WorkloadPriorityClass", title, value=value))


def queued(workload: Object, queue: str, priority: str = "") -> Object:
    """The Job or JobSet, for a Kueue queue."""
    marks = {f"{KUEUE}queue-name": queue} | ({f"{KUEUE}priority-class": priority} if priority else {})
    meta = workload["metadata"]
    return workload | {"metadata": meta | {"labels": meta.get("labels", {}) | marks}}


def kueue_workload(lab: KubernetesLab, owner: str) -> Object | None:
    """Kueue's Workload for the job or the group of pods of this name."""
    found = lab.api.items(url("Workload"))
    named = ((one, [one["metadata"], *one["metadata"].get("ownerReferences", ())]) for one in found)
    return next((one for one, metas in named if any(meta["name"] == owner for meta in metas)), None)


def set_active(lab: KubernetesLab, owner: str, active: bool) -> None:
    """How an owner stops and resumes a job under Kueue."""
    workload = lab.wait(lambda: kueue_workload(lab, owner), f"the Workload of {owner}")
    lab.api.patch(url_of("Workload", workload), {"spec": {"active": active}})


@contextmanager
def _installed(lab: KubernetesLab, name: str, program: Path | None) -> Iterator[None]:
    [port], certificates = free_ports(1), lab.folder / "webhooks"
    certificates.mkdir(exist_ok=True)
    shutil.copy(lab.authority, certificates / "tls.crt")
    shutil.copy(lab.key, certificates / "tls.key")
    trust = base64.b64encode(lab.authority.read_bytes()).decode()

    def client(path: str) -> Object:
        return {"url": f"https://127.0.0.1:{port}{path}", "caBundle": trust}

    if program:
        files = sorted(Path(f"{program}.manifests").glob("*.yaml"))
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        manifests = [one for file in files for one in yaml.load_all(file.read_text(), loader) if one]
    else:
        manifests = [*map(installation.definition, CUSTOM[name]), installation.webhooks(_STAND_INS[name])]
    with ExitStack() as stack:
        for one in (one for one in manifests if one["kind"] == "CustomResourceDefinition"):
            if program and one["spec"]["names"]["kind"] in _CONVERTED:
                hook = {"clientConfig": client("/convert"), "conversionReviewVersions": ["v1"]}
                one["spec"]["conversion"] = {"strategy": "Webhook", "webhook": hook}
            stack.enter_context(_defined(lab, one))
        lab.custom += CUSTOM[name]
        stack.callback(lambda: [lab.custom.remove(kind) for kind in CUSTOM[name]])
        if program:
            stack.enter_context(lab.running_too(name, program, *_arguments(lab, name, port, certificates)))
        else:
            absent = {kind for kinds in CUSTOM.values() for kind in kinds} - set(lab.custom)
            stand_in = _STAND_INS[name](lab.client("control-plane"), VERSIONS.keys() - absent)
            stack.enter_context(installation.serving(stand_in, port, certificates))
            stack.enter_context(stand_in.running())
        for one in (one for one in manifests if one["kind"].endswith("WebhookConfiguration")):
            hooks = [
                hook | {"clientConfig": client(hook["clientConfig"]["service"]["path"]), "timeoutSeconds": 30}
                for hook in one["webhooks"]
                if _narrow(name, hook)
            ]
            collection = f"/apis/{_ADMISSION}/{plural(one['kind'])}"
            lab.api.post(collection, {"metadata": {"name": name}, "webhooks": hooks})
            stack.callback(lab.api.delete, f"{collection}/{name}")
        if _STAND_INS[name].admits:
            lab.wait(lambda: _admits(lab, name), f"the webhook of {name}", 180)
        yield


@contextmanager
def _defined(lab: KubernetesLab, definition: Object) -> Iterator[None]:
    own = f"{_DEFINITIONS}/{definition['metadata']['name']}"

    def established() -> bool:
        conditions = lab.api.get(own)["status"]["conditions"] or ()
        return any((one["type"], one["status"]) == ("Established", "True") for one in conditions)

    lab.api.post(_DEFINITIONS, definition)
    lab.wait(established, own)
    try:
        yield
    finally:
        # Its finalizer would list the objects, through a conversion webhook that has gone.
        lab.api.delete(own)
        with suppress(ApiError):
            lab.api.patch(own, {"metadata": {"finalizers": None}})


def _narrow(name: str, hook: Object) -> bool:
    """Keeps a webhook to its own pods, and Kueue's off the kinds that it does not manage here."""
    resources = {resource for rule in hook["rules"] for resource in rule["resources"]}
    if name == "kueue":
        if resources & {"pods", "leaderworkersets"}:
            hook["objectSelector"] = {
                "matchExpressions": [{"key": f"{KUEUE}queue-name", "operator": "Exists"}]
            }
        return not resources & {"statefulsets", "deployments"}
    if "pods" in resources:
        hook["objectSelector"] = {"matchExpressions": [{"key": _POD_LABELS[name], "operator": "Exists"}]}
    return True


def _arguments(lab: KubernetesLab, name: str, port: int, certificates: Path) -> list[str]:
    """By default they serve webhooks, metrics and probes on every address. Only the first is left here."""
    config = {
        "apiVersion": _CONFIGS[name],
        "kind": "Configuration",
        "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(certificates)},
        "metrics": {"bindAddress": "0"},
        "health": {"healthProbeBindAddress": "0"},
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
    }
    if name == "kueue":
        frameworks = ["batch/job", "pod", *["jobset.x-k8s.io/jobset"] * ("JobSet" in lab.custom)]
        frameworks += ["leaderworkerset.x-k8s.io/leaderworkerset"] * ("LeaderWorkerSet" in lab.custom)
        config |= {"integrations": {"frameworks": frameworks}, "featureGates": {"VisibilityOnDemand": False}}
    (file := lab.folder / f"{name}.yaml").write_text(json.dumps(config))
    return [f"--config={file}", f"--kubeconfig={lab.folder / 'control-plane.kubeconfig'}"]


def _admits(lab: KubernetesLab, name: str) -> bool:
    """Whether its webhook fills in a field of a dry run."""
    job, template = indexed_job("probe", 1, managed=False), pod_template(managed=False)
    del job["spec"]["completionMode"]
    role = {"name": "probe", "template": {"spec": job["spec"]}}
    group = {"leaderWorkerTemplate": {"workerTemplate": template}}
    probe, filled_in = {
        "kueue": (queued(job, "probe"), '"suspend": true'),
        "jobset": (make("JobSet", "probe", spec={"replicatedJobs": [role]}), '"Indexed"'),
        "lws": (make("LeaderWorkerSet", "probe", spec=group), '"maxSurge"'),
    }[name]
    with suppress(ApiError):
        return filled_in in json.dumps(lab.api.call("POST", url(probe["kind"]), probe, dryRun="All"))
    return False
