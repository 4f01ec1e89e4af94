"""The size at which a gang with `min-nodes` runs, and what keeps Rackward from choosing it.

The workload is never scaled. The pods of its highest ranks wait at the gate while it is smaller, so the size
that its owner asked for stays where they wrote it.
"""

from msgspec.structs import replace

from rackward.adapters.base.opt_in import node_count
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, is_live, is_over
from rackward.adapters.kubernetes.observe.identity import identify
from rackward.adapters.kubernetes.observe.records import Record
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.observe.workloads.blueprint import number_on
from rackward.events.jobs import JobSpec


def record_of(observed: KubeView, gang: Gang) -> Record | None:
    """As far as Kubernetes alone can tell."""
    own = observed.records_of.get(gang.name, {})
    return own.get(identify(gang, own, lambda _: False))


def at_present_size(observed: KubeView, gang: Gang) -> Gang:
    """Without the ranks that it was last told to do without."""
    if gang.rigid or len(gang.roles) != 1 or gang.problem:
        return gang
    record = record_of(observed, gang) or Record("")
    if record.restoring:
        return replace(gang, restoring=True)
    size = len(record.nodes) or _size_started_at(observed, gang)
    if not 0 < size < gang.size:
        return gang
    surplus = [(rank, pod) for rank, pod in gang.pods if rank >= size]
    if record.begun <= record.generation and any(is_live(pod) and not has_gate(pod) for _, pod in surplus):
        return gang  # someone else has let them start
    return replace(
        gang,
        size=size,
        lacks=gang.size - size,
        roles=(replace(gang.roles[0], count=size),),
        pods=[(rank, pod) for rank, pod in gang.pods if rank < size],
        surplus=[pod for _, pod in surplus],
    )


def _size_started_at(observed: KubeView, gang: Gang) -> int:
    """One that its owner has scaled up is a new job with no record. It runs on, and grows once it can."""
    if not gang.tells_size or not 0 < _asked_for(gang, "min-nodes") <= gang.size or _obstacle(observed, gang):
        return 0
    return max((_size_told(pod) for _, pod in gang.pods), default=0)


def _size_told(pod: Pod) -> int:
    """0 unless Rackward has started it, and it may still run."""
    started = names.PINNED in pod.metadata.annotations and not is_over(pod)
    gone = pod.metadata.deletion_grace_period_seconds == 0  # it only waits for a finalizer
    return number_on(pod, names.SIZE) or 0 if started and not gone else 0


def outsized(observed: KubeView, gang: Gang) -> list[Pod]:
    """The pods that were started for another size. None of the present size may start beside them."""
    if not gang.tells_size:
        return []
    pods = (*(pod for _, pod in gang.pods), *gang.surplus, *observed.pods.leftovers.get(gang.name, ()))
    return [pod for pod in pods if _size_told(pod) not in (0, gang.size)]


def why_fixed(observed: KubeView, gang: Gang, submitted: JobSpec | None) -> str:
    """Why it is not resized, though it states a least size. `submitted` is what it asked for at first."""
    least, first = _asked_for(gang, "min-nodes"), submitted and submitted.min_nodes
    if not first and not 0 < least <= gang.asked:
        return ""
    if obstacle := _obstacle(observed, gang):
        return obstacle
    if submitted and not first:
        return "it had no least size when it was created"
    if first and not 0 < least <= first and not gang.lacks:  # one that has shrunk first grows back
        return "its owner has raised or removed its least size"
    return ""


def _obstacle(observed: KubeView, gang: Gang) -> str:
    quota, live = observed.quotas.of(gang), [pod for _, pod in gang.live]
    # Kueue sets this condition only under waitForPodsReady, and before it lets the workload start.
    awaited = quota is not None and any(each.type == "PodsReady" for each in quota.status.conditions)
    budget = observed.budget_against([*live, *live[-1:] * gang.missing])
    obstacles = (
        gang.rigid,
        gang.placer == "kueue" and "Kueue's topology-aware scheduling chooses its nodes",
        gang.placer == "kube-scheduler" and "kube-scheduler chooses its nodes",
        len(gang.roles) > 1 and "it has several pod templates with GPUs",
        gang.asked % (_asked_for(gang, "slice") or 1) > 0 and "its slice does not divide its size",
        gang.staged and "some of its pods are created only once others run",
        gang.fragile,
        0 < _asked_for(gang, "min-nodes") < gang.fewest and f"its own minReplicas is {gang.fewest}",
        awaited and "Kueue's waitForPodsReady would evict it while some of its pods wait",
        gang.at_check and "Kueue has yet to admit it, which it does only for all its pods",
        budget and f"the disruption budget {budget} does not let all its pods start again",
        bool(gang.succeeded) and "some of its ranks have finished",
    )
    return next((each for each in obstacles if each), "")


def _asked_for(gang: Gang, word: str) -> int:
    return node_count(gang.annotations.get(f"{names.PREFIX}{word}", "").strip())
