from dataclasses import replace

from benchmarks import lab
from benchmarks.parts.slurm import Outcome, compare, compare_spares, measure
from benchmarks.scenarios import Options

SWAP = Outcome(7, survivors=31, whole_slices=True, taken=0)
OWN = {"expedited": replace(SWAP, seconds=2), "default": replace(SWAP, seconds=140, taken=20)}


def rows(ours, judged=True):
    return list(compare("", {"rackward": ours, **OWN}, judged))


def test_only_a_swap_that_is_quick_enough_meets_the_target():
    assert rows(SWAP)[-1].met
    assert rows(replace(SWAP, seconds=7.1))[-1].met is False
    assert rows(replace(SWAP, survivors=16))[-1].met is False
    assert rows(replace(SWAP, whole_slices=False))[-1].met is False


def test_where_slurm_is_faster_it_says_so():
    assert rows(SWAP)[-2].measured == "Slurm is 5.0 s sooner, 3.50 times as fast"
    assert rows(replace(SWAP, seconds=1))[-2].measured == "Rackward is 1.0 s sooner, 2.00 times as fast"


def test_a_figure_with_no_target_is_not_judged():
    assert {row.met for row in rows(SWAP, judged=False)} == {None}


def test_a_swap_onto_a_tested_spare_must_be_one_and_take_at_most_twice_the_median():
    def met(**changes):
        tested = replace(SWAP, **{"seconds": 14, "onto_tested": True, **changes})
        return list(compare_spares("", [SWAP, SWAP, replace(SWAP, seconds=70)], [tested]))[-1].met

    assert met()
    assert met(seconds=14.1) is met(onto_tested=False) is met(survivors=16) is False


def test_a_machine_with_no_lab_says_so_and_judges_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(lab, "TOOL", tmp_path / "missing")
    (row,) = measure(Options())
    assert row.met is None and row.measured.startswith("not measured")
