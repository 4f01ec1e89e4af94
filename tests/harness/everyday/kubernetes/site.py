"""The cluster that a day is played on: its controllers, its queues, and where its GPUs come from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from everyday.frame import Act
from everyday.kubernetes.acts import RACK_SIZE, RACKS
from everyday.kubernetes.manifests import CLAIMS, KINDS, PRIORITIES
from support import dra_objects
from support.controllers import add_queue, controllers
from support.dra_lab import DraLab
from support.kube_kinds import CUSTOM, make, url
from support.kubernetes import KubernetesLab, kubernetes_lab
from support.kueue_tas import add_tas_queue

_QUOTA = 4 * 12  # GPUs, in each queue


class _Lab(KubernetesLab):
    def _spawn(self, name: str, *arguments: str, program: Path | None = None) -> None:
        more = ["--controllers=deployment-controller"] * (name == "kube-controller-manager")
        super()._spawn(name, *arguments, *more, program=program)


class _DraLab(_Lab, DraLab):
    """It has no device plugin, so only a claim gets GPUs."""

    def start(self) -> None:
        super().start()
        self.reset()
        self.add(*map(dra_objects.gpu_slice, self.nodes))
        for count, name in CLAIMS.items():
            self.add(dra_objects.claim_template(name, dra_objects.request(count=count)))


@contextmanager
def site_for(acts: Sequence[Act], with_rackward: bool) -> Iterator[tuple[KubernetesLab, dict[str, bool]]]:
    """The lab, and whether each of its controllers is the real one."""
    kinds = {KINDS.get(act.verb) for act in acts}
    needed = {"kueue", "jobset", "lws", *(name for name, own in CUSTOM.items() if kinds & {*own})}
    kind = _DraLab if any(act.details.get("claims") for act in acts) else _Lab
    with kubernetes_lab(RACKS, RACK_SIZE, kind=kind) as lab, controllers(lab, *needed) as real:
        priorities = {name: value for name, value in PRIORITIES.items() if name}
        for name, value in priorities.items():
            lab.create(make("PriorityClass", name, value=value))
        add_queue(lab, "main", _QUOTA, preempts=True, **priorities)
        add_queue(lab, "checked", _QUOTA, preempts=True)
        add_tas_queue(lab, _QUOTA, preempts=True)
        if with_rackward:
            lab.create(make("AdmissionCheck", "rackward", spec={"controllerName": "rackward.dev/placement"}))
            strategy = {"admissionChecksStrategy": {"admissionChecks": [{"name": "rackward"}]}}
            lab.api.patch(url("ClusterQueue", "checked"), {"spec": strategy})
        yield lab, real
