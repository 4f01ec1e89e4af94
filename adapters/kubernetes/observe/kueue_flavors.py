"""Kueue adds a ResourceFlavor's node labels to a gang's nodeSelector, and its owner never wrote those."""

import re

from rackward.adapters.kubernetes.observe.admission_check import Checks, claim_on, flavors_of
from rackward.adapters.kubernetes.observe.kueue import Quota

ITS_FLAVOR = "its ResourceFlavor"
_SELECTOR = re.compile(r"its nodeSelector (\S+)")


def naming_flavors(restriction: str, quota: Quota, checks: Checks) -> str:
    """The restriction, with each flavor in place of the labels that came from it."""
    claim = claim_on(quota)
    given = flavors_of(quota) or (claim.flavors if claim else {})
    flavors = sorted({name for own in given.values() for name in own} & checks.flavors.keys())

    def reworded(found: re.Match[str]) -> str:
        selector = found[1].split(",")
        left, parts = selector, []
        for name in flavors:
            labels = sorted(map("=".join, checks.flavors[name].spec.node_labels.items()))
            if labels and {*labels} <= {*selector}:
                parts.append(f"{ITS_FLAVOR} {name} ({','.join(labels)})")
                left = [each for each in left if each not in labels]
        return " with ".join(parts + [f"its nodeSelector {','.join(left)}"] * bool(left))

    return _SELECTOR.sub(reworded, restriction)[:300]
