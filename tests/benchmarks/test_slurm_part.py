from benchmarks import lab
from benchmarks.parts.slurm import Outcome, compare, measure
from benchmarks.scenarios import Options

OWN = Outcome(140, 31, same_rack=True)


def test_only_a_swap_that_is_quick_enough_meets_the_target():
    assert compare("", "20 times", Outcome(7, 31, same_rack=True), OWN).met
    assert compare("", "20 times", Outcome(7.1, 31, same_rack=True), OWN).met is False
    assert compare("", "20 times", Outcome(1, 16, same_rack=False), OWN).met is False


def test_a_figure_with_no_target_is_not_judged():
    assert compare("", "", Outcome(70, 31, same_rack=True), OWN).met is None


def test_a_machine_with_no_lab_says_so_and_judges_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(lab, "TOOL", tmp_path / "missing")
    (row,) = measure(Options())
    assert row.met is None and row.measured.startswith("not measured")
