"""Shortened runs of the parts that measure real processes. Only that they measure is checked, not what."""

import pytest

from benchmarks import long_log
from benchmarks.__main__ import PARTS
from benchmarks.scenarios import Options

ROWS = {
    "latency": 2,
    "rate": 2,
    "scale": 3,
    "crowd": 1,
    "rebuild": 3,
    "memory": 2,
    "streams": 1,
    "console": 4,
}


@pytest.mark.full
@pytest.mark.usefixtures("nats_binary")
@pytest.mark.parametrize("part", ROWS)
def test_a_shortened_run_gives_each_figure(part, tmp_path, monkeypatch):
    monkeypatch.setattr(long_log, "CACHE", tmp_path)

    rows = list(PARTS[part](Options(tmp_path, length=0.01)))

    assert len(rows) == ROWS[part]
    assert all(any(character.isdigit() for character in row.measured) for row in rows)
