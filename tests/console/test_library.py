import json
import shlex
from urllib.parse import quote

import pytest

from rackward.console import job_records
from rackward.console.job_records import MAX_STEPS, Curve
from rackward.console.views import jobs, nodes, present
from rackward.events import facts as f
from rackward.events.progress import Culprit, Evidence, StepAt
from rackward.events.times import format_time
from rackward.state.fold import jobs as fold_jobs
from support.motley import motley
from support.recording import Recording, eventful, exported
from support.scenario import job_spec, span
from support.stormy import switchy
from support.surveyed import Surveyed, surveyed


@pytest.fixture(scope="module")
def entries():
    fleet = motley(1, 120)
    for number in range(4):
        fleet.submit(f"late{number}", 32)
    return fleet.entries


@pytest.fixture(scope="module")
def found(entries):
    return Surveyed(entries)


@pytest.fixture
def printed(cli, entries, tmp_path):
    log = exported(tmp_path / "log.jsonl", entries)
    return lambda *words: json.loads(cli.run(*words, "--log", log, "--json").stdout)


def test_now_agrees_with_status_and_goodput(found, printed):
    now, status, goodput = found["now"], printed("replay"), printed("goodput")
    assert [row["name"] for row in now["queue"]["rows"]] == status["queue"] != []
    rows = {
        row["name"]: (row["state"], row["reason"]) for row in now["queue"]["rows"] + now["running"]["rows"]
    }
    assert rows == {
        name: (job["state"], job["reason"]) for name, job in status["jobs"].items() if not job["outcome"]
    }
    assert now["goodput"] == goodput["total"]["goodput"] > 0
    assert {each["name"]: each["seconds"] for each in found["trends"]["measured"]} == goodput["total"][
        "node_seconds"
    ]
    assert len(goodput["jobs"]) > 10
    for job in goodput["jobs"].values():
        page = found[f"job/{job['id']}"]
        assert (page["goodput"], page["measured"]) == (job["goodput"], job["measured"])
        assert {each["name"]: each["seconds"] for each in page["classes"]} == job["seconds"] or not job[
            "goodput"
        ]


def test_the_incidents_are_those_of_the_command_and_add_up(found, printed):
    listed, told = found["incidents"], printed("incidents", "--all")
    costs = [row["lost_gpu_hours"] for row in listed["rows"]]
    assert found["now"]["incidents"] == len(costs) == told["totals"]["incidents"] > 5
    assert costs == sorted(costs, reverse=True)
    assert listed["lost_gpu_hours"] == told["totals"]["lost_gpu_hours"] == pytest.approx(sum(costs), abs=0.02)
    assert listed["down_gpu_hours"] == told["totals"]["down_gpu_hours"]
    for each in told["incidents"]:
        page = found[f"incident/{each['id']}"]
        assert page["summary"] in listed["rows"] and page["failed"] == each["nodes"]
        for key in ("lost_gpu_hours", "down_gpu_hours", "recovery_seconds"):
            assert page["summary"][key] == each[key]
        own = ("id", "outcome", "down_seconds", "lost_gpu_hours")
        assert [[hit[key] for key in own] for hit in page["jobs"]] == [
            [hit[key] for key in own] for hit in each["jobs"]
        ]
        assert [step["text"] for step in page["timeline"]["rows"]] == [
            step["text"] for step in each["timeline"]
        ]


def test_a_job_is_told_as_explain_tells_it(found, printed):
    busiest = max(found.survey.jobs.by_id.values(), key=lambda record: record.happenings).job.id
    one_in_each_state = {state: job for job, _, state, _ in found["names"]["jobs"]}
    for job in {busiest, *one_in_each_state.values()}:
        page, told = found[f"job/{job}"], printed("explain", job)
        assert [page[key] for key in ("state", "summary", "would_change")] == [
            told[key] for key in ("state", "summary", "would_change")
        ]
        assert [
            (format_time(row["at"]), row["text"], row["alternatives"]) for row in page["history"]["rows"]
        ] == [(link["at"], link["text"], link["alternatives"]) for link in told["history"]]


def test_a_node_has_the_record_of_node_history(found, printed):
    told = printed("node", "history")["nodes"]
    assert len(told) > 5
    assert {name: found[f"node/{name}"]["record"] for name in told} == told
    assert [row["node"] for row in found["trends"]["riskiest"]["rows"]] == list(told)[:50]
    worst = next(iter(told))
    assert found[f"node/{worst}"]["summary"] == printed("explain", worst)["summary"]


@pytest.mark.parametrize("make", [lambda: motley(2, 80), lambda: switchy(3, 15)])
def test_being_asked_along_the_way_changes_no_document(make):
    fleet, asked = make(), Surveyed()
    for entry in fleet.entries:
        asked.apply(entry)
        asked.now = entry.at + 5000  # beyond the commits to come, as a clock that runs ahead would be
        for path in asked.library.paths() if entry.seq % 40 == 0 else ("now", "trends"):
            assert asked[path]
    asked.now, quiet = fleet.world.now, surveyed(fleet)
    assert list(asked.library.paths()) == list(quiet.library.paths())
    for path in quiet.library.paths():
        assert asked[path] == quiet[path], path


def test_an_empty_log_has_its_documents_and_no_others():
    found = Surveyed()
    assert all(found[path] for path in found.library.paths()) and found["now"]["seq"] == 0
    wrong = (
        "",
        "job",
        "job/",
        "now/",
        "tape/1",
        "tape/-1",
        "tape/²",
        f"tape/{'9' * 5000}",
        "node/%ff",
        "incident/1.0",
    )
    assert [found[path] for path in wrong] == [None] * len(wrong)


def test_an_incident_shows_the_rack_before_at_and_after_with_each_jobs_own_time():
    found = surveyed(eventful())
    swap, reclaim, move = (found[f"incident/{each[0]}"] for each in reversed(found["names"]["incidents"]))

    def drawn(page, moment, rack="a"):
        return found.fleet_at(page["moments"][moment]["seq"])["racks"][rack]["cells"]

    assert [drawn(swap, moment) for moment in ("before", "at", "after")] == [
        "JJJJJJJJJJJJJJJJ++",
        "JJ!JJJJJJJJJJJJJ++",
        "JJ!JJJJJJJJJJJJJJ+",
    ]
    assert (swap["repair"], swap["failed"], swap["replacements"]) == ("swap", ["a03"], ["a17"])
    assert (drawn(reclaim, "at")[-1], drawn(reclaim, "after")[-1], reclaim["replacements"]) == (
        "j",
        "J",
        ["a18"],
    )
    assert [(hit["name"], hit["part"], hit["down_seconds"]) for hit in reclaim["jobs"]] == [
        ("llm", "lost a node", 30),
        ("eval", "gave way", 331),
    ]
    assert (reclaim["summary"]["recovery"], reclaim["summary"]["longest_down_seconds"]) == ("30 s", 331)
    assert (move["repair"], move["racks"], move["replacements"]) == ("move", ["a", "c"], span("c", 1, 16))
    assert (drawn(move, "at", "c"), drawn(move, "after", "c")) == ("." * 18, "J" * 16 + "++")


def test_every_incident_has_its_moments_in_order_with_its_node_out(found):
    for row in found["incidents"]["rows"]:
        page = found[f"incident/{row['id']}"]
        before, at, after = (page["moments"][moment]["seq"] for moment in ("before", "at", "after"))
        assert before < at <= after <= found.cluster.seq
        if row["kind"] == "fault" and row["rack"]:
            then = found.fleet_at(at)
            position = then["layouts"][row["rack"]]["nodes"].index(page["failed"][0])
            assert then["racks"][row["rack"]]["cells"][position] == "!"


def test_an_incident_that_is_not_over_ends_with_the_log():
    fleet = Recording("a", spares=0)
    fleet.submit("llm", 18, slice=18)
    fleet.fail("a01")
    fleet.wait(60)
    found = surveyed(fleet)
    page = found[f"incident/{found['incidents']['rows'][0]['id']}"]
    assert (page["moments"]["settled"], page["moments"]["after"]["seq"]) == (False, fleet.cluster.seq)
    assert "rackward node return a01" in [each["line"] for each in page["commands"]]


def test_a_hang_has_its_evidence():
    fleet = Recording("a")
    fleet.running("llm", 4, "a", restart_safe=True)
    evidence = Evidence(Culprit(2, "a03", "stopped", hard=True), "/runs/hang-1")
    fleet.tell(f.JobStalled("llm", 0.0, evidence=evidence))
    fleet.wait(60)
    found = surveyed(fleet)
    [row] = found["job/llm"]["incidents"]
    page = found[f"incident/{row['id']}"]
    assert (row["kind"], page["racks"], page["jobs"][0]["part"]) == ("hang", ["a"], "hung")
    assert (
        "rank 2 on a03 has a stopped process" in page["evidence"][-2]
        and "/runs/hang-1" in page["evidence"][-1]
    )


def test_a_short_job_that_the_state_has_forgotten_keeps_its_racks_and_times(monkeypatch):
    monkeypatch.setattr(fold_jobs, "KEPT_JOBS", 2)
    fleet = Recording("a")
    began = fleet.world.now
    for number in range(6):
        fleet.submit(f"s{number}", 2, duration=1.0)
        fleet.wait(200)
    found = surveyed(fleet)
    page = found["job/s0"]
    assert "s0" not in found.cluster.jobs and [job[0] for job in found["names"]["jobs"]][-1] == "s0"
    [ran] = [each for each in page["stints"]["rows"] if each["until"] > each["since"]]
    assert (ran["since"], ran["until"], ran["state"]) == (began, began + 1, "running")
    assert ran["places"] == [{"rack": "a", "nodes": ["a01", "a02"], "hosts": "a[01-02]"}]
    assert (page["state"], page["ended_at"], bool(page["classes"])) == ("finished", began + 1, True)
    assert [stay["id"] for stay in found["node/a01"]["jobs"]["rows"]] == [f"s{n}" for n in range(5, -1, -1)]


def test_a_swap_ends_the_stay_on_one_node_only():
    fleet = Recording("a")
    fleet.running("llm", 16, "a")
    began = fleet.world.now
    fleet.wait(100)
    fleet.fail("a03")
    found = surveyed(fleet)
    stays = [found[f"node/{name}"]["jobs"]["rows"][0] for name in ("a02", "a03", "a17")]
    assert [(each["since"], each["until"]) for each in stays] == [
        (began, None),
        (began, began + 100),
        (began + 100, None),
    ]


def test_a_name_finds_the_live_job_which_lists_its_namesakes():
    fleet = Recording("a")
    fleet.tell(f.JobSubmitted("llm#1", job_spec("llm", 1)))
    fleet.cancel("llm#1")
    fleet.tell(f.JobSubmitted("llm#2", job_spec("llm", 1)))
    found = surveyed(fleet)
    assert found["job/llm"] == found["job/llm%232"]
    assert found["job/llm"]["namesakes"] == {"rows": [{"id": "llm#1", "name": "llm"}], "more": 0}


@pytest.mark.parametrize("name", ["a/b c%41", "-x'; y", 'é\\"<b>', "up\u202edown\x1b\n\x7f\\n"])
def test_any_name_has_a_page_under_the_id_that_other_documents_give(name):
    fleet = Recording("a")
    fleet.submit(name, 1)
    found = surveyed(fleet)
    [row] = found["now"]["running"]["rows"]
    path = "job/" + quote(row["id"], safe="!*'()")
    assert path in found.library.paths() and row["id"] in found.fleet_at(fleet.cluster.seq)["jobs"]
    assert found[path]["summary"].isprintable() and (row["id"] == name) == name.isprintable()
    assert shlex.split(found[path]["commands"][0]["line"])[-1] == row["id"]


def test_gpu_hours_go_by_the_policy():
    fleet = Recording("a", gpus_per_node=8)
    fleet.fail("a01")
    fleet.wait(3600)
    found = surveyed(fleet)
    [row] = found["incidents"]["rows"]
    assert row["down_gpu_hours"] == 8


def test_long_lists_are_cut_and_say_by_how_much(entries, found, monkeypatch):
    job = max(found.survey.jobs.by_id.values(), key=lambda record: len(record.turns)).job.id
    node = max(found.survey.jobs.stays, key=lambda name: len(found.survey.jobs.stays[name]))
    lists = [("now", "queue"), (f"node/{node}", "jobs"), (f"job/{job}", "stints"), (f"job/{job}", "history")]
    whole = [found[path][key]["rows"] for path, key in lists]
    for module, limit in (
        (present, "MAX_ROWS"),
        (nodes, "MAX_STAYS"),
        (jobs, "MAX_STINTS"),
        (job_records, "MAX_HISTORY"),
    ):
        monkeypatch.setattr(module, limit, 2)
    cut = Surveyed(entries)
    for (path, key), rows in zip(lists, whole, strict=True):
        assert len(rows) > 2
        assert cut[path][key] == {"rows": rows[-2:] if "job/" in path else rows[:2], "more": len(rows) - 2}


def test_steps_are_thinned_evenly_and_keep_a_step_back():
    curve = Curve()
    for second in range(50_000):
        curve.add(second, second - 700 * (second >= 1000), begins=second == 1000)
    times = [at for at, _ in curve.points]
    assert len(times) <= MAX_STEPS and {(0, 0), (999, 999), (1000, 300), (49_999, 49_299)} <= set(
        curve.points
    )
    assert all(any(start <= at < start + 1000 for at in times) for start in range(0, 50_000, 1000))
    for second in range(50_000, 55_000):
        curve.add(second, 0, begins=True)
    assert len(curve.points) <= MAX_STEPS


def test_a_job_has_its_steps_and_checkpoints():
    fleet = Recording("a")
    fleet.submit("llm", 4)
    began = fleet.world.now
    fleet.wait(100)
    fleet.tell(f.ProgressSeen("llm", StepAt(90, 1.0), first=StepAt(1, 90.0), saved=StepAt(50, 40.0)))
    fleet.wait(100)
    fleet.tell(f.ProgressSeen("llm", StepAt(70, 0.0), first=StepAt(51, 20.0)))
    page = surveyed(fleet)["job/llm"]
    assert [(at - began, step) for at, step in page["steps"]] == [(10, 1), (99, 90), (180, 51), (200, 70)]
    assert page["checkpoints"] == [[began + 60, 50]]
