"""Disruption budgets, filed under a label that they select, so that a gang is tried against few of them."""

from collections.abc import Iterable

from rackward.adapters.kubernetes.api.objects import Budget, Pod


def filed_under(budget: Budget) -> str:
    """NAMESPACE/LABEL=VALUE, or NAMESPACE if it has no `matchLabels`. The longest is likely the rarest."""
    selector, namespace = budget.spec.selector, budget.metadata.namespace
    labels = selector.match_labels.items() if selector else ()
    longest = max(labels, key=lambda label: (len(label[1]), label), default=None)
    return f"{namespace}/{'='.join(longest)}" if longest else namespace


def files_for(pods: Iterable[Pod]) -> set[str]:
    """Where the budgets are that may select these."""
    marks = {
        (pod.metadata.namespace, label) for pod in pods for label in (None, *pod.metadata.labels.items())
    }
    return {f"{namespace}/{'='.join(label)}" if label else namespace for namespace, label in marks}
