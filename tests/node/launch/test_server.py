"""`launch` beside a real `up`, on nodes of its emulated fleet."""

import itertools
import json
import os
import signal
import sys
import time

import pytest

from rackward.controllers.scheduler.lifecycle import LAUNCHER_SILENCE
from rackward.events.jobs import JobSpec
from rackward.node.launch.rank_table import Layout, RankTable
from rackward.node.launch.server import BEAT, Link
from rackward.runtime.embedded.server_binary import VARIABLE
from rackward.runtime.nats.options import NatsOptions
from rackward.runtime.tasks import tasks
from support.cli import wait_for
from support.launching import STICKING, alive, in_step, send, shell, status_of
from support.nats import eventually

JOB = "--hosts r001-n[01-05] --slice 3 --standby 2 --name train"


@pytest.fixture
def server(site, nats_binary):
    site.cli.env[VARIABLE] = str(nats_binary)
    return site.cleanup.enter_context(site.cli.up("--racks", 2, "--set", "protect_from=2"))


def status(site):
    return json.loads(site.cli.run("status", "--json").stdout)


def wait_for_job(site, *numbers):
    def shown():
        job = status(site)["jobs"].get("train", {})
        return (job.get("state"), job.get("nodes")) == ("running", [f"r001-n{n:02}" for n in numbers])

    wait_for(shown, "the job in the server's state")


def test_a_verdict_swaps_a_rank_which_the_log_shows_and_cancel_ends_the_job(site, server):
    launcher = site.launch(JOB)
    before = site.ranks(3)
    wait_for_job(site, 1, 2, 3)
    held = {name: node["spare"] for name, node in status(site)["nodes"].items() if node["job"] == "train"}
    assert held == {f"r001-n0{n}": n > 3 for n in range(1, 6)}

    site.cli.run("node", "fail", "r001-n02")

    after = site.ranks(4)
    assert after[1].node == "r001-n04" and not alive(before[1].pid)
    assert after[::2] == before[::2] and all(alive(rank.pid) for rank in after)
    wait_for_job(site, 1, 4, 3)
    [swap] = site.cli.run("tail", "--from-start", "--no-follow", "--type", "node_swapped").stdout.splitlines()
    assert "r001-n02" in swap and "r001-n04" in swap

    site.cli.run("cancel", "train")
    assert status_of(launcher) == 143 and "cancelled" in launcher.stderr
    assert not any(alive(rank.pid) for rank in after)
    site.cli.run("replay", "--verify")


def test_with_the_server_killed_the_job_runs_on_and_still_swaps(site, server):
    its_processes = site.processes()
    site.launch(JOB)
    before = site.ranks(3)
    wait_for_job(site, 1, 2, 3)

    send(its_processes, signal.SIGKILL)
    site.crash("r001-n02")

    after = site.ranks(4)
    assert after[1].node == "r001-n04"
    assert after[::2] == before[::2] and all(alive(rank.pid) for rank in after)


@pytest.mark.full
def test_a_draining_node_is_left_after_the_checkpoint_signal(site, server):
    script = "trap 'echo $NODE_RANK >>saved' USR1; echo >>ready; while :; do sleep 0.05; done"
    site.launch(f"{JOB} --checkpoint-signal USR1 --checkpoint-time 2", shell(script))
    site.lines("ready", 3)
    wait_for_job(site, 1, 2, 3)
    site.cli.run("node", "drain", "r001-n03")
    assert site.ranks(4)[2].node == "r001-n04"
    assert sorted(site.lines("saved")) == ["0", "1", "2"]


@pytest.mark.full
def test_a_crash_waits_for_a_verdict_and_with_none_is_the_programs_own(site, server):
    launcher = site.launch(
        f"{JOB} --fault-window 1", shell('[ "$NODE_RANK" != 1 ] || exit 3; exec sleep 600')
    )
    assert status_of(launcher) == 3
    assert "waiting 1 s to see if" in launcher.stderr and len(site.starts()) == 3


def crash(site, rank):
    os.kill(rank.pid, signal.SIGKILL)
    site.launcher.wait_for_output("a node is at fault")


@pytest.mark.parametrize("verdict", ["fail", pytest.param("drain", marks=pytest.mark.full)])
def test_a_crash_is_not_called_running_and_its_late_verdict_makes_it_a_swap(site, server, verdict):
    site.launch(JOB)
    before = site.ranks(3)
    wait_for_job(site, 1, 2, 3)
    crash(site, before[1])
    wait_for(lambda: status(site)["jobs"]["train"]["state"] == "suspended", "the crash to show")

    site.cli.run("node", verdict, "r001-n02")

    wait_for_job(site, 1, 4, 3)
    assert site.ranks(4)[::2] == before[::2]


@pytest.mark.full
def test_in_a_paused_pool_a_verdict_stops_nobody_but_still_explains_a_crash_and_rules_out_a_standby(
    site, server
):
    site.launch(JOB)
    before = site.ranks(3)
    wait_for_job(site, 1, 2, 3)
    site.cli.run("pause")
    site.cli.run("node", "fail", "r001-n03")
    site.cli.run("node", "fail", "r001-n04")
    assert site.ranks(3) == before and alive(before[2].pid)

    os.kill(before[2].pid, signal.SIGKILL)

    assert [rank.node[-1] for rank in site.ranks(4)] == ["1", "2", "5"]


@pytest.mark.full
def test_a_suspect_standby_is_the_last_choice_and_a_suspect_node_keeps_its_rank(site, server):
    site.launch(JOB)
    before = site.ranks(3)
    wait_for_job(site, 1, 2, 3)
    for node in ("r001-n01", "r001-n04"):
        site.cli.run("node", "report", node, "--xid", 145)

    site.cli.run("node", "fail", "r001-n02")
    assert site.ranks(4)[1].node == "r001-n05"
    site.cli.run("node", "fail", "r001-n03")

    after = site.ranks(5)
    assert (after[0], after[2].node) == (before[0], "r001-n04")


@pytest.mark.full
@pytest.mark.parametrize("status", [0, 143])
def test_a_job_that_exits_on_its_checkpoint_signal_runs_again_off_the_draining_node(site, server, status):
    script = f"trap 'exit {status}' USR1; echo >>ready; while :; do sleep 0.05; done"
    site.launch(f"{JOB} --checkpoint-signal USR1", shell(script))
    site.lines("ready", 3)
    wait_for_job(site, 1, 2, 3)

    site.cli.run("node", "drain", "r001-n03")

    assert [rank.node[-1] for rank in site.ranks(6)] == ["1", "2", "4"]
    wait_for_job(site, 1, 2, 4)


@pytest.mark.full
def test_a_job_that_exits_after_its_drain_was_called_off_runs_again_where_it_was(site, server):
    script = "trap 'echo >>asked' USR1; echo >>ready; until [ -e saved ] && [ $RACKWARD_GENERATION = 0 ]"
    site.launch(f"{JOB} --checkpoint-signal USR1", shell(f"{script}; do sleep 0.05; done"))
    site.lines("ready", 3)
    wait_for_job(site, 1, 2, 3)
    site.cli.run("node", "drain", "r001-n03")
    site.lines("asked", 3)
    site.cli.run("node", "return", "r001-n03")
    wait_for(lambda: status(site)["nodes"]["r001-n03"]["health"] == "healthy", "the node's return")

    site.cli.write("saved", "")

    assert [rank.node[-1] for rank in site.ranks(6)] == ["1", "2", "3"]


def logged(site, kind):
    return site.cli.run("tail", "--from-start", "--no-follow", "--type", kind).stdout.splitlines()


def training(site, flags):
    launcher = site.launch(f"{JOB} {flags}", in_step())
    before = site.ranks(3)
    site.lines("steps", 20)
    wait_for_job(site, 1, 2, 3)
    return launcher, before


def test_the_log_has_a_hang_that_the_launcher_has_mended_and_the_jobs_goodput(site, server):
    launcher, before = training(site, "--hang-after 3s")

    os.kill(before[1].pid, signal.SIGSTOP)

    wait_for_job(site, 1, 4, 3)
    site.lines("steps", len(site.lines("steps")) + 100)
    launcher.process.terminate()
    status_of(launcher)
    [hung] = logged(site, "job_hung")
    assert "r001-n02" in hung
    ends = [float(line.split()[1]) for line in site.lines("steps")]
    gaps = sorted(after - before for before, after in itertools.pairwise(ends))
    [job] = json.loads(site.cli.run("goodput", "--json").stdout)["jobs"].values()
    seconds = job["seconds"]
    assert (job["measured"], job["hangs"], seconds["unknown"]) == (True, 1, 0)
    lost = seconds["undetected"] + seconds["waiting"] + seconds["restarting"]
    assert lost == pytest.approx(gaps[-1], rel=0.5)  # by the program's own clock
    site.cli.run("replay", "--verify")


async def test_a_report_that_waited_behind_the_last_one_does_not_bring_the_job_back(site, server):
    options = NatsOptions(url=(site.cli.data_dir / "nats-url").read_text().strip())
    link = Link(lambda: (options, None))
    async with tasks() as start:
        start(link.run())
        await eventually(lambda: link.log)
        table = RankTable(Layout(("r001-n01",), ()), {"r001-n01": "r001"})
        link.serve(table, JobSpec(name="train", nodes=1, external=True))
        await eventually(lambda: link.log.cluster.jobs)
        await link.finish(143)
        await eventually(lambda: link.log.cluster.find("train").outcome)

        await link._send(link.log)

    assert len(logged(site, "job_submitted")) == 1


def test_the_time_for_which_all_ranks_are_stopped_counts_as_waiting(site, server):
    launcher, before = training(site, "--hang-after 3s")

    send([rank.pid for rank in before], signal.SIGSTOP)
    wait_for(lambda: status(site)["jobs"]["train"]["state"] == "suspended", "the suspension to show")
    send([rank.pid for rank in before], signal.SIGCONT)

    wait_for(lambda: status(site)["jobs"]["train"]["state"] == "running", "the job to go on")
    site.lines("steps", len(site.lines("steps")) + 40)
    launcher.process.terminate()
    status_of(launcher)
    ends = [float(line.split()[1]) for line in site.lines("steps")]
    gap = max(after - before for before, after in itertools.pairwise(ends))
    [job] = json.loads(site.cli.run("goodput", "--json").stdout)["jobs"].values()
    assert (job["hangs"], job["faults"], job["seconds"]["unknown"]) == (0, 0, 0)
    assert job["seconds"]["waiting"] == pytest.approx(gap, rel=0.3)  # by the program's own clock
    site.cli.run("export", "log.jsonl")
    events = map(json.loads, (site.cli.home / "log.jsonl").read_text().splitlines())
    began = [each for each in events if each.get("type") == "progress_seen" and each.get("first")]
    assert len(began) == 2  # at its start, and once when it goes on


@pytest.mark.full
@pytest.mark.parametrize("drained", [False, True])
def test_a_node_that_a_hang_has_cleared_is_taken_back_unless_it_is_out_of_service(site, server, drained):
    flags = "--hosts r001-n[01-04] --slice 2 --standby 2 --hang-after 5s --restart-all"
    launcher = site.launch(flags, (sys.executable, "-c", STICKING, "2"))
    launcher.wait_for_output("rank 1 moves from r001-n02")
    if drained:
        site.cli.run("node", "drain", "r001-n02")
    assert status_of(launcher) == 0 and "has followed rank 1" in launcher.stderr
    events = map(json.loads, site.cli.run("export", "-").stdout.splitlines())
    standbys = [each["terms"].get("standbys", ()) for each in events if each.get("type") == "job_changed"]
    assert ("r001-n02" in standbys[-1]) != drained


def test_in_a_paused_pool_a_hang_is_only_reported_until_it_resumes(site, server):
    launcher, before = training(site, "--hang-after 3s")
    site.cli.run("pause")

    os.kill(before[1].pid, signal.SIGSTOP)

    launcher.wait_for_output("left as it is: Rackward does not act in its pool")
    wait_for(lambda: status(site)["jobs"]["train"]["state"] == "stalled", "the stall to show")
    assert alive(before[1].pid) and not logged(site, "job_hung")
    site.cli.run("resume")
    wait_for_job(site, 1, 4, 3)


@pytest.mark.full
@pytest.mark.parametrize("death", ["crash", "freeze"])
def test_a_dead_node_gets_a_verdict(site, server, death):
    training(site, "--hang-after 3s --lease 10")

    site.crash("r001-n02") if death == "crash" else send(site.on("r001-n02"), signal.SIGSTOP)

    wait_for(lambda: status(site)["nodes"]["r001-n02"]["health"] == "failed", "the verdict")
    wait_for_job(site, 1, 4, 3)


def test_the_beat_makes_under_100_commits_an_hour_and_one_may_be_missed():
    assert 3600 / 100 < BEAT < LAUNCHER_SILENCE / 2


@pytest.mark.full
def test_a_healthy_job_that_saves_often_makes_a_commit_only_for_each_beat(site, server):
    def commits():
        lines = site.cli.run("export", "-").stdout.splitlines()
        return {
            json.loads(line)["seq"] for line in lines if "ranks_launched" in line or "progress_seen" in line
        }

    training(site, "--lease 30")  # the default: with a shorter one, a named job beats more often
    wait_for(lambda: logged(site, "progress_seen"), "the first step")
    before, began = len(commits()), time.monotonic()
    while len(logged(site, "progress_seen")) < 2:
        site.lines("steps", len(site.lines("steps")) + 200)
    assert len(commits()) - before <= 1 + (time.monotonic() - began) / 3600 * 100


@pytest.mark.full
def test_inside_slurm_it_reports_on_the_job_that_the_server_has_under_slurms_id(site, server):
    """The lab's jobs cannot reach NATS, so here Slurm's commands are stand-ins that know of nothing."""
    for name in ("squeue", "sinfo", "scontrol"):
        site.cli.write(name, "#!/bin/sh\n")
        (site.home / name).chmod(0o755)
    site.cli.run("submit", "77", "--nodes", 1)
    site.cli.env |= {"SLURM_JOB_ID": "77", "SLURM_JOB_NODELIST": "r002-n[01-03]"}
    site.cli.env["PATH"] = f"{site.home}:{site.cli.env['PATH']}"
    site.launch("--slice 2 --standby 1 --lease 10 --hang-after 3s", in_step())
    site.lines("steps", 20)

    send(site.on("r002-n02"), signal.SIGSTOP)

    wait_for(lambda: status(site)["nodes"]["r002-n02"]["health"] == "failed", "the verdict")
    assert [rank.node for rank in site.ranks(3)] == ["r002-n01", "r002-n03"]
    assert "77" in logged(site, "job_stalled")[0]
