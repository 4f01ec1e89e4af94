import json

import pytest

from rackward.adapters.kubernetes.observe.kueue_slices import slice_asked

RACK = "nvidia.com/gpu.clique"


def layers(*pairs: tuple[str, object]) -> dict[str, str]:
    listed = [{"topology": level, "size": size} for level, size in pairs]
    return {"slice-required-topology-constraints": json.dumps(listed)}


@pytest.mark.parametrize(
    ("words", "size"),
    [
        ({}, None),
        ({"required-topology": RACK}, 16),
        ({"required-topology": "block"}, None),
        ({"preferred-topology": RACK}, None),
        ({"slice-required-topology": RACK, "slice-size": "4"}, 4),
        ({"required-topology": "block", "slice-required-topology": RACK, "slice-size": "8"}, 8),
        ({"required-topology": RACK, "slice-required-topology": "tray", "slice-size": "2"}, 16),
        ({"slice-required-topology": "block", "slice-size": "4"}, None),
        ({"slice-required-topology": RACK}, None),
        ({"slice-required-topology": RACK, "slice-size": "-4"}, None),
        (layers(("block", 16), (RACK, 8), ("tray", 2)), 8),
        (layers(("block", 16)), None),
        (layers((RACK, 0)), None),
        (layers((RACK, "four")), None),
        ({"slice-required-topology-constraints": "[{"}, None),
    ],
)
def test_only_what_is_required_of_a_rack_is_a_slice(words: dict[str, str], size: int | None) -> None:
    annotations = {f"kueue.x-k8s.io/podset-{word}": value for word, value in words.items()}
    assert slice_asked(annotations, 16, {RACK}) == size
