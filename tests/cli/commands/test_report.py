"""The command. tests/console has the page that it saves."""

import json
import subprocess

import pytest

from support.cli import COMMAND
from support.console import saved_documents
from support.recording import eventful, exported, unchecked


def test_a_live_cluster_is_reported(cli):
    with cli.up("--racks", 2):
        cli.run("report", "--out", "report.html")
    saved = saved_documents(cli.home / "report.html")
    assert (saved["now"]["source"], saved["now"]["live"]) == ("live log", False) and "node/r002-n18" in saved


def test_a_cut_export_is_reported_as_far_as_it_is_sound_and_over_no_file(cli):
    log = exported(cli.home / "log.jsonl", eventful().entries)
    lines = log.read_text().splitlines()
    log.write_text("\n".join(lines)[:-20])
    stderr = cli.run("report", "--log", log, "--out", "report.html", status=2).stderr
    problem, saved = (
        stderr.splitlines()[-1].removeprefix("rackward: "),
        saved_documents(cli.home / "report.html"),
    )
    assert str(len(lines)) in problem.removeprefix(str(log))
    assert saved["now"]["damage"] == problem and "job/llm" in saved
    assert "is left as it was" in cli.error("report", "--log", log, "--out", "report.html")


def test_a_failure_leaves_the_old_page_and_the_log_as_they_were(cli):
    page, log = cli.write("report.html", "old"), cli.write("log.jsonl", "")
    assert "has no events" in cli.error("report", "--log", log, "--out", page)
    assert "named twice" in cli.error("report", "--log", page, "--out", "report.html")
    assert "cannot be written" in cli.error("report", "--log", log, "--out", "missing/report.html")
    assert page.read_text() == "old"
    assert sorted(path.name for path in cli.home.iterdir()) == ["log.jsonl", "report.html"]


@pytest.mark.parametrize("source", ["log.jsonl", "-"])
def test_a_commit_that_fails_halfway_leaves_no_trace_in_the_report(cli, source):
    entries = eventful().entries
    text = (log := unchecked(cli.home / "log.jsonl", entries)).read_text()
    # The fold finds this out while it indexes the rack.
    log.write_text(text.replace('"how":"swap","job":"llm"', '"how":"swap","job":"nobody"'))
    command = [COMMAND, "report", "--log", source, "--out", "-"]
    done = subprocess.run(command, input=log.read_bytes(), cwd=cli.home, env=cli.env, capture_output=True)
    assert done.returncode == 2 and b"does not fit" in done.stderr, done.stderr
    saved = saved_documents(done.stdout)
    if source == "-":  # it has no name for the commands to give
        saved = json.loads(json.dumps(saved).replace("--log FILE", "--log log.jsonl"))
    now = saved.pop("now")

    cli.run("report", "--log", unchecked(log, entries[: now["seq"]]), "--out", "sound.html")
    sound = saved_documents(cli.home / "sound.html")
    assert "does not fit" in now["damage"] and not sound.pop("now")["damage"] and saved == sound
