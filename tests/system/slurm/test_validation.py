"""Nodes are proved by real jobs of a real Slurm, under a real `rackward`."""

import json
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.full

NODE = "r01n03"
# It notes each run, ignores SIGTERM for as long as `hold` exists, and fails with the status in `bad-NODE`.
SCRIPT = """#!/bin/bash
cd "${0%/*}"
trap '' TERM
echo "$RACKWARD_NODES" >>runs
while [[ -e hold ]]; do sleep 0.1; done
for node in ${RACKWARD_NODES//,/ }; do [[ ! -e bad-$node ]] || exit "$(<"bad-$node")"; done
"""


class Proving:
    def __init__(self, site):
        self.site, self.lab, self.cli = site, site.lab, site.cli
        self.folder = Path(tempfile.mkdtemp(dir=site.lab.work))
        self.hold, self.script = self.folder / "hold", self.folder / "diag"
        self.script.write_text(SCRIPT)
        self.script.chmod(0o755)
        self.hold.touch()

    def up(self, keys="spares_every = 0", **policy):
        table = f'[validation]\ncommand = ["{self.script}", "secret-word"]\n{keys}'
        return self.site.up(backend=f'test_output = "{self.folder}"', more=table, **policy)

    def drained(self):
        self.site.fail(NODE)
        self.lab.wait(lambda: "DRAIN" in self.lab.node(NODE)["state"], "the drain")

    def runs(self, count=0):
        (path := self.folder / "runs").touch()
        self.lab.wait(lambda: len(path.read_text().split()) >= count, f"run {count} of the test")
        return path.read_text().split()

    def becomes(self, health, node=NODE):
        return self.site.status_when(lambda s: s["nodes"][node]["health"] == health, f"{node} to be {health}")

    def results(self):
        return json.dumps(self.site.events("--type", "validation_finished"))

    def leaves_no_test(self):
        self.lab.wait(lambda: not self.lab.run("squeue", "-h", "--me"), "the test's job to go")
        self.lab.wait(lambda: ".test-" not in str(self.lab.reservations()), "its reservation to go")


@pytest.fixture
def proving(small_site):
    yield (proving := Proving(small_site))
    proving.hold.unlink(missing_ok=True)


def test_a_node_takes_no_job_until_its_test_has_passed(proving):
    site, lab = proving.site, proving.lab
    with proving.up() as up:
        proving.drained()
        waiting = site.submit(1, None, "-w", NODE)
        (proving.folder / f"bad-{NODE}").write_text("3")
        site.cli.run("node", "return", NODE)
        proving.runs(1)
        assert set(proving.becomes("proving")["jobs"]) == {waiting}
        proving.hold.unlink()
        proving.becomes("failed")
        lab.wait(lambda: "status 3" in lab.node(NODE)["reason"], "a drain for the test")

        proving.hold.touch()
        (proving.folder / f"bad-{NODE}").unlink()
        site.cli.run("node", "return", NODE)
        proving.runs(2)
        assert lab.job(waiting).state == "PENDING"
        proving.hold.unlink()
        assert lab.running(waiting) == {NODE}
        proving.leaves_no_test()
        events = site.events()
        assert set(site.status()["jobs"]) == {waiting} and len(site.events("--type", "node_proved")) == 1
        assert "secret" not in json.dumps(events) + up.stderr + lab.run("scontrol", "show", "job")


def test_a_node_that_an_administrator_resumes_is_proved_first(proving):
    lab = proving.lab
    with proving.up():
        lab.run("scontrol", "update", f"NodeName={NODE}", "State=DOWN", "Reason=power")
        lab.wait(lambda: NODE in lab.reserved(), "the fence")
        waiting = proving.site.submit(1, None, "-w", NODE)
        lab.run("scontrol", "update", f"NodeName={NODE}", "State=RESUME")
        lab.wait(proving.runs, "the test", patience=120)
        assert lab.job(waiting).state == "PENDING"
        proving.hold.unlink()
        lab.running(waiting)


def test_a_proving_node_that_is_slow_to_register_stays_barred(proving):
    site, lab = proving.site, proving.lab
    with proving.up():
        proving.drained()
        lab.crash(NODE)
        try:
            site.cli.run("node", "return", NODE)
            lab.wait(lambda: "NOT_RESPONDING" in lab.node(NODE)["state"], "the resume")
            site.sees(waiting := site.submit(1, None, "-w", NODE), "queued")
            assert site.status()["nodes"][NODE]["health"] == "proving"
        finally:
            lab.revive(NODE)
        lab.wait(lambda: "DOWN" in lab.node(NODE)["state"], "Slurm to notice the reboot")
        lab.run("scontrol", "update", f"NodeName={NODE}", "State=RESUME")
        proving.runs(1)
        assert lab.job(waiting).state == "PENDING"


def test_a_test_that_an_administrator_cancels_proves_nothing_and_blames_nobody(proving):
    site, lab = proving.site, proving.lab
    with proving.up():
        proving.drained()
        site.cli.run("node", "return", NODE)
        proving.runs(1)
        lab.run("scancel", "--user=root")
        lab.wait(lambda: "inconclusive" in proving.results(), "the result")
        proving.leaves_no_test()
        assert "CANCELLED" in proving.results()
        assert site.status()["nodes"][NODE]["health"] == "proving" and NODE in lab.reserved()


def test_a_rack_is_tested_together_after_maintenance_and_halved_to_find_its_bad_node(proving):
    site, lab = proving.site, proving.lab
    proving.hold.unlink()
    (proving.folder / f"bad-{NODE}").write_text("1")
    with proving.up(f'rack_command = ["{proving.script}"]\nspares_every = 0\nmax_at_once = 6'):
        site.cli.run("rack", "drain", "r01")
        lab.wait(lambda: lab.reserved() >= set(lab.racks["r01"]), "the rack to close")
        site.cli.run("rack", "resume", "r01")
        proving.becomes("failed")
        for node in set(lab.racks["r01"]) - {NODE}:
            proving.becomes("healthy", node)
        assert proving.runs()[0] == ",".join(lab.racks["r01"])
        proving.leaves_no_test()


@pytest.mark.parametrize(
    "call",
    [
        "scontrol update NodeName=* State=RESUME",
        "scontrol create ReservationName=*.test-*",
        "sbatch *",
        "scontrol update ReservationName=*.test-*",
        "scontrol delete ReservationName=*.test-*",
    ],
)
def test_rackward_is_killed_before_any_of_its_writes_and_the_test_runs_once(proving, call):
    site, lab, reached = proving.site, proving.lab, proving.folder / "reached"
    pattern = call.replace(" ", "\\ ")
    stall = f"touch {reached}; while [[ -e {reached} ]]; do sleep 0.1; done; exit 1"
    site.cli.env["PATH"] = lab.path(before=f'if [[ "$*" == {pattern} ]]; then {stall}; fi')
    if "delete" in call:
        proving.hold.unlink()
    with proving.up() as up:
        proving.drained()
        waiting = site.submit(1, None, "-w", NODE)
        site.cli.run("node", "return", NODE)
        lab.wait(reached.exists, call)
        site.kill_9(up)
        reached.unlink()
    site.cli.env["PATH"] = lab.path()
    assert lab.job(waiting).state == "PENDING"
    with proving.up():
        proving.runs(1)
        proving.hold.unlink(missing_ok=True)
        lab.running(waiting)
        proving.leaves_no_test()
        assert proving.runs() == [NODE] and len(site.events("--type", "node_proved")) == 1


def test_a_swap_takes_a_spare_that_is_being_tested(proving):
    site, lab = proving.site, proving.lab
    with proving.up():
        job = site.train(4)
        before = site.protects(job)
        spares = set(lab.racks[min(before)[:3]]) - before
        for spare in spares:
            site.cli.run("node", "test", spare, "--no-wait")
        assert set(proving.runs(2)) == spares

        site.fail(failed := max(before))

        (taken,) = site.runs_again(job, without=failed) - before
        assert taken in spares and lab.job(job).restarts == 1
        assert lab.run("squeue", "-h", "--me", "--format=%N").split() == sorted(spares - {taken})
        assert "failed" not in proving.results() and "refus" not in json.dumps(site.events())


@pytest.mark.parametrize("alive", [True, False], ids=["alive", "dead"])
def test_a_release_kills_the_test_and_returns_the_node(proving, alive):
    site, lab = proving.site, proving.lab
    with proving.up() as up:
        proving.drained()
        waiting = site.submit(1, None, "-w", NODE)
        site.cli.run("node", "return", NODE)
        proving.runs(1)
        if not alive:
            site.kill_9(up)
        site.cli.run("release", "--config", site.cli.home / "rackward.toml")
        assert not lab.reservations()
        assert lab.running(waiting) == {NODE}
        proving.leaves_no_test()


def test_with_rackward_dead_the_test_and_the_fence_lapse(proving):
    site, lab = proving.site, proving.lab
    with proving.up(fail_open_after=9) as up:
        proving.drained()
        waiting = site.submit(1, None, "-w", NODE)
        site.cli.run("node", "return", NODE)
        proving.runs(1)
        site.kill_9(up)
    lab.wait(lambda: lab.job(waiting).nodes, "the node to take work", patience=120)
    assert not lab.run("squeue", "-h", "--me")
