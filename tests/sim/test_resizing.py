"""Jobs with a least size in the simulator, with each figure worked out beside it."""

from random import Random

import pytest
from msgspec.structs import replace

from rackward.adapters.emulated.physics import Physics
from rackward.analysis.goodput.account import Goodput
from rackward.events import decisions as d
from rackward.events.jobs import JobSpec
from rackward.files.faults import Fault, draw_faults
from rackward.files.jobs import Submission
from rackward.files.topology import emulated_topology
from rackward.sim.history import HistoryReader
from rackward.sim.policies import POLICIES
from rackward.sim.simulation import Scenario, simulate
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold


def llm(keeps_state=True, **more):
    figures = {"duration": 10_000.0, "keeps_state": float(keeps_state)}
    return JobSpec(name="llm", nodes=32, min_nodes=16, slice=16, emulated=figures, **more)


def rack_lost(start, end, rack="r001"):
    """Its spares fail earlier, so that the rack has no incident."""
    spares = [Fault(f"{rack}-n{number}", start - 1000, end) for number in (17, 18)]
    return [*spares, Fault(f"{rack}-n03", start, end)]


class Played:
    def __init__(self, spec, faults, policy="rackward", racks=2, **physics):
        self.entries = []
        physics = Physics(swap_time=20, **physics)
        scenario = Scenario(emulated_topology(racks), [Submission(0, spec)], faults, physics=physics)
        self.result = simulate(scenario, policy, allocations=True, on_entry=self.entries.append)
        self.summary = self.result.summary
        goodput, cluster = Goodput(), Cluster()
        for entry in self.entries:
            fold(cluster, entry)
            goodput.after(cluster, entry)
        [self.job] = goodput.jobs(self.summary.seconds)
        self.seconds = {name: round(each) for name, each in self.job.seconds.items() if round(each)}

    def sizes(self):
        events = ((entry.at, event) for entry in self.entries for event in entry.commit.events)
        return [(at, len(each.nodes)) for at, each in events if isinstance(each, d.JobPlaced | d.JobResized)]


def test_a_job_that_keeps_its_state_works_at_its_share_and_loses_a_swap_to_each_resize():
    run = Played(llm(), rack_lost(5000, 7020))
    assert run.sizes() == [(0, 32), (5000, 16), (7020, 32)]
    # 5,000 s at its full size, 2,000 s at half of it, and 4,000 s to go.
    assert run.summary.seconds == 5000 + 20 + 2000 + 20 + 4000
    assert run.seconds == {"productive": 10_000, "restarting": 20 / 2 + 20, "waiting": 2020 / 2}
    assert (run.job.nodes, run.job.faults, run.summary.shrinks, run.summary.growths) == (32, 1, 1, 1)


def test_node_hours_are_of_the_nodes_that_it_had_and_turnaround_of_all_that_it_asked_for():
    run = Played(llm(), rack_lost(5000, None))
    summary, end = run.summary, 5000 + 20 + 2 * 5000
    assert (summary.seconds, run.job.nodes) == (end, 32)
    assert summary.useful_node_hours == pytest.approx(32 * 10_000 / 3600)
    assert summary.lost_node_hours == pytest.approx(16 * 20 / 3600, abs=1e-5)
    assert summary.turnaround_node_hours == pytest.approx(32 * end / 3600)
    assert sum(run.job.seconds.values()) == pytest.approx(end)


def test_the_allocations_show_the_last_slice_take_the_ranks_of_the_lost_one():
    stays = Played(llm(), rack_lost(5000, 7020)).result.allocations
    assert [stay[1:] for stay in stays if stay.rank in (0, 16)] == [
        (0, "r001-n01", 0, 5000),
        (16, "r002-n01", 0, 5000),
        (0, "r002-n01", 5000, 11_040),
        (16, "r001-n01", 7020, 11_040),
    ]


def test_any_other_job_shrinks_from_its_checkpoint_and_saves_before_it_grows():
    run = Played(llm(keeps_state=False, restart_safe=True), rack_lost(5000, 7300))
    [_, (shrank, _), (grew, _)] = run.sizes()
    assert shrank == 5000 and grew > 7300
    assert run.summary.seconds == grew + 300 + (10_000 - 3600 - 2000 / 2)
    assert (run.seconds["redone"], run.seconds["restarting"], run.job.faults) == (1400, 300 / 2 + 300, 1)


def test_it_goes_back_to_its_checkpoint_when_no_rank_is_left_though_a_newcomer_is():
    spec = replace(llm(), nodes=2, slice=1, min_nodes=None)
    idle = [Fault(f"r001-n{number:02}", 1000 + 70 * number, 5200) for number in range(4, 19)]
    faults = [*idle, Fault("r001-n01", 5000, None), Fault("r001-n02", 5000, None)]
    assert Played(spec, faults, racks=1).seconds["redone"] == 1400


def test_it_carries_on_when_one_of_its_slices_moves():
    run = Played(llm(), rack_lost(5000, None), racks=3)
    assert (run.summary.slice_moves, run.summary.seconds) == (1, 10_020)


@pytest.mark.parametrize(
    ("evidence", "lost"), [("hard", 60 + 20), ("soft", 240 + 20), ("none", 240 + 300 + 1400)]
)
def test_it_carries_on_through_a_hang_only_if_the_culprit_is_named(evidence, lost):
    run = Played(llm(restart_safe=True), [Fault("r001-n03", 5000, None, "hang")], hang_evidence=evidence)
    assert (run.summary.seconds, run.summary.hangs_found, run.job.faults) == (10_000 + lost, 1, 1)


def test_under_block_it_is_requeued_at_the_size_that_fits_and_does_not_grow():
    run = Played(llm(restart_safe=True), rack_lost(5000, 7000), "block")
    assert run.sizes() == [(0, 32), (5000, 16)]
    assert run.summary.seconds == 5000 + 300 + 2 * (10_000 - 3600)


def test_a_replay_of_its_log_gives_the_same_run():
    run = Played(llm(), rack_lost(5000, 7020))
    reader, cluster = HistoryReader(Physics(swap_time=20)), Cluster()
    for entry in run.entries:
        reader.apply(cluster, entry)
    history = reader.finish(cluster)
    assert history.recorded.goodput == run.summary.goodput
    assert simulate(history.scenario).summary == run.summary


@pytest.mark.parametrize("policy", POLICIES)
def test_goodput_from_the_log_agrees_with_the_work_that_the_fleet_kept(policy):
    draw, fleet = Random(1), emulated_topology(4)
    specs = [
        replace(llm(draw.random() < 0.5, restart_safe=True), name=f"j{n}", nodes=draw.choice((32, 48, 64)))
        for n in range(12)
    ]
    jobs = [Submission(n * 5000, replace(spec, progress=n % 3 == 0)) for n, spec in enumerate(specs)]
    faults = draw_faults(fleet.nodes, 1.0, 7200, 100_000, 1, hang_share=0.2)
    scenario = Scenario(fleet, jobs, faults, physics=Physics(split_penalty=0, swap_time=20))
    summary = simulate(scenario, policy).summary
    hours = summary.node_hours_by_cause
    assert summary.jobs.finished == 12 and bool(summary.growths) == (policy not in ("block", "naive"))
    assert hours["productive"] == pytest.approx(summary.useful_node_hours, rel=1e-3)  # whole steps only
    assert hours["unknown"] < 0.002 * hours["productive"]


def test_steps_count_for_the_placement_that_they_were_made_in():
    paces = Played(llm(), rack_lost(5000, 7020)).job.paces
    assert [(each.racks, round(each.seconds, -1), round(each.step_time, 3)) for each in paces] == [
        (2, 5000 + 4000, 1),
        (1, 2000, 2),
    ]


@pytest.mark.parametrize(
    ("spec", "faults", "work"),
    [
        (llm(time_limit=11_020), rack_lost(5000, None), 5000 + 6000 / 2),
        (replace(llm(time_limit=5000), min_nodes=None), [], 5000),
    ],
)
def test_a_job_that_its_time_limit_ends_has_not_finished_and_counts_for_the_work_it_did(spec, faults, work):
    run = Played(spec, faults)
    summary = run.summary
    assert (summary.jobs.finished, summary.jobs_timed_out, run.result.dropped) == (0, 1, {"llm"})
    assert summary.useful_node_hours == pytest.approx(32 * work / 3600)
    assert run.seconds["productive"] == work


def test_a_job_that_ends_just_at_its_time_limit_has_finished():
    summary = Played(llm(time_limit=10_000), []).summary
    assert (summary.jobs.finished, summary.jobs_timed_out, summary.jobs_dropped) == (1, 0, 0)


def test_the_record_of_a_job_that_timed_out_has_only_the_work_it_did():
    reader, cluster = HistoryReader(Physics()), Cluster()
    for entry in Played(llm(time_limit=5000), []).entries:
        reader.apply(cluster, entry)
    history = reader.finish(cluster)
    for summary in (history.recorded, simulate(history.scenario).summary):
        assert summary.useful_node_hours == pytest.approx(32 * 5000 / 3600)
