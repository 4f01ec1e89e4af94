from itertools import pairwise
from random import Random

import pytest

from rackward.console.placements import MAX_SAMPLE, Sample
from rackward.console.usage import MAX_POINTS
from support.recording import Recording, eventful
from support.scenario import span
from support.surveyed import surveyed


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
    found = surveyed(busy)
    trends, measures = found["trends"], found.survey.measures
    measures.finish(found.cluster, found.now)
    spans = [end - start for start, end in pairwise(trends["series"]["times"])]
    areas = {
        name: sum(mean * each for mean, each in zip(trends["series"][name], spans, strict=True))
        for name in ("allocated", "healthy", "stranded", "down")
    }
    assert measures.stranded > 0
    down = 3600 * found["incidents"]["down_gpu_hours"] / 4
    assert [*areas.values()] == pytest.approx(
        [measures.allocated, measures.healthy, measures.stranded, down], 1e-3
    )
    assert sum(rack["gpu_hours"] for rack in trends["stranded"]) == pytest.approx(
        4 * measures.stranded / 3600, 1e-3
    )
    figures = {each["label"]: each["value"] for each in trends["figures"]}
    assert figures["Occupancy"] == f"{measures.allocated / measures.healthy:.1%}"
    assert {row["slice"]: row["waits"]["p95"] for row in trends["waits"]["rows"]} == {
        size: each.p95 for size, each in measures.waits.items()
    }


def test_with_no_fragmentation_no_rack_is_the_worst():
    fleet = Recording("a b")
    fleet.submit("llm", 16)
    fleet.submit("waits", 32)
    fleet.wait(600)
    trends = surveyed(fleet)["trends"]
    assert trends["stranded"] == [] and set(trends["series"]["waiting"]) == {1}


def test_ten_years_take_no_more_points_than_ten_minutes():
    fleet = eventful()
    for seconds in (600, 10 * 365 * 86_400):
        fleet.world.now += seconds
        times = surveyed(fleet)["trends"]["series"]["times"]
        assert MAX_POINTS / 2 < len(times) <= MAX_POINTS + 1
        assert (times[0], times[-1]) == (fleet.entries[0].at, fleet.world.now)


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
    placements = surveyed(fleet).survey.placements
    assert placements.slices_so_far() == {4: {1: 2, 2: 1}}
    times = {kind: sample.values for kind, sample in placements.run_times.items()}
    assert times == {"whole": [100], "split": [200], "unsliced": [300]}
