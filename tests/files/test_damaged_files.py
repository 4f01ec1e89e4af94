"""Whatever happens to a file, a reader gives a result or a short message."""

from collections.abc import Callable
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rackward.events.errors import InputError
from rackward.files.faults import read_faults
from rackward.files.jobs import read_jobs
from rackward.files.topology import read_topology


def read_two_nodes_faults(path: Path) -> object:
    return read_faults(path, ["n1", "n2"], 1_773_446_400)


SAMPLES: dict[str, tuple[Callable[[Path], object], str]] = {
    "jobs": (
        read_jobs,
        "name;submit;nodes;duration\na;14/03/2026 1:30 PM +01;2;1.234,5\nb;2 Apr 26 0:00Z;1;1h\n",
    ),
    "sacct": (
        read_jobs,
        "JobID|JobName|Submit|Elapsed|NNodes|Comment\n1_2|a|b|2026-03-14T00:00:00|1-00:00:00|1K|c\n",
    ),
    "faults": (read_two_nodes_faults, 'node,start,end\nn[1,2],0,5m\n"n1",2026-03-14T00:00:00,\n'),
    "events": (
        read_two_nodes_faults,
        "NodeName  TimeStart TimeEnd\n-------- ---------- -------\nn1       1773446400 Unknown\n",
    ),
    "conf": (read_topology, "SwitchName=a Nodes=n[1-2]\nSwitchName=b Switches=a\nBlockName=c Nodes=n1\n"),
    "yaml": (read_topology, "- topology: t\n  block:\n    blocks:\n    - {block: &a b, nodes: [n1, *a]}\n"),
}
PIECES = st.sampled_from([*"\n\t \"',;|:.-=#[]{}*&!\\0e\0\x07²٣é", "", "99999", "Include "])
EDITS = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 6), PIECES), min_size=1, max_size=4)


@pytest.mark.parametrize("kind", SAMPLES)
@settings(max_examples=150)
@given(edits=EDITS)
def test_a_damaged_file_is_read_or_refused_in_two_lines(
    tmp_path_factory: pytest.TempPathFactory, kind: str, edits: list[tuple[int, int, str]]
) -> None:
    read, text = SAMPLES[kind]
    for position, removed, inserted in edits:
        position %= len(text)
        text = text[:position] + inserted + text[position + removed :]
    path = tmp_path_factory.getbasetemp() / f"damaged-{kind}"
    path.write_bytes(text.encode())
    try:
        read(path)
    except InputError as error:
        assert str(path) in str(error)
        assert str(error).count("\n") <= 1
