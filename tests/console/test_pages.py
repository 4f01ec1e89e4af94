"""What the documents of a job, an incident and a node say, and the commands that they offer."""

import shlex

import pytest

from rackward.console.aim import Aim
from rackward.events import facts as f
from rackward.events.progress import Culprit, Evidence
from support.console import console, saved_documents
from support.motley import motley
from support.recording import Recording, exported
from support.scenario import job_spec, span
from support.surveyed import surveyed


def incident_pages(found):
    return [found[f"incident/{row['id']}"] for row in found["incidents"]["rows"]]


def lines(page):
    return [each["line"] for each in page["commands"]]


def three_faults_and_two_spares():
    fleet = Recording("a")
    fleet.running("llm", 16, "a")
    fleet.break_nodes("a01", "a02", "a03")
    return fleet


def rack_down():
    fleet = Recording("a b", breaker=1.0)
    fleet.running("llm", 16, "a")
    fleet.break_nodes(*span("a", 1, 18))
    return fleet


def test_each_fault_of_a_job_has_only_its_own_repair():
    pages = incident_pages(surveyed(three_faults_and_two_spares()))
    told = {p["failed"][0]: (p["repair"], [r["old"] for r in p["repairs"]], p["replacements"]) for p in pages}
    assert told == {
        "a01": ("swap", [["a01"]], ["a17"]),
        "a02": ("swap", [["a02"]], ["a18"]),
        "a03": ("", [], []),
    }


@pytest.mark.parametrize("seed", [1, 2])
def test_a_fault_has_a_repair_if_and_only_if_a_job_was_taken_off_its_node(seed):
    found, checked = surveyed(motley(seed, 120)), 0
    for page in incident_pages(found):
        hurt = {hit["id"] for hit in page["jobs"] if hit["part"] == "lost a node"}
        if page["summary"]["kind"] == "fault" and hurt:
            [node], checked = page["failed"], checked + 1
            own = [each for each in page["repairs"] if each["job"] in hurt and each["old"]]
            assert all(node in each["old"] for each in own)
            assert own or page["jobs"][0]["outcome"] not in ("swapped", "moved", "requeued")
    assert checked > 3


def test_one_command_returns_all_the_nodes_of_an_incident():
    [page] = incident_pages(surveyed(rack_down()))
    assert lines(page)[:-1] == ["rackward node return 'a[01-18]'"]


def test_cancel_is_offered_only_for_a_job_that_is_stuck():
    fleet = three_faults_and_two_spares()
    assert lines(surveyed(fleet)["job/llm"])[-1] == "rackward cancel llm"
    fleet.mend("a03")
    fleet.wait(600)
    page = surveyed(fleet)["job/llm"]
    assert page["state"] == "running" and "cancel" not in str(lines(page))


@pytest.mark.parametrize(("asked", "size"), [({}, "999 nodes"), ({"slice": 9}, "999 nodes in slices of 9")])
def test_a_rejected_job_has_the_size_that_it_asked_for(asked, size):
    fleet = Recording("a")
    fleet.tell(f.JobSubmitted("huge", job_spec("huge", 999, **asked)))
    page = surveyed(fleet)["job/huge"]
    assert (page["state"], page["size"]) == ("rejected", size)


def test_a_culprit_keeps_its_hang_after_the_job_may_use_it_again():
    fleet = Recording("a")
    fleet.running("llm", 4, "a", restart_safe=True)
    fleet.tell(f.JobStalled("llm", 0.0, evidence=Evidence(Culprit(2, "a03", "stopped", hard=True), "x")))
    for wait, kept_off in ((60, ["llm"]), (3600, [])):
        fleet.wait(wait)
        page = surveyed(fleet)["node/a03"]
        assert (len(page["hangs"]), [each["name"] for each in page["kept_off"]]) == (1, kept_off)


def test_an_export_offers_only_commands_that_read_it_and_they_work(cli):
    fleet = rack_down()
    log = exported(cli.home / "my log.jsonl", fleet.entries)
    cli.run("report", "--log", log, "--out", "report.html")
    saved = saved_documents(cli.home / "report.html")
    paths = ["job/llm", "node/a01", next(path for path in saved if path.startswith("incident/"))]
    with console(cli, "--log", log) as served:
        live = {"now": served.settled()} | {path: served.get(path) for path in paths}
    for documents, name in ((saved, log.name), (live, str(log))):
        need = documents["now"]["attention"]["rows"][0]
        assert need["kind"] == "rack_incident" and "rackward rack drain" not in str(need)
        assert shlex.split(need["command"]) == ["rackward", "explain", "--log", name, "a"]
        offered = [shlex.split(line) for path in paths for line in lines(documents[path])]
        assert len(offered) == 5 and all(words[words.index("--log") + 1] == name for words in offered)
    for words in offered:
        assert cli.run(*words[1:]).stdout


def test_the_commands_of_a_named_cluster_name_it(cli):
    with cli.up("--racks", 1, "--cluster", "east"), console(cli) as served:
        cli.run("report", "--out", "report.html")
        served.settled()
        page = saved_documents(cli.home / "report.html")["node/r001-n01"]
        assert lines(page) == lines(served.get("node/r001-n01"))
        assert lines(page)[0] == "rackward node drain --cluster east r001-n01"
        cli.run(*shlex.split(lines(page)[0])[1:])


def test_commands_in_sentences_and_odd_names_are_aimed_too():
    said = "`rackward node return a01`, or see `rackward node history`"
    assert Aim(export="x").text(said) == (
        "`node return` on the live cluster, or see `rackward node history --log x`"
    )
    assert Aim(cluster="east").line("rackward cancel -- -x") == "rackward cancel --cluster east -- -x"
    assert Aim().text(said) == said
