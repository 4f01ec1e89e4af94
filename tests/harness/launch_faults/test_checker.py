"""The checker, on acts that are written down by hand."""

import pytest

from launch_faults.checker import Act, Freeze, check, stepping


def act(process, at, kind="step", generation=0, rank=0, began=None):
    return Act(kind, process, f"node-{process}", generation, rank, 2, began or at - 0.01, at)


HANDOVER = [act("a", 1), act("b", 5, "join", generation=1), act("b", 9, generation=1)]
FROZEN = [Freeze("node-a", 2, 7)]


def test_a_rank_may_go_to_another_process_and_a_process_to_another_rank():
    found = check([*HANDOVER, act("a", 6, generation=1, rank=1), act("b", 10, generation=2)], [])
    assert (found.violations, found.handovers, found.acts) == ([], 1, 5)


@pytest.mark.parametrize("kind", ["step", "join", "confirm", "run"])
def test_anything_that_a_replaced_process_does_is_found(kind):
    [violation] = check([*HANDOVER, act("a", 6, kind, began=4)], []).violations
    assert "rank 0" in violation


@pytest.mark.parametrize(
    "late",
    [act("c", 6), act("c", 6, generation=1), act("c", 6, generation=7), act("a", 6, generation=1)],
    ids=["begins late", "same generation", "later generation", "learns the new generation"],
)
def test_a_second_holder_is_found_however_it_came_about(late):
    assert check([*HANDOVER, late], []).violations


def test_a_process_that_was_frozen_after_its_check_may_finish_that_act_and_run():
    found = check([*HANDOVER, act("a", 7.1, began=1.9), act("a", 7.5, "run")], FROZEN)
    assert (found.violations, found.woken, found.finished_late, found.ran_on) == ([], 1, 1, 0.5)


@pytest.mark.parametrize("kind", ["step", "join", "confirm"])
def test_a_process_that_wakes_may_pass_no_check(kind):
    assert check([*HANDOVER, act("a", 7.1, kind)], FROZEN).violations
    assert check([*HANDOVER, act("a", 7.1, began=1.8), act("a", 7.2, kind, began=1.9)], FROZEN).violations


@pytest.mark.parametrize("freeze", [Freeze("node-a", 2, 4), Freeze("node-a", 6, 7), Freeze("node-b", 2, 7)])
def test_a_freeze_at_another_time_or_place_excuses_nothing(freeze):
    assert check([*HANDOVER, act("a", 7.1, began=1.9)], [freeze]).violations


def test_progress_is_a_new_step_of_every_rank_of_the_newest_generation():
    both = [act("a", 2), act("b", 3, rank=1)]
    assert stepping(both, since=1) == both
    assert stepping(both, since=2) == []
    assert stepping([*both, act("a", 4, generation=1)], since=1) == []
    assert stepping([both[0], act("b", 3, "run", rank=1)], since=1) == []


def test_a_node_that_wakes_just_before_its_successor_starts_is_not_excused_but_named():
    [violation] = check([*HANDOVER, act("a", 5.01, "run")], [Freeze("node-a", 2, 4.98)]).violations
    assert "had woken 0.020 s before" in violation
