"""The documented limits are true, and what is past a limit is refused in bounded memory and time."""

import csv
import json
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from fuzz.excess import EXCESSES
from rackward.files.faults import read_faults
from rackward.files.jobs import read_jobs
from rackward.files.topology import read_topology
from rackward.runtime.config.file import read_config

TESTS = Path(__file__).parents[1]
UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "years": 365 * 86_400}
# For each row of the table, the constants behind its figures, in their order.
CONSTANTS = {
    "Jobs, faults or saved kernel log": "files.text.MAX_BYTES",
    "Rows of a table, empty ones included": "files.table.MAX_ROWS",
    "Header of a table": "files.table.MAX_HEADER_LENGTH files.table.MAX_TITLE_LINES",
    "Named columns": "files.table.MAX_COLUMNS",
    "Cell of a CSV file": "csv",
    "Faults, listed or drawn": "files.faults.MAX_FAULTS",
    "Topology file": "files.topology_groups.MAX_TOPOLOGY_BYTES files.topology_conf.MAX_INCLUDE_DEPTH",
    "YAML topology": " ".join(f"files.topology_yaml.MAX_{name}" for name in ("DEPTH", "VALUES", "GROWTH")),
    "Host list, or a whole topology": "files.hostlist.MAX_NAMES files.hostlist.MAX_HOST_LENGTH",
    "Line of an export, after unpacking": "files.lines.MAX_LINE",
    "Blank lines in a row in an export": "files.lines.MAX_BLANK_LINES",
    "Config or rule table": "files.toml.MAX_BYTES files.toml.MAX_DEPTH",
    "Text in a rule table": "adapters.signals.rules._MAX_TEXT",
    "NATS credentials or certificate": "runtime.nats.credentials._MAX_BYTES",
    "Kubeconfig": "adapters.kubernetes.api.kubeconfig._MAX_BYTES",
    "Token or certificate that a kubeconfig names": "adapters.kubernetes.api.credentials._MAX_FILE",
    "Job": "events.jobs.MAX_JOB_NODES events.jobs.MAX_NAME_LENGTH",
    "Priority, up or down": "events.jobs.MAX_PRIORITY",
    "Labels given to `submit`": "cli.commands.submit._MAX_LABELS",
    "Duration": "events.jobs.MAX_SECONDS events.times._MAX_LENGTH",
    "`--reason`": "cli.options.MAX_REASON_LENGTH",
    "Pools": "runtime.config.settings._MAX_POOLS runtime.config.settings._MAX_POOL_RACKS",
    "`up --racks`": "cli.commands.up._MAX_RACKS",
    "Commit": "events.commit.COMMIT_BYTES",
    "Signals on a node": "state.fold.health.MAX_SIGNALS",
    "Checkers of a node": "state.fold.health.MAX_CHECKERS",
    "Ended jobs in the state": "state.fold.jobs.KEPT_JOBS",
    "Ended jobs that `goodput` lists": "state.fold.jobs.KEPT_JOBS",
    "Events between two snapshots": "runtime.service.SNAPSHOT_EVERY",
    "Older snapshots": "runtime.log.snapshots.MAX_OLD_SNAPSHOTS runtime.log.snapshots.KEEP_EVERY",
    "Log that `explain` and `incidents` read whole": (
        "operations.log.starts.WHOLE_UP_TO operations.log.starts.RECENT"
    ),
    "Racks that `status` draws": "cli.render.rack_map.MAX_RACKS",
    "Heartbeat": "runtime.loops.heartbeats._MAX_BYTES",
    "`nvidia-smi` output": "adapters.signals.smi.MAX_BYTES",
    "Saved DCGM metrics": "adapters.signals.dcgm._MAX_BYTES",
    "Scraped DCGM page": "adapters.signals.sources.dcgm.MAX_BYTES",
    "Answer from Prometheus": "adapters.signals.sources.prometheus.MAX_BYTES",
    "GPUs of a node": "adapters.signals.gpu_state.MAX_GPUS",
    "Network ports of a node": "adapters.signals.ports.port.MAX_PORTS",
    "Nodes of an IMEX domain": "adapters.signals.imex.MAX_MEMBERS",
    "Saved output of a node's test": "adapters.signals.burn_in.output.MAX_CHARACTERS",
    "Output of a test that Rackward runs": "adapters.base.validation.MAX_OUTPUT",
    "Faults and tests of a node in the state": "state.fold.risk.KEPT_FAULTS state.fold.validation.KEPT_TESTS",
    "Line of a kernel log": "adapters.signals.kernel._MAX_LINE",
    "Findings in a saved kernel log": "adapters.signals.kernel._MAX_FINDINGS",
    "Kinds of driver error with no rule, in a log or an agent's hour": "adapters.signals.kernel._MAX_KINDS",
    "Notes in its own log": "node.agent.loops._MAX_NOTES",
    "Patterns in a rule table": (
        "adapters.signals.patterns._MAX_PATTERNS adapters.signals.patterns._MAX_LENGTH"
    ),
    "Kernel log read at the first start": "node.agent.kernel_log._BACKLOG",
    "Signal names of one severity": "node.agent.outbox.MAX_NAMES",
    "Rate of a latched signal's repeats": "node.agent.outbox.FIRST_PAUSE node.agent.outbox.LONGEST_PAUSE",
    "Facts that wait for NATS": "node.agent.outbox.MAX_PENDING",
    "State file": "node.agent.state_file._MAX_BYTES",
    "Slurm comment": "adapters.slurm.observe.comment.MAX_LENGTH",
    "Watched Slurm jobs": "adapters.slurm.watch.jobs.MOST_READERS",
    "New output in one read of a Slurm job's file": "adapters.slurm.watch.tail.MOST_AT_ONCE",
    "Evidence from a Slurm job": " ".join(
        f"adapters.slurm.watch.probes.{name}" for name in ("AT_ONCE", "STEP_WITHIN", "ALL_WITHIN")
    ),
    "Labels of a Kubernetes workload": "adapters.kubernetes.observe.terms._MAX_LABELS",
    "Event of a Kubernetes watch": "adapters.kubernetes.api.client._MAX_EVENT_BYTES",
    "Logs followed on Kubernetes": "adapters.kubernetes.watch.ranks.LOGS_OF_A_GANG "
    "adapters.kubernetes.watch.watches.MAX_LOGS",
    "Rate of a pod's log": "adapters.kubernetes.api.pod_log.BYTES_A_SECOND",
    "Pod's log read after a dropped connection": "adapters.kubernetes.api.pod_log.TAIL_LINES",
    "Probe of a gang's pods": "adapters.kubernetes.watch.evidence.ONE_WITHIN "
    "adapters.kubernetes.watch.evidence.ALL_WITHIN",
    "Evidence kept in a namespace": "adapters.kubernetes.watch.evidence._KEPT "
    "adapters.kubernetes.watch.evidence._KEPT_BYTES adapters.kubernetes.watch.evidence._KEPT_OF_A_GANG",
    "Output of a kubeconfig's exec plugin": "adapters.kubernetes.api.credentials._MAX_OUTPUT",
    "Pages of a cloud's listing": "adapters.cloud.aws.client._MAX_PAGES adapters.cloud.gcp.api._MAX_PAGES",
    "Collecting evidence on a node": "progress.probe.PROBE_SECONDS progress.probe.MAX_PROBE_BYTES",
    "Processes of a rank": " ".join(f"progress.probe._MAX_{n}" for n in ("PROCESSES", "DUMP_BYTES", "DUMPS")),
    "Collectives from a flight recorder": "node.stack_dump._ENTRIES",
    "Line that is searched for a step": "progress.lines.MAX_LINE",
    "Lines with a step or save, in one read of a job's output": "progress.lines._MOST_LINES",
    "Pattern; a site's patterns": "progress.formats.MAX_PATTERN progress.formats.MAX_PATTERNS",
    "Report of a stall": "progress.evidence.MAX_TEXT",
    "Stalls whose evidence `launch` keeps": "node.launch.inquiry._KEPT",
    "Output that `launch` searches, once that has taken a quarter of a second": "node.launch.marks._SKIMMED",
    "Facts of `launch` that wait for NATS": "node.launch.outbox._MOST_FACTS",
    "Request to `--listen`": "runtime.telemetry.pages.MAX_SECONDS",
    "Connections to `--listen`": "runtime.telemetry.pages.MAX_CLIENTS",
    "Racks with metrics of their own": "runtime.telemetry.readings.MAX_RACKS",
    "Jobs that a metric names": "runtime.telemetry.named.MAX_JOBS runtime.telemetry.named.MAX_GOODPUTS",
    "Nodes that a metric names": "runtime.telemetry.named.MAX_NODES",
    "Job's name in a metric": "runtime.telemetry.named.MAX_NAME",
    "Line of a rank's output": "node.launch.output._CHUNK",
    "`[[notify]]` tables": "runtime.config.notify.MAX_ENDPOINTS",
    "URL of an endpoint": "runtime.notify.delivery.MAX_URL",
    "`console_url`": "runtime.config.notify.MAX_CONSOLE_URL",
    "One try to send": "runtime.notify.delivery.SECONDS",
    "Pause between two tries": "runtime.notify.notifier.FIRST_RETRY runtime.notify.notifier.LONGEST_RETRY",
    "Messages of one kind to one endpoint": "runtime.notify.notifier.BURST runtime.notify.notifier.REFILL",
    "Notifications of one kind that wait for an endpoint": "runtime.notify.outbox.MAX_WAITING",
    "Notifications that a summary's text names": "runtime.notify.message.LISTED",
    "Title or sentence of a notification": "runtime.notify.message.MAX_PART",
    "Ids that are remembered as sent": "runtime.notify.outbox.MAX_KNOWN",
    "Wait of `up --exit-when-done` for its endpoints": "runtime.notify.notifier.FLUSH_SECONDS",
    "Open pages": "console.server.MAX_WAITING",
    "Connections to the console": "console.server.MAX_CONNECTIONS",
    "A page's wait for a change": "console.feed.MAX_WAIT",
    "`RACKWARD_CONSOLE_TOKEN`": "operations.serving.console_access.MIN_TOKEN "
    "operations.serving.console_access.MAX_TOKEN",
    "Saved report": "console.saved.MAX_BYTES",
}


def constant(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"rackward.{module}"), name) if module else csv.field_size_limit()


def figures(text):
    found = re.findall(r"([0-9]+(?:,[0-9]{3})*) ?(KiB|MiB|years|)", text)
    return [int(number.replace(",", "")) * UNITS[unit] for number, unit in found]


def test_the_documented_limits_are_those_of_the_code():
    lines = (TESTS.parents[1] / "docs/reference/limits.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")] for line in lines if line.startswith("|")][2:]
    documented = {what: figures(limit) for _, _, what, limit, *_ in rows}
    assert documented == {what: list(map(constant, paths.split())) for what, paths in CONSTANTS.items()}


@pytest.mark.parametrize("slow", [False, pytest.param(True, marks=pytest.mark.full)])
def test_too_much_is_refused_within_a_cap_on_memory_and_cpu_time(tmp_path, slow):
    expected = {name: excess.says for name, excess in EXCESSES.items() if excess.slow == slow}
    (tmp_path / "said.jsonl").touch()
    child = subprocess.run(
        [sys.executable, "-m", "fuzz.excess", *expected],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(TESTS)},
        capture_output=True,
        text=True,
    )
    said = dict(map(json.loads, (tmp_path / "said.jsonl").read_text().splitlines()))
    assert child.returncode == 0, f"it died at {list(expected)[len(said) :][:1]}: {child.stderr}"
    assert {name: text for name, text in said.items() if expected[name] not in text or len(text) > 500} == {}


def test_too_many_emulated_racks_are_refused(tmp_path):
    command = [Path(sys.executable).with_name("rackward"), "up", "--racks", "50001", "--data-dir", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert "50000" in done.stderr


def test_the_most_pools_can_each_have_a_note_with_its_line(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text("".join(f'[pools.p{n}]\nracks = "r{n}"\nrack_size = 9\n' for n in range(1000)))
    config = read_config(path)
    assert len(config.settings.pools) == len(config.notes) == 1000
    assert "999]: max_slice falls from 16 to 7" in config.notes[-1]


def test_a_spreadsheets_empty_columns_do_not_count(tmp_path):
    path = tmp_path / "jobs.csv"
    path.write_text("name,submit,nodes,duration" + "," * 16_380 + "\na,0,2,60\nb,0,3,60" + "," * 16_380)
    assert [job.spec.nodes for job in read_jobs(path).submissions] == [2, 3]


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_largest_fleet_and_a_million_jobs_are_within_the_limits(tmp_path):
    path, racks = tmp_path / "input", range(13_889)
    blocks = (
        f"    - block: r{r}\n      nodes:\n" + "".join(f"      - r{r}-n{n}\n" for n in range(18))
        for r in racks
    )
    path.write_text("- topology: t\n  block:\n    blocks:\n" + "".join(blocks))
    nodes = read_topology(path).nodes
    assert len(nodes) == 250_002
    path.write_text("node,start,end\nr[0-13888]-n[0-17],0,60\n")
    assert len(read_faults(path, nodes, None)) == 250_002
    path.write_text("name,submit,nodes,duration\n" + "".join(f"j{n},{n},2,60\n" for n in range(1_000_000)))
    assert len(read_jobs(path).submissions) == 1_000_000
