import re

import pytest

from bad_weeks.cases import draw
from rackward.analysis.status import status_of
from rackward.analysis.text import called, plain
from rackward.cli.render.rack_map import rack_rows
from rackward.console import tape
from rackward.events import facts as f
from rackward.sim.simulation import simulate
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from support.motley import motley
from support.recording import Recording, eventful
from support.stormy import stormy, switchy
from support.surveyed import Surveyed, played, surveyed
from support.troubles import troubled


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(tape, "LEAST_CHUNK_BYTES", 1)


def assert_is_the_status(fleet, cluster):
    status = status_of(cluster)
    ids = {key: plain(job.id) for key, job in status.jobs.items()}
    drawn = {
        row.name: re.sub("[a-z]", "j", re.sub("[A-Z]", "J", row.cells)) for row in rack_rows(status, True)
    }
    assert {name: rack["cells"] for name, rack in fleet["racks"].items()} == drawn, cluster.seq
    assert {name: (each["pool"], each["nodes"]) for name, each in fleet["layouts"].items()} == {
        name: (rack.pool, rack.nodes) for name, rack in cluster.racks.items()
    }
    for name, rack in fleet["racks"].items():
        assert ("incident" in rack["note"], "maintenance" in rack["note"]) == (
            status.racks[name].incident,
            bool(status.racks[name].window),
        )
        for position, host in enumerate(cluster.racks[name].nodes):
            node, why = status.nodes[host], rack["why"].get(str(position), "")
            users = {ids.get(key, key) for key in node.shared_by or filter(None, [node.job])}
            assert {job for job, own in rack["jobs"].items() if position in own} == users, cluster.seq
            if node.health == "proving":
                assert plain(node.reason).startswith(why)
            elif node.held_for and not (node.reason or node.unusable):
                assert why == plain(f"held for {called(status.jobs[node.held_for].id)}")
            else:
                assert why == plain(node.unusable if node.health == "healthy" else node.reason), cluster.seq
    live = {plain(job.id): (job.state, job.size) for job in status.jobs.values() if not job.outcome}
    leaving = {plain(job.id) for job in cluster.jobs.values() if job.outcome and job.occupied}
    assert leaving <= fleet["jobs"].keys()
    assert {job: (v["state"], v["size"]) for job, v in fleet["jobs"].items() if job not in leaving} == live


def assert_every_moment_is_exact(entries):
    """Returns the cells that came up."""
    found, cluster, cells = Surveyed(entries), Cluster(), set()
    chunks = [found[f"tape/{number}"] for number in range(len(found["tape"]["chunks"]))]
    starts = {chunk["start"]["seq"]: chunk["start"] for chunk in chunks}
    frames = {frame["seq"]: frame for chunk in chunks for frame in chunk["frames"]}
    fleet = played([starts[0]])
    for entry in entries:
        fold(cluster, entry)
        played([frames.get(entry.seq, {})], fleet)
        assert_is_the_status(fleet, cluster)
        assert entry.seq not in starts or played([starts[entry.seq]]) == fleet
        cells.update(*(rack["cells"] for rack in fleet["racks"].values()))
    assert len(chunks) > 2
    return cells


def test_the_tape_at_every_commit_is_what_status_shows_after_a_replay():
    logs = [*map(motley, range(4)), stormy(1, 30), switchy(1, 20), troubled()]
    cells = set().union(*(assert_every_moment_is_exact(fleet.entries) for fleet in logs))
    assert cells >= set("Jj*%+=.#-!~?^")


@pytest.mark.full
@pytest.mark.parametrize("seed", range(4, 8))
def test_the_same_on_long_logs(seed):
    entries = []
    simulate(draw(seed), on_entry=entries.append)
    assert_every_moment_is_exact(entries[:3000])
    assert_every_moment_is_exact(motley(seed, 400).entries)


def test_a_page_that_follows_the_changes_has_the_present():
    found, fleet, after = Surveyed(), None, 0
    for entry in stormy(2, 20).entries:
        found.apply(entry)
        if entry.seq % 3 == 0:
            changes = found.changes(after)
            assert not changes["afresh"]
            fleet, after = played(changes["frames"], fleet), changes["now"]["seq"]
            assert after == entry.seq and fleet == found.fleet_at(after)
    assert found["now"]["chunk"] > 2
    for gone in (0, found.cluster.seq + 1):
        assert (found.changes(gone)["afresh"], found.changes(gone)["frames"]) == (True, [])


def test_a_chunk_is_about_twice_the_fleet_however_long_the_log():
    found = surveyed(stormy(3))
    sizes = [len(found.library.get(f"tape/{number}", 0)) for number in range(found["now"]["chunk"] + 1)]
    assert len(sizes) > 10 and max(sizes[-5:]) < 2 * min(sizes[1:-1])


def test_commits_that_change_nothing_on_the_map_take_no_room():
    fleet = eventful()
    before = surveyed(fleet)
    fleet.tell(f.NodeChecked("a01", "agent"))
    after, newest = surveyed(fleet), f"tape/{before['now']['chunk']}"
    assert after[newest] == before[newest] | {"seq": fleet.cluster.seq} != before[newest]


def test_a_rack_has_a_true_host_list():
    fleet = Recording("a")
    fleet.tell(f.NodeSeen("hpc-69", "odd"), f.NodeSeen("hpc-9", "odd"))
    layout = surveyed(fleet).fleet_at(fleet.cluster.seq)["layouts"]["odd"]
    assert layout["hosts"] in ("hpc-[69,9]", "hpc-[9,69]")
