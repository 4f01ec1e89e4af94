"""A real Kubernetes control plane on loopback. Racks are r001 and up, with nodes r001-n01 to r001-n18."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from support import kube_kinds, kube_objects
from support.kube_api import STRATEGIC, UNREACHABLE, Api, ApiError, Object, path, path_of
from support.kube_containers import ISOLATED
from support.kube_objects import condition, index_of, indexed_job, is_gated, is_running
from support.kubelet import Kubelet
from support.nats import free_ports
from support.process_kubelet import ProcessKubelet

VERSION = "1.34.3"
CHART = Path(__file__).parents[3] / "deploy" / "helm" / "rackward"
RACKWARD = "system:serviceaccount:rackward:rackward"  # the user of `chart_kubeconfig`
PATIENCE = 60.0
_PROGRAMS = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl", "helm")
_CONTROLLERS = "job,statefulset,replicaset,garbagecollector,podgc,disruption,serviceaccount,namespace,taint-eviction-controller,nodelifecycle"  # noqa: E501
_RIGHTS = ("ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding")
_OF_TESTS = ("PodTemplate", "PriorityClass")
_USERS = ("admin", "kubelet", "control-plane")
_AUDIT = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["ResponseComplete"],  # a request is then in the log before it is answered
    "rules": [
        {"level": "None", "users": ["kubelet", "control-plane", "system:apiserver"]},
        {
            "level": "None",
            "resources": [{"group": "authorization.k8s.io"}, {"group": "authentication.k8s.io"}],
        },
        {"level": "Metadata", "verbs": ["create", "update", "patch", "delete", "deletecollection"]},
    ],
}


class KubernetesLab:
    """One cluster in a folder of its own. `api` and `kubeconfig` are the administrator's."""

    def __init__(self, folder: Path, racks: int, rack_size: int = 18, runs_pods: bool = False) -> None:
        self.folder = folder
        self.racks = rack_names(racks, rack_size)
        self.custom: list[str] = []  # the kinds that `support.controllers` has installed
        self._rack_of = {node: rack for rack, nodes in self.racks.items() for node in nodes}
        self.port, self._etcd_port, self._peer_port, kubelet_port = free_ports(4)
        self.url = f"https://127.0.0.1:{self.port}"
        self.authority, self.key = folder / "server.crt", folder / "server.key"
        self._tokens = {user: secrets.token_hex(16) for user in _USERS}
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}
        self._write_credentials()
        self.api = self.client("admin")
        self.kubelet = Kubelet(own := self.client("kubelet"))
        if runs_pods:
            self.kubelet = ProcessKubelet(own, kubelet_port, self.authority, self.key)
        self.kubeconfig = self._kubeconfig("admin", self._tokens["admin"])

    # The lab itself

    def start(self) -> None:
        clients, peers = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, self._peer_port))
        self._spawn(
            "etcd",
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            "--unsafe-no-fsync",
        )
        self.start_apiserver()
        self.api.post(path("namespaces"), {"metadata": {"name": "rackward"}})
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._restore_node, self._rack_of))
        self._start_controllers()
        self.kubelet.start()
        for namespace in ("default", "rackward"):
            self.namespace(namespace)

    def _start_controllers(self) -> None:
        own = self._kubeconfig("control-plane", self._tokens["control-plane"])
        shared = (f"--kubeconfig={own}", "--leader-elect=false", "--secure-port=0")
        self._spawn("kube-scheduler", *shared)
        # Stand-in nodes send no heartbeats.
        patient = ("--node-monitor-grace-period=24h", "--node-startup-grace-period=24h")
        self._spawn("kube-controller-manager", *shared, *patient, f"--controllers={_CONTROLLERS}")
        self._controllers_lag = False

    def _kill_controllers(self) -> None:
        for name in ("kube-scheduler", "kube-controller-manager"):
            self._kill(name)

    def stop(self) -> None:
        self.kubelet.stop()
        self.api.close()
        for name in list(self._daemons):
            self._kill(name)

    def start_apiserver(self) -> None:
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--tls-cert-file={self.authority}",
            f"--tls-private-key-file={self.key}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self.key}",
            f"--service-account-signing-key-file={self.key}",
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            "--disable-admission-plugins=TaintNodesByCondition",  # or each new node starts as not ready
            f"--audit-policy-file={self.folder / 'audit.json'}",
            f"--audit-log-path={self.folder / 'audit.log'}",
        )

        def ready() -> bool:
            with suppress(ApiError, *UNREACHABLE):
                return self.api.get("/readyz") == "ok"
            return False

        self.wait(ready, "the API server", 2 * PATIENCE)

    def stop_controllers(self) -> None:
        """For good. From then on, objects change only when a client writes them."""
        self.kubelet.stop()
        self._kill_controllers()

    def stop_apiserver(self) -> None:
        self._kill("kube-apiserver")
        self._controllers_lag = True  # each of their watches comes back after a back-off of its own

    def restart_apiserver(self) -> None:
        """Every watch ends, and the versions that it had reached may have expired."""
        self.stop_apiserver()
        self.start_apiserver()

    def reset(self) -> None:
        """Removes all work, budgets, ConfigMaps and Secrets, and restores the nodes. Rights stay."""
        if self._controllers_lag:  # or they would make pods for a Job that is gone
            self._kill_controllers()
            self._start_controllers()
        self.kubelet.dead.clear()
        self.remove_custom_objects()
        for plural in ("validatingadmissionpolicybindings", "validatingadmissionpolicies"):
            self.api.delete(f"/apis/admissionregistration.k8s.io/v1/{plural}/rackward-guard")
        names = [one["metadata"]["name"] for one in self.api.items(path("namespaces"))]
        namespaces = [name for name in names if not name.startswith("kube-")]

        def emptied() -> bool:
            for namespace in namespaces:
                for plural in (
                    "jobs",
                    "statefulsets",
                    "replicasets",
                    "poddisruptionbudgets",
                    "configmaps",
                    "secrets",
                    "pods",
                ):
                    self.api.delete(path(plural, namespace=namespace), gracePeriodSeconds=0)
            for pod in (left := self.api.items(path("pods"))):
                with suppress(ApiError):
                    self.api.patch(path_of(pod), {"metadata": {"finalizers": None}})
            return not left

        def restored() -> bool:
            found = {one["metadata"]["name"]: one for one in self.api.items(path("nodes"))}
            for name in found.keys() - self._rack_of.keys():
                self.api.delete(path("nodes", name))
            return not [name for name in self._rack_of if self._restore_node(name, found.get(name))]

        self.wait(emptied, "all pods to go")
        self.wait(restored, "the nodes to be as new")

    def remove_custom_objects(self) -> None:
        def removed() -> bool:
            if "Workload" in self.custom:  # or Kueue makes their Workloads again
                self.api.delete(path("jobs", namespace="default"))
            found = [(kind, self.api.items(kube_kinds.url(kind, namespace=""))) for kind in self.custom]
            left = [kube_kinds.url_of(kind, one) for kind, items in found for one in items]
            for one in left:
                self.api.delete(one)
                with suppress(ApiError):
                    self.api.patch(one, {"metadata": {"finalizers": None}})
            return not left

        self.wait(removed, "the custom objects to go")

    def _restore_node(self, name: str, found: Object | None = None) -> bool:
        """Whether it had to be changed."""
        new = kube_objects.node(name, self._rack_of[name])
        if found is None:
            self.api.post(path("nodes"), new)
        elif _state(found) == _state(new):
            return False
        else:
            new["status"] |= {key: found["status"].get(key) for key in ("addresses", "daemonEndpoints")}
            self.api.call("PUT", path("nodes", f"{name}/status"), new)
            self.api.call("PUT", path("nodes", name), new)
        return True

    def _write_credentials(self) -> None:
        subject = ("-subj", "/CN=lab", "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost")
        key = ("-newkey", "rsa:2048", "-nodes", "-keyout", self.key)
        self._run("openssl", "req", "-x509", *subject, *key, "-out", self.authority)
        lines = (f"{token},{user},{user},system:masters\n" for user, token in self._tokens.items())
        (self.folder / "tokens.csv").write_text("".join(lines))
        (self.folder / "audit.json").write_text(json.dumps(_AUDIT))

    def _spawn(self, name: str, *arguments: str, program: Path | None = None) -> None:
        with (self.folder / f"{name}.log").open("ab") as log:
            self._daemons[name] = subprocess.Popen(
                [program or _program(name), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
            )

    def _kill(self, name: str) -> None:
        daemon = self._daemons.pop(name)
        daemon.kill()
        daemon.wait()

    @contextmanager
    def running_too(self, name: str, program: Path, *arguments: str) -> Iterator[None]:
        """Another daemon, whose exit fails whatever is waited for."""
        self._spawn(name, *arguments, program=program)
        try:
            yield
        finally:
            self._kill(name)

    # Users and their tools

    def client(self, user: str) -> Api:
        """With connections of its own."""
        return Api(self.port, self.authority, self._tokens[user])

    def namespace(self, name: str) -> None:
        """Creates it if need be, and waits until it takes pods."""
        if not self.api.find(path("namespaces", name)):
            self.api.post(path("namespaces"), {"metadata": {"name": name}})
        self.wait(lambda: self.api.find(path("serviceaccounts", "default", name)), f"namespace {name}")

    def kubeconfig_for(self, namespace: str, service_account: str) -> Path:
        """Creates the service account if need be, with no rights."""
        account = path("serviceaccounts", service_account, namespace)
        if not self.api.find(account):
            self.api.post(
                path("serviceaccounts", namespace=namespace), {"metadata": {"name": service_account}}
            )
        token = self.api.post(f"{account}/token", {"spec": {"expirationSeconds": 86400}})["status"]["token"]
        return self._kubeconfig(f"{namespace}.{service_account}", token)

    def render_chart(self, **values: Any) -> list[Object]:
        """Nested values may be given as dictionaries."""
        command = ("template", "rackward", CHART, "--namespace", "rackward", "--values", "-")
        return [one for one in yaml.safe_load_all(self.helm(*command, stdin=json.dumps(values))) if one]

    def chart_kubeconfig(self, **values: Any) -> Path:
        """For the user `RACKWARD`, with the rights that the chart gives under these values, and no others."""
        rights = [one for one in self.render_chart(**values) if one["kind"] in (*_RIGHTS, *_OF_TESTS)]
        for one in rights:
            one["metadata"]["labels"] = (one["metadata"].get("labels") or {}) | {"lab": "chart"}
        self.kubectl("delete", "rolebindings,clusterrolebindings", "--all-namespaces", "--selector=lab=chart")
        self.kubectl("apply", "--filename=-", stdin=yaml.safe_dump_all(rights))
        return self.kubeconfig_for("rackward", "rackward")

    def _kubeconfig(self, name: str, token: str) -> Path:
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [
                {"name": "lab", "cluster": {"server": self.url, "certificate-authority": str(self.authority)}}
            ],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name}}],
        }
        file = self.folder / f"{name}.kubeconfig"
        file.touch(0o600)
        file.write_text(yaml.safe_dump(config))
        return file

    @property
    def env(self) -> dict[str, str]:
        """The environment of an administrator, with kubectl and helm on PATH."""
        return os.environ | {
            "PATH": _search_path(),
            "KUBECONFIG": str(self.folder / "admin.kubeconfig"),
            "KUBECACHEDIR": str(self.folder / "cache"),
        }

    def attempt(self, *command: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
        return subprocess.run(command, env=self.env, input=stdin, capture_output=True, text=True, timeout=120)

    def _run(self, *command: str | Path, stdin: str = "") -> str:
        done = self.attempt(*command, stdin=stdin)
        assert done.returncode == 0, f"{' '.join(map(str, command))}: {done.stdout}{done.stderr}"
        return done.stdout

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        """The output of a command that must succeed."""
        return self._run("kubectl", *arguments, stdin=stdin)

    def helm(self, *arguments: str | Path, stdin: str = "") -> str:
        return self._run("helm", *arguments, stdin=stdin)

    def requests(self, user: str = RACKWARD) -> list[str]:
        """The writes that the user has ever asked for, as `VERB URL`. Dry runs are left out."""
        events = map(json.loads, (self.folder / "audit.log").read_text().split("\n")[:-1])
        asked = (f"{one['verb']} {one['requestURI']}" for one in events if one["user"]["username"] == user)
        return [request for request in asked if "dryRun=" not in request]

    def writes(self, user: str = RACKWARD) -> int:
        return len(self.requests(user))

    # Nodes

    def node(self, name: str) -> Object:
        return self.api.get(path("nodes", name))

    def tainted(self, prefix: str = "rackward.dev/") -> dict[str, list[Object]]:
        """By node, the taints whose keys start with `prefix`."""
        found = {
            one["metadata"]["name"]: [t for t in one["spec"].get("taints", ()) if t["key"].startswith(prefix)]
            for one in self.api.items(path("nodes"))
        }
        return {name: taints for name, taints in found.items() if taints}

    def set_condition(self, node: str, kind: str, status: str, reason: str = "Lab") -> None:
        conditions = [condition(kind, status, reason)]
        self.api.patch(path("nodes", f"{node}/status"), {"status": {"conditions": conditions}}, STRATEGIC)

    def kill_node(self, node: str) -> None:
        """As it looks once its heartbeats are missed. Its pods never finish terminating."""
        self.kubelet.dead.add(node)
        self.set_condition(node, "Ready", "Unknown", "NodeStatusUnknown")

    def gpu_fault(self, node: str) -> None:
        self.set_condition(node, "XidCriticalError", "True", "Xid79")

    def mend_node(self, node: str) -> None:
        self.api.patch(
            path("nodes", f"{node}/status"), {"status": {"conditions": [condition("Ready", "True")]}}
        )
        self.kubelet.dead.discard(node)

    # Work

    def create(self, thing: Object) -> Object:
        """An object of a kind that `kube_kinds` knows, or a namespaced one that `path` knows."""
        namespace = thing["metadata"].get("namespace", "default")
        known = thing["kind"] in kube_kinds.VERSIONS
        url = (
            kube_kinds.url(thing["kind"], namespace=namespace)
            if known
            else path(f"{thing['kind'].lower()}s", namespace=namespace)
        )

        def created() -> Object | None:
            try:
                return self.api.post(url, thing)
            except ApiError as error:
                if "no PriorityClass" not in str(error):  # admission learns of a new one a moment later
                    raise
                return None

        return self.wait(created, "its PriorityClass")

    def submit(self, name: str, size: int, **more: Any) -> Object:
        """Creates an Indexed Job. The keywords are those of `indexed_job` and `pod_template`."""
        return self.create(indexed_job(name, size, **more))

    def job(self, name: str, namespace: str = "default") -> Object | None:
        return self.api.find(path("jobs", name, namespace))

    def pods(self, job: str = "", namespace: str = "default") -> list[Object]:
        """Of the Job of that name, or all. By index and then age, with those that have ended or are going."""
        selector = f"batch.kubernetes.io/job-name={job}" if job else ""
        pods = self.api.items(path("pods", namespace=namespace), labelSelector=selector)
        return sorted(pods, key=lambda pod: (index_of(pod), pod["metadata"]["creationTimestamp"]))

    def placement(self, job: str, namespace: str = "default") -> dict[int, str]:
        """The node of each index that runs."""
        return {
            index_of(pod): pod["spec"]["nodeName"] for pod in self.pods(job, namespace) if is_running(pod)
        }

    def running(self, job: str, size: int, namespace: str = "default") -> list[str]:
        """Waits until so many indexes run, and returns their nodes in order."""

        def nodes() -> list[str]:
            placed = self.placement(job, namespace)
            return list(placed.values()) if len(placed) == size else []

        return self.wait(nodes, f"{size} pods of {job} to run")

    def ignore_sigterm(self, pod: Object) -> None:
        """The pod will run on until its grace period ends."""
        self.kubelet.stubborn.add(pod["metadata"]["uid"])

    def end_pod(self, pod: Object, success: bool = True) -> None:
        self.kubelet.end(pod, 0 if success else 1)

    def end_job(self, job: str, success: bool = True, namespace: str = "default") -> None:
        """Every running pod exits."""
        for pod in filter(is_running, self.pods(job, namespace)):
            try:
                self.end_pod(pod, success)
            except ApiError as error:
                if error.status != 404:  # the first failure makes the Job controller delete the rest
                    raise

    def evict(self, pod: Object) -> None:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod["metadata"]["name"]},
        }
        self.api.post(f"{path_of(pod)}/eviction", eviction)

    # Waiting

    def wait(self, condition: Callable[[], Any], what: str, patience: float = PATIENCE) -> Any:
        """Returns the condition's first true value. A failure shows the cluster."""
        deadline = time.monotonic() + patience
        while not (met := condition()):
            for name, daemon in self._daemons.items():
                assert daemon.poll() is None, f"{name} has exited\n{self._tail(name)}"
            assert time.monotonic() < deadline, f"gave up waiting for {what}\n{self.describe()}"
            time.sleep(0.1)
        return met

    def describe(self) -> str:
        try:
            jobs, pods, tainted = self.api.items(path("jobs")), self.api.items(path("pods")), self.tainted("")
        except (ApiError, *UNREACHABLE) as error:
            return f"{error}\n{self._tail('kube-apiserver')}"
        lines = [f"job {job['metadata']['name']}: {job['status']}" for job in jobs]
        lines += map(_describe_pod, pods[:80])
        for name, taints in list(tainted.items())[:80]:
            lines.append(f"node {name}: " + " ".join(f"{t['key']}={t.get('value', '')}" for t in taints))
        return "\n".join(lines)

    def _tail(self, daemon: str) -> str:
        return (self.folder / f"{daemon}.log").read_text(errors="replace")[-3000:]


def rack_names(racks: int, size: int) -> dict[str, list[str]]:
    return {f"r{r:03}": [f"r{r:03}-n{n:02}" for n in range(1, size + 1)] for r in range(1, racks + 1)}


def _describe_pod(pod: Object) -> str:
    words = (
        f"pod {pod['metadata']['name']}: {pod['status']['phase']}",
        pod["spec"].get("nodeName"),
        is_gated(pod) and "gated",
        "deletionTimestamp" in pod["metadata"] and "terminating",
        *(
            one.get("message")
            for one in pod["status"].get("conditions", ())
            if one.get("reason") == "Unschedulable"
        ),
    )
    return " ".join(filter(None, words))


def _state(node: Object) -> object:
    """What a test or an adapter may have changed."""
    conditions = [(one["type"], one["status"]) for one in node["status"].get("conditions", ())]
    return (
        node["metadata"].get("labels"),
        node["metadata"].get("annotations"),
        node["spec"],
        conditions,
        node["status"].get("allocatable"),
    )


def _search_path() -> str:
    caches = filter(None, (os.environ.get("XDG_CACHE_HOME"), Path.home() / ".cache"))
    folders = [str(Path(cache, "rackward", f"kubernetes-{VERSION}", "bin")) for cache in caches]
    return os.pathsep.join([*folders, os.environ["PATH"]])


def _program(name: str) -> str:
    return shutil.which(name, path=_search_path()) or ""


def obstacle(runs_pods: bool = False) -> str:
    """Why no lab can start here, if none can."""
    if missing := [name for name in _PROGRAMS if not _program(name)]:
        return f"{missing[0]} is not installed; run `tools/kubernetes-lab install`"
    if runs_pods and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        return "this user may not create user and PID namespaces"
    return "" if _program("openssl") else "openssl is not installed"


@contextmanager
def kubernetes_lab(
    racks: int = 2, rack_size: int = 18, runs_pods: bool = False, kind: type[KubernetesLab] = KubernetesLab
) -> Iterator[KubernetesLab]:
    """A running cluster, or a skip. With `runs_pods`, the commands of pods run as processes."""
    if reason := obstacle(runs_pods):
        import pytest  # the benchmarks use the lab too, and run without it

        if os.environ.get("CI") == "true":
            pytest.fail(f"CI must not skip the tests that need Kubernetes: {reason}")
        pytest.skip(f"needs a Kubernetes lab: {reason}")
    with tempfile.TemporaryDirectory(prefix="kubernetes-lab-") as folder:
        lab = kind(Path(folder), racks, rack_size, runs_pods)
        try:
            lab.start()
            yield lab
        finally:
            lab.stop()
