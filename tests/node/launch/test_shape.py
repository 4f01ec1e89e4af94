"""The pure rules of a launch: where ranks go, when a lost node is trusted, and which hosts share a rack."""

import random

import pytest

from rackward.events.groups import grouped
from rackward.files.hostlist import compress, expand
from rackward.node.launch.absence import absence
from rackward.node.launch.racks import racks_in
from rackward.node.launch.shape import Shape, uprooted

RACK_OF = {f"{rack}{n}": rack for rack in "abcd" for n in range(1, 10)}


def repaired(ranks, lost, standbys="", least=2):
    ranks = ranks.split()
    new = Shape(2, len(ranks), least).repaired(
        ranks, [ranks.index(node) for node in lost.split()], standbys.split(), RACK_OF
    )
    return new and " ".join(new)


def test_a_standby_of_the_rack_comes_before_a_move_and_a_move_before_a_shrink():
    assert repaired("a1 a2 b1 b2 c1 c2", "a1", "b3 b4 a3") == "a3 a2 b1 b2 c1 c2"
    assert repaired("a1 a2 b1 b2 c1 c2", "a1", "b3 b4 c3") == "b3 b4 b1 b2 c1 c2"
    assert repaired("a1 a2 b1 b2 c1 c2", "a1", "b3 c3") == "c1 c2 b1 b2"


def test_a_job_never_goes_below_its_least_size_and_with_none_keeps_its_racks():
    assert repaired("a1 a2 b1 b2 c1 c2", "a1 b1", least=4) is None
    assert repaired("a1 a2 b1 b2", "a1", "b3 b4", least=None) is None


def test_the_sound_node_of_a_dropped_slice_mends_another_slice_of_its_rack():
    assert repaired("a1 a2 a3 a4 b1 b2", "a1 a3") == "a4 a2 b1 b2"
    assert uprooted(["a1", "a2", "a3", "a4", "b1", "b2"], ["a4", "a2", "b1", "b2"], 2) == {0, 2, 3}


def test_whatever_is_lost_slices_stay_whole_and_no_living_process_has_its_number_taken():
    dice, sizes = random.Random(1), set()
    for _ in range(500):
        size = dice.choice((1, 2, 3))
        counts = {rack: size * dice.randint(1, 2) for rack in "abcd"}
        ranks = [f"{rack}{n + 1}" for rack, count in counts.items() for n in range(count)]
        standbys = [f"{rack}{n}" for rack in "abcd" for n in range(7, dice.randint(7, 10))]
        lost = dice.sample(range(len(ranks)), dice.randint(1, 3))

        new = Shape(size, len(ranks), size).repaired(ranks, lost, standbys, RACK_OF)

        assert len(set(new)) == len(new) and set(new) <= {*ranks, *standbys} - {ranks[r] for r in lost}
        slices = [new[at : at + size] for at in range(0, len(new), size)]
        assert all(len(nodes) == size and len({node[0] for node in nodes}) == 1 for nodes in slices)
        living = set(range(len(ranks))) - uprooted(ranks, new, size)
        assert all(ranks[rank] in new and new[rank : rank + 1] in ([], [ranks[rank]]) for rank in living)
        sizes.add(len(ranks) - len(new))
    assert {0, 1, 2, 3} <= sizes


def test_it_grows_by_whole_slices_up_to_its_full_size_where_most_standbys_stay():
    standbys = ["a1", "b1", "b2", "c1", "c2", "c3"]
    assert Shape(2, 6, 2).newcomers(4, standbys, RACK_OF) == ["c1", "c2"]
    assert Shape(2, 8, 2).newcomers(2, standbys, RACK_OF) == ["c1", "c2", "b1", "b2"]


def test_free_nodes_are_gathered_for_growth_only_where_they_make_a_slice():
    shape, ranks = Shape(3, 6, 3, standby=1), ["a1", "a2", "a3"]
    assert shape.quotas(ranks, ["b1"], ["b5"], RACK_OF, grows=True) == {"a": 1}
    assert shape.quotas(ranks, ["b1"], ["b5", "b6"], RACK_OF, grows=True) == {"a": 1, "b": 4}
    assert shape.quotas(ranks, ["b1"], ["b5", "b6"], RACK_OF, grows=False) == {"a": 1}


def test_a_lost_node_is_back_after_three_answers_in_a_row():
    stay, over = absence(None, 0, 30, doubted=False), []
    for answered in (True, True, False, True, True, True):
        stay = stay.tried(answered, stay.try_at, 30)
        over.append(stay.is_over)
    assert over == [False] * 5 + [True]


def test_a_node_that_stays_down_is_tried_ever_less_often_up_to_ten_leases():
    stay = absence(None, 0, 30, doubted=False)
    assert [stay.tried(False, now, 30).try_at - now for now in (30, 400, 9000)] == [10, 100, 300]


def test_each_loss_within_a_day_doubles_the_stay_and_a_hang_starts_it_higher():
    stay, stays = None, []
    for now in (0, 1000, 2000, 100_000):
        stay = absence(stay, now, 30, doubted=False)
        stays.append(stay.try_at - now)
    assert stays == [30, 60, 120, 30]
    assert absence(None, 0, 30, doubted=True).try_at == 600


@pytest.mark.parametrize(
    ("hosts", "racks"),
    [
        ("gpu[01-17]", ["gpu[01-17]"]),
        ("gpu[01-04,06-36]", ["gpu[01-04,06-18]", "gpu[19-36]"]),
        ("r1-n[02-18],r2-n[01-18]", ["r1-n[02-18]", "r2-n[01-18]"]),
        ("r1-n3,r2-n[01-18]", ["r1-n3", "r2-n[01-18]"]),
        ("gpu[01-35]", None),  # gpu00 may be missing, or gpu36
        ("gpu[01-15]", None),
        ("gpu[01-18],login", None),
    ],
)
def test_the_names_of_hosts_can_tell_which_rack_lacks_a_node(hosts, racks):
    rack_of = racks_in(expand(hosts), 16, 18)
    found = rack_of and grouped((rack, host) for host, rack in rack_of.items())
    assert (found and [compress(nodes) for nodes in found.values()]) == racks


@pytest.mark.parametrize(
    ("hosts", "names"),
    [
        ("r1-n[2-3],r2-n[1-3]", {"r1", "r2"}),
        ("r1-n[1-6]", {"r1-n[1-3]", "r1-n[4-6]"}),
        ("a[1-2]", {"a[1-2]"}),
    ],
)
def test_a_rack_is_called_as_its_hosts_are(hosts, names):
    assert {*racks_in(expand(hosts), 2, 3).values()} == names
