"""`up` and `run`, as processes on real servers."""

import json
import signal
import stat

import pytest

from support.cli import Cli, wait_for

JOBS = "name,submit,nodes,duration\nllm,0,16,2h\nsmall,60,1,10m\n"


def test_files_play_to_their_end_and_are_not_played_twice(cli: Cli) -> None:
    jobs, faults = (
        cli.write("jobs.csv", JOBS),
        cli.write("faults.csv", "node,start,end\nr001-n03,3000,4000\n"),
    )
    flags = ("up", "--racks", 1, "--jobs", jobs, "--faults", faults, "--speed", 1e5, "--exit-when-done")
    summary = cli.run(*flags).stdout
    assert "2 of 2 jobs finished; 1 swap," in summary
    assert cli.run(*flags).stdout == summary


def test_only_the_new_rows_of_edited_files_play(cli: Cli) -> None:
    def play(jobs: str, faults: str) -> str:
        files = ("--jobs", cli.write("jobs.csv", jobs), "--faults", cli.write("faults.csv", faults))
        return cli.run("up", "--racks", 1, *files, "--speed", 1e5, "--exit-when-done").stdout

    assert "2 of 2 jobs finished; 1 swap," in play(JOBS, "node,start,end\nr001-n03,3000,4000\n")
    jobs = "name;submit;nodes;duration\r\nsmall;60;1;600\r\nnew;30;16;2h\r\nllm;0;16;02:00:00\r\n"
    # The new job avoids the node that has failed before.
    faults = "node,start,end\nr001-n03,3000,4000\nr001-n04,12000,13000\n"
    assert "3 of 3 jobs finished; 2 swaps," in play(jobs, faults)
    assert "3 of 3 jobs finished; 2 swaps," in play(jobs.replace(";600", ";900"), faults)


def test_the_summary_names_jobs_that_cannot_start(cli: Cli) -> None:
    jobs = cli.write("jobs.csv", "name,submit,nodes,duration\nllm,10,16,1h\n")
    faults = cli.write("faults.csv", "node,start,end\nr001-n[01-03],0,\n")
    done = cli.run("up", "--racks", 1, "--jobs", jobs, "--faults", faults, "--speed", 1e5, "--exit-when-done")
    assert "1 job cannot start as the fleet is now: llm." in done.stdout


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL])
def test_up_continues_with_the_fleet_and_jobs_in_its_log(cli: Cli, end: signal.Signals) -> None:
    with cli.up("--racks", 2) as up:
        assert stat.S_IMODE((cli.data_dir / "nats-url").stat().st_mode) == 0o600
        cli.run("submit", "llm", "--nodes", 16)
        up.process.send_signal(end)
        assert up.process.wait() == (0 if end == signal.SIGINT else -end)
        assert "Traceback" not in up.stderr
    with cli.up() as up:
        assert "2 racks, 36 nodes" in up.stderr
        assert "llm is repaired with r001-n17" in cli.run("node", "fail", "r001-n01").stdout
    assert up.process.returncode == 0
    assert "no `rackward up` is ready" in cli.error("pause", status=3)


def test_a_run_that_is_stopped_early_does_not_exit_as_done(cli: Cli) -> None:
    with cli.up("--jobs", cli.write("jobs.csv", JOBS), "--exit-when-done") as up:
        pass
    assert (up.process.returncode, up.stdout) == (128 + signal.SIGTERM, "")


def test_another_fleet_than_the_logs_is_refused(cli: Cli) -> None:
    cli.run("up", "--racks", 2, "--exit-when-done")
    assert "another --data-dir" in cli.error("up", "--racks", 3)


def test_a_config_only_seeds_the_log_but_set_changes_it(cli: Cli) -> None:
    config = cli.write("a.toml", '[policy]\nhold_after = "1h"\n')
    cli.run("up", "--config", config, "--exit-when-done")
    cli.write("a.toml", '[policy]\nhold_after = "2h"\n')
    with cli.up("--config", config, "--set", "spares=1") as up:
        assert "differs from the policy in the log" in up.stderr
        assert {'hold_after = "1h"', "spares = 1"} <= set(cli.run("policy", "show").stdout.splitlines())


def test_the_demo_starts_fresh_is_found_and_leaves_a_real_log_alone(cli: Cli) -> None:
    cli.run("up", "--racks", 3, "--exit-when-done")
    with cli.up("--demo", "--speed", 1000) as demo:
        demo.wait_for_output("second terminal")
        assert cli.run("submit", "mine", "--nodes", 1).stdout.startswith("cluster demo: ")
        events = map(json.loads, cli.run("tail", "--json", "--from-start", "--no-follow").stdout.splitlines())
        offsets = {e["type"]: e["commit"]["offset"] for e in events if "commit" in e}
        assert offsets["job_submitted"] == offsets["job_admitted"]  # so it does not seem to have waited
    again = cli.run("up", "--demo", "--speed", 1000, "--exit-when-done").stdout
    assert "0 of 4 jobs finished" in again
    assert "mine" not in again
    assert "3 racks" in cli.run("up", "--exit-when-done").stderr


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--racks", "0"), "--racks"),
        (("--racks", "2", "--topology", "t.conf"), "give one of them"),
        (("--demo", "--racks", "2"), "--demo has its own"),
        (("--speed", "nan"), "--speed nan"),
        (("--set", "spare=1"), "did you mean 'spares'"),
        (("--set", "spares=18"), "set spares below 18"),
        (("--faults", "faults.csv"), "faults.csv, line 2"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(cli: Cli, flags: tuple[str, ...], named: str) -> None:
    cli.write("faults.csv", "node,start,end\nr009-n01,0,60\n")
    assert named in cli.error("up", *flags)
    assert not cli.data_dir.exists()


def test_a_request_is_recorded_until_a_scheduler_runs(cli: Cli, nats_url: str, cluster_name: str) -> None:
    config = cli.write("run.toml", f'cluster = "{cluster_name}"\n[nats]\nurl = "{nats_url}"\n')
    assert "did you mean 'scheduler'" in cli.error("run", "--config", config, "--only", "schedular")
    with cli.started("run", "--config", config, "--only", "topology,health,hotswap,backend") as rest:
        rest.wait_for_output("Running")
        assert "is recorded" in cli.error("submit", "early", "--nodes", 16, "--config", config, status=3)
        with cli.started("run", "--config", config, "--only", "scheduler") as scheduler:
            scheduler.wait_for_output("Running")
            assert "on r002-n[01-16]" in cli.run("submit", "late", "--nodes", 16, "--config", config).stdout
    assert rest.process.returncode == scheduler.process.returncode == 0


def test_a_user_can_hang_an_emulated_job_and_see_it_mended(cli: Cli) -> None:
    with cli.up("--racks", 1, "--speed", 1000):
        cli.run("submit", "mine", "--nodes", 2)
        node = cli.run("hosts", "mine").stdout.split()[0]
        assert "no job runs on r001-n18" in cli.run("node", "hang", "r001-n18", status=2).stderr
        assert "mine is frozen" in cli.run("node", "hang", node).stdout
        wait_for(lambda: "job_hung" in cli.run("tail", "--from-start", "--no-follow").stdout)
