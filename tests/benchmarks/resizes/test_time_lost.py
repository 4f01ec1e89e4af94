from pytest import approx

from benchmarks.hangs.clock import Note
from benchmarks.resizes.delay import delay
from benchmarks.resizes.play import GROWTH, Record
from benchmarks.resizes.rows import rows


def steps(first, last, at, each=1):
    return [Note("step", "n0", 1, 0, step, at + (step - first) * each, 0) for step in range(first, last + 1)]


def growth(**contenders):
    """Each is the seconds that it lost in each round, or why it is out."""
    records = {name: Record() for name in contenders}
    for name, result in contenders.items():
        if isinstance(result, str):
            records[name].failures.append(result)
        else:
            records[name].lost[GROWTH] = result
    return next(row for row in rows(records) if row.scenario == "resizes, growth")


def test_a_change_costs_the_wait_and_the_work_that_is_done_again():
    assert delay([*steps(1, 20, at=1), *steps(16, 40, at=24)], 20.5) == approx(3 + 5)


def test_an_earlier_change_and_the_slower_pace_of_a_smaller_job_are_not_counted():
    notes = [*steps(1, 10, at=1), *steps(11, 30, at=21), *steps(31, 40, at=44, each=1.5)]

    assert delay(notes, 40.5) == approx(2.5)


def test_the_median_may_be_a_third_of_the_best_peers():
    assert growth(launch=[1, 1, 9], slow=[9], quick=[3]).met
    row = growth(launch=[1], slow=[9], quick=[2], unable=[])
    assert (row.measured, row.met) == ("1.00 s, 0.50 times the 2.00 s of quick", False)


def test_with_a_peer_out_the_target_can_be_missed_and_cannot_be_met():
    assert growth(launch=[1], slow=[9], quick="not installed").met is None
    assert growth(launch=[4], slow=[9], quick="not installed").met is False


def test_a_change_that_launch_does_not_get_through_is_a_miss():
    assert growth(launch="it ended", slow=[9]).met is False
