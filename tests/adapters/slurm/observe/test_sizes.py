"""What the adapter reports of a job with a least size, and how it changes a pending job's request."""

import pytest
from msgspec.structs import replace

from rackward.adapters.base.rank_layout import Layout
from rackward.adapters.slurm.marks import SizeMark, with_size
from rackward.adapters.slurm.observe.comment import MAX_LENGTH
from rackward.adapters.slurm.sizes import next_changes
from rackward.events import facts as f
from rackward.node.launch.rank_table import RankTable
from rackward.node.launch.shape import Shape
from rackward.node.launch.slurm import Allocation
from tests.adapters.slurm.observe.test_standbys import JOB, RACKS, WORDS, B, after, told

SHRUNK = with_size("site", SizeMark(8, 8, 16, 32, (8, 4)))
PLAIN = replace(JOB, comment="rackward:slice=4,min-nodes=4", nodes=B, size=4, tasks=8, batch_host="b7")
WAITING = replace(PLAIN, phase="pending", nodes=(), max_size=4, admin_comment=SHRUNK)


def launched(racks, size):
    """A launcher's table, and a function that gives its comment. Each rack has a slice and two standbys."""
    rack_of = {node: rack for rack, nodes in racks.items() for node in nodes}
    ranks = tuple(node for nodes in racks.values() for node in nodes[:size])
    layout = Layout(ranks, tuple(node for nodes in racks.values() for node in nodes[size:]))
    table = RankTable(layout, rack_of, Shape(size, len(ranks), size, 2))
    allocation = Allocation("1", 0, tuple(rack_of), rack_of, WORDS)
    return table, lambda: allocation.with_lineup(WORDS, table, table.revision)


def lose(table, *nodes):
    ranks = [table.ranks.index(node) for node in nodes]
    table.arrange(table.shape.repaired(table.ranks, ranks, table.standbys, table.rack_of), nodes)


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("down", ["b8", "a8 a9 a10 b8", "a7 a8 a9 a10 a11 a12 b8"])
async def test_the_ranks_of_a_launcher_that_has_shrunk_are_read_from_the_comment(known, down):
    table, comment = launched(RACKS, 4)
    start = after(comment=comment())
    lose(table, "b8")
    lose(table, "a8", "a9", "a10")
    job = after(down, comment=comment())

    facts = told(*[start] * known, job)

    seen, spec = facts[f.AllocationSeen], facts[f.JobSubmitted].spec
    assert seen.nodes == ("b7", "b11", "b9", "b10")
    assert seen.revision > told(start)[f.AllocationSeen].revision
    assert set(facts[f.JobChanged].terms.standbys) == set(job.nodes) - set(seen.nodes)
    assert (spec.nodes, spec.min_nodes, spec.asked) == (4, 4, 8)


@pytest.mark.parametrize("runs", ["a7,a7,a8,a9", "z1,z2,z3,z4", "b10~a7", "a7~b10,a7~b10", ""])
def test_a_false_note_gains_the_job_no_node(runs):
    facts = told(JOB, after(comment=f"{WORDS} rackward-ranks=0:1:4/4/8:{runs}"))

    claimed = [*filter(None, facts[f.AllocationSeen].nodes), *facts[f.JobChanged].terms.standbys]
    assert len(claimed) == len(set(claimed)) and set(claimed) <= set(JOB.nodes)


async def test_a_job_of_128_racks_has_room_in_its_comment_for_eight_lost_slices_and_a_dozen_swaps():
    racks = {f"r{r:03}": [f"r{r:03}n{n:02}" for n in range(1, 19)] for r in range(128)}
    table, comment = launched(racks, 16)

    for rack in range(8):
        lose(table, *racks[f"r{rack * 10:03}"][:16])
    for rack in range(12):
        lose(table, f"r{rack * 10 + 5:03}n07")

    assert len(table.ranks) == 120 * 16 and len(comment()) <= MAX_LENGTH


def test_a_new_log_learns_the_full_size_from_slurm():
    running = told(replace(PLAIN, admin_comment=SHRUNK))[f.JobSubmitted].spec
    waiting = told(WAITING)[f.JobSubmitted].spec

    assert [(spec.nodes, spec.min_nodes, spec.asked) for spec in (running, waiting)] == [(4, 4, 8), (8, 4, 8)]


def test_a_least_size_above_the_jobs_own_is_ignored():
    assert told(replace(PLAIN, comment="rackward:slice=4,min-nodes=8"))[f.JobSubmitted].spec.min_nodes is None


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({}, ""),
        ({"tasks": 9}, "its tasks do not divide"),
        ({"gpus_a_job": 16}, "it asks for --gpus"),
        ({"requeues": False}, "it is not a batch job"),
        ({"segment": 8}, "its slice is not a multiple"),
        ({"comment": "rackward:min-nodes=4"}, "its comment has no slice="),
    ],
)
def test_a_job_that_slurm_cannot_resize_says_why(changes, why):
    said = told(replace(PLAIN, **changes))[f.JobChanged].terms.fixed_size

    assert said.startswith(why) and bool(said) == bool(why)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({}, ""),
        ({"deadline": 4102444800}, "it has a --deadline"),
        ({"reason": "JobHeldUser", "priority": 0}, "it is held"),
        ({"comment": f"{WORDS},min-nodes=4"}, "its owner has removed restart-safe"),
    ],
)
def test_a_job_with_standbys_is_not_requeued_to_grow_where_it_could_not_be_moved(changes, why):
    comment, mark = f"{WORDS},min-nodes=4,restart-safe", with_size("", SizeMark(12, 12, 12, 48, (12, 6)))
    small = after(" ".join(RACKS["b"]), comment=comment, admin_comment=mark)

    said = told(small, replace(small, **changes))[f.JobChanged].terms.fixed_size

    assert said.startswith(why) and bool(said) == bool(why)


def test_an_owner_can_take_the_least_size_back():
    terms = told(PLAIN, replace(PLAIN, comment="rackward:slice=4"))[f.JobChanged].terms

    assert "removed min-nodes" in terms.fixed_size


def test_the_mark_stays_until_slurm_shows_the_owners_request_again():
    assert next_changes(WAITING, None)[:3] == ["NumNodes=8-8", "NumCPUs=32", "NumTasks=16"]
    assert "asked=8-8" in next_changes(WAITING, None)[3]
    assert next_changes(replace(WAITING, size=8, max_size=8, tasks=16), None) == ["AdminComment=site"]


def test_a_size_that_the_owner_has_set_since_stands():
    assert next_changes(replace(WAITING, size=12, max_size=12, tasks=12), None) == ["AdminComment=site"]
