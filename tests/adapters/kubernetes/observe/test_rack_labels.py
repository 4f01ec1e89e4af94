"""Which label names the racks, and which the switches."""

from types import SimpleNamespace

import msgspec
import pytest

from rackward.adapters.kubernetes.api.objects import Node
from rackward.adapters.kubernetes.checks import _coverage_checks
from rackward.adapters.kubernetes.observe.fleet import CLIQUE, choose_label, switch_of
from rackward.adapters.kubernetes.options import Options
from support.kube_objects import node

GKE = "cloud.google.com/gce-topology-subblock"
TOPOGRAPH = "accelerator.topograph.run/domain"
DOMAIN = "7b968a6d-c8aa-45e1-9e07-e1e51be99c31.1"


def nodes(*labels):
    made = [{"metadata": {"name": f"n{number}", "labels": own}} for number, own in enumerate(labels)]
    return msgspec.convert(made, list[Node])


@pytest.mark.parametrize("label", [TOPOGRAPH, "network.topology.nvidia.com/accelerator"])
def test_topographs_label_names_the_rack(label):
    assert choose_label(nodes({label: "nvl1"}, {}), {}) == label


@pytest.mark.parametrize(
    "label",
    ["fabric.topograph.run/tier-0", "network.topology.nvidia.com/leaf", "network.topology.nvidia.com/block"],
)
def test_topographs_nearest_switch_is_the_switch(label):
    farther = {"fabric.topograph.run/tier-1": "far", "network.topology.nvidia.com/spine": "far"}

    assert switch_of(*nodes(farther | {label: "near"})) == "near"


def test_the_label_on_most_gpu_nodes_wins_however_many_other_nodes_have_another():
    fleet = nodes({CLIQUE: DOMAIN, GKE: "a"}, {GKE: "b"}, *[{TOPOGRAPH: "cpu"}] * 3)

    assert choose_label(fleet, {}, lambda node: GKE in node.metadata.labels) == GKE


def test_racks_in_use_keep_their_label_though_another_covers_more():
    assert choose_label(nodes({CLIQUE: DOMAIN, GKE: "a"}, {GKE: "b"}), {"n0": DOMAIN}) == CLIQUE


def test_a_label_that_covers_more_takes_over_where_it_has_the_same_names():
    fleet = nodes({CLIQUE: DOMAIN, TOPOGRAPH: DOMAIN}, {TOPOGRAPH: "other"})

    assert choose_label(fleet, {"n0": DOMAIN}) == TOPOGRAPH


def test_racks_are_not_renamed_while_the_gpu_operator_has_taken_the_clique_off_every_node():
    assert choose_label(nodes({GKE: "a"}, {GKE: "a"}), {"n0": DOMAIN, "n1": DOMAIN}) == CLIQUE


def test_doctor_tells_of_a_label_that_covers_fewer_gpu_nodes_until_one_is_named():
    fleet = [node(name, DOMAIN) for name in ("n0", "n1", "n2")]
    for number, each in enumerate(fleet):
        each["metadata"]["labels"] = {GKE: "a"} | ({} if number else {CLIQUE: DOMAIN})
    by_name = {each.metadata.name: each for each in msgspec.convert(fleet, list[Node])}
    observed = SimpleNamespace(nodes=by_name, rack_label=GKE, rack_of=dict.fromkeys(by_name, "a"))

    [warning] = _coverage_checks(observed, Options())

    assert f"{CLIQUE} is on only 1 of 3 GPU nodes" in str(warning)
    assert not [*_coverage_checks(observed, Options(rack_label=GKE))]
