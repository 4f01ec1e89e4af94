"""What the pods of the site's test say: whether it has started, and who or what has ended it."""

from collections.abc import Collection
from datetime import datetime

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import ContainerState, Pod
from rackward.adapters.kubernetes.observe.gangs import is_over, unschedulable

# The runtime's reasons for a process that ended by itself. Others are StartError, OOMKilled and Unknown.
_OWN_EXITS = ("Completed", "Error")
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull")
_DEADLINE = "DeadlineExceeded"
_STUCK_AFTER = 15.0


def is_test(pod: Pod, namespace: str) -> bool:
    """Anyone can write the label, but not in Rackward's namespace."""
    return pod.metadata.namespace == namespace and names.TEST in pod.metadata.labels


def node_of(pod: Pod) -> str:
    """Also before it is bound."""
    return pod.metadata.annotations.get(names.TESTED_NODE, "")


def pool_of(pod: Pod) -> str:
    return pod.metadata.annotations.get(names.POOL, "")


def tests_on(tests: Collection[Pod], nodes: Collection[str | None]) -> list[Pod]:
    """Those that have these nodes' GPUs, or are about to."""
    return [pod for pod in tests if not is_over(pod) and node_of(pod) in nodes]


def seconds(stamp: str | None) -> float:
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0.0


def is_stuck(pod: Pod, now: float) -> bool:
    """Whether it was deleted long ago, as when its process hangs in the driver."""
    deleted = pod.metadata.deletion_timestamp
    return deleted is not None and now > seconds(deleted) + _STUCK_AFTER


def _state(pod: Pod) -> ContainerState:
    own = (each.state for each in pod.status.container_statuses if each.name == pod.spec.containers[0].name)
    return next(own, ContainerState())


def started_at(pod: Pod) -> float | None:
    """No earlier than its creation, since the node's clock may be behind."""
    run = _state(pod).terminated or _state(pod).running
    return max(seconds(run.started_at), seconds(pod.metadata.creation_timestamp)) if run else None


def ended_at(pod: Pod) -> float | None:
    return seconds(ended.finished_at) if (ended := _state(pod).terminated) else None


def exit_status(pod: Pod) -> int | None:
    return ended.exit_code if (ended := _state(pod).terminated) else None


def is_past_deadline(pod: Pod) -> bool:
    """Whether the kubelet has ended it for its time."""
    return pod.status.reason == _DEADLINE


def mishap(pod: Pod) -> str:
    """Why its exit status will say nothing of its node, if that is known."""
    status, state = pod.status, _state(pod)
    if is_past_deadline(pod) and started_at(pod):
        return ""
    for each in status.conditions:
        if (each.type, each.status) == ("DisruptionTarget", "True"):
            return f"was evicted: {_words(each.reason, each.message)}"
    if pod.metadata.deletion_timestamp:
        return "was deleted"
    if is_over(pod) and status.reason:
        return f"was refused or ended by the kubelet: {_words(status.reason, status.message)}"
    if state.terminated:
        reason = state.terminated.reason
        # The runtime's message may quote the command.
        return "" if reason in _OWN_EXITS else f"did not run to its own end: {reason or 'no reason is given'}"
    if is_over(pod) or (state.waiting and state.waiting.reason in _HOPELESS):
        return f"did not start: {why_waiting(pod)}"
    return ""


def why_waiting(pod: Pod) -> str:
    if verdict := unschedulable(pod):
        return _words(verdict.reason, verdict.message)
    if waiting := _state(pod).waiting:
        return _words(waiting.reason, waiting.message)
    return f"it is {pod.status.phase}" + ", and not bound to the node" * (not pod.spec.node_name)


def _words(reason: str, message: str) -> str:
    return ": ".join(filter(None, (reason, message[:300])))
