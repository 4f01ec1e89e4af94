"""The writes by which an AdmissionCheck speaks to Kueue. Each is for the version that was seen."""

from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from rackward.adapters.kubernetes.act.tell.wording import for_owner
from rackward.adapters.kubernetes.observe.admission_check import (
    CHECK,
    CLAIM,
    AdmissionCheck,
    Checks,
    Claim,
    claim_on,
    flavors_of,
    is_reserved,
)
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.kueue import CheckState, Quota

State = Literal["Ready", "Retry", "Rejected"]

# It may be long, since it is cut short once the gang has nodes. Each reservation may cost others their quota.
FIRST_BACKOFF, LONGEST_BACKOFF = 30, 600
REJECTED = "Rackward cannot place it"
_OUTDATED = (404, 409)  # the watch brings what has become of it


def backoff_after(retries: int) -> int:
    return min(FIRST_BACKOFF << min(max(retries, 0), 16), LONGEST_BACKOFF)


def _stamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def seconds_at(stamp: str | None) -> float:
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0.0


async def activate(cache: ClusterCache, check: AdmissionCheck, now: float) -> None:
    """Kueue admits nothing from a ClusterQueue that has an inactive check."""
    active = {"type": "Active", "status": "True", "reason": "Active", "lastTransitionTime": _stamp(now)}
    active["message"] = "Rackward admits a gang once it has nodes"
    patch = {"metadata": {"uid": check.metadata.uid}, "status": {"conditions": [active]}}
    await cache.api.call_unless(_OUTDATED, "PATCH", f"{CHECK.path(name=check.metadata.name)}/status", patch)


async def _patch_status(cache: ClusterCache, quota: Quota, steps: list[dict[str, Any]]) -> None:
    seen = {"op": "replace", "path": "/metadata/resourceVersion", "value": quota.metadata.resource_version}
    # A path that has gone since is a 422.
    await cache.api.call_unless((*_OUTDATED, 422), "PATCH", f"{quota.path}/status", [seen, *steps])


async def set_claim(cache: ClusterCache, quota: Quota, claim: Claim | None) -> Quota | None:
    """Returns the Workload as it is then, or None if it had changed."""
    marks = {CLAIM: claim and msgspec.json.encode(claim).decode()}
    patch = {"metadata": {"resourceVersion": quota.metadata.resource_version, "annotations": marks}}
    reply = await cache.api.call_unless(_OUTDATED, "PATCH", quota.path, patch)
    return msgspec.json.decode(reply, type=Quota) if reply else None


async def answer(
    cache: ClusterCache, quota: Quota, checks: dict[int, CheckState], state: State, message: str, now: float
) -> None:
    """`checks` are by their places in the Workload's list."""
    message = for_owner(message)[:1000]
    fields: dict[str, object] = {"state": state, "message": message, "lastTransitionTime": _stamp(now)}
    if state == "Retry":
        retries = before.retries if (before := claim_on(quota)) else 0
        fields["requeueAfterSeconds"] = wait = backoff_after(retries)
        # First, so that the gang is at no moment without both its quota and its claim.
        if not (claimed := await set_claim(cache, quota, Claim(retries + 1, now + wait, flavors_of(quota)))):
            return
        quota = claimed
    steps = [
        {"op": "add", "path": f"/status/admissionChecks/{place}/{key}", "value": value}
        for place in checks
        for key, value in fields.items()
    ]
    await _patch_status(cache, quota, steps)


def is_backing_off(quota: Quota, now: float) -> bool:
    """For Rackward's sake. A longer wait is another check's, or that of waitForPodsReady."""
    claim, state = claim_on(quota), quota.status.requeue_state
    if claim is None or state is None or quota.status.admission is not None:
        return False
    return now < seconds_at(state.requeue_at) <= claim.until


async def end_backoff(cache: ClusterCache, quota: Quota) -> None:
    """Kueue then queues the Workload again, as it does when the time is up."""
    await _patch_status(cache, quota, [{"op": "remove", "path": "/status/requeueState/requeueAt"}])


def awaits_eviction(quota: Quota, checks: dict[int, CheckState]) -> bool:
    """Whether Kueue has noted the back-off of a Retry, and yet leaves the Workload its quota."""
    state = quota.status.requeue_state
    retries = any(each.state == "Retry" for each in checks.values())
    return retries and is_reserved(quota) and state is not None and state.requeue_at is not None


async def evict(cache: ClusterCache, quota: Quota, checks: dict[int, CheckState], now: float) -> None:
    """Writes what Kueue's own eviction does: the condition, and each check Pending again.

    Kueue 0.15 and 0.19 sleep through `requeueAfterSeconds` first and evict only then, so the quota would stay
    taken throughout. Its controller for jobs acts on the condition at once.
    """
    own, at = next(iter(checks.values())), _stamp(now)
    evicted = {"type": "Evicted", "status": "True", "reason": "AdmissionCheck", "lastTransitionTime": at}
    evicted["message"] = f'Evicted due to AdmissionCheck in Retry state: "{own.name}" ({own.message})'
    types = [each.type for each in quota.status.conditions]
    op, place = ("replace", types.index("Evicted")) if "Evicted" in types else ("add", "-")
    steps: list[dict[str, Any]] = [{"op": op, "path": f"/status/conditions/{place}", "value": evicted}]
    for n, each in enumerate(quota.status.admission_checks):
        if each.state in ("Ready", "Retry"):
            reset: dict[str, object] = {"name": each.name, "state": "Pending", "lastTransitionTime": at}
            reset["message"] = each.message if n in checks else f"Reset to Pending. Previously: {each.state}"
            reset |= {"retryCount": each.retry_count + 1} if each.state == "Retry" else {}
            steps.append({"op": "replace", "path": f"/status/admissionChecks/{n}", "value": reset})
    await _patch_status(cache, quota, steps)


def barring_condition(quota: Quota) -> int | None:
    """The place of the condition by which Rackward's rejection would outlast the Workload's activation."""
    barring = ("Requeued", "False", "DeactivatedDueToAdmissionCheck")
    found = enumerate(quota.status.conditions)
    return next(
        (n for n, c in found if (c.type, c.status, c.reason) == barring and REJECTED in c.message), None
    )


async def allow_return(cache: ClusterCache, quota: Quota, place: int) -> None:
    """Kueue 0.19 queues a Workload that is activated again only if the reason is a plain `Deactivated`."""
    step = {"op": "replace", "path": f"/status/conditions/{place}/reason", "value": "Deactivated"}
    await _patch_status(cache, quota, [step])


async def let_pass(cache: ClusterCache, quota: Quota, checks: Checks, why: str, now: float) -> bool:
    """Takes the next step toward Ready, whatever its gang lacks. Returns whether there was one."""
    states = checks.states_of(quota)
    if awaits_eviction(quota, states):
        await evict(cache, quota, states, now)
    elif is_reserved(quota) and any(each.state == "Pending" for each in states.values()):
        await answer(cache, quota, states, "Ready", why, now)
    elif is_backing_off(quota, now):
        await end_backoff(cache, quota)
    else:
        return False
    return True
