"""A program written against a release keeps working in every later one."""

import pytest

from frozen import __main__ as recorder
from frozen import surface
from frozen.documents import PRINTS_EVENTS, RUNS, document_lines

OLD = {"command rackward up", "command rackward up --racks: integer, default 4", "event paused: object"}


def check(recorded, present):
    if broken := surface.breaches(recorded, present):
        pytest.fail("\n".join([surface.PROMISE, *broken]), pytrace=False)
    if new := sorted(present - recorded):
        how = "These would be public for good. If so, run `PYTHONPATH=tests .venv/bin/python -m frozen`:"
        pytest.fail("\n".join([how, *new]), pytrace=False)


def recorded(*, documents):
    return {line for line in surface.recorded_surface() if line.startswith("json ") == documents}


def test_commands_settings_events_and_names_are_as_recorded():
    check(recorded(documents=False), surface.declared_lines())


def test_the_json_documents_are_as_recorded(nats_url, tmp_path):
    check(recorded(documents=True), set(document_lines(nats_url, tmp_path)))


def test_every_command_that_prints_json_is_run():
    flags = (line.partition(" --json: ") for line in surface.recorded_surface())
    commands = {path.removeprefix("command rackward ") for path, found, _ in flags if found}

    assert commands == {PRINTS_EVENTS, *(name.partition(" (")[0] for name in RUNS)}


@pytest.mark.parametrize(
    "present",
    [
        OLD - {"event paused: object"},
        {line.replace("default 4", "default 8") for line in OLD},
        OLD | {"command rackward up --site: text, required"},
        OLD | {"event paused.until: number, required"},
        OLD | {"event paused within max_length=8"},
    ],
)
def test_a_removal_a_change_or_a_new_demand_breaks_the_promise(present):
    with pytest.raises(pytest.fail.Exception, match="keeps working in every later one"):
        check(OLD, present)


@pytest.mark.parametrize(
    "added",
    [
        {"command rackward up --site: text, default null"},
        {"command rackward down", "command rackward down <1>: text, required"},
    ],
)
def test_an_addition_only_needs_recording(added):
    with pytest.raises(pytest.fail.Exception, match="public for good"):
        check(OLD, OLD | added)


def test_recording_refuses_a_removal_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(surface, "FILE", tmp_path / "surface.txt")
    monkeypatch.setattr(surface, "declared_lines", lambda: OLD)
    monkeypatch.setattr(recorder, "document_lines", lambda *_: ())
    surface.FILE.write_text("command rackward gone\n")

    with pytest.raises(SystemExit, match="- command rackward gone"):
        recorder.record("", tmp_path)

    assert surface.FILE.read_text() == "command rackward gone\n"
