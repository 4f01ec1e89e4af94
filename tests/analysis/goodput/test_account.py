"""Every second of a job has one class."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from frozen.fixtures import fixture_of
from rackward.analysis.goodput.account import Goodput
from rackward.analysis.goodput.checkpoints import FaultRate, advise
from rackward.analysis.goodput.document import document
from rackward.analysis.incidents.post_mortem import Tariff, headline, markdown
from rackward.cli.render import goodput as render
from rackward.events import facts as f
from rackward.events.jobs import Terms
from rackward.events.progress import Culprit, Evidence, StepAt
from rackward.operations.log.goodput import find_goodput
from rackward.operations.log.source import open_log
from rackward.progress.lines import Mark
from rackward.progress.watcher import Watcher
from rackward.runtime.telemetry.goodput import read_goodput
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from support.recording import Recording, incidents
from support.scenario import job_spec, span
from support.surveyed import surveyed


def read(fleet, **options):
    goodput, cluster = Goodput(**options), Cluster()
    for entry in fleet.entries:
        fold(cluster, entry)
        goodput.after(cluster, entry)
    return goodput


def figures(fleet, name="llm"):
    [job] = read(fleet, wanted=name.__eq__).jobs(fleet.world.now)
    return job


def seconds(fleet, name="llm"):
    return {name: round(each, 3) for name, each in figures(fleet, name).seconds.items() if round(each, 3)}


class Unwatched(Recording):
    """Its scheduler tells nothing of steps."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.fleet.tell_steps = lambda job, now: None


class Launched(Recording):
    """A job of four nodes, of which only its launcher tells. Each step takes a second."""

    def __init__(self, **spec):
        super().__init__("a b")
        self.ranks, self.revision = span("a", 1, 4), 0
        terms = Terms(stoppable=False, repair="none", launcher="present")
        spec = job_spec("llm", 4, kind="hosted", external=True, **spec)
        self.tell(f.JobSubmitted("llm", spec, terms), self._seen())

    def _seen(self):
        self.revision += 1
        return f.AllocationSeen("llm", 0, self.revision, tuple(self.ranks))

    def swap(self, rank, node):
        self.ranks[rank] = node
        self.tell(self._seen())

    def steps(self, first, last, broken=True, saved=None, saving=0.0, step_time=1.0):
        self.wait((took := (last - first) * step_time + saving) + step_time)
        began = StepAt(first, took) if broken else None
        saved = saved and StepAt(saved, (last - saved) * step_time)
        self.tell(f.ProgressSeen("llm", StepAt(last, 0), began, step_time, saved, saving, saving))

    def hang(self, after, rank=None):
        self.wait(after)
        culprit = None if rank is None else Culprit(rank, self.ranks[rank], "stopped", True)
        evidence = Evidence(culprit, "/runs/<llm>/hang-1")
        self.tell(f.JobStalled("llm", after, passed="hang_after", evidence=evidence, mended=True))

    def exit(self, outcome):
        self.tell(f.JobExited("llm", 0, self.revision + 1, outcome))


def test_a_hang_costs_its_silence_the_restart_and_the_steps_since_the_checkpoint():
    fleet = Launched()
    fleet.wait(20)
    fleet.steps(1, 130, saved=100, saving=5)
    fleet.hang(30, rank=2)
    fleet.swap(2, "a05")
    fleet.wait(10)
    fleet.steps(101, 200)

    expected = {
        "productive": 200,
        "starting": 20,
        "saving": 5,
        "undetected": 30,
        "restarting": 10,
        "redone": 30,
    }
    assert seconds(fleet) == expected
    job = figures(fleet)
    assert (job.measured, job.assumed, job.faults, job.stalls, job.hangs) == (True, {}, 1, 1, 1)


def test_a_hang_is_one_incident_that_costs_what_the_account_says():
    fleet = Launched()
    fleet.steps(1, 130, saved=100)
    fleet.hang(30, rank=2)
    fleet.swap(2, "a05")
    fleet.wait(10)
    fleet.steps(101, 200)

    [incident] = incidents(fleet)
    assert (incident.kind, headline(incident), incident.faults) == ("hang", "llm hung on a03", [])
    assert {"job_stalled", "job_hung", "node_swapped"} <= {step.type for step in incident.timeline}
    [hit] = incident.jobs
    assert (hit.outcome, hit.redone_seconds) == ("swapped", pytest.approx(30))
    assert incident.lost_node_hours == pytest.approx(4 * 70 / 3600)
    assert r"| Evidence | /runs/\<llm\>/hang-1 |" in markdown(incident, Tariff(4, None))
    found = surveyed(fleet)
    assert "/runs/<llm>/hang-1" in found[f"incident/{incident.id}"]["evidence"][-1]
    assert found["trends"]["figures"][0]["value"] == f"{200 / 270:.1%}"


def test_a_node_that_its_launcher_lost_costs_the_time_from_the_last_step():
    fleet = Launched()
    fleet.steps(1, 100)
    last_step = fleet.world.now
    fleet.wait(8)
    fleet.swap(0, "a05")
    fleet.wait(2)
    fleet.steps(101, 200)

    [incident] = incidents(fleet)

    assert (incident.began_at, incident.jobs[0].outcome) == (last_step, "swapped")
    assert incident.lost_node_hours == pytest.approx(4 * 10 / 3600)


def test_a_hang_that_rackward_mends_is_not_taken_for_a_save():
    fleet = Unwatched("a", delay=10)
    fleet.running("llm", 4, "a", restart_safe=True)
    fleet.wait(100)
    fleet.tell(f.ProgressSeen("llm", StepAt(100, 0), StepAt(1, 99), 1.0))
    fleet.wait(60)
    fleet.tell(f.JobStalled("llm", 60, passed="hang_after", evidence=Evidence()))
    fleet.wait(50)

    assert seconds(fleet).keys() <= {"productive", "undetected", "restarting", "redone"}
    assert (seconds(fleet)["undetected"], seconds(fleet)["restarting"], figures(fleet).faults) == (60, 50, 1)
    [incident] = incidents(fleet)
    assert (incident.kind, incident.nodes, incident.recovery) == ("hang", [], "over")


@pytest.mark.parametrize(
    ("activity", "expected"),
    [("saving", {"saving": 90}), ("training", {"unknown": 90}), ("evaluating", {"productive": 290})],
)
def test_a_stall_that_ends_by_itself_is_no_fault(activity, expected):
    fleet = Launched()
    fleet.steps(1, 100)
    fleet.wait(60)
    fleet.tell(f.JobStalled("llm", 60, activity))
    fleet.wait(30)
    fleet.steps(101, 200)

    assert seconds(fleet) == {"productive": 200} | expected
    assert (figures(fleet).faults, figures(fleet).stalls, incidents(fleet)) == (0, 1, [])


def test_steps_that_were_made_unwatched_count_and_the_rest_is_unknown():
    fleet = Launched()
    fleet.steps(1, 100)
    fleet.tell(f.WatchEnded("llm", "no access"))
    fleet.wait(80)
    assert seconds(fleet) == {"productive": 100, "unknown": 80}
    fleet.steps(151, 200)

    assert seconds(fleet) == {"productive": 200, "unknown": 30}


def test_the_time_since_the_last_report_is_assumed_until_it_is_too_long():
    fleet = Launched()
    fleet.steps(1, 100)
    fleet.wait(60)
    assert (seconds(fleet), figures(fleet).assumed) == ({"productive": 160}, {"productive": 60})
    fleet.wait(3540)

    assert seconds(fleet) == {"productive": 100, "unknown": 3600}


def test_a_second_run_in_one_job_is_not_redone_work_but_a_rollback_is():
    fleet = Launched()
    fleet.steps(1, 100)
    fleet.steps(1, 100)
    assert seconds(fleet) == {"productive": 200}
    fleet.steps(61, 100)

    assert seconds(fleet) == {"productive": 200, "redone": 40}


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ("failed", {"productive": 100, "redone": 30, "undetected": 5}),
        ("finished", {"productive": 130, "unknown": 5}),
    ],
)
def test_only_a_job_that_fails_loses_the_steps_after_its_last_checkpoint(outcome, expected):
    fleet = Launched()
    fleet.steps(1, 130, saved=100)
    fleet.wait(5)
    fleet.exit(outcome)
    fleet.wait(1000)
    fleet.fail("b01")

    assert seconds(fleet) == expected


def test_a_job_that_nothing_watches_is_assumed_to_work_and_loses_what_its_incident_says():
    fleet = Unwatched("a", delay=10)
    fleet.running("llm", 16, "a")
    fleet.wait(1000)
    fleet.signal("a03", "flaky")
    fleet.wait(1340)

    job = figures(fleet)
    assert seconds(fleet) == {"productive": 2000, "undetected": 30, "restarting": 310}
    assert (job.measured, job.assumed) == (False, {"productive": 2000, "restarting": 300})
    assert incidents(fleet)[0].lost_node_hours == pytest.approx(16 * 340 / 3600)


def test_step_time_is_kept_for_each_placement():
    fleet = Launched(slice=4)
    fleet.steps(1, 100)
    fleet.swap(3, "b01")
    fleet.steps(101, 200, step_time=1.25)

    paces = [(each.racks, each.split_slices, round(each.step_time, 6)) for each in figures(fleet).paces]
    assert paces == [(1, 0, 1.0), (2, 1, 1.25)]


def test_sums_are_weighted_by_nodes_and_outlast_the_list_of_jobs():
    fleet = Unwatched("a")
    fleet.running("big", 8, "a", labels={"user": "ann", "account": "nlp"})
    fleet.running("small", 1, "a", labels={"namespace": "nlp"})
    fleet.wait(100)
    fleet.finish("big")
    fleet.wait(200)
    fleet.fail("a18")
    goodput = read(fleet, kept=0)

    def sums(by):
        groups = document(goodput, 0, fleet.world.now, by, False).groups
        return {name: group.unmeasured_node_seconds["productive"] for name, group in groups.items()}

    assert [job.id for job in goodput.jobs(fleet.world.now)] == ["small"]
    assert (sums("user"), sums("account")) == ({"": 300, "ann": 800}, {"nlp": 1100})


def test_the_advised_interval_is_youngs_and_needs_some_history():
    fleet = Launched()
    fleet.steps(1, 130, saved=100, saving=5)

    advice = advise(figures(fleet), FaultRate(10, 1000))

    assert (advice.between_faults_seconds, advice.advised_seconds) == (90_000, pytest.approx(948.683))
    assert advise(replace(figures(fleet), faults=1), FaultRate(10, 1000)) is None, "it redid no work"
    assert advise(figures(fleet), FaultRate(4, 1000)).advised_seconds is None
    text = "\n".join(render.one_job(document(read(fleet), 0, fleet.world.now, None, True)))
    assert "To advise an interval takes 5 faults, and the log has 0 faults" in text


async def test_a_log_of_format_1_has_only_unmeasured_jobs():
    async with open_log(fixture_of(1).export, None) as source:
        found, damage = await find_goodput(source, None, "pool")

    assert damage is None and found.total.goodput is None and 0 < found.total.unmeasured_goodput < 1
    assert not any(job.measured or job.seconds["redone"] for job in found.jobs.values())
    assert found.jobs["llm"].seconds["waiting"] == 390


@pytest.mark.parametrize("seed", range(4))
def test_with_a_real_watcher_each_class_agrees_with_the_programs_own_clock(seed):
    draw, fleet, clock = random.Random(seed), Launched(), Counter()
    watcher, spares = Watcher("llm", fleet.world.now, 3.0), span("a", 5, 18)
    step, saved, unsaved = 0, 0, 0.0

    def spend(name, time):
        fleet.wait(time)
        clock[name] += time

    def flush(final=False):
        if facts := watcher.facts(fleet.world.now, final):
            fleet.tell(*facts, f.RanksLaunched("llm", "launcher", 0, "running"))

    spend("starting", 4)
    for _ in range(10):
        for _ in range(draw.randrange(100, 150)):
            spend("productive", took := draw.uniform(0.36, 0.44))
            step, unsaved = step + 1, unsaved + took
            watcher.see(Mark("step", step), fleet.world.now)
            if step % 40 == 0:
                watcher.see(Mark("saving", step), fleet.world.now)
                spend("saving", 0.5)
                watcher.see(Mark("saved", step), fleet.world.now)
                saved, unsaved = step, 0.0
            flush()
        spend("undetected", 3)
        flush(final=True)
        fleet.hang(0, rank=1)
        fleet.swap(1, spares.pop())
        watcher.restart(fleet.world.now)
        spend("restarting", draw.uniform(0.5, 3))
        clock.update(productive=-unsaved, redone=unsaved)
        step, unsaved = saved, 0.0
    spend("productive", 0.4)
    watcher.see(Mark("step", step + 1), fleet.world.now)
    flush(final=True)

    assert seconds(fleet) == pytest.approx(clock, abs=0.003 * clock.total())
    assert figures(fleet).faults == 10


def anything(draw, fleet, name):
    """Also what no watcher would say: steps from before the start, after the end, and in any order."""

    def at():
        return StepAt(draw.randrange(300), draw.choice([0, 1, 50, 5000]) * draw.random())

    def maybe():
        return draw.choice([None, at()])

    node = draw.choice(sorted(fleet.cluster.nodes))
    stall = f.JobStalled(
        name, 60, "training", "hang_after", draw.choice([None, Evidence()]), draw.random() < 0.3
    )
    steps = f.ProgressSeen(name, at(), maybe(), draw.random() * 9, maybe(), draw.choice([0, 5, 900]))
    moves = [
        *[lambda: fleet.wait(draw.choice([1, 30, 700]) * draw.random())] * 4,
        *[lambda: fleet.tell(steps if name in "pq" else f.WatchEnded(name))] * 4,
        lambda: fleet.tell(stall if name in "pq" else f.WatchEnded(name)),
        lambda: fleet.tell(f.WatchEnded(name)),
        lambda: draw.choice([fleet.fail, fleet.drain, fleet.bring_back, fleet.bring_back])(node),
        lambda: draw.random() < 0.1 and fleet.cancel(name),
    ]
    draw.choice(moves)()


@pytest.mark.parametrize("seed", range(25))
def test_the_seconds_always_add_up_and_no_counter_falls(seed):
    draw = random.Random(seed)
    fleet = draw.choice([Recording, Unwatched])(
        "a b", delay=draw.choice([0, 10]), repair=draw.choice(["rank", "requeue"])
    )
    for name, nodes in zip("pqrs", (16, 8, 8, 2), strict=True):
        fleet.submit(name, nodes, restart_safe=name != "r")
    for _ in range(150):
        anything(draw, fleet, draw.choice("pqrs"))

    goodput, cluster, counters, started = Goodput(), Cluster(), {}, {}
    for entry in fleet.entries:
        fold(cluster, entry)
        goodput.after(cluster, entry)
        started = {job.id: entry.at for job in cluster.jobs.values() if job.observed.nodes} | started
        for job in goodput.jobs(entry.at):
            assert sum(job.seconds.values()) == pytest.approx(
                (job.ended_at or entry.at) - started[job.id], abs=1e-4
            )
            assert all(each >= job.assumed.get(name, 0) - 1e-4 for name, each in job.seconds.items())
        for name, labels, value in read_goodput(goodput, cluster.pools, entry.at):
            key = (name, *labels.values())
            assert name == "pool.goodput" or value >= counters.get(key, 0) - 0.01, key
            counters[key] = value
    assert len(goodput.jobs(cluster.time)) == len(started) >= 3
    assert all(each.lost_node_hours >= 0 for each in incidents(fleet))


@pytest.mark.parametrize("end", ["none", "hang", "crash"])
def test_a_stall_past_its_limit_is_waiting_from_its_first_report(end):
    fleet = Launched()
    fleet.steps(1, 100, saved=100)
    fleet.wait(5)
    fleet.tell(f.JobStalled("llm", 5))
    fleet.wait(55)
    fleet.tell(f.JobStalled("llm", 60, passed="hang_after", mended=end == "hang"))
    if end == "crash":
        fleet.exit("failed")

    assert seconds(fleet) == {"productive": 100, "undetected": 5, "waiting": 55}


def test_steps_that_are_reported_after_a_swap_count_for_the_nodes_before_it():
    fleet = Launched(slice=4)
    fleet.steps(1, 100)
    fleet.wait(51)
    fleet.swap(3, "b01")
    fleet.tell(f.ProgressSeen("llm", StepAt(150, 1), step_time=1.0))

    assert [(each.racks, each.seconds) for each in figures(fleet).paces] == [(1, 149)]


def test_a_launched_job_whose_steps_are_not_seen_is_pointed_to_the_pattern():
    fleet = Launched()
    fleet.wait(60)

    text = "\n".join(render.one_job(document(read(fleet), 0, fleet.world.now, None, True)))
    assert "give --progress a pattern" in text and "Start it" not in text
