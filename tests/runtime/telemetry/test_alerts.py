"""The alert rules, under Prometheus's own promtool."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[3]
ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}


def turning(good, bad):
    """A sample a minute: an hour of `good`, then five of `bad`."""
    return f"{good}x60 {bad}x300"


STEADY, GONE = turning(1, 1), "1x60 stale"
POOL, CONTROLLER = {"pool": "p"}, {"controller": "health"}
# By alert: the labels that it gets, and each series with its further labels and its values.
CASES = {
    "Down": ({}, [("log_sequence", {}, GONE), ("log_sequence", {"cluster": "other"}, STEADY)]),
    "PartMissing": ({"part": "health"}, [("part_running", {}, GONE), ("log_sequence", {}, STEADY)]),
    "NatsUnreachable": ({}, [("nats_connected", {}, turning(1, 0))]),
    "BackendSilent": ({}, [("backend_up", {}, turning(1, 0))]),
    "BreakerTripped": (POOL, [("pool_breaker_tripped", {}, turning(0, 1))]),
    "JobDegraded": (
        POOL,
        [("jobs", {"state": "degraded"}, turning(0, 1)), ("jobs", {"state": "running"}, STEADY)],
    ),
    "RackIncident": ({}, [("incidents", {}, turning(0, 1))]),
    "TestBroken": (POOL, [("pool_test_breaker_tripped", {}, turning(0, 1))]),
    "ProvingStuck": (POOL, [("pool_stuck_nodes", {}, turning(0, 2))]),
    "NodeQuarantined": (POOL, [("pool_quarantined_nodes", {}, turning(0, 1))]),
    "JobStalled": (POOL, [("jobs", {"state": "stalled"}, turning(0, 1))]),
    "GoodputLow": (
        POOL,
        [
            ("pool_measured_node_seconds_total", {}, "0+60x360"),
            ("pool_lost_node_seconds_total", {"cause": "starting"}, "0+60x60 3600x300"),
            ("pool_lost_node_seconds_total", {"cause": "redone"}, "0x60 0+12x300"),
            ("pool_lost_node_seconds_total", {"cause": "waiting"}, "0x60 0+12x300"),
        ],
    ),
    "NoSpares": (POOL | {"rack": "r1"}, [("rack_spares", {}, turning(1, 0))]),
    "Fragmented": (POOL, [("pool_fragmentation", {}, turning(0.05, 0.2))]),
    "Paused": (POOL, [("pool_paused", {}, turning(0, 1))]),
    "ControllerSlow": (
        CONTROLLER,
        [
            ("controller_lag_seconds_bucket", {"le": "5"}, "0+1x60 60x300"),
            ("controller_lag_seconds_bucket", {"le": "10"}, "0+1x360"),
            ("controller_lag_seconds_bucket", {"le": "+Inf"}, "0+1x360"),
        ],
    ),
    "Conflicts": (
        CONTROLLER,
        [
            ("controller_conflicts_total", {}, "0+60x60 3600+600x300"),
            ("controller_decisions_total", {}, "0+60x360"),
        ],
    ),
}


@pytest.fixture
def promtool():
    if (program := shutil.which("promtool")) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs promtool on PATH")

    def run(*arguments):
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def firing(alert, labels):
    rule = RULES[alert]
    summary = re.sub(r"{{ \$labels\.(\w+) }}", lambda match: labels[match[1]], rule["annotations"]["summary"])
    expected = {
        "exp_labels": labels | rule["labels"],
        "exp_annotations": rule["annotations"] | {"summary": summary},
    }
    return {"eval_time": "6h", "alertname": alert, "exp_alerts": [expected]}


def test_each_alert_is_quiet_while_all_is_well_and_fires_once_for_two_processes(promtool, tmp_path):
    assert {f"Rackward{name}" for name in CASES} == set(RULES)
    tests = [{"interval": "1m", "alert_rule_test": [firing("RackwardDown", {})]}]  # it never started
    for name, (labels, series) in CASES.items():
        alert, labels, inputs = f"Rackward{name}", {"cluster": "c"} | labels, []
        for metric, more, values in series:
            for instance in "ab":
                pairs = ",".join(f'{k}="{v}"' for k, v in (labels | more | {"instance": instance}).items())
                inputs.append({"series": f"rackward_{metric}{{{pairs}}}", "values": values})
        checks = [{"eval_time": "1h", "alertname": alert, "exp_alerts": []}, firing(alert, labels)]
        tests.append({"interval": "1m", "input_series": inputs, "alert_rule_test": checks})
    (tmp_path / "tests.yaml").write_text(
        json.dumps({"rule_files": [str(ALERTS)], "evaluation_interval": "5m", "tests": tests})
    )
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", tmp_path / "tests.yaml")
