"""The policies that `simulate` compares. All share the queue's rules."""

from typing import Any

from msgspec.structs import replace

from rackward.events.settings import Settings

# Without repairs there is nothing for an incident or the breaker to hold back.
_REQUEUE = {
    "spares": 0,
    "reserve_racks": 0,
    "lend_spares": False,
    "hot_swap": False,
    "defrag": False,
    "prefer_reliable": False,
    "incident_size": 1_000_000,
    "breaker": 1.0,
    "fault_window": 0.0,  # so a job that times out is requeued at once
}
POLICIES: dict[str, dict[str, Any]] = {
    "rackward": {},
    "idle-spares": {"lend_spares": False},
    "block": _REQUEUE,
    "naive": _REQUEUE | {"protect_from": 1_000_000},
}
# Under these, a hang lasts until the job gives up, and a job's size changes only when it starts.
BASELINES = ("block", "naive")


def under(policy: str, settings: Settings) -> Settings:
    """`settings` as that policy changes them, enforced in every pool. No node is tested, as nothing could."""
    pools = {name: replace(pool, mode="enforce") for name, pool in settings.pools.items()}
    return replace(settings, mode="enforce", pools=pools, validation=None).with_policy(**POLICIES[policy])
