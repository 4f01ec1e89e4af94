"""A store that lost its tail, a deleted stream, a damaged snapshot, and two `up` on one folder."""

import os
import shutil

import pytest

from rackward.runtime.log.high_water import read_mark
from rackward.runtime.log.snapshots import load_snapshot
from support.cli import wait_for
from support.recovery import STREAM, last_words, lines, paused, status

LOST = "every pool is paused: the log had reached sequence"


def streams(folder):
    return folder / "jetstream" / "$G" / "streams"


def only_block(folder, stream=STREAM):
    [block] = (streams(folder) / stream / "msgs").glob("*.blk")
    return block


def acts_only_after_resume(cli):
    assert all(paused(cli))
    cli.run("submit", "next", "--nodes", 2)
    assert status(cli)["jobs"]["next"]["state"] == "queued"
    cli.run("resume")
    wait_for(lambda: status(cli)["jobs"]["next"]["state"] == "running")


@pytest.mark.parametrize("torn", [0, pytest.param(11, marks=pytest.mark.full)], ids=["whole", "torn"])
def test_a_lost_tail_stops_a_process_and_pauses_the_next(site, cli, torn):
    store = site.server.folder / "store"
    with site.running() as first:
        cli.run("submit", "kept", "--nodes", 2)
        size = only_block(store).stat().st_size
        cli.run("node", "fail", "r002-n05")
        site.server.kill()
        os.truncate(only_block(store), size + torn)
        site.server.start()
        assert "went backwards" in last_words(first, 2)
    with site.running() as second:
        assert LOST in second.stderr and "kept" in status(cli)["jobs"]
        acts_only_after_resume(cli)
    with site.running() as third:
        assert LOST not in third.stderr and not any(paused(cli))


@pytest.mark.full
def test_a_lost_tail_shows_after_a_crash_even_once_its_sequences_are_used_again(site, cli):
    store = site.server.folder / "store"
    with site.running() as first:
        size = only_block(store).stat().st_size
        cli.run("pause")
        last = site.last_seq()
        wait_for(lambda: site.on_stream(read_mark).seq >= last)
        first.process.kill()
    site.server.kill()
    os.truncate(only_block(store), size)
    site.server.start()
    while site.append("fact.cli", b'{"v":1,"id":"filler","events":[]}') < last + 5:
        pass
    with site.running() as second:
        assert LOST in second.stderr and paused(cli) == [True, True]


@pytest.mark.full
def test_up_pauses_on_a_store_that_was_cut_after_a_clean_stop(cli):
    with cli.up("--racks", 2):
        cli.run("submit", "kept", "--nodes", 2)
        size = only_block(cli.data_dir / "nats").stat().st_size
        cli.run("pause")
    os.truncate(only_block(cli.data_dir / "nats"), size)
    with cli.up() as again:
        assert LOST in again.stderr
        acts_only_after_resume(cli)


def test_a_deleted_stream_stops_a_process_and_pauses_the_next(site, cli):
    with site.running() as first:
        site.delete()
        assert "is gone from the server" in last_words(first, 2)
    with site.running() as second:
        assert LOST in second.stderr and paused(cli) == [True, True]
        acts_only_after_resume(cli)


@pytest.mark.full
def test_with_the_mark_deleted_too_the_snapshot_tells_of_the_loss(cli):
    with cli.up("--racks", 2):
        pass
    for stream in (STREAM, f"KV_{STREAM}"):
        shutil.rmtree(streams(cli.data_dir / "nats") / stream)
    with cli.up("--racks", 2) as again:
        assert LOST in again.stderr and paused(cli) == [True]


@pytest.mark.full
@pytest.mark.parametrize("where", ["on disk", "while running"])
def test_a_damaged_snapshot_is_told_of_and_rebuilt(site, cli, where):
    with site.running():
        cli.run("submit", "kept", "--nodes", 2)
    if where == "on disk":
        site.server.stop()
        with only_block(site.server.folder / "store", f"OBJ_{STREAM}").open("r+b") as block:
            block.seek(200)
            block.write(b"damage")
        site.server.start()
    with site.running() as running:
        if where == "on disk":
            assert "the snapshot is damaged" in running.stderr
        else:
            site.administer(lambda admin: admin.purge_stream(f"OBJ_{STREAM}", keep=1))
            assert "the snapshot is damaged" in cli.run("status").stderr
        assert status(cli)["jobs"]["kept"]["state"] == "running" and not any(paused(cli))
        before = site.last_seq()
        cli.run("submit", "next", "--nodes", 2)
    assert site.on_stream(load_snapshot).seq > before


def test_a_second_up_on_a_folder_is_refused_and_harms_nothing(cli):
    with cli.up("--racks", 1) as first:
        before = lines(cli)
        assert f"another `rackward up` (process {first.process.pid})" in cli.error("up")
        assert lines(cli) == before
        first.process.kill()
    with cli.up() as again:
        assert LOST not in again.stderr


@pytest.mark.full
def test_tail_follows_an_up_that_starts_again(cli):
    with cli.up("--racks", 1) as first, cli.started("tail", "--from-start", "--json") as tail:
        tail.wait_for_output("node_racked")
        first.process.terminate()
        first.process.wait()
        with cli.up():
            cli.run("pause")
            tail.wait_for_output('"paused"')
            told = tail.stdout
            assert cli.run("tail", "--from-start", "--no-follow", "--json").stdout.startswith(told)
