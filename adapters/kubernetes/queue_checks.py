"""What `rackward doctor` checks of Kueue's ClusterQueues and Rackward's AdmissionCheck."""

import json
from collections.abc import Iterator, Sequence

from rackward.adapters.base.checkup import Check
from rackward.adapters.kubernetes.act.check_fallback import ClusterQueue
from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.observe.admission_check import CLUSTER_QUEUE, CONTROLLER, Checks
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.options import Options
from rackward.files.messages import first_few

_NAME = "kubernetes admission check"
_ENABLE = "Install the chart with `admissionCheck.enabled`"


async def check_queues(cache: ClusterCache, checks: Checks) -> list[Check]:
    try:
        queues, _ = await cache.api.list(CLUSTER_QUEUE.path(), ClusterQueue)
    except ApiError:
        queues = []  # there is no Kueue, or the check of rights says what is missing
    return list(judge_queues(queues, checks, cache.options))


def judge_queues(queues: Sequence[ClusterQueue], checks: Checks, options: Options) -> Iterator[Check]:
    own = checks.own
    if own and not options.admission_check:
        found = f"Kueue waits for {first_few(sorted(own))}, which Rackward is not set to answer."
        yield Check(_NAME, "failed", found, f"{_ENABLE}, or set `admission_check` under [backend].")
    elif options.admission_check and not own:
        yield Check(_NAME, "warning", f"no AdmissionCheck has controllerName {CONTROLLER}.", f"{_ENABLE}.")
    elif inactive := sorted(name for name, check in own.items() if not check.is_active):
        found = f"{first_few(inactive)} is not active, so its queues admit nothing."
        yield Check(_NAME, "warning", found, "Start Rackward, which makes it active.")
    if lacking := sorted(queue.metadata.name for queue in queues if _lacks_check(queue, checks, options)):
        found = (
            "these ClusterQueues lack Rackward's check, so a gang that cannot be placed keeps its quota: "
            f"{first_few(lacking, most=20)}."
        )
        rule = json.dumps({"name": min(own, default="rackward")})
        add = f"{rule} to spec.admissionChecksStrategy.admissionChecks of each."
        yield Check(_NAME, "warning", found, f"Add {add}" if own else f"{_ENABLE}, and add {add}")
    elif own and queues:
        yield Check(_NAME, "ok", "every ClusterQueue for GPUs has Rackward's check, or a topology.")


def _lacks_check(queue: ClusterQueue, checks: Checks, options: Options) -> bool:
    """For a flavor of GPUs on which Kueue does not place pods itself."""
    rules = [rule for rule in queue.rules if rule.get("name") in checks.own]
    return any(
        not any(flavor.name in (rule.get("onFlavors") or [flavor.name]) for rule in rules)
        for group in queue.spec.resource_groups
        if any(name.startswith(options.gpu_resources) for name in group.covered_resources)
        for flavor in group.flavors
        if not (flavor.name in checks.flavors and checks.flavors[flavor.name].spec.topology_name)
    )
