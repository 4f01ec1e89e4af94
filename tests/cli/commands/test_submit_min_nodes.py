"""A job with a least size, as `submit`, `status`, `explain` and `incidents` show it."""

import json

import pytest

from support.cli import Cli, wait_for

JOB = ("llm", "--nodes", 32, "--slice", 16, "--min-nodes", 16, "--restart-safe")


def job(cli):
    return json.loads(cli.run("status", "--json").stdout)["jobs"]["llm"]


def test_a_job_shrinks_and_every_command_says_so(cli: Cli) -> None:
    with cli.up("--racks", 2):
        cli.run("submit", *JOB)
        cli.run("node", "drain", "r001-n[17-18]")

        cli.run("node", "fail", "r001-n03")

        wait_for(lambda: job(cli)["size"] == 16, "the job to shrink")
        assert (job(cli)["full_size"], job(cli)["least_size"]) == (32, 16)
        assert {node[:4] for node in cli.run("hosts", "llm").stdout.split()} == {"r002"}
        assert "it has 16 of its 32 nodes" in cli.run("explain", "llm").stdout
        [incident] = json.loads(cli.run("incidents", "--json").stdout)["incidents"]
        assert [hit["outcome"] for hit in incident["jobs"]] == ["shrunk to 16 nodes"]
        assert json.loads(cli.run("status", "--json").stdout)["totals"]["shrinks"] == 1
        cli.run("replay", "--verify")


def test_a_job_shrinks_for_maintenance(cli: Cli) -> None:
    with cli.up("--racks", 2):
        cli.run("submit", *JOB, "--checkpoint-time", "1s")
        wait_for(lambda: job(cli)["state"] == "running", "the job to run")

        assert "by shrinking if none has room" in cli.run("rack", "drain", "r002", "--wait").stdout

        assert "it has 16 of its 32 nodes" in cli.run("explain", "llm").stdout
        cli.run("replay", "--verify")


def test_a_dry_run_says_that_it_would_start_small(cli: Cli) -> None:
    with cli.up("--racks", 1):
        assert "on 16 of its 32 nodes" in cli.run("submit", *JOB, "--dry-run").stdout


@pytest.mark.parametrize("flags", [("--nodes", 8), ("--role", "a:16")])
def test_a_least_size_needs_a_larger_one(cli: Cli, flags) -> None:
    assert "least size" in cli.error("submit", "llm", "--min-nodes", 16, *flags)


@pytest.mark.parametrize("flags", [("--dry-run",), ()])
def test_an_owner_is_told_if_its_slice_keeps_it_from_shrinking(cli: Cli, flags) -> None:
    with cli.up("--racks", 2):
        told = cli.run("submit", "llm", "--nodes", 8, "--min-nodes", 3, *flags)
        fine = cli.run("submit", "other", "--nodes", 8, "--min-nodes", 3, "--slice", 4, *flags)

    assert "give --slice, such as --slice 4." in told.stdout + told.stderr
    assert "never shrink" not in fine.stdout + fine.stderr
