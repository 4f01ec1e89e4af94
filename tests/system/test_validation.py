"""Nodes are proved by real processes, under a real `rackward` on a real nats-server."""

import json
import os
import signal

import pytest

from support.aws import aws_cloud
from support.cli import wait_for
from support.cloud_config import cloud_table
from support.launching import alive
from support.sshd import running_sshd

NODE = "r001-n03"
# It notes each run, lasts for as long as the file `hold` does, and exits with what `status` has.
SCRIPT = """#!/bin/sh
cd "${0%/*}"
echo secret-output
echo "$$ $1 $RACKWARD_NODE ${SSH_CONNECTION:+ssh}" >>runs
while [ -e hold ]; do sleep 0.05; done
exit "$(cat status)"
"""


class Site:
    def __init__(self, cli):
        self.cli, self.flags = cli, ()
        self.hold, self.script = cli.write("hold", ""), cli.write("diag", SCRIPT)
        self.script.chmod(0o755)
        cli.write("status", "0")

    def config(self, top="[backend]\nracks = 1\n", keys=""):
        table = f'[validation]\ncommand = ["{self.script}", "{{node}}", "secret-word"]\n{keys}'
        return self.cli.write("rackward.toml", top + table)

    def run(self, *arguments, **options):
        return self.cli.run(*arguments, *self.flags, **options).stdout

    def give_back(self, node=NODE):
        self.run("node", "fail", node)
        self.run("node", "return", node)

    def runs(self, count=0):
        path = self.cli.home / "runs"
        wait_for(lambda: path.exists() and path.read_text().count("\n") >= count, f"run {count} of the test")
        return [line.split() for line in path.read_text().splitlines()]

    def health(self, node=NODE):
        return json.loads(self.run("status", "--json"))["nodes"][node]["health"]

    def becomes(self, health, node=NODE):
        wait_for(lambda: self.health(node) == health, f"{node} to be {health}")

    def events(self, kind):
        lines = self.run("tail", "--from-start", "--no-follow", "--json", "--type", kind).splitlines()
        return [json.loads(line) for line in lines]

    def has_ended(self, run):
        wait_for(lambda: not alive(int(self.runs()[run][0])), "the test's process to end")


@pytest.fixture
def site(cli):
    yield (site := Site(cli))
    site.hold.unlink(missing_ok=True)


def test_a_failing_test_keeps_a_node_out_and_a_passing_one_proves_it(site, cli):
    with cli.up("--config", site.config()) as up:
        cli.write("status", "3")
        site.give_back()
        assert site.runs(1)[0][1:] == [NODE, NODE] and site.health() == "proving"
        site.hold.unlink()
        site.becomes("failed")
        cli.write("status", "0")
        site.run("node", "return", NODE)
        site.becomes("healthy")
        assert len(site.runs()) == 2 and len(site.events("node_proved")) == 1
        everything = site.run("tail", "--from-start", "--no-follow", "--json")
    assert "exited with status 3" in everything and "secret" not in everything + up.stdout + up.stderr


def test_a_test_that_outlasts_its_timeout_fails_whatever_the_speed(site, cli):
    with cli.up("--config", site.config(keys="timeout = 2"), "--speed", 1000):
        site.give_back()
        site.has_ended(0)
        site.becomes("failed")
        assert "did not end within its timeout" in str(site.events("validation_finished"))


def test_a_release_ends_the_test_and_returns_the_node(site, cli):
    with cli.up("--config", site.config()):
        site.give_back()
        site.runs(1)
        site.run("release")
        site.has_ended(0)
        site.becomes("healthy")


def test_up_is_killed_while_the_test_runs_and_again_before_it_has_heard_of_its_end(site, cli):
    config = site.config()
    with cli.up("--config", config) as up:
        site.give_back()
        site.runs(1)
        up.process.kill()
        site.has_ended(0)
    with cli.up("--config", config) as up:
        site.runs(2)
        os.kill(up.process.pid, signal.SIGSTOP)
        site.hold.unlink()
        site.has_ended(1)
        up.process.kill()
    with cli.up("--config", config):
        site.becomes("healthy")
        assert len(site.runs()) == 3
        assert len(site.events("validation_ordered")) == len(site.events("node_proved")) == 1


def test_each_part_is_killed_between_any_two_steps_of_a_proof(site, cli, nats_url, cluster_name):
    """Only the part that takes the next step runs, so each kill falls exactly after that step."""
    config = site.config(f'cluster = "{cluster_name}"\n[nats]\nurl = "{nats_url}"\n[backend]\nracks = 1\n')
    site.flags = ("--config", config)
    site.hold.unlink()

    def step(parts, action):
        with cli.started("run", "--config", config, *parts) as running:
            running.wait_for_output("Running ")
            action()
            running.process.kill()

    def logged(kind):
        return lambda: wait_for(lambda: site.events(kind), kind)

    with cli.started("run", "--config", config) as first:
        first.wait_for_output("Running ")
        logged("source_synced")()
        site.run("node", "fail", NODE)
    step(["--only", "health"], lambda: (site.run("node", "return", NODE), logged("validation_ordered")()))
    assert site.health() == "proving" and not (cli.home / "runs").exists()
    step(["--only", "backend"], logged("validation_finished"))
    assert site.health() == "proving"
    step(["--only", "health"], lambda: site.becomes("healthy"))
    assert len(site.runs()) == len(site.events("node_proved")) == 1


def test_a_config_that_gains_the_table_is_told_how_to_put_it_in_force(site, cli):
    with cli.up("--racks", 1):
        pass
    config = site.config()
    with cli.up("--config", config) as up:
        assert f"no node is tested. To start testing, run `rackward policy apply {config}`" in up.stderr
        assert "has no [validation], so no node is tested" in site.run("doctor", "--config", config)
        assert "restart it with them in its config" in site.run("policy", "apply", config)
        assert "the test can be run" in site.run("doctor", "--config", config)
        shown = cli.write("shown.toml", site.run("policy", "show"))
        assert "in force already" in site.run("policy", "apply", shown)
        assert "has no [validation] command" in site.run("doctor", "--config", shown, status=1)
        bare = cli.write("bare.toml", "[policy]")
        assert "This ends the testing of nodes" in site.run("policy", "apply", bare, "--dry-run")
        site.script.chmod(0o644)
        assert "is no program that can be run" in site.run("doctor", "--config", config, status=1)
    with cli.up("--set", "spares=1") as up:
        assert "this process has no [validation] command" in up.stderr
        assert "[validation]" in site.run("policy", "show")


def test_a_cloud_node_is_proved_over_ssh_and_one_out_of_reach_is_not_blamed(site, cli):
    with aws_cloud(racks=1) as cloud, running_sshd(cli.home / "sshd", {}) as sshd:
        cli.env |= cloud.env
        [[off, node, *_]] = map(sorted, cloud.racks.values())
        backend = cloud_table("[backend]", "aws", cloud)
        config = site.config(f'mode = "enforce"\n{backend}via = "{sshd.via}"\n')
        with cli.up("--config", config) as up:
            site.give_back(node)
            assert site.runs(1)[0][1:] == [node, node, "ssh"]
            up.process.kill()
            site.has_ended(0)
        site.hold.unlink()
        with cli.up("--config", config):
            site.becomes("healthy", node)
            sshd.refuse(off)
            assert f"no test can run on {off}" in site.run("doctor", "--config", config, status=1)
            site.give_back(off)
            wait_for(lambda: "inconclusive" in str(site.events("validation_ended")), "the test to end")
            assert site.health(off) == "proving"
