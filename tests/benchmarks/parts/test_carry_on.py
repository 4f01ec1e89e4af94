"""The faults that the benchmark of a shrinking job is given, and what it counts."""

from dataclasses import replace

import pytest

from benchmarks.draws import DAY
from benchmarks.parts.carry_on import BASE, faults_of, measure, play
from benchmarks.parts.goodput import FAULTS_PER_NODE_DAY
from benchmarks.scenarios import Options
from rackward.files.faults import Fault

TRACE = [Fault("a", 0, DAY), Fault("b", DAY, 11 * DAY)]


def test_faults_come_at_the_rate_and_lengths_of_the_trace_and_a_tenth_are_hangs():
    faults = faults_of(BASE, TRACE, 1, 300 * DAY)
    new = [fault for fault in faults if fault.start > 0]
    assert len(new) == pytest.approx(128 * 18 * 300 * FAULTS_PER_NODE_DAY, rel=0.05)
    assert sum(fault.kind == "hang" for fault in new) == pytest.approx(len(new) / 10, rel=0.2)
    assert {fault.end - fault.start for fault in new if fault.end} == {DAY, 10 * DAY}
    assert len(faults) - len(new) == pytest.approx(128 * 18 * FAULTS_PER_NODE_DAY * 5.5, rel=0.4)
    assert faults_of(replace(BASE, starts_healthy=True), TRACE, 1, 300 * DAY) == new


def test_a_replayed_server_stands_for_one_node_in_400():
    trace = [Fault("a", 0, 400 * DAY)]
    assert len(faults_of(replace(BASE, faults="replayed", racks=200), trace, 1, DAY)) == 200 * 18 / 400


def test_a_job_that_cannot_start_has_no_goodput_and_a_smaller_one_its_share():
    short = replace(BASE, racks=112, rate=1e-6)
    assert play(short, TRACE, 1, DAY).goodput == pytest.approx(112 / 128, abs=1e-4)
    assert play(replace(short, least=None), TRACE, 1, DAY).goodput == 0


def test_without_the_trace_it_says_so_and_judges_nothing(tmp_path):
    [row] = measure(Options(tmp_path))
    assert "not measured" in row.measured and row.met is None
