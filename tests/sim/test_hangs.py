"""Hangs, kept state and goodput in the simulator, with each figure worked out beside it."""

from random import Random

import pytest
from msgspec.structs import replace

from rackward.adapters.emulated.physics import Physics
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.jobs import JobSpec
from rackward.events.settings import Policy, Settings
from rackward.files.faults import Fault, draw_faults
from rackward.files.jobs import Submission
from rackward.files.topology import emulated_topology
from rackward.sim.history import HistoryReader
from rackward.sim.policies import POLICIES
from rackward.sim.simulation import Scenario, simulate
from rackward.state.cluster import Cluster

HANG = Fault("r001-n03", 5000, None, "hang")
# Back to the checkpoint at 3,600, then 300 to restart and 3,600 to go.
REST = 300 + 3600


def llm(keeps_state=False, nodes=16, **more):
    figures = {"duration": 7200.0, "keeps_state": float(keeps_state)}
    return JobSpec(name="llm", nodes=nodes, emulated=figures, **more)


def play(spec, faults, policy="rackward", racks=1, until=None, **physics):
    entries = []
    fleet, jobs = emulated_topology(racks), [Submission(0, spec)]
    scenario = Scenario(fleet, jobs, faults, physics=Physics(**physics), until=until)
    return simulate(scenario, policy, on_entry=entries.append).summary, entries


def events(entries, kind):
    return [(entry.at, event) for entry in entries for event in entry.commit.events if type(event) is kind]


def seconds(summary, nodes=16):
    """By cause, to the nearest ten."""
    each = {cause: round(hours * 3600 / nodes, -1) for cause, hours in summary.node_hours_by_cause.items()}
    return {cause: time for cause, time in each.items() if time}


def test_a_hang_with_hard_evidence_is_found_at_once_and_its_rank_replaced():
    summary, entries = play(llm(), [HANG])
    [(at, hung)] = events(entries, d.JobHung)
    assert (at, hung.why, hung.culprit.rank, hung.culprit.node) == (5060, "evidence", 2, "r001-n03")
    assert [stall.evidence is None for _, stall in events(entries, f.JobStalled)] == [True, False]
    assert not events(entries, f.VerdictRequested) and not events(entries, f.SignalRaised)
    assert (summary.seconds, summary.hangs_found, summary.swaps) == (5060 + REST, 1, 1)
    assert seconds(summary) == {"productive": 7200, "undetected": 60, "restarting": 300, "redone": 1400}
    assert summary.goodput == pytest.approx(7200 / (5060 + REST), abs=0.001)


@pytest.mark.parametrize("policy", ["block", "naive"])
@pytest.mark.parametrize("timeout", [600, 1800])
def test_without_rackward_a_hang_lasts_until_the_time_out(policy, timeout):
    summary, _ = play(llm(restart_safe=True), [HANG], policy, collective_timeout=timeout)
    assert (summary.seconds, summary.hangs_found) == (5000 + timeout + REST, 0)
    assert seconds(summary)["undetected"] == timeout
    assert summary.goodput == pytest.approx(7200 / summary.seconds, abs=0.001)


@pytest.mark.parametrize(
    ("spec", "evidence", "why", "lasts", "swaps"),
    [
        (llm(restart_safe=True), "soft", "learned", 240, 1),
        (llm(restart_safe=True), "none", "learned", 240, 0),
        (llm(hang_after=100), "none", "hang_after", 100, 0),
        (llm(hang_after=20), "hard", "evidence", 20, 1),
        (llm(), "soft", None, 600, 0),
    ],
)
def test_a_job_is_held_to_the_rule_for_real_ones(spec, evidence, why, lasts, swaps):
    summary, entries = play(spec, [HANG], hang_evidence=evidence)
    assert [hung.why for _, hung in events(entries, d.JobHung)] == [why] * bool(why)
    assert (summary.seconds, summary.swaps) == (5000 + lasts + REST, swaps)


def test_a_job_that_has_never_saved_is_left_alone():
    summary, _ = play(llm(restart_safe=True), [Fault("r001-n03", 1000, None, "hang")], hang_evidence="none")
    # Its nodes are kept for `fault_window`, in case a fault explains the time-out.
    assert (summary.seconds, summary.hangs_found) == (1000 + 600 + 60 + 300 + 7200, 0)


def test_a_hang_that_passes_costs_only_its_length():
    summary, entries = play(llm(), [Fault("r001-n03", 5000, 5100, "hang")], hang_evidence="none")
    assert (summary.seconds, summary.hangs_found) == (7300, 0)
    assert 5101 in [at for at, _ in events(entries, f.ProgressSeen)]


def test_a_hang_of_an_idle_node_costs_nothing():
    assert play(llm(), [Fault("r001-n18", 5000, None, "hang")])[0].seconds == 7200


def test_a_hang_in_a_restart_shows_at_its_end():
    summary, _ = play(llm(), [Fault("r001-n01", 4900, None), HANG], "block")
    assert summary.seconds == 4900 + 300 + 600 + REST


def test_a_hung_job_cannot_save_when_it_is_told_to_stop():
    small = JobSpec(name="eval", nodes=2, restart_safe=True, emulated={"duration": 7200.0})
    faults = [Fault("r001-n17", 5000, None, "hang"), Fault("r001-n01", 5010, 5100)]
    jobs = [Submission(0, llm(keeps_state=True)), Submission(0, small)]
    entries = []
    simulate(Scenario(emulated_topology(1), jobs, faults), on_entry=entries.append)
    assert events(entries, d.StopOrdered)
    starts = [seen.first.step for _, seen in events(entries, f.ProgressSeen) if "eval" in seen.job]
    assert starts == [1, 3601]


@pytest.mark.parametrize(("swap_time", "end"), [(20, 7220), (None, 7500)])
def test_a_job_that_keeps_its_state_loses_the_swap_and_no_work(swap_time, end):
    summary, _ = play(llm(keeps_state=True), [Fault("r001-n03", 5000, None)], swap_time=swap_time)
    assert summary.seconds == end
    assert seconds(summary) == {"productive": 7200, "restarting": end - 7200}


@pytest.mark.parametrize(
    ("spec", "nodes", "policy"),
    [
        (llm(keeps_state=True), ["r001-n03"], "block"),
        (llm(keeps_state=True), ["r001-n01", "r001-n02", "r001-n03"], "rackward"),
        (llm(keeps_state=True, nodes=1), ["r001-n01"], "rackward"),
    ],
    ids=["a requeue", "a move of its only slice", "no survivor"],
)
def test_state_is_kept_only_by_ranks_that_stay(spec, nodes, policy):
    summary, _ = play(spec, [Fault(node, 5000, None) for node in nodes], policy, racks=2)
    assert summary.seconds == 5000 + REST


def test_a_job_with_progress_reports_each_checkpoint_as_it_is_made():
    spec = replace(llm(progress=True), emulated={"duration": 2500.0, "checkpoint_interval": 1000.0})
    seen = events(play(spec, [])[1], f.ProgressSeen)
    assert [(at, each.saved and each.saved.step) for at, each in seen] == [
        (1, None),
        (1000, 1000),
        (2000, 2000),
        (2500, None),
    ]
    assert {each.save_every for _, each in seen} == {1000}
    assert len(events(play(llm(), [])[1], f.ProgressSeen)) == 1


def test_very_frequent_checkpoints_are_reported_at_a_bounded_rate():
    spec = replace(llm(progress=True), emulated={"duration": 3600.0, "checkpoint_interval": 0.5})
    assert 50 < len(events(play(spec, [])[1], f.ProgressSeen)) < 65


def busy(seed):
    draw, fleet = Random(seed), emulated_topology(4)
    jobs = [
        Submission(
            number * 700,
            JobSpec(
                name=f"j{number}",
                nodes=draw.choice((1, 2, 2, 4, 16, 32)),
                restart_safe=draw.random() < 0.8,
                progress=draw.random() < 0.3,
                emulated={
                    "duration": draw.uniform(600, 12_000),
                    "checkpoint_interval": draw.choice((600.0, 3600.0)),
                    "keeps_state": float(draw.random() < 0.4),
                },
            ),
        )
        for number in range(60)
    ]
    faults = draw_faults(fleet.nodes, 1.0, 3600, 50_000, seed, hang_share=0.4)
    physics = Physics(split_penalty=0, swap_time=20, hang_evidence=("hard", "soft", "none")[seed % 3])
    return Scenario(fleet, jobs, faults, physics=physics)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(3))
def test_goodput_from_the_log_agrees_with_the_work_that_the_fleet_kept(policy, seed):
    summary = simulate(busy(seed), policy).summary
    hours = summary.node_hours_by_cause
    assert hours["redone"] > 0.02 * hours["productive"] and hours["undetected"]
    assert hours["productive"] == pytest.approx(summary.useful_node_hours, rel=2e-4)  # whole steps only
    assert hours["unknown"] < 0.002 * hours["productive"]


def replayed(entries):
    reader, cluster = HistoryReader(Physics()), Cluster()
    for entry in entries:
        reader.apply(cluster, entry)
    return reader.finish(cluster)


def test_a_replay_plays_a_hang_that_nobody_acted_on():
    history = replayed(play(llm(), [HANG], "block")[1])
    assert simulate(history.scenario).summary.hangs_found == 1


@pytest.mark.parametrize("evidence", ["hard", "none"])
def test_a_replay_plays_the_hangs_of_the_log_with_their_evidence(evidence):
    first, entries = play(llm(restart_safe=True), [HANG], hang_evidence=evidence)
    history = replayed(entries)
    assert history.assumed["hangs"] == 1 and history.recorded.goodput == first.goodput
    assert simulate(history.scenario).summary == first
    assert simulate(history.scenario, "block").summary.goodput < first.goodput - 0.02


@pytest.mark.parametrize(("arrives", "waits"), [(7100, True), (7600, False)])
def test_defrag_waits_for_a_checkpoint_that_is_due(arrives, waits):
    def job(name, nodes, duration, **more):
        return JobSpec(name=name, nodes=nodes, emulated={"duration": duration}, **more)

    jobs = [
        Submission(0, job("brief", 12, 100.0)),
        Submission(1, job("stays", 6, 9000.0)),
        Submission(2, job("tune", 8, 9000.0, restart_safe=True, progress=True)),
        Submission(arrives, job("wide", 16, 600.0, priority=5)),
    ]
    entries = []
    summary = simulate(
        Scenario(emulated_topology(2), jobs, settings=Settings(policy=Policy(spares=0))),
        on_entry=entries.append,
    ).summary
    [(stopped, _)] = events(entries, d.StopOrdered)
    saved = 2 + 7200
    assert stopped == pytest.approx(saved if waits else arrives + 60, abs=2)
    assert summary.node_hours_by_cause["redone"] * 3600 / 8 == pytest.approx(stopped - saved, abs=2)
