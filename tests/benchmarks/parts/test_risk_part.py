"""How the benchmark of risk reads its trace, and what it counts."""

import json

from benchmarks.draws import DAY
from benchmarks.parts.risk import TRACE, Half, compare, halves, measure, read_trace, scenario
from benchmarks.scenarios import Options
from rackward.files.faults import Fault


def test_faults_of_a_server_that_overlap_are_one(tmp_path):
    steps = [("a", 1, "start"), ("a", 2, "start"), ("b", 2, "start"), ("a", 3, "end"), ("a", 4, "end")]
    events = [
        {"node_id": node, "event_time": day, "event_type": f"fault_{what}"} for node, day, what in steps
    ]
    (path := tmp_path / "trace.json").write_text(json.dumps(events))
    assert read_trace(path) == [Fault("a", DAY, 4 * DAY), Fault("b", 2 * DAY, None)]


def test_a_server_that_fails_again_interrupts_again_only_without_prefer_reliable():
    trace = [Fault("a", day * DAY, (day + 0.1) * DAY) for day in (0.5, 2.5)]
    for prefers, expected in ((True, [1, 0]), (False, [1, 1])):
        found = halves(scenario(trace, 1, 4, prefer_reliable=prefers))
        assert [half.interruptions for half in found] == expected
        assert all(0.88 < half.occupancy < 0.9 for half in found)


def test_the_target_needs_both_fewer_interruptions_and_the_occupancy():
    runs = [Half(87, 0.888), Half(89, 0.89), Half(50, 0.88)]
    assert [compare([run], [Half(100, 0.89)])[1] for run in runs] == [True, False, False]


def test_without_the_trace_it_says_so_and_judges_nothing(tmp_path):
    [row] = measure(Options(tmp_path))
    assert TRACE in row.measured and row.met is None
