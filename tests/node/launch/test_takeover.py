"""A second `launch` that takes over from the first, beside a real `up`."""

import itertools
import json
import os
import signal

import pytest

from rackward.runtime.embedded.server_binary import VARIABLE
from support.cli import wait_for
from support.launching import IDLE, alive, send, shell, status_of
from support.sshd import running_sshd

JOB = "--hosts r001-n[01-05] --slice 3 --standby 2 --name train --lease 12 --fault-window 0"
# It counts aloud, and ends with the status that it finds in its file.
COUNTING = shell(
    'n=0; until [ -s "end$NODE_RANK" ]; do echo "$NODE_RANK says $((n += 1))"; sleep 0.05; done\n'
    'exit $(cat "end$NODE_RANK")'
)


@pytest.fixture
def server(site, nats_binary):
    """Its processes."""
    site.cli.env[VARIABLE] = str(nats_binary)
    site.cleanup.enter_context(site.cli.up("--racks", 2, "--set", "protect_from=2"))
    return site.processes()


def job(site):
    return json.loads(site.cli.run("status", "--json").stdout)["jobs"].get("train", {})


def wait_for_job(site, *numbers):
    nodes = [f"r001-n{n:02}" for n in numbers]
    wait_for(lambda: ((seen := job(site)).get("state"), seen.get("nodes")) == ("running", nodes), "the job")


def start_two(site, command=COUNTING, flags=JOB):
    first = site.launch(flags, command)
    ranks = site.ranks(3)
    wait_for_job(site, 1, 2, 3)
    second = site.launch(flags, command)
    second.wait_for_output("waiting as its backup")
    return first, second, ranks


def wait_for_ranks_output(launcher, ranks=(0, 1, 2)):
    wait_for(lambda: all(f"{rank} says" in launcher.stdout for rank in ranks), "every rank's output")


def end(site, *statuses):
    for rank, status in enumerate(statuses):
        (site.home / f"end{rank}").write_text(str(status))


@pytest.mark.parametrize("ssh", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_ranks_outlive_a_killed_launcher_and_its_backup_has_their_output_and_swaps(site, server, ssh):
    if ssh:
        sshd = running_sshd(site.home / "sshd", {"TEST_SITE": site.home}, "MaxStartups 100")
        site.via = site.cleanup.enter_context(sshd).via
    first, second, before = start_two(site)
    second.process.send_signal(signal.SIGUSR1)  # meant for the ranks, so a backup lives through it

    first.process.kill()

    wait_for_ranks_output(second)
    assert site.ranks(3) == before and all(alive(rank.pid) for rank in before)
    site.cli.run("node", "fail", "r001-n02")
    after = site.ranks(4)
    assert (after[1].node, after[1].generation) == ("r001-n04", 1) and not alive(before[1].pid)
    wait_for_job(site, 1, 4, 3)
    end(site, 0, 0, 0)
    assert status_of(second) == 0
    wait_for(lambda: {*site.processes()} <= {*server} or ssh, "every process of the job to end")
    site.cli.run("replay", "--verify")


@pytest.mark.full
def test_a_frozen_launcher_is_taken_over_and_wakes_as_the_backup_without_having_acted(site, server):
    first, second, before = start_two(site)
    first.process.send_signal(signal.SIGSTOP)
    wait_for_ranks_output(second)
    site.cli.run("node", "fail", "r001-n02")
    after = site.ranks(4)

    first.process.send_signal(signal.SIGUSR1)  # which would end every rank that it reached
    first.process.send_signal(signal.SIGCONT)

    first.wait_for_output("waiting as its backup")
    assert "another launcher has taken the job over" in first.stderr
    assert site.ranks(4) == after and after[::2] == before[::2] and all(alive(rank.pid) for rank in after)
    wait_for_job(site, 1, 4, 3)
    end(site, 0, 7)
    assert (status_of(second), status_of(first)) == (7, 7)


@pytest.mark.full
def test_a_launcher_that_dies_with_a_ranks_node_costs_only_that_rank(site, server):
    first, _, before = start_two(site)
    first.process.send_signal(signal.SIGSTOP)
    site.crash("r001-n01")
    first.process.kill()

    after = site.ranks(4)
    assert after[0].node == "r001-n04" and after[1:] == before[1:] and all(alive(rank.pid) for rank in after)


@pytest.mark.full
def test_a_swap_that_the_launcher_died_in_is_made_by_the_next(site, server):
    first, _, before = start_two(site)
    site.cut_off("r001-n02")
    site.cli.run("node", "fail", "r001-n02")
    wait_for(lambda: site.on("r001-n04"), "the standby to be dialled, while the old rank may still run")
    first.process.kill()

    after = site.ranks(4)
    assert not alive(before[1].pid) and (after[1].node, after[1].generation) == ("r001-n04", 1)
    assert after[::2] == before[::2] and all(alive(rank.pid) for rank in after)


@pytest.mark.full
@pytest.mark.parametrize("status", [0, 3])
def test_a_launcher_that_starts_after_the_death_has_the_statuses_and_output_of_meanwhile(
    site, server, status
):
    command = shell('until [ -s "end$NODE_RANK" ]; do sleep 0.05; done; echo last; exit $(cat end$NODE_RANK)')
    first = site.launch(JOB, command)
    ranks = site.ranks(3)
    wait_for_job(site, 1, 2, 3)
    first.process.kill()
    wait_for(lambda: not any(site.clients(rank.node) for rank in ranks), "the connections to end")
    end(site, 0, 0, status)
    wait_for(lambda: not any(alive(rank.pid) for rank in ranks), "the ranks to end")

    second = site.launch(JOB, command)
    assert status_of(second) == status
    assert second.stdout == "last\n" * 3 and len(site.starts()) == 3


@pytest.mark.full
def test_a_rank_that_finished_long_before_the_takeover_does_not_run_again(site, server):
    site.cli.env["TMPDIR"] = str(site.home)
    first, second, before = start_two(site, flags=f"{JOB} --lease 8")
    end(site, 0)
    wait_for(lambda: not alive(before[0].pid), "rank 0 to finish")
    notes = lambda: "".join(path.read_text() for path in site.home.rglob("rackward-*/note"))  # noqa: E731
    wait_for(lambda: '"r001-n01":[0,false]' in notes(), "the nodes to know of it")
    send(site.on("r001-n01"), signal.SIGKILL)  # as in a reboot
    first.process.kill()
    wait_for_ranks_output(second, (1, 2))
    end(site, 0, 0, 0)
    assert status_of(second) == 0 and len(site.starts()) == 3


@pytest.mark.full
def test_with_no_successor_the_ranks_end_at_the_lease_even_if_their_output_is_stuck(site, server):
    first = site.launch(f"{JOB} --lease 4", shell("until [ -e loud ]; do sleep 0.05; done; exec yes >&2"))
    site.ranks(3)
    first.process.kill()
    (site.home / "loud").touch()
    wait_for(lambda: {*site.processes()} <= {*server}, "every process of the job to end")


@pytest.mark.full
def test_without_the_server_a_backup_that_reaches_every_node_still_takes_over(site, server):
    first, second, before = start_two(site)
    send(server, signal.SIGKILL)
    first.process.kill()
    wait_for_ranks_output(second)
    os.kill(site.clients("r001-n02")[0], signal.SIGKILL)
    after = site.ranks(4)
    assert after[::2] == before[::2] and all(alive(rank.pid) for rank in after)


@pytest.mark.full
def test_a_backup_that_reaches_too_few_nodes_leaves_the_job_alone(site, server):
    first, second, _ = start_two(site)
    for node in ("r001-n03", "r001-n04", "r001-n05"):
        site.refuse(node)
    first.process.kill()
    second.wait_for_output("2 of 5 nodes answer")
    assert "taking the job over" not in second.stderr


@pytest.mark.full
def test_of_three_launchers_that_start_together_one_runs_the_job_and_one_takes_over(site, server):
    launchers = [site.launch(JOB, COUNTING) for _ in range(3)]
    before = site.ranks(3)
    wait_for(lambda: sum("waiting as its backup" in each.stderr for each in launchers) == 2, "two backups")
    [first] = [each for each in launchers if "backup" not in each.stderr]
    others = [each for each in launchers if each is not first]

    first.process.kill()

    wait_for(lambda: any("2 says" in each.stdout for each in others), "a takeover")
    assert site.ranks(3) == before
    end(site, 0, 0, 0)
    assert [status_of(each) for each in others] == [0, 0] and len(site.starts()) == 3


@pytest.mark.full
@pytest.mark.parametrize("other", ["command", "user"])
def test_another_command_or_user_cannot_take_the_job(site, server, other):
    site.launch(JOB)
    before = site.ranks(3)
    wait_for_job(site, 1, 2, 3)
    if other == "user":
        site.cli.env["LOGNAME"] = "somebody"
    said = site.cli.run(*site.arguments(JOB, IDLE if other == "user" else COUNTING), status=1).stderr
    assert f"with another {other}. " in said and site.ranks(3) == before


@pytest.mark.full
def test_the_same_command_runs_afresh_once_the_job_has_ended(site, server):
    end(site, 0, 0, 0)
    for runs in (1, 2):
        assert status_of(site.launch(JOB, COUNTING)) == 0 and len(site.starts()) == 3 * runs


@pytest.mark.full
@pytest.mark.parametrize("statuses", [(7, 7, 7), (0, 7, 7)])
def test_a_launcher_that_waits_for_the_fault_behind_a_crash_keeps_its_job(site, server, statuses):
    first, second, _ = start_two(site, flags=f"{JOB} --lease 6 --fault-window 13")
    end(site, *statuses)
    assert (status_of(first), status_of(second)) == (7, 7)
    assert "taking the job over" not in second.stderr and len(site.starts()) == 3


@pytest.mark.full
def test_a_clean_takeover_is_told_and_costs_nothing(site, server):
    first, second, _ = start_two(site, flags=f"{JOB} --progress '0 says (?P<step>[0-9]+)'")
    wait_for(lambda: job(site).get("step"), "a step in the log")
    first.process.kill()
    wait_for_ranks_output(second)
    end(site, 0, 0, 0)
    assert status_of(second) == 0
    story = site.cli.run("explain", "train").stdout
    assert story.count("takes train over, in epoch 2") == 1 and "is starting" not in story
    goodput = " ".join(site.cli.run("goodput", "train").stdout.split())
    assert "0 faults" in goodput and "restarting 0 s" in goodput, goodput
    events = map(
        json.loads, site.cli.run("tail", "--json", "--from-start", "--no-follow").stdout.splitlines()
    )
    later = list(itertools.dropwhile(lambda event: not event.get("takes_over"), events))
    steps = [event for event in later if event["type"] == "progress_seen"]
    assert steps and not any(event.get("first") for event in steps)
    assert "takes train over" in site.cli.run("tail", "--from-start", "--no-follow").stdout


@pytest.mark.full
def test_a_mistyped_name_starts_no_second_copy_and_a_dead_launchers_name_is_free_with_its_ranks(site, server):
    first = site.launch(flags := f"{JOB} --lease 6")
    ranks = site.ranks(3)
    wait_for_job(site, 1, 2, 3)
    said = site.cli.run(*site.arguments(f"{flags} --name trian", IDLE), status=1).stderr
    assert "'train' has ranks on r001-n[01-03]" in said and site.ranks(3) == ranks

    first.process.kill()
    wait_for(lambda: not any(alive(rank.pid) for rank in ranks), "the lease to end the ranks")
    site.launch(flags, COUNTING)
    site.ranks(6)
    wait_for_job(site, 1, 2, 3)
    end(site, 0, 0, 0)
    assert status_of(site.launcher) == 0


@pytest.mark.full
def test_a_job_with_no_name_on_the_same_nodes_is_warned_of(site, server):
    site.launch("--hosts r001-n[01-02]")
    wait_for(lambda: "running" in site.cli.run("status").stdout, "the job")
    site.launch("--hosts r001-n[02-03]").wait_for_output("has ranks on r001-n02")
    site.starts(4)


@pytest.mark.full
def test_a_small_jobs_standbys_are_drawn_and_offered_only_for_their_own_rack(site, nats_binary):
    site.cli.env[VARIABLE] = str(nats_binary)
    site.cleanup.enter_context(site.cli.up("--racks", 2))
    for number in range(3, 19):  # or it would take one of them as a standby
        site.refuse(f"r002-n{number:02}")
    site.launch("--hosts r001-n[01-03],r002-n[01-02] --slice 2 --standby 1 --name train")
    wait_for(lambda: job(site).get("state") == "running", "the job")
    assert "r001  AA=." in site.cli.run("status").stdout
    story = site.cli.run("explain", "train").stdout
    assert "in r001, which its launcher would repair with a standby (r001-n03)" in story
    assert "in r002, where its launcher has no standby" in story
