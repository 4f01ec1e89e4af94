"""A label that divides the fleet as the rack label does counts as the rack."""

import msgspec
import pytest

from rackward.adapters.kubernetes.api.objects import Node
from rackward.adapters.kubernetes.observe.kueue_slices import slice_asked
from rackward.adapters.kubernetes.observe.rack_labels import RackLabels
from support.kube_kinds import KUEUE
from support.kube_objects import CLIQUE, node

RACK_OF = {f"n{number}": rack for number, rack in enumerate("aaabbb")}


@pytest.mark.parametrize(
    ("cliques", "slice"),
    [
        ("xxxyyy", 3),
        ("xx0yyy", 3),  # one node is in no clique just now
        ("xxxxxx", None),
        ("xxzyyy", None),
        ("xxyxyy", None),
        ("x00000", None),
    ],
)
def test_a_required_topology_is_a_slice_if_its_label_divides_the_nodes_as_racks_do(cliques, slice):
    pairs = zip(RACK_OF, cliques, strict=True)
    nodes = {name: msgspec.convert(node(name, clique), Node) for name, clique in pairs}
    labels, asked = RackLabels("domain", RACK_OF, nodes), {f"{KUEUE}podset-required-topology": CLIQUE}

    assert slice_asked(asked, 3, labels) == slice
    nodes.clear()  # it does not look at them again
    assert slice_asked(asked, 3, labels) == slice
