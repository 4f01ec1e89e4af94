import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from rackward.events.errors import InputError
from rackward.files.topology import Topology, emulated_topology, read_topology
from support.shared import shared_data

Save = Callable[..., Path]
RACKS = {"a": ("n1", "n2"), "b": ("n3", "n4")}
YAML_BLOCKS = """\
- topology: racks
  block:
    block_sizes: [2]
    blocks:
      - block: a
        nodes: n[1-2]
      - block: b
        nodes: [n3, n4]
"""
YAML_TREE = """\
- topology: network
  cluster_default: true
  tree:
    switches:
      - {switch: spine, children: "leaf[1-2]"}
      - {switch: leaf1, nodes: "n[1-2]"}
      - {switch: leaf2, nodes: "n[3-6]"}
"""


def test_real_topology_files_read_as_expected() -> None:
    folder = shared_data("topology")
    for name, sizes in json.loads((folder / "expected.json").read_text()).items():
        if sizes is None:
            with pytest.raises(InputError, match="describes no racks"):
                read_topology(folder / name)
        else:
            assert {rack: len(nodes) for rack, nodes in read_topology(folder / name).racks.items()} == sizes


@pytest.mark.parametrize(
    "text",
    [
        "BlockName=a Nodes=n[1-2]\nBlockName=b Nodes=n3,n4\nBlockSizes=2,4\n",
        '# racks\n\nblockname = a\tNODES = "n[1-2]" # first\nBlockName=b Nodes=n3, n4,n4',
        "BlockName=a \\\n  Nodes=n1,\\\nn2\nNodes=n[3-4] BlockName=b\\",
        "BlockName=a BlockIndex=0 Nodes=n[1-2] BlockSize=2\n"
        "BlockName=b BlockIndex=1 Nodes=n[3-4] BlockSize=2\n"
        "AggregatedBlock=a,b BlockIndex=2 Nodes=n[1-4] BlockSize=4",
        YAML_BLOCKS,
        "%YAML 1.1\n---\n" + YAML_BLOCKS.replace("block: a", "Block:\N{NO-BREAK SPACE}a"),
    ],
)
def test_blocks_are_racks_however_they_are_written(saved: Save, text: str) -> None:
    assert read_topology(saved(text)) == Topology(RACKS, {})


@pytest.mark.parametrize("top", ["Switches=a,b LinkSpeed=100", "Level=1 Nodes=n[1-4] Switches=a,b"])
def test_in_a_tree_leaf_switches_are_racks_under_their_first_parent(saved: Save, top: str) -> None:
    text = f"SwitchName=top {top}\nSwitchName=a Nodes=n[1-2]\nSwitchName=b Nodes=n[3-4]\n"
    text += "SwitchName=other Switches=a"
    assert read_topology(saved(text)) == Topology(RACKS, {"a": "top", "b": "top"})


def test_blocks_win_over_the_default_tree_which_still_gives_their_switches(saved: Save) -> None:
    assert read_topology(saved(YAML_TREE + YAML_BLOCKS)) == Topology(RACKS, {"a": "spine", "b": "leaf2"})


def test_of_two_block_topologies_the_default_wins_and_the_other_is_noted(saved: Save) -> None:
    default = "- {topology: main, cluster_default: true, block: {blocks: [{block: 010, nodes: 007}]}}"
    topology = read_topology(saved(YAML_BLOCKS + default))
    assert topology.racks == {"010": ("007",)}
    assert "not of 'racks'" in topology.notes[0]


def test_a_block_with_no_nodes_is_left_out_with_a_note(saved: Save) -> None:
    topology = read_topology(saved("BlockName=a Nodes=n1\nBlockName=later"))
    assert list(topology.racks) == ["a"]
    assert "line 2: left out 'later'" in topology.notes[0]


def test_an_included_file_is_read_once(saved: Save) -> None:
    saved("BlockName=b Nodes=n[3-4]", "hall2.conf")
    assert read_topology(saved("BlockName=a Nodes=n[1-2]\nInclude hall2.conf")).racks == RACKS
    with pytest.raises(InputError, match="included twice"):
        read_topology(saved("Include loop.conf", "loop.conf"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "describes no racks"),
        ("RingName=r Nodes=n[1-4]", "only ring topology"),
        ("- {topology: t, flat: true}", "only flat topology"),
        ("BlockName=a Nodes=n[1-2]\nBlockName=b Nodes=n[2-3]", r"line 2: node 'n2' is in two racks.*line 1"),
        ("BlockName=a Nodes=n1\nBlockName=a Nodes=n2", "line 2: block 'a' is also on line 1"),
        ("\nBlockName=a Nodes=n[1-", "line 2: .*unmatched"),
        ("BlockName=a Nodes=n[1-1000000000]", "line 1: .*more than 1,000,000"),
        ("BlockName=a Nodes=a[1-600000]\nBlockName=b Nodes=b[1-600000]", "line 2: .*more than 1,000,000"),
        ("BlockName=a Node=n1", "did you mean 'Nodes'"),
        ("BlockName=a Nodes=n1 n2", "separate names with commas"),
        ("BlockName=a\nNodes=n1", "line 2: .*no BlockName"),
        ("BlockName=a Nodes=n1 BlockName=b Nodes=n2", "given twice"),
        ("BlockName= Nodes=n1", "block name"),
        ("SwitchName=a Nodes=n1\nSwitchName=top Switches=a,b", "line 2: .*child 'b'"),
        ("SwitchName=a Nodes=n1 Switches=a", "both nodes and child switches"),
        ("Include absent.conf", "line 1: .*does not exist"),
        (YAML_BLOCKS.replace("nodes: n[1-2]", "node: n[1-2]"), "line 6: .*did you mean 'nodes'"),
        (YAML_BLOCKS.replace("- block: b", "  block: b"), "line 7: 'block' is given twice"),
        (YAML_BLOCKS.replace("n3", "n2"), "line 7: node 'n2' is in two racks"),
        (YAML_BLOCKS.replace("  block:", "\tblock:", 1), "line 2: .*not valid YAML"),
        ("- topology: t\n  blocks: []", "no known kind"),
        ("- &a [*a]", "'topology:' is missing"),
        ("[\n" * 100, "nested more than 32 deep"),
        ("- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_topology_is_refused_with_its_line_and_cause(saved: Save, text: str, message: str) -> None:
    with pytest.raises(InputError, match=message):
        read_topology(saved(text))


def test_yaml_is_imported_only_for_a_yaml_file(saved: Save) -> None:
    program = (
        "import sys; from rackward.files.topology import read_topology; "
        "read_topology(sys.argv[1]); sys.exit('yaml' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, saved("BlockName=a Nodes=n1")], check=True)


def test_an_emulated_fleet_numbers_its_racks_and_nodes() -> None:
    assert emulated_topology(2, 2).racks == {
        "r001": ("r001-n01", "r001-n02"),
        "r002": ("r002-n01", "r002-n02"),
    }
    assert emulated_topology(1).nodes[-1] == "r001-n18"


@pytest.mark.parametrize("racks", [0, -1, 10**9])
def test_an_empty_or_huge_emulated_fleet_is_refused(racks: int) -> None:
    with pytest.raises(InputError, match="cannot emulate"):
        emulated_topology(racks)
