"""The demo as it is installed, and sixty days of real jobs and faults."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import wait_for
from support.console import Console
from support.nats import eventually
from support.shared import shared_data

ROOT = Path(__file__).parents[2]
REPAIR_STEPS = {"node_swapped", "plan_started", "slice_moved", "job_degraded"}


def check_demo(printed):
    assert "on 8 racks" in printed
    for step in ("node_swapped", "reclaim", "slice_moved", "defrag", "job_stalled", "job_hung"):
        assert step in printed


def test_the_demo_shows_every_step(output):
    check_demo(output("up", "--demo", "--speed", 1000, "--exit-when-done"))


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_and_the_console_run_when_installed_outside_the_checkout(spawn, output, tmp_path, source):
    if not (ROOT / ".git").exists() or shutil.which("git") is None:
        pytest.skip("it installs from the git repository, and this is not one")
    clone, venv = tmp_path / "clone", tmp_path / "venv"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    target = f"git+{clone.as_uri()}"
    if source == "wheel":  # `build` makes the wheel from the sdist, so this covers both
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone], check=True)
        target = next((tmp_path / "dist").glob("*.whl"))
    subprocess.run(
        [venv / "bin/pip", "install", "--quiet", "-c", ROOT / "constraints.txt", target], check=True
    )
    shutil.rmtree(clone)
    check_demo(output("up", "--demo", "--speed", 1000, "--exit-when-done", program=venv / "bin/rackward"))

    spawn("up", "--data-dir", tmp_path / "cluster", program=venv / "bin/rackward")
    wait_for((tmp_path / "cluster/nats-url").exists)
    console = Console((tmp_path / "cluster/console-url").read_text())
    assert console.settled()["pools"][0]["racks"] == 4
    served = console.ask("/")[1].decode()
    for asset in (ROOT / "console/assets").iterdir():
        assert asset.read_text().splitlines()[0] in served, asset


@pytest.mark.full
@pytest.mark.timeout(900)
async def test_sixty_days_of_real_jobs_and_faults(spawn, output, tmp_path):
    data, where = shared_data("scenarios/traces-4"), ("--data-dir", tmp_path / "cluster")
    files = (
        "--topology",
        data / "topology.conf",
        "--jobs",
        data / "jobs.csv",
        "--faults",
        data / "faults.csv",
    )
    output("up", *files, "--speed", 100_000, "--exit-when-done", *where)
    spawn("up", *where)
    await eventually((tmp_path / "cluster/nats-url").exists)
    status = json.loads(output("status", "--json", *where))
    assert status["totals"]["finished"] == 5407
    output("export", "log.jsonl", *where)
    assert json.loads(output("replay", "--log", "log.jsonl", "--verify", "--json")) == status

    events = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    on_node, faults, answered, index = {}, set(), set(), 0
    for event in events:
        index = 0 if "commit" in event else index + 1
        if event["type"] in ("allocation_seen", "job_stopped", "job_exited"):
            on_node = {node: job for node, job in on_node.items() if job != event["job"]}
            on_node |= dict.fromkeys(event.get("nodes", ()), event["job"])
        elif event["type"] == "node_failed" and event["node"] in on_node:
            faults.add(f"{event['seq']}.{index}")
        elif event["type"] in REPAIR_STEPS:
            answered.add(event["cause"])
    assert faults and faults <= answered
