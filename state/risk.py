"""A node's risk: the count of its own faults, each of which fades with time."""

from collections.abc import Sequence
from functools import lru_cache
from math import fsum, inf, log2

from rackward.state.records import Fault, Node

HALF_LIFE = 14 * 86_400.0
NO_RISK = -inf  # the level of a node with no fault of its own


def own_faults(node: Node) -> list[Fault]:
    return [fault for fault in node.faults if not fault.shared]


def risk(node: Node, now: float) -> float:
    """All risks fade at one rate, so the order of nodes changes only with a fault."""
    return float(sum(2 ** ((fault.at - now) / HALF_LIFE) for fault in own_faults(node)))


@lru_cache(maxsize=2**16)
def risk_level(faults: tuple[Fault, ...]) -> float:
    """What orders nodes as their risks do at any moment, with no clock.

    It is the logarithm of the risk at time zero, since that risk itself is too large for a float.
    """
    return combined([fault.at / HALF_LIFE for fault in faults if not fault.shared])


def combined(levels: Sequence[float]) -> float:
    """The level of the sum of these risks."""
    if (top := max(levels, default=NO_RISK)) == NO_RISK:
        return NO_RISK
    # Rounding hides the last digit of log2(), which differs between platforms.
    return round(top + log2(fsum([2 ** (level - top) for level in levels])), 9)
