"""A stopped data folder, damaged at any place: the next start holds it all, or tells, keeps and pauses."""

import asyncio
import filecmp
import gzip
import json
import os
import random
import shutil
from pathlib import Path

import pytest

from rackward.events.errors import BrokenLogError
from rackward.runtime.embedded import salvage, server, store_check
from rackward.runtime.log import high_water
from support.cli import Cli
from support.damage import SEEDS, contents, damage, flip
from support.recovery import lines, paused, status
from support.stores import LOG, RELEASED, STORE, Folder, in_small_blocks, known, start, unpack_released

BLOCK = LOG / "msgs" / "1.blk"


@pytest.fixture(scope="module")
def folders(tmp_path_factory, nats_binary) -> dict[str, Folder]:
    home = tmp_path_factory.mktemp("folders")
    Cli(home, nats_binary).run("up", "--demo", "--exit-when-done", "--speed", 10**6, "--data-dir", "demo")

    async def build():
        demo = await known(home / "demo")
        await in_small_blocks(demo.history, home / "blocks", home / "killed")
        unpack_released(home / "released")
        return {"demo": demo} | {name: await known(home / name) for name in ("blocks", "killed", "released")}

    built = asyncio.run(build())
    assert len({span.block for span in built["blocks"].spans}) > 1
    return built


@pytest.fixture(autouse=True)
def server_found_once(monkeypatch, nats_binary):
    monkeypatch.setattr(server, "find_server", lambda: nats_binary)


def damage_folder(folders: dict[str, Folder], to: Path, seed: int) -> tuple[Folder, list[str]]:
    rng = random.Random(seed)
    name = rng.choice(sorted(folders))
    folder, done = folders[name], []
    folder.copy(to)
    # After a kill only the mark knows the log's end, and nothing can tell of the loss of both.
    for _ in range(1 if name == "killed" else rng.choice((1, 1, 2))):
        files = sorted(contents(to))
        streams = [path for path in files if STORE in path.parents]
        blocks = [path for path in streams if LOG in path.parents and path.suffix == ".blk"]
        path = rng.choice(rng.choice((files, streams, blocks or streams)))
        seams = [span.start for span in folder.spans if span.block == path] or [0]
        done.append(damage(to / path, rng, seams))
    return folder, done


def set_aside(copy: Path) -> list[dict[Path, bytes]]:
    return [contents(aside) for aside in copy.glob("damaged-*/jetstream")]


async def check_start(folder: Folder, copy: Path, sound: int, damaged: dict[Path, bytes]) -> str:
    """`damaged` is the store before any start. Returns what the start said."""
    backup = shutil.copy(folder.backup, copy.with_suffix(".jsonl"))
    first, total = await start(copy, backup), len(folder.history)
    assert filecmp.cmp(backup, folder.backup, shallow=False)  # written again the same, or left
    assert first.history[:sound] == folder.history[:sound]
    asides = set_aside(copy)
    assert asides in ([], [damaged])
    if sound == total:
        assert (len(first.history), first.paused) == (total, False)
    else:
        assert len(first.history) == sound + 1 and first.paused
        assert "has lost commits" in first.said or b"history_lost" in first.history[-1].data
        rest = sum(len(data) for path, data in damaged.items() if (STORE / path).parent == LOG / "msgs")
        assert asides or rest <= sum(span.end - span.start for span in folder.spans[:sound])
    return first.said


async def check_seed(folders: dict[str, Folder], copy: Path, seed: int) -> None:
    folder, done = damage_folder(folders, copy, seed)
    print(*done, sep="\n")
    sound = folder.sound_in(copy)
    said = await check_start(folder, copy, sound, contents(copy / STORE))
    if sound < len(folder.history):
        assert "every pool is paused" in said
        assert "set aside" not in said or f"has lost those from {sound + 1} to at least" in said
    if seed % 5 == 0:  # the damage is gone, and a pause stays
        again = await start(copy)
        assert (again.said, again.paused) == ("", sound < len(folder.history))


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_damaged_folder_is_whole_or_tells_keeps_and_pauses(folders, tmp_path, seed):
    await check_seed(folders, tmp_path / "data", seed)


@pytest.mark.parametrize("name", ["demo", "blocks", "killed", "released"])
async def test_a_sound_folder_opens_whole_and_unpaused(folders, tmp_path, name):
    copy = folders[name].copy(tmp_path / "data")
    assert await start(copy) == (folders[name].history, False, "")
    assert not list(copy.glob("damaged-*"))


def cut_the_end(copy: Path) -> None:
    os.truncate(copy / BLOCK, (copy / BLOCK).stat().st_size - 20_000)


def flip_the_middle(copy: Path) -> None:
    flip(copy / BLOCK, (copy / BLOCK).stat().st_size // 2)


async def no_mending(*_):
    pass


@pytest.mark.parametrize("harm", [cut_the_end, pytest.param(flip_the_middle, marks=pytest.mark.full)])
async def test_the_check_fails_a_start_that_trusts_the_store_and_its_leavings_are_salvaged(
    folders, tmp_path, monkeypatch, harm
):
    folder = folders["demo"]
    harm(copy := folder.copy(tmp_path / "data"))
    sound = folder.sound_in(copy)
    with (
        monkeypatch.context() as patch,
        pytest.raises(BrokenLogError, match=f"message {sound + 1} is missing"),
    ):
        patch.setattr(server, "repair_store", no_mending)
        await check_start(folder, copy, sound, contents(copy / STORE))
    await check_start(folder, copy, sound, contents(copy / STORE))


@pytest.mark.parametrize("field", [0, 3, 4, 11, 12, 20, 21, "header length"])
async def test_a_flipped_length_or_sequence_shows_though_no_checksum_covers_some(folders, tmp_path, field):
    folder, sound = folders["released"], 9
    copy = folder.copy(tmp_path / "data")
    at = 22 + len(folder.history[sound].subject) if field == "header length" else field
    flip(copy / BLOCK, folder.spans[sound].start + at)
    await check_start(folder, copy, sound, contents(copy / STORE))


async def test_a_loss_that_only_the_mark_shows_sets_the_last_snapshot_aside(folders, tmp_path):
    copy = folders["released"].copy(tmp_path / "data")
    shutil.rmtree(copy / LOG / "msgs")
    damaged = contents(copy / STORE)
    await check_start(folders["released"], copy, 0, damaged)
    assert set_aside(copy) == [damaged]


async def test_damage_to_a_block_that_an_earlier_start_passed_shows(folders, tmp_path):
    folder = folders["blocks"]
    await start(copy := folder.copy(tmp_path / "data"))
    flip_the_middle(copy)
    await check_start(folder, copy, folder.sound_in(copy), contents(copy / STORE))


async def test_a_crash_at_any_step_of_a_salvage_loses_nothing(folders, tmp_path, monkeypatch):
    folder, images = folders["blocks"], []
    flip_the_middle(copy := folder.copy(tmp_path / "data"))
    sound, damaged = folder.sound_in(copy), contents(copy / STORE)

    def crash_before(module, name, patch, most=10):
        """Keeps the folder as a kill would leave it."""
        real, calls = getattr(module, name), iter(range(most))

        def step(*arguments):
            if next(calls, None) is not None:
                images.append(tmp_path / f"{len(images)}-before-{name}")
                copy_what_is_there(copy, images[-1])
            return real(*arguments)

        patch.setattr(module, name, step)

    with monkeypatch.context() as patch:
        crash_before(store_check, "_lay_out", patch, most=1)
        crash_before(salvage, "put_mark", patch)
        crash_before(os, "rename", patch)
        crash_before(high_water, "_pause", patch)
        await start(copy)
    assert len(images) == 6
    for image in images:
        await check_start(folder, image, sound, damaged)
        assert list(image.glob("damaged-*/jetstream")) and not (image / "nats" / "scratch").exists()


def copy_what_is_there(source, target):
    """The running server removes a deleted stream's folder in the background, on which `copytree` fails."""
    for folder, _, names in os.walk(source):
        (copy := target / Path(folder).relative_to(source)).mkdir()
        for name in names:
            if (data := store_check.read_file(Path(folder, name))) is not None:
                (copy / name).write_bytes(data)


@pytest.mark.full
def test_up_salvages_a_cut_store_and_acts_after_resume(folders, cli):
    folder = folders["demo"]
    cut_the_end(folder.copy(cli.data_dir))
    sound = folder.sound_in(cli.data_dir)
    with cli.up() as up:
        [aside] = cli.data_dir.glob("damaged-*")
        lost = f"has lost those from {sound + 1} to at least {len(folder.history)}."
        assert lost in up.stderr and str(aside) in up.stderr and lost in (aside / "lost.txt").read_text()
        assert all(paused(cli))
        cli.run("resume")
        assert not any(paused(cli))


def test_the_last_releases_folder_opens_whole_and_unpaused(cli):
    unpack_released(cli.data_dir)
    then = [
        json.loads(line) for line in gzip.decompress((RELEASED / "export.jsonl.gz").read_bytes()).splitlines()
    ]
    with cli.up() as up:
        assert "warning" not in up.stderr and paused(cli) == [False]
        now = [json.loads(line) for line in lines(cli)]
        assert [(e["seq"], e["at"], e["type"]) for e in now[: len(then)]] == [
            (e["seq"], e["at"], e["type"]) for e in then
        ]
        assert {job["state"] for job in status(cli)["jobs"].values()} == {"running"}
        cli.run("doctor")
