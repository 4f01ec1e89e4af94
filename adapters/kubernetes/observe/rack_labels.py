"""The node labels that stand for the rack: the rack label, and any that divides the fleet just as it does."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rackward.adapters.kubernetes.api.objects import Node
from rackward.adapters.kubernetes.observe.fleet import rack_in


@dataclass(frozen=True)
class RackLabels:
    """Looks at the nodes once for each label that it is asked about, so make another when theirs change."""

    label: str = ""
    rack_of: Mapping[str, str] = field(default_factory=dict)
    nodes: Mapping[str, Node] = field(default_factory=dict, compare=False)
    _answers: dict[str, bool] = field(default_factory=dict, compare=False)

    def __contains__(self, label: object) -> bool:
        if not label or not isinstance(label, str):
            return False
        if label not in self._answers:
            self._answers[label] = label == self.label or self._divides_alike(label)
        return self._answers[label]

    def _divides_alike(self, label: str) -> bool:
        """Some nodes may lack it, since the GPU Operator takes its labels off while it restarts."""
        values = ((rack, rack_in(self.nodes[name], label)) for name, rack in self.rack_of.items())
        pairs = [(rack, value) for rack, value in values if value]
        racks, domains = {rack for rack, _ in pairs}, {value for _, value in pairs}
        return 2 * len(pairs) > len(self.rack_of) and len(racks) == len(domains) == len({*pairs})
