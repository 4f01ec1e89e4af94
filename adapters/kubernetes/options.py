"""The keys of `[backend]` for `kind = "kubernetes"`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from rackward.events.facts import Severity
from rackward.events.settings import about


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kubeconfig: Annotated[
        str, about("By default the file that kubectl reads, else the pod's service account.")
    ] = ""
    context: Annotated[str, about("The kubeconfig's context, by default its current one.")] = ""
    namespace: Annotated[str, about("Where Rackward keeps its records.")] = "rackward"
    rack_label: Annotated[
        str, about("The node label that names the rack. By default a provider's is found.")
    ] = ""
    gpu_resources: Annotated[
        tuple[str, ...],
        about("Prefixes of the resources that make a pod a GPU pod. So does a claim for GPUs."),
    ] = ("nvidia.com/gpu", "nvidia.com/mig-", "amd.com/gpu")
    preemptible_below: Annotated[
        int,
        about(
            "Pods of a lower priority that have not opted in count as idle, and are evicted for their node."
        ),
    ] = 0
    signals: Annotated[
        dict[str, Severity | Literal["ignore"]],
        about(
            'More severities, or `"ignore"`, by node condition or taint: `{"KernelDeadlock=True" = "fatal"}`.'
        ),
    ] = {}
    rules: Annotated[str, about("A file that overrides the rule table, for Xids in node conditions.")] = ""
    restart_failed: Annotated[
        bool,
        about(
            "Deletes and creates again a restart-safe Job that failed within `fault_window` of a fault. "
            "Its pods' logs are lost. It needs the right to create Jobs, which is the right to run anything."
        ),
    ] = False
    admission_check: Annotated[
        bool,
        about(
            "Answers for Kueue's AdmissionChecks whose controllerName is `rackward.dev/placement`. "
            "It needs the right to change the status of Workloads, in observe mode too."
        ),
    ] = False
    progress_namespaces: Annotated[
        tuple[str, ...], about("Where Rackward may read the logs of gangs that ask to be watched.")
    ] = ()
    evidence_namespaces: Annotated[
        tuple[str, ...],
        about(
            "Those of `progress_namespaces` where it may also run a probe in the pods of a stalled gang. "
            "It needs `pods/exec`, which is the right to run anything in any pod there."
        ),
    ] = ()
    test_template: Annotated[
        str,
        Meta(pattern=r"^([a-z0-9][-a-z0-9.]*)?$"),
        about(
            "The PodTemplate, in `namespace`, of the pods that run `[validation]`'s commands. "
            "It needs the right to create pods there."
        ),
    ] = ""

    def __post_init__(self) -> None:
        if unread := set(self.evidence_namespaces) - set(self.progress_namespaces):
            raise ValueError(f"evidence_namespaces has {min(unread)}: add it to progress_namespaces too")
