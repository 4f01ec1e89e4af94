"""A site as its people use it: a Kubernetes lab, and the `rackward` command under the chart's rights."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import pytest

from support.cli import Cli, Running
from support.kube_api import STRATEGIC, ApiError, Object, path
from support.kube_objects import is_gated, is_running, pod_template
from support.kubernetes import KubernetesLab, kubernetes_lab
from support.slurm_site import Site
from support.workloads import pod


def rack_of(node: str) -> str:
    return node.partition("-")[0]


def changes(before: list[str], after: list[str]) -> dict[int, str]:
    """The ranks that are on another node now."""
    return {rank: new for rank, (old, new) in enumerate(zip(before, after, strict=True)) if new != old}


@lru_cache(maxsize=1)  # the lab has one set of rights at a time, which outlasts its `reset`
def _kubeconfig(
    lab: KubernetesLab, mode: str, restart_failed: bool, logs: bool, execs: bool, image: str, check: bool
) -> Path:
    validation = {"enabled": bool(image), "pod": {"image": image}}
    progress = {"namespaces": ["default"] * logs, "evidenceNamespaces": ["default"] * execs}
    more = {"admissionCheck": {"enabled": True}} if check else {}
    return lab.chart_kubeconfig(
        mode=mode, restartFailedJobs=restart_failed, progress=progress, validation=validation, **more
    )


class KubeSite(Site):
    """Jobs are named as in the namespace `default`."""

    lab: KubernetesLab

    def __init__(self, lab: KubernetesLab, cli: Cli) -> None:
        self.lab, self.cli = lab, cli

    def configure(
        self,
        mode: str = "enforce",
        restart_failed: bool = False,
        logs: bool = False,
        execs: bool = False,
        validation: Object | None = None,
        image: str = "diagnostics",
        admission_check: bool = False,
        **policy: object,
    ) -> Path:
        kubeconfig = _kubeconfig(
            self.lab, mode, restart_failed, logs, execs, image if validation else "", admission_check
        )
        tables = {
            "backend": {
                "kind": "kubernetes",
                "kubeconfig": str(kubeconfig),
                "restart_failed": restart_failed,
                "admission_check": admission_check,
                "progress_namespaces": ["default"] * logs,
                "evidence_namespaces": ["default"] * execs,
            },
            "policy": {"checkpoint_time": 1, "debounce": 1, **policy},
        }
        if validation:
            tables["backend"]["test_template"], tables["validation"] = "rackward-test", validation
        lines = [f'mode = "{mode}"']
        for name, table in tables.items():
            lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
        return self.cli.write("rackward.toml", "\n".join(lines))

    @contextmanager
    def up(self, **settings: Any) -> Iterator[Running]:
        """If Rackward is still alive after the block, its log must keep the guarantees."""
        with super().up(**settings) as running:
            yield running
            assert "Traceback" not in running.stderr
            if running.process.returncode is None:
                self.cli.run("replay", "--verify")

    # Work

    def submit(self, name: str, size: int, **more: Any) -> Object:
        """A restart-safe Indexed Job."""
        return self.lab.submit(name, size, **{"restart_safe": True} | more)

    def train(self, name: str, size: int = 16, **more: Any) -> list[str]:
        """Starts a restart-safe Job in slices of 16. Returns its nodes once its spares are fenced."""
        self.submit(name, size, slice=16, **more)
        return self.protects(name, size)

    def occupy(self, nodes: Iterable[str], **more: Any) -> None:
        """Someone else's pod on each node, named after it. The keywords are those of `pod_template`."""
        spec = more.pop("pod_spec", {})
        for node in nodes:
            self.lab.create(
                pod(node, pod_template(managed=False, pod_spec=spec | {"nodeName": node}, **more))
            )

    def vacate(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            self.lab.api.delete(path("pods", node, "default"), gracePeriodSeconds=0)

    def leave_only(self, rack: str) -> list[str]:
        """Fills the other racks, and returns the nodes of this one."""
        self.occupy(node for name, nodes in self.lab.racks.items() if name != rack for node in nodes)
        return self.lab.racks[rack]

    # What Kubernetes says

    def uids(self, job: str = "") -> set[str]:
        """Of the pods that run."""
        return {one["metadata"]["uid"] for one in self.lab.pods(job) if is_running(one)}

    def waits_at_gate(self, job: str, size: int) -> None:
        def all_gated() -> bool:
            return [is_gated(one) for one in self.lab.pods(job)] == [True] * size

        self.lab.wait(all_gated, f"the {size} pods of {job} to wait at the gate")

    def tells(self, name: str, *words: str) -> Object:
        """Waits for an Event of Rackward's on the object of this name, with all these words."""

        def event() -> Object | None:
            about = f"involvedObject.name={name}"
            for one in self.lab.api.items(path("events", namespace="default"), fieldSelector=about):
                source = one.get("reportingComponent") or one["source"].get("component", "")
                if "rackward" in source and all(word in one["message"] for word in words):
                    return one
            return None

        return self.lab.wait(event, f"an Event on {name} with {words}")

    def is_denied(self, method: str, url: str, body: Object) -> bool:
        """Whether Rackward's admission policy would refuse this request."""
        try:
            self.lab.api.call(
                method, url, body, STRATEGIC if method == "PATCH" else "application/json", dryRun="All"
            )
        except ApiError as error:
            return "rackward-guard" in str(error)
        return False

    # What both say

    def job(self, name: str, state: str) -> dict[str, Any]:
        """Waits until Rackward has the job in this state, and returns its status."""
        return self.sees(f"default/{name}", state)["jobs"][f"default/{name}"]

    def protects(self, job: str, size: int = 16) -> list[str]:
        """Waits until the Job runs and the rest of its racks is fenced. Returns its nodes in rank order."""
        nodes = self.lab.running(job, size)
        status = self.sees(f"default/{job}", "running")
        assert status["jobs"][f"default/{job}"]["nodes"] == nodes
        used, known = set(map(rack_of, nodes)), status["nodes"]
        spares = {name for name, node in known.items() if node["spare"] and node["rack"] in used}
        self.lab.wait(lambda: spares <= self.lab.tainted().keys(), f"a taint on {sorted(spares)}")
        return nodes

    def runs_again(self, job: str, size: int = 16, *, without: str) -> list[str]:
        """Waits until the whole Job runs off that node, and has no other pod. Returns its nodes."""

        def nodes() -> list[str]:
            # By name, since a pod that was cut loose from its Job may have lost its labels.
            pods = [
                one
                for one in self.lab.pods()
                if one["metadata"].get("generateName", "").startswith(f"{job}-")
            ]
            placed = [one["spec"]["nodeName"] for one in pods if is_running(one)]
            return placed if len(placed) == len(pods) == size and without not in placed else []

        found = self.lab.wait(nodes, f"{job} to run again without {without}, and leave no orphan")
        assert self.job(job, "running")["nodes"] == found
        return found


@pytest.fixture(scope="module")
def control_plane() -> Iterator[KubernetesLab]:
    with kubernetes_lab(racks=3) as lab:
        yield lab


@pytest.fixture
def lab(control_plane: KubernetesLab) -> KubernetesLab:
    control_plane.reset()
    control_plane.api.delete(path("events", namespace="default"))
    return control_plane


@pytest.fixture
def site(lab: KubernetesLab, tmp_path: Path, nats_binary: Path) -> KubeSite:
    return KubeSite(lab, Cli(tmp_path, nats_binary))
