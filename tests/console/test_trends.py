import json
from random import Random

import pytest

from rackward.console import map_data, page
from rackward.console.history import MAX_FRAMES
from rackward.console.placements import MAX_SAMPLE, Sample
from rackward.console.rack_view import view_of
from rackward.console.survey import Survey
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from rackward.state.views import job_state
from support.recording import Recording, eventful
from support.scenario import span


def surveyed(fleet):
    survey, cluster = Survey(), Cluster()
    for entry in fleet.entries:
        survey.apply(cluster, entry)
    survey.finish(cluster, fleet.world.now)
    return survey, cluster


@pytest.fixture(scope="module")
def busy():
    fleet, draw = Recording("a b c"), Random(3)
    for number in range(80):
        nodes = draw.choice((1, 2, 2, 4, 8, 16))
        fleet.submit(f"j{number}", nodes, duration=draw.randint(600, 9000), restart_safe=True)
        fleet.wait(draw.randint(1, 700))
        if number % 9 == 0:
            fleet.fail(draw.choice(span("b", 1, 18)))
    return fleet


def test_the_totals_are_those_of_the_simulator(busy):
    survey, _ = surveyed(busy)
    totals, measures = survey.history.totals, survey.measures
    assert totals.stranded > 0
    assert totals[:3] == pytest.approx((measures.allocated, measures.healthy, measures.stranded))
    assert sum(survey.history.stranded.values()) == pytest.approx(totals.stranded)
    assert sum(survey.history.healthy.values()) == pytest.approx(totals.healthy)
    assert totals.down == pytest.approx(3600 * sum(each.down_node_hours for each in survey.incidents), 1e-3)


def test_every_frame_shows_the_racks_as_a_replay_to_that_moment_does(busy):
    survey, _ = surveyed(busy)
    cluster, entries = Cluster(), list(busy.entries)
    for frame in survey.history.frames:
        while entries and entries[0].at <= frame.at:
            fold(cluster, entries.pop(0))
        assert frame.racks == {rack: view_of(cluster, rack) for rack in cluster.racks}
        assert frame.waiting == sum(job_state(job) == "queued" for job in cluster.jobs.values())
    assert set("Jj+.#!") <= {c for f in survey.history.frames for v in f.racks.values() for c in v.cells}


def test_ten_years_take_no_more_frames_than_ten_minutes():
    fleet = eventful()
    for seconds in (600, 10 * 365 * 86_400):
        fleet.world.now += seconds
        frames = surveyed(fleet)[0].history.frames
        assert MAX_FRAMES / 2 < len(frames) <= MAX_FRAMES + 1
        assert (frames[0].at, frames[-1].at) == (fleet.entries[0].at, fleet.world.now)


def test_frames_are_dropped_until_the_data_fits_and_the_means_still_add_up(busy, monkeypatch):
    history = surveyed(busy)[0].history
    monkeypatch.setattr(map_data, "MAX_BYTES", 12_000)
    frames, text = map_data.map_data(history.frames, dict.fromkeys("abc", 0.0))
    assert len(text) <= 12_000 and 2 < len(frames) < len(history.frames)
    data = json.loads(text)
    steps = zip(data["means"], data["times"], data["times"][1:], strict=False)
    area = sum(mean["allocated"] * (end - start) for mean, start, end in steps)
    assert area == pytest.approx(history.totals.allocated, 1e-3)


def test_a_sample_is_bounded_and_spans_all_values():
    sample = Sample()
    for value in range(50_000):
        sample.add(value)
    assert sample.count == 50_000 and len(sample.values) <= MAX_SAMPLE
    assert sample.values == list(range(0, 50_000, 32))


def test_jobs_that_the_host_placed_are_judged_by_where_they_ran():
    fleet = Recording("a b", mode="observe")
    fleet.hosted("whole", span("a", 1, 4), slice=4)
    fleet.hosted("split", [*span("a", 5, 10), *span("b", 1, 2)], slice=4)
    fleet.foreign("other", span("b", 3, 4))
    for job in ("whole", "split", "other"):
        fleet.wait(100)
        fleet.finish(job)
    placements = surveyed(fleet)[0].placements
    assert placements.slices == {4: {1: 2, 2: 1}}
    times = {kind: sample.values for kind, sample in placements.run_times.items()}
    assert times == {"whole": [100], "split": [200], "unsliced": [300]}


def test_the_page_says_when_it_leaves_incidents_out(busy, monkeypatch):
    survey, cluster = surveyed(busy)
    monkeypatch.setattr(page, "MAX_INCIDENTS", 2)
    html = page.render(survey, cluster, "log")
    assert html.count("<button") == 2
    assert f"the 2 costliest of {len(survey.incidents)}." in html
