"""What a release has stored opens, whole, in every later one."""

import asyncio
import json
import zlib
from typing import get_args

import msgspec
import pytest

from frozen import folds
from frozen.fixtures import HERE, RELEASED, fixture_of
from rackward.analysis.status import status_of
from rackward.events.commit import FORMAT, Event, type_name
from rackward.events.subjects import decision_subject, node_token, restore_subject
from rackward.files.backup import empty_backup
from rackward.files.export import EVENT_TYPES, ExportReader, ascii_json, export_lines
from rackward.runtime.log.follower import Log
from rackward.runtime.log.snapshots import Snapshot, load_snapshot
from rackward.state.cluster import Cluster, Ledger
from rackward.state.fold.entries import fold
from rackward.state.snapshot import FOLD_VERSION
from support.console import saved_documents
from support.nats import administer

FORMATS = range(1, FORMAT + 1)

# These are for people, and may be reworded.
SENTENCES = ("reason", "problem", "unusable")


@pytest.fixture(params=FORMATS, ids="format-{}".format)
def frozen(request):
    return fixture_of(request.param)


def differences(then, now, path="$"):
    """Where `now` does not say what `then` said. It may have more keys."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from differences(value, now.get(key, ...), f"{path}.{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif type(then) is not type(now) or not (then == now or (then and now and _is_sentence(path, then))):
        yield f"{path} was {then!r:.200}, and is {now!r:.200}"


def _is_sentence(path, value):
    return isinstance(value, str) and path.rpartition(".")[2] in SENTENCES


def status_json(cluster):
    return json.loads(ascii_json(status_of(cluster)))


def check_status(frozen, status):
    expected = json.loads(frozen.status.read_bytes())
    assert list(differences(expected, status)) == []
    assert all(status[key].keys() == expected[key].keys() for key in ("nodes", "jobs", "racks", "pools"))


def check_lines(frozen, lines, without=""):
    expected = [json.loads(line) for line in frozen.export.read_text().splitlines()]
    expected = [{key: value for key, value in line.items() if key != without} for line in expected]
    for line in expected:  # these are of the file, and not of the log
        line.get("commit", {}).pop("crc", None)
        line.get("commit", {}).pop("last", None)
    assert list(differences(expected, [json.loads(line) for line in lines])) == []


def test_the_comparison_allows_new_keys_and_new_wording_and_nothing_else():
    then = {"a": [{"n": 1, "reason": "it waits"}], "b": None}

    assert not list(differences(then, {"a": [{"n": 1, "reason": "waiting", "m": 2}], "b": None, "c": 3}))
    for item in ({"n": 2}, {"n": True}, {"n": 1.0}, {"reason": ""}, {"reason": {"code": "x"}}):
        assert list(differences(then, then | {"a": [then["a"][0] | item]}))
    assert list(differences(then, {"a": then["a"]}))
    assert list(differences(then, then | {"a": then["a"] * 2}))


def test_every_format_has_its_files_and_those_released_are_unchanged():
    assert {folder.name for folder in HERE.glob("format-*")} == {f"format-{n + 1}" for n in range(FORMAT)}
    assert {number: fixture_of(number).digest() for number in RELEASED} == RELEASED, (
        "Frozen files never change: bring them back from git. See docs/reference/compatibility.md."
    )


def test_every_event_type_is_in_a_frozen_log():
    entries = [entry for number in FORMATS for entry in fixture_of(number).fold_onto(Cluster())]

    assert {type_name(event) for entry in entries for event in entry.commit.events} == set(EVENT_TYPES), (
        "A new event type needs a new format, with its own frozen log. See docs/reference/compatibility.md."
    )


def test_each_log_has_commits_of_its_own_format():
    for number in FORMATS:
        assert max(entry.commit.v for entry in fixture_of(number).fold_onto(Cluster())) == number


def test_no_event_has_a_field_that_an_export_line_has_for_itself():
    fields = {field for event in get_args(Event) for field in event.__struct_encode_fields__}

    assert fields.isdisjoint(("seq", "at", "commit"))


def test_the_first_log_has_every_kind_of_message():
    frozen = fixture_of(1)
    entries, messages = frozen.fold_onto(Cluster()), frozen.messages()

    assert any(node_token(m.subject) == "x%2E1" and entries[m.seq - 1].commit.events for m in messages)
    assert {(e.stray, e.commit.restored is not None) for e in entries if e.problem} == {
        (False, False),
        (False, True),
        (True, False),
    }
    assert {entry.decision for entry in entries if entry.commit.restored} == {False, True}
    assert any(entry.commit.offset for entry in entries) and any(entry.commit.trace for entry in entries)


def test_the_first_snapshot_was_taken_in_the_midst_of_things():
    stored = msgspec.msgpack.decode(zlib.decompress(fixture_of(1).snapshot.read_bytes()), type=Snapshot)
    ledger = msgspec.msgpack.decode(stored.data)

    assert 0 < stored.seq < len(fixture_of(1).messages())
    assert ledger["plans"] and ledger["inbox"] and ledger["advice"] and ledger["pools"]["default"]["hold"]
    assert ledger["racks"]["d"]["window"] and ledger["nodes"]["d01"]["signals"]


def test_the_log_folds_to_the_same_status_and_exports_to_the_same_lines(frozen):
    entries = frozen.fold_onto(cluster := Cluster())

    check_status(frozen, status_json(cluster))
    check_lines(frozen, [line for entry in entries for line in export_lines(entry)])


def test_the_export_folds_to_the_same_status_and_exports_to_the_same_lines(frozen):
    cluster, lines = Cluster(), []
    for entry in ExportReader(frozen.export):
        fold(cluster, entry)
        lines += export_lines(entry)

    check_status(frozen, status_json(cluster))
    check_lines(frozen, lines)


def test_the_commands_read_the_log_from_a_server(frozen, cli, nats_url, cluster_name):
    asyncio.run(frozen.publish(nats_url, cluster_name))
    server = ("--nats", nats_url, "--cluster", cluster_name)

    status = json.loads(cli.run("status", "--json", *server).stdout)

    # The server has stamped the messages afresh, so only what does not depend on time can be the same.
    check_lines(frozen, cli.run("export", "-", *server).stdout.splitlines(), without="at")
    expected = json.loads(frozen.status.read_bytes())
    for kind, keys in (("nodes", ("rack", "health", "job")), ("jobs", ("id", "state", "nodes", "outcome"))):
        expected[kind] = {name: {key: each[key] for key in keys} for name, each in expected[kind].items()}
    timeless = {key: expected[key] for key in ("seq", "nodes", "jobs", "queue", "totals", "skipped")}
    assert list(differences(timeless, status)) == []


def test_replay_verifies_the_export(frozen, cli):
    done = cli.run("replay", "--log", frozen.export, "--verify", "--json")

    check_status(frozen, json.loads(done.stdout))
    assert f"The guarantees hold: {len(frozen.messages())} commits" in done.stderr


def test_explain_incidents_and_report_read_the_export(frozen, cli):
    log = ("--log", frozen.export)

    explained = json.loads(cli.run("explain", "llm", *log, "--json").stdout)
    incidents = json.loads(cli.run("incidents", *log, "--json").stdout)["incidents"]
    cli.run("report", *log, "--out", "report.html")

    assert explained["state"] == "cancelled"
    assert {"job_placed", "node_swapped", "slice_moved"} <= {link["type"] for link in explained["history"]}
    assert (incidents[0]["nodes"], incidents[0]["jobs"][0]["job"]) == (["a01"], "llm")
    assert saved_documents(cli.home / "report.html")["job/moe%236"]


def test_the_export_restores_to_a_log_with_the_same_lines(frozen, cli, nats_url, cluster_name):
    server = ("--nats", nats_url, "--cluster", cluster_name)

    cli.run("restore", frozen.export, *server)

    *lines, last = cli.run("export", "-", *server).stdout.splitlines()
    check_lines(frozen, lines)
    assert json.loads(last)["type"] == "paused"


@pytest.mark.parametrize("raised", [0, 1], ids=["this fold", "a later fold"])
async def test_a_start_from_the_snapshot_gives_the_status_of_the_whole_log(
    frozen, stream, nats_url, monkeypatch, raised
):
    monkeypatch.setattr("rackward.runtime.log.follower.FOLD_VERSION", FOLD_VERSION + raised)
    subjects = {True: decision_subject(stream.cluster), False: restore_subject(stream.cluster)}
    async with administer(nats_url) as jetstream:
        # Only in a restore's messages do the commits keep their times.
        with empty_backup(1 << 20) as backup:
            list(backup.read(frozen.export, None))
            for commit in backup.commits():
                await jetstream.publish(subjects[commit.decision], commit.data)
        await (await jetstream.create_object_store(stream.name)).put("state", frozen.snapshot.read_bytes())
    stored, log = await load_snapshot(stream), Log(stream)

    await log.load()

    assert log.snapshot_seq == (stored.seq if stored.fold_version == FOLD_VERSION + raised else 0)
    check_status(frozen, status_json(log.cluster))
    assert log.cluster.ledger == backup.cluster.ledger


def test_the_records_and_the_fold_change_only_with_the_fold_version():
    recorded = folds.recorded_folds()

    assert max(recorded) <= FOLD_VERSION, "A fold version is never used again."
    assert recorded.get(FOLD_VERSION) == folds.present_fold(), folds.CHANGED


def test_a_new_record_is_noticed_though_the_frozen_log_never_sets_it():
    class Wider(Ledger):
        more: int = 0

    assert folds.present_fold(Wider) != folds.present_fold()
