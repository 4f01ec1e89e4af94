import pytest

from benchmarks.parts import hangs, resizes
from benchmarks.resizes.play import CHANGES
from benchmarks.scenarios import Options


@pytest.mark.full
@pytest.mark.timeout(900)
def test_a_shortened_run_takes_launch_through_each_change(tmp_path):
    """torchft and NVRx take part once `make setup-peers` has installed them. No speed is checked."""
    if why := hangs.obstacle():
        pytest.skip(why)

    rows = {row.scenario: row for row in resizes.measure(Options(tmp_path, length=0.01))}

    own = rows["resizes, time lost under launch"]
    assert own.met is None, own.measured
    assert all(change in own.measured and f"resizes, {change}" in rows for change in CHANGES)
