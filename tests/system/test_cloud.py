"""A real `up` and real processes under `launch --job`, with each provider's SDK against its stand-in."""

import json
import os
import secrets
import shlex
import signal
import sys
import time
from contextlib import ExitStack
from itertools import cycle

import pytest

from rackward.runtime.embedded.server_binary import VARIABLE
from support.aws import aws_cloud
from support.cli import wait_for
from support.gcp import gcp_cloud
from support.launching import IDLE, Site, alive, in_step, send, shell, status_of

STAND_INS = {"aws": aws_cloud, "gcp": gcp_cloud}
LISTING = {"aws": "DescribeInstances", "gcp": "compute.instances.list"}
POLICY = {"protect_from": 3, "checkpoint_time": 1, "restart_time": 0, "debounce": 0, "fault_window": 1}
# The lock is free only once its holder has died.
ALONE_ON_ITS_NODE = 'exec 9>"lock-$RACKWARD_NODE"; flock -n 9 && echo alone >>locks || echo shared >>locks'


def table(heading, keys):
    lines = (f"{key} = {json.dumps(value, separators=(', ', ' = '))}\n" for key, value in keys.items())
    return "".join([f"{heading}\n", *lines])


class Fleet(Site):
    def __init__(self, home, cleanup, kind, nats_binary):
        super().__init__(home, cleanup)
        self.kind, self.cloud = kind, cleanup.enter_context(STAND_INS[kind](racks=2))
        self.cli.env |= {**self.cloud.env, VARIABLE: str(nats_binary)}
        self.adapter = {"kind": kind, **self.cloud.options, "poll": 0.3}
        # A rank ends whatever its cluster has on a node of the same name, and here all nodes are one machine.
        self.cluster = f"test-{secrets.token_hex(6)}"
        self.rack_of = {node: rack for rack, nodes in self.cloud.racks.items() for node in nodes}

    def up(self, mode="enforce", tables="", launcher_timeout=90, **policy):
        tables = tables or table("[backend]", self.adapter | {"launcher_timeout": launcher_timeout})
        top = table("", {"cluster": self.cluster, "mode": mode})
        config = self.cli.write("up.toml", top + tables + table("[policy]", POLICY | policy))
        self.server = self.cleanup.enter_context(self.cli.up("--config", config))
        wait_for(lambda: self.racks() == self.rack_of, "every instance to be in its rack")

    def status(self):
        return json.loads(self.cli.run("status", "--json").stdout)

    def racks(self):
        return {name: node["rack"] for name, node in self.status()["nodes"].items()}

    def events(self, kind):
        done = self.cli.run("tail", "--from-start", "--no-follow", "--json", "--type", kind)
        return [json.loads(line) for line in done.stdout.splitlines()]

    def start(self, name, size, *flags, command=IDLE, launch="--fault-window 1"):
        """Submits a job and launches it. Returns its ranks."""
        before = len(self.starts())
        self.cli.run("submit", name, "--nodes", size, "--restart-safe", *flags)
        self.launch(f"--job {name} {launch}", command)
        ranks = sorted(self.starts(before + size)[before:])
        self.wait_for_job(name, ranks)
        return ranks

    def tagged(self, name):
        """The instances that are tagged as the job's, by rank."""
        tags = {node: self.cloud.tags(node) for node in self.rack_of}
        ours = [node for node in tags if tags[node].get("rackward-job", "").startswith(name)]
        return sorted((int(tags[node]["rackward-rank"]), node) for node in ours)

    def tag_names(self):
        return {key for node in self.rack_of for key in self.cloud.tags(node) if key.startswith("rackward-")}

    def wait_for_job(self, name, ranks):
        nodes = [rank.node for rank in ranks]
        wait_for(lambda: self.tagged(name) == list(enumerate(nodes)), f"the tags of {name} on {nodes}")
        self.wait_for_state(name, "running")
        assert self.status()["jobs"][name]["nodes"] == nodes

    def wait_for_state(self, name, state):
        wait_for(lambda: self.status()["jobs"][name]["state"] == state, f"{name} to be {state}")

    def wait_for_health(self, node, health):
        wait_for(lambda: self.status()["nodes"][node]["health"] == health, f"{node} to be {health}")

    def wait_for_free(self, count):
        wait_for(lambda: sum(rack["free"] for rack in self.status()["racks"].values()) == count, "free nodes")

    def idle_beside(self, ranks):
        used = {rank.node for rank in ranks}
        return [node for node in self.cloud.racks[self.rack_of[ranks[0].node]] if node not in used]

    def leave_idle(self, count, ranks):
        """Takes all but `count` idle nodes of the job's rack out of service. Returns those that are left."""
        idle = self.idle_beside(ranks)
        self.cli.run("node", "drain", ",".join(idle[count:]))
        return idle[:count]

    def wait_for_a_listing(self, node):
        """Shows that the provider has been read since now, by a fault on this idle node."""
        self.cloud.impair(node)
        self.wait_for_health(node, "failed")


@pytest.fixture(params=STAND_INS)
def fleet(request, tmp_path, nats_binary):
    with ExitStack() as cleanup:
        made = Fleet(tmp_path, cleanup, request.param, nats_binary)
        try:
            yield made
            made.cli.run("replay", "--verify")
            assert made.server.process.poll() is None and "Traceback" not in made.server.stderr
        finally:
            for output in sorted(tmp_path.glob("*/stderr")):
                print(output.read_text())  # pytest shows it after a failure
            send(made.processes(), signal.SIGKILL)


def assert_only_one_moved(fleet, before, rank):
    after = fleet.ranks(len(before) + 1)
    old, new = before[rank], after[rank]
    assert new.node in fleet.idle_beside(before)
    assert not alive(old.pid) and all(alive(each.pid) for each in after)
    assert [each for each in after if each != new] == [each for each in before if each != old]
    return after


@pytest.mark.parametrize("fleet", ["aws", pytest.param("gcp", marks=pytest.mark.full)], indirect=True)
def test_an_impaired_instance_is_swapped_in_its_rack_and_its_process_and_tags_move(fleet):
    fleet.up()
    before = fleet.start("train", 3)

    fleet.cloud.impair(before[1].node)

    after = assert_only_one_moved(fleet, before, 1)
    fleet.wait_for_job("train", after)
    assert not any(key.startswith("rackward-") for key in fleet.cloud.tags(before[1].node))
    assert not fleet.cloud.mends


@pytest.mark.full
def test_with_no_spare_the_slice_moves_to_the_other_rack(fleet):
    fleet.up()
    before = fleet.start("train", 3)
    fleet.leave_idle(0, before)

    fleet.cloud.impair(before[1].node)

    after = fleet.ranks(6)
    assert {fleet.rack_of[rank.node] for rank in after} == {*fleet.cloud.racks} - {
        fleet.rack_of[before[0].node]
    }
    assert not any(alive(rank.pid) for rank in before) and all(alive(rank.pid) for rank in after)
    fleet.wait_for_job("train", after)
    assert fleet.status()["totals"]["slice_moves"] == 1


@pytest.mark.full
def test_announced_maintenance_moves_the_rank_before_it_starts(fleet):
    fleet.up(evacuate_before="1h")
    before = fleet.start("train", 3)

    fleet.cloud.announce(before[0].node, time.time() + 2 * 3600)  # too far off to stop anybody yet
    fleet.cloud.announce(before[2].node, time.time() + 1800)

    after = fleet.ranks(6)  # a planned move stops the whole job, after time to checkpoint
    assert [rank.node for rank in after[:2]] == [rank.node for rank in before[:2]]
    assert after[2].node in fleet.idle_beside(before)
    assert not any(alive(rank.pid) for rank in before) and all(alive(rank.pid) for rank in after)
    fleet.wait_for_job("train", after)
    assert fleet.status()["totals"]["swaps"] == 1


@pytest.mark.full
def test_maintenance_that_is_completed_or_cancelled_does_nothing(fleet):
    for node, how in zip(fleet.rack_of, cycle(["completed", "cancelled"])):
        fleet.cloud.announce(node, time.time() + 60)
        fleet.cloud.call_off(node, how)
    fleet.up(evacuate_before="1h")
    ranks = fleet.start("train", 3)
    assert not fleet.events("signal_raised")

    fleet.cloud.announce(ranks[0].node, time.time() + 2 * 3600)
    fleet.wait_for_health(ranks[0].node, "draining")
    fleet.cloud.call_off(ranks[0].node, "cancelled")

    fleet.wait_for_health(ranks[0].node, "healthy")
    assert fleet.ranks(3) == ranks and all(alive(rank.pid) for rank in ranks)


@pytest.mark.full
def test_a_borrower_is_dead_before_the_repaired_rank_starts_on_its_node_and_runs_again_later(fleet):
    fleet.up()
    ranks = fleet.start("train", 3, command=shell(f"{ALONE_ON_ITS_NODE}\nexec sleep 600"))
    [spare] = fleet.leave_idle(1, ranks)
    elsewhere = [node for node, rack in fleet.rack_of.items() if rack != fleet.rack_of[spare]]
    fleet.cli.run("node", "drain", ",".join(elsewhere))
    stubborn = shell(f"trap '' TERM; {ALONE_ON_ITS_NODE}\nexec sleep 600")
    [borrower] = fleet.start("eval", 1, command=stubborn)
    assert borrower.node == spare
    fleet.lines("locks", 4)

    fleet.cloud.impair(ranks[1].node)

    assert fleet.lines("locks", 5) == ["alone"] * 5
    repaired = fleet.starts(5)[4]
    assert (repaired.rank, repaired.node) == (1, spare) and not alive(borrower.pid)
    fleet.wait_for_job("train", [ranks[0], repaired, ranks[2]])
    assert not fleet.tagged("eval") and fleet.status()["totals"]["reclaims"] == 1

    fleet.cli.run("node", "return", elsewhere[0])

    again = fleet.starts(6)[5]
    assert (again.size, again.node) == (1, elsewhere[0])
    fleet.wait_for_job("eval", [again])
    assert all(alive(rank.pid) for rank in (ranks[0], repaired, ranks[2], again))


@pytest.mark.full
def test_cancel_ends_the_processes_and_removes_the_tags(fleet):
    fleet.up()
    ranks = fleet.start("train", 3)

    fleet.cli.run("cancel", "train")

    assert status_of(fleet.launcher) == 143
    assert not any(alive(rank.pid) for rank in ranks)
    wait_for(lambda: not fleet.tag_names(), "the tags to go")
    fleet.wait_for_free(36)


@pytest.mark.full
@pytest.mark.parametrize(("status", "outcome"), [(0, "finished"), (3, "failed")])
def test_the_programs_exit_ends_the_job_and_removes_its_tags(fleet, status, outcome):
    fleet.up()
    fleet.start("train", 3, command=shell(f"until [ -e over ]; do sleep 0.1; done; exit {status}"))

    fleet.cli.write("over", "")

    assert status_of(fleet.launcher) == status
    wait_for(lambda: fleet.status()["jobs"]["train"]["outcome"] == outcome, "the job to end")
    wait_for(lambda: not fleet.tag_names(), "the tags to go")
    assert len(fleet.starts()) == 3


ON_AWS = pytest.mark.parametrize("fleet", ["aws"], indirect=True)  # no provider has a part in it


@pytest.mark.full
@ON_AWS
def test_a_backup_keeps_a_killed_launchers_ranks_and_makes_the_next_swap(fleet):
    fleet.up()
    before, first = fleet.start("train", 3, launch="--lease 12"), fleet.launcher
    backup = fleet.launch("--job train --lease 12")
    backup.wait_for_output("waiting as its backup")

    first.process.kill()
    backup.wait_for_output("taking the job over")
    fleet.cloud.impair(before[1].node)

    after = fleet.ranks(4)
    assert after[::2] == before[::2] and all(alive(rank.pid) for rank in after) and not alive(before[1].pid)
    fleet.wait_for_job("train", after)
    fleet.cli.run("cancel", "train")
    assert status_of(backup) == 143


def kill_launcher(fleet):
    fleet.up(launcher_timeout=12)
    ranks = fleet.start("train", 3, launch="--lease 4")
    fleet.launcher.process.kill()
    fleet.launcher = None
    wait_for(lambda: not any(alive(rank.pid) for rank in ranks), "the ranks to end")
    return ranks


@pytest.mark.full
@ON_AWS
def test_cancel_frees_a_killed_launchers_nodes(fleet):
    kill_launcher(fleet)

    fleet.cli.run("cancel", "train")

    fleet.wait_for_state("train", "cancelled")
    fleet.wait_for_free(36)
    wait_for(lambda: not fleet.tag_names(), "the tags to go")


@pytest.mark.full
@ON_AWS
@pytest.mark.parametrize("then", ["fault", "rival"])
def test_a_killed_launchers_job_gives_up_its_nodes_and_waits_for_the_next_launcher(fleet, then):
    ranks = kill_launcher(fleet)

    if then == "fault":
        fleet.cloud.impair(ranks[0].node)
    else:
        fleet.wait_for_state("train", "suspended")
        fleet.cli.run("submit", "rival", "--nodes", 32)
        fleet.wait_for_state("rival", "starting")
        fleet.cli.run("cancel", "rival")

    fleet.wait_for_state("train", "queued")
    fleet.wait_for_free(35 if then == "fault" else 36)
    assert "rackward launch --job" in fleet.cli.run("explain", "train").stdout
    fleet.launch("--job train --lease 4")
    fleet.wait_for_job("train", fleet.ranks(6))


@pytest.mark.full
@ON_AWS
def test_a_job_with_no_launcher_is_not_running_and_is_not_stopped_for_a_drain(fleet):
    fleet.up()
    fleet.cli.run("submit", "train", "--nodes", 3, "--restart-safe")
    wait_for(lambda: len(fleet.tagged("train")) == 3, "its nodes")
    fleet.wait_for_state("train", "starting")
    assert "no `rackward launch --job` runs it" in fleet.cli.run("explain", "train").stdout
    before = fleet.tagged("train")

    fleet.cli.run("node", "drain", before[0][1])
    fleet.wait_for_a_listing(list(fleet.rack_of)[-1])

    assert fleet.tagged("train") == before and not fleet.events("plan_started")


@pytest.mark.full
@pytest.mark.parametrize(("fleet", "faulty"), [("aws", 1), ("gcp", 2)], indirect=["fleet"])
def test_a_crash_is_a_swap_when_the_provider_later_finds_its_instance_or_a_peers_impaired(fleet, faulty):
    fleet.up(fault_window=60)
    before = fleet.start("train", 3, launch="")
    os.kill(before[1].pid, signal.SIGKILL)
    fleet.wait_for_state("train", "suspended")

    fleet.cloud.impair(before[faulty].node)

    after = fleet.ranks(4 if faulty == 1 else 5)
    assert [at for at in range(3) if after[at].node != before[at].node] == [faulty] and after[0] == before[0]
    fleet.wait_for_job("train", after)


REJOINING = """
import os
from rackward.node import rejoin

number = None
while True:
    now = rejoin.join(after=number)
    number = now.number
    with open("joined", "a") as file:
        file.write(f"{number} {now.rank} {os.getpid()} {len(now.hosts)} {now.slice}\\n")
"""


def lose_the_first_slice(fleet, command):
    """Of two, with no other node in service."""
    fleet.up(resize_time=1)
    flags = ("--slice", 2, "--min-nodes", 2)
    before = fleet.start("train", 4, *flags, command=command)
    fleet.cli.run("node", "drain", ",".join(fleet.rack_of.keys() - {rank.node for rank in before}))
    return before, lambda: fleet.cloud.impair(before[0].node)


@pytest.mark.full
@ON_AWS
def test_a_program_that_rejoins_lives_through_a_shrink_and_a_growth(fleet):
    before, lose = lose_the_first_slice(fleet, shell(f"exec {sys.executable} -c {shlex.quote(REJOINING)}"))
    fleet.lines("joined", 4)

    lose()

    assert sorted(fleet.lines("joined", 6)[4:]) == [f"1 {at} {before[2 + at].pid} 2 2" for at in (0, 1)]
    fleet.wait_for_job("train", before[2:])
    assert not alive(before[1].pid)

    spare = fleet.idle_beside(before)[0]
    fleet.cli.run("node", "return", spare)

    grown = sorted(fleet.lines("joined", 10)[6:])
    assert grown[:2] == [f"2 {at} {before[2 + at].pid} 4 2" for at in (0, 1)]
    newcomers = sorted(fleet.starts(6)[4:])
    assert {each.node for each in newcomers} == {before[1].node, spare}
    fleet.wait_for_job("train", [*before[2:], *newcomers])


@pytest.mark.full
@ON_AWS
def test_any_other_program_starts_again_at_each_size(fleet):
    before, lose = lose_the_first_slice(fleet, IDLE)

    lose()

    small = sorted(fleet.starts(6)[4:])
    assert [(each.rank, each.node, each.size) for each in small] == [
        (at, before[2 + at].node, 2) for at in (0, 1)
    ]
    assert not any(alive(rank.pid) for rank in before)
    fleet.wait_for_job("train", small)

    fleet.cli.run("node", "return", fleet.idle_beside(before)[0])

    grown = sorted(fleet.starts(10)[6:])
    assert [each.size for each in grown] == [4] * 4 and not any(alive(rank.pid) for rank in small)
    fleet.wait_for_job("train", grown)


@pytest.mark.full
@ON_AWS
def test_the_launcher_says_why_its_job_waits(fleet):
    fleet.up()
    fleet.cli.run("submit", "first", "--nodes", 32)
    fleet.cli.run("submit", "train", "--nodes", 16)

    fleet.launch("--job train").wait_for_output("the job is waiting: ")


@pytest.mark.full
def test_a_stop_and_start_of_the_instance_ends_an_xid(fleet):
    fleet.up()
    node = next(iter(fleet.rack_of))
    fleet.cloud.start(node, time.time() - 3600)
    fleet.cli.run("node", "report", node, "--xid", 79)
    fleet.wait_for_a_listing(list(fleet.rack_of)[-1])
    assert fleet.status()["nodes"][node]["health"] == "failed"

    fleet.cloud.start(node, time.time())

    fleet.wait_for_health(node, "healthy")


@pytest.mark.full
def test_the_ranks_outlive_the_server_and_the_next_repairs_a_fault_that_came_meanwhile(fleet):
    fleet.up()
    before = fleet.start("train", 3)
    fleet.server.process.terminate()
    assert status_of(fleet.server) == 0

    fleet.cloud.impair(before[2].node)
    fleet.up()

    fleet.wait_for_job("train", assert_only_one_moved(fleet, before, 2))


@pytest.mark.full
def test_a_failed_listing_removes_no_node_and_stops_nobody(fleet):
    fleet.up()
    ranks = fleet.start("train", 3)

    fleet.cloud.deny(LISTING[fleet.kind])

    wait_for(lambda: fleet.status()["backend"]["lost"], "the provider to count as lost")
    assert fleet.racks() == fleet.rack_of and not fleet.events("node_gone")
    assert fleet.ranks(3) == ranks and all(alive(rank.pid) for rank in ranks)


@pytest.mark.full
def test_an_instance_is_removed_only_when_listing_after_listing_lacks_it(fleet):
    fleet.up()
    ranks = fleet.start("train", 3)
    gone = fleet.idle_beside(ranks)[-1]

    fleet.cloud.miss_once(ranks[0].node)
    fleet.cloud.remove(gone)

    wait_for(lambda: gone not in fleet.racks(), "the node to go")
    assert [event["node"] for event in fleet.events("node_gone")] == [gone]
    assert fleet.ranks(3) == ranks and all(alive(rank.pid) for rank in ranks)


@pytest.mark.full
def test_observe_mode_makes_only_read_calls(fleet):
    fleet.up("observe")
    impaired, announced = list(fleet.rack_of)[:2]

    fleet.cloud.announce(announced, time.time() + 60)
    fleet.wait_for_a_listing(impaired)
    fleet.wait_for_health(announced, "draining")
    fleet.cli.run("submit", "train", "--nodes", 3, "--restart-safe")
    fleet.wait_for_a_listing(list(fleet.rack_of)[-1])

    assert not fleet.cloud.writes and not fleet.cloud.mends and not fleet.tag_names()


@pytest.mark.full
def test_a_release_removes_the_tags_and_stops_nobody_and_a_resume_brings_repair_back(fleet):
    fleet.up()
    before = fleet.start("train", 3)

    listed = fleet.cli.run("release", "--dry-run", "--config", "up.toml").stdout
    assert "the tags of job train on " in listed

    fleet.cli.run("release")

    assert fleet.tag_names() == {"rackward-released-default"}
    writes = fleet.cloud.writes
    fleet.wait_for_a_listing(before[1].node)
    assert fleet.cloud.writes == writes
    assert fleet.ranks(3) == before and all(alive(rank.pid) for rank in before)

    fleet.cli.run("resume")

    fleet.wait_for_job("train", assert_only_one_moved(fleet, before, 1))
    assert "rackward-released-default" not in fleet.tag_names()


@pytest.mark.full
def test_as_a_source_it_gives_another_backend_the_providers_faults_and_warnings(fleet):
    blocks = (f"BlockName={rack} Nodes={','.join(nodes)}\n" for rack, nodes in fleet.cloud.racks.items())
    fleet.cli.write("topology.conf", "".join(blocks))
    fleet.up(tables=table("[backend]", {"topology": "topology.conf"}) + table("[[sources]]", fleet.adapter))
    fleet.cli.run("submit", "train", "--nodes", 4, "--restart-safe")
    fleet.wait_for_state("train", "running")
    before = fleet.status()["jobs"]["train"]["nodes"]

    fleet.cloud.impair(before[0])
    fleet.cloud.announce(before[1], time.time() + 300)

    wait_for(lambda: fleet.status()["totals"]["swaps"] == 2, "two swaps")
    after = fleet.status()["jobs"]["train"]["nodes"]
    assert after[2:] == before[2:] and not {*after} & {*before[:2]}
    assert {fleet.rack_of[node] for node in after} == {fleet.rack_of[before[0]]}
    assert {event["node"]: event["rack"] for event in fleet.events("place_seen")} == fleet.rack_of
    assert not fleet.cloud.writes


@pytest.mark.full
def test_a_frozen_rank_starts_again_and_the_log_has_the_hang(fleet):
    fleet.up()
    before = fleet.start("train", 3, command=in_step(), launch="--hang-after 3s")
    fleet.lines("steps", 20)

    os.kill(before[1].pid, signal.SIGSTOP)

    after = fleet.ranks(4)
    assert after[::2] == before[::2] and not alive(before[1].pid)
    fleet.lines("steps", len(fleet.lines("steps")) + 20)
    fleet.wait_for_job("train", after)
    wait_for(lambda: len(fleet.events("job_hung")) == 1, "the hang in the log")
