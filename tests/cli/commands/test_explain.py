"""`explain` and `incidents`, from an export alone."""

import csv
import json

import pytest

from rackward.analysis.explain.outlook import of_job, of_node
from rackward.events import facts as f
from support.recording import Recording, eventful, exported
from support.scenario import span
from support.shared import shared_data


@pytest.fixture
def log(tmp_path):
    return exported(tmp_path / "log.jsonl", eventful().entries)


def test_a_job_is_told_from_signal_to_action_with_the_alternatives_that_lost(cli, log):
    found = json.loads(cli.run("explain", "llm", "--log", log, "--json").stdout)

    links = {link["ref"]: link for link in found["history"]}
    swap = next(link for link in links.values() if link["type"] == "node_swapped")
    assert "swaps a03 for a17" in swap["text"]
    assert links[links[swap["cause"]]["cause"]]["type"] == "verdict_requested"
    move = next(link for link in links.values() if link["type"] == "slice_moved")
    assert move["alternatives"][:2] == [
        "no swap: a had no idle node (15 its own and 3 failed)",
        "no reclaim: no spare of a was lent",
    ]
    then = json.loads(
        cli.run("explain", "llm", "--log", log, "--json", "--at", swap["cause"].split(".")[0]).stdout
    )
    assert (then["state"], found["state"]) == ("degraded", "running")


def test_nodes_racks_and_unknown_names(cli, log):
    assert "`rackward node return a03`" in cli.run("explain", "a03", "--log", log).stdout
    assert "the return of a[03,07,09]" in cli.run("explain", "a", "--log", log).stdout
    assert "did you mean" in cli.error("explain", "lllm", "--log", log)


@pytest.mark.parametrize("command", [("explain", "llm"), ("incidents",)])
def test_a_damaged_export_is_read_as_far_as_it_is_sound(cli, log, command):
    lines = log.read_text().splitlines(keepends=True)
    cut = next(number for number, line in enumerate(lines) if '"slice_moved"' in line)
    log.write_text("".join(lines[:cut]) + lines[cut][:40])

    done = cli.run(*command, "--log", log, status=2)

    assert "swaps a03 for a17" in done.stdout and f"line {cut + 1}" in done.stderr


def test_names_stay_text(cli, tmp_path):
    name = "[red]<b>\x1b[2J"
    fleet = Recording("a")
    fleet.running(name, 16, "a")
    fleet.fail("a01")
    log = exported(tmp_path / "log.jsonl", fleet.entries)

    for command in (("explain", "a01"), ("incidents",)):
        assert r"[red]<b>\x1b[2J swaps" in cli.run(*command, "--log", log).stdout


def blocked(fleet, job="big"):
    return of_job(fleet.cluster, fleet.cluster.jobs[job], fleet.world.now)


def test_what_blocks_a_waiting_job():
    full, scattered, broken, held = (Recording("a b") for _ in range(4))
    for rack in "ab":
        full.running(rack, 16, rack)
        scattered.running(rack, 4, rack)
    broken.fail(*span("a", 1, 3), *span("b", 1, 3))
    for fleet in (full, scattered, broken):
        fleet.submit("big", 16)
    held.hosted("big", 16, blocked_by="QOSMaxJobs")

    assert [blocked(each).blocked_by for each in (full, scattered, broken, held)] == [
        *("capacity", "fragmentation", "hardware", "host")
    ]
    assert "a slice of 8, for which there is room now" in blocked(scattered).would_change
    assert any("a and b (not restart-safe)" in line for line in blocked(scattered).would_change)


def test_a_node_that_awaits_a_check_says_so():
    fleet = Recording("a")
    fleet.tell(f.NodeChecked("a01", "agent"))
    fleet.break_nodes("a01")
    fleet.mend("a01")

    assert (
        of_node(fleet.cluster, fleet.cluster.nodes["a01"], fleet.cluster.time)
        .would_change[0]
        .startswith("a clean check by agent")
    )


@pytest.mark.full
def test_every_fault_of_the_real_traces_is_accounted_for(cli, tmp_path):
    folder, log = shared_data("scenarios/traces-4"), tmp_path / "log.jsonl"
    files = ("--topology", folder / "topology.conf", "--jobs", folder / "jobs.csv")
    cli.run("simulate", *files, "--faults", folder / "faults.csv", "--log", log, patience=300)
    with (folder / "faults.csv").open() as file:
        nodes = sorted(row["node"] for row in csv.DictReader(file))

    found = json.loads(cli.run("incidents", "--log", log, "--json").stdout)["incidents"]

    assert sorted(fault["node"] for each in found for fault in each["faults"]) == nodes
    first = next(each for each in found if [hit["outcome"] for hit in each["jobs"]] == ["swapped"])
    told = cli.run("explain", first["jobs"][0]["job"], "--log", log).stdout
    assert f"swaps {first['nodes'][0]} for hpcbench" in told


@pytest.mark.parametrize("detail", ["Reboot the node.", "Reboot the node"])
def test_a_nodes_summary_ends_in_one_full_stop(cli, tmp_path, detail):
    fleet = Recording("a")
    fleet.tell(f.SignalRaised("a01", "xid-79", "fatal", detail))
    told = cli.run("explain", "a01", "--log", exported(tmp_path / "log.jsonl", fleet.entries)).stdout
    assert "Reboot the node.\n" in told and "node.." not in told
