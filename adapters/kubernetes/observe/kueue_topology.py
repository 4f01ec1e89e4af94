"""What Kueue's topology-aware scheduling (TAS) writes on pods and Workloads."""

from collections.abc import Iterator

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Part, Pod

KUEUE = "kueue.x-k8s.io/"
KUEUE_GATES = (f"{KUEUE}admission", f"{KUEUE}topology")
_ANNOTATIONS = tuple(
    f"{KUEUE}podset-{how}-topology" for how in ("required", "preferred", "unconstrained", "slice-required")
)


def placer_is_open(pod: Pod) -> bool:
    """Kueue gives a plain pod both gates, and leaves the second only if its flavor has a topology."""
    return {*KUEUE_GATES} <= {gate.name for gate in pod.spec.scheduling_gates}


def kueue_places(pod: Pod) -> bool:
    gated = any(gate.name == f"{KUEUE}topology" for gate in pod.spec.scheduling_gates)
    return (
        (gated and not placer_is_open(pod))
        or f"{KUEUE}tas" in pod.metadata.labels
        or any(key in pod.metadata.annotations for key in _ANNOTATIONS)
    )


class _Domain(Part, frozen=True, kw_only=True):
    values: tuple[str, ...] = ()


class _Individual(Part, frozen=True, kw_only=True):
    prefix: str = ""
    suffix: str = ""
    roots: tuple[str, ...] = ()


class _Values(Part, frozen=True, kw_only=True):
    universal: str = ""
    individual: _Individual | None = None

    def spelled_out(self) -> Iterator[str]:
        if (each := self.individual) is None:
            yield self.universal
        else:
            yield from (f"{each.prefix}{root}{each.suffix}" for root in each.roots)


class _Run(Part, frozen=True, kw_only=True):
    values_per_level: tuple[_Values, ...] = ()


class TopologyAssignment(Part, frozen=True, kw_only=True):
    levels: tuple[str, ...] = ()
    domains: tuple[_Domain, ...] = ()  # in v1beta1
    slices: tuple[_Run, ...] = ()  # in v1beta2, which packs names that are alike

    @property
    def hostnames(self) -> Iterator[str]:
        """None if the Topology ends above nodes, and so leaves them to kube-scheduler."""
        if self.levels[-1:] == (names.HOSTNAME,):
            yield from (name for domain in self.domains for name in domain.values[-1:])
            lowest = (values for run in self.slices for values in run.values_per_level[-1:])
            yield from (name for values in lowest for name in values.spelled_out())
