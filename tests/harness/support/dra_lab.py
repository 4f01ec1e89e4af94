"""A control plane whose GPUs come through DRA, with a stand-in for NVIDIA's driver.

kube-scheduler allocates the claims, and Kubernetes' own controllers make the claims and the daemons' pods.
The stand-in follows cmd/compute-domain-kubelet-plugin and templates/ of the driver's source, 0.5.0-dev.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from support import dra_objects as dra
from support.kube_api import Api, ApiError, Object, path
from support.kube_objects import GPU, is_running
from support.kubelet import Kubelet
from support.kubernetes import KubernetesLab

ROOT = "/apis/resource.k8s.io/v1"
DRIVER_NAMESPACE = "nvidia"
_GATES = "--feature-gates=DRADeviceTaints=true,DRAExtendedResource=true"
# With device taints, kube-scheduler does nothing until it can list the DeviceTaintRules of v1alpha3.
_VERSIONS = ",".join(f"resource.k8s.io/{version}=true" for version in ("v1alpha3", "v1beta1", "v1beta2"))
_MORE = {
    "kube-apiserver": [_GATES, f"--runtime-config={_VERSIONS}"],
    "kube-scheduler": [_GATES],
    "kube-controller-manager": [_GATES, "--controllers=resourceclaim-controller,daemonset-controller"],
}


class DriverKubelet(Kubelet):
    """A pod with a channel claim starts only once the claim is prepared, as with the driver's plugin."""

    def __init__(self, api: Api) -> None:
        super().__init__(api)
        self.wedged: set[str] = set()  # nodes whose plugin unprepares nothing
        self._channels: dict[str, tuple[str, str]] = {}  # the node and domain, by the pod's uid

    def _step(self, pod: Object) -> bool:
        if pod["spec"]["nodeName"] not in self.dead:
            if "deletionTimestamp" not in pod["metadata"] and pod["status"]["phase"] == "Pending":
                if not self._prepare(pod):
                    return False
            elif pod["status"]["phase"] in ("Succeeded", "Failed"):
                self._gone(pod)
        return super()._step(pod)

    def end(self, pod: Object, code: int, reason: str = "") -> None:
        self._gone(pod)  # the kubelet unprepares a pod's claims before it reports its end
        super().end(pod, code, reason)

    def _prepare(self, pod: Object) -> bool:
        node, uid = pod["spec"]["nodeName"], pod["metadata"]["uid"]
        if not (domain := self._domain_of(pod)):
            return True
        if any(at == node and other != uid for other, (at, _) in list(self._channels.items())):
            return False  # "channel 0 already allocated by claim"
        if self._label_on(node) not in (None, domain):
            return False  # "label already exists for a different ComputeDomain"
        self._label(node, domain)
        self._channels[uid] = (node, domain)
        own = {"labelSelector": f"{dra.DOMAIN_LABEL}={domain}", "fieldSelector": f"spec.nodeName={node}"}
        return any(map(is_running, self._api.items(path("pods", namespace=DRIVER_NAMESPACE), **own)))

    def _gone(self, pod: Object) -> None:
        node, domain = self._channels.pop(pod["metadata"]["uid"], ("", ""))
        with suppress(ApiError):
            if node and node not in self.dead | self.wedged and self._label_on(node) == domain:
                self._label(node, None)

    def _domain_of(self, pod: Object) -> str:
        claims = f"{ROOT}/namespaces/{pod['metadata']['namespace']}/resourceclaims"
        for made in pod["status"].get("resourceClaimStatuses", ()):
            for config in self._api.get(f"{claims}/{made['resourceClaimName']}")["spec"]["devices"].get(
                "config", ()
            ):
                if config["opaque"]["parameters"]["kind"] == "ComputeDomainChannelConfig":
                    return config["opaque"]["parameters"]["domainID"]
        return ""

    def _label_on(self, node: str) -> str | None:
        return self._api.get(path("nodes", node))["metadata"]["labels"].get(dra.DOMAIN_LABEL)

    def _label(self, node: str, domain: str | None) -> None:
        self._api.patch(path("nodes", node), {"metadata": {"labels": {dra.DOMAIN_LABEL: domain}}})


class DraLab(KubernetesLab):
    """After `reset`, no node has a device plugin or a ResourceSlice."""

    kubelet: DriverKubelet

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.kubelet = DriverKubelet(self.client("kubelet"))

    def _spawn(self, name: str, *arguments: str, program: Path | None = None) -> None:
        super()._spawn(name, *arguments, *_MORE.get(name, ()), program=program)

    def start(self) -> None:
        super().start()
        self.namespace(DRIVER_NAMESPACE)
        self.add(*dra.device_classes())

    def reset(self) -> None:
        self.kubelet.wedged.clear()
        self.api.delete(f"/apis/apps/v1/namespaces/{DRIVER_NAMESPACE}/daemonsets")
        super().reset()
        self.api.delete(f"{ROOT}/resourceslices")
        for namespace in ("default", DRIVER_NAMESPACE):
            for plural in ("resourceclaimtemplates", "resourceclaims"):
                self.api.delete(f"{ROOT}/namespaces/{namespace}/{plural}")
        self.wait(lambda: not self.api.items(f"{ROOT}/resourceclaims"), "the claims to go")
        for node in self.nodes:
            without = {"capacity": {GPU: None}, "allocatable": {GPU: None}}
            self.api.patch(path("nodes", f"{node}/status"), {"status": without})

    @property
    def nodes(self) -> list[str]:
        return [node for nodes in self.racks.values() for node in nodes]

    def add(self, *things: Object) -> None:
        for thing in things:
            self.api.post(_collection(thing), thing)

    def remove(self, *things: Object) -> None:
        for thing in things:
            self.api.delete(f"{_collection(thing)}/{thing['metadata']['name']}")

    def compute_domain(self, name: str) -> None:
        """What the driver's controller makes of one, whose uid is `name` and whose template `NAME-imex`."""
        self.add(
            dra.domain_template(f"{name}-imex", name),
            dra.domain_template(f"{name}-daemon", name, dra.DAEMON, DRIVER_NAMESPACE),
        )
        own = {dra.DOMAIN_LABEL: name}
        effects = ("NoSchedule", "NoExecute", "PreferNoSchedule")
        tolerations = [{"operator": "Exists", "effect": effect} for effect in effects]
        spec = dra.claiming(f"{name}-daemon", nodeSelector=own, tolerations=tolerations)["pod_spec"]
        daemons = {"selector": {"matchLabels": own}, "template": {"metadata": {"labels": own}, "spec": spec}}
        self.api.post(
            f"/apis/apps/v1/namespaces/{DRIVER_NAMESPACE}/daemonsets",
            {"metadata": {"name": name}, "spec": daemons},
        )

    def has_domain(self, name: str, nodes: list[str]) -> None:
        """Waits until the domain's daemons run on just these nodes."""

        def there() -> bool:
            own = f"{dra.DOMAIN_LABEL}={name}"
            daemons = self.api.items(path("pods", namespace=DRIVER_NAMESPACE), labelSelector=own)
            return {pod["spec"]["nodeName"] for pod in daemons if is_running(pod)} == set(nodes)

        self.wait(there, f"the domain {name} to be on {nodes}")


def _collection(thing: Object) -> str:
    namespace, kind = thing["metadata"].get("namespace"), thing["kind"].lower()
    plural = f"{kind}es" if kind.endswith("s") else f"{kind}s"
    return f"{ROOT}/namespaces/{namespace}/{plural}" if namespace else f"{ROOT}/{plural}"
