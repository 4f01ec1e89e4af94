from benchmarks.parts.pod_changes import Spent, compare

SMALL = Spent([0.001, 0.004] * 50, commits=50)


def verdicts(large):
    return [row.met for row in compare(SMALL, large)]


def test_each_kind_of_pod_is_judged_by_itself():
    assert verdicts(Spent([0.001, 0.006] * 50, commits=50)) == [True, True, True]
    assert verdicts(Spent([0.003, 0.004] * 50, commits=50)) == [True, False, True]


def test_periodic_work_counts_in_the_mean():
    assert verdicts(Spent([*SMALL.seconds[:-1], 1.0], commits=50)) == [False, True, True]


def test_changes_that_were_taken_together_meet_no_target():
    assert not any(verdicts(Spent(SMALL.seconds, commits=30)))
