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
LATER = "_x61 1x300"
JOB = POOL | {"job_id": "team/llm", "job_name": 'a "b" \\ {{ $value }} é'}
NODE = POOL | {"rack": "r1", "node_name": "r1-n07"}
# By alert: the labels that it gets, and each series with its further labels and its values.
CASES = {
    "Down": ({}, [("log_sequence", {}, GONE), ("log_sequence", {"cluster": "other"}, STEADY)]),
    "PartMissing": ({"part": "health"}, [("part_running", {}, GONE), ("log_sequence", {}, STEADY)]),
    "NatsUnreachable": ({}, [("nats_connected", {}, turning(1, 0))]),
    "NotificationsFailing": (
        {"endpoint": "slack"},
        [("notifications_waiting", {}, STEADY), ("notifications_failures_total", {}, "0x60 1+1x300")],
    ),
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
    "JobShrunken": (JOB, [("job_missing_nodes", {}, "_x61 16x100 32x200")]),
    "JobWaiting": (JOB, [("job_waiting_seconds", {}, "72000+60x360")]),
    "NodeFailed": (NODE, [("node_failed", {}, LATER)]),
}
# The alerts that name a pool by default: the metric with names, its labels, and the pool's own count.
NAMING = {
    "JobDegraded": ("job_degraded", JOB, "jobs", {"state": "degraded"}),
    "JobStalled": ("job_stalled", JOB, "jobs", {"state": "stalled"}),
    "ProvingStuck": ("node_stuck", NODE, "pool_stuck_nodes", {}),
    "NodeQuarantined": ("node_quarantined", NODE, "pool_quarantined_nodes", {}),
}


@pytest.fixture
def promtool():
    if (program := shutil.which("promtool")) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs promtool on PATH")

    def run(*arguments):
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def summary_of(rule, labels):
    """What the template should come to."""
    text = rule["annotations"]["summary"]
    if choice := re.fullmatch(r"{{ if \$labels\.(\w+) }}(.*) {{- else }}(.*){{ end }}", text):
        text = choice[2] if choice[1] in labels else choice[3]

    def value(match):
        return json.dumps(labels[match[2]], ensure_ascii=False) if match[1] else labels[match[2]]

    return re.sub(r'{{ (printf "%q" )?\$labels\.(\w+) }}', value, text)


def firing(alert, *each, at="6h"):
    rule = RULES[alert]
    expected = [
        {
            "exp_labels": labels | rule["labels"],
            "exp_annotations": rule["annotations"] | {"summary": summary_of(rule, labels)},
        }
        for labels in each
    ]
    return {"eval_time": at, "alertname": alert, "exp_alerts": expected}


def of_two_processes(metric, labels, values):
    for instance in "ab":
        pairs = ",".join(
            f"{key}={json.dumps(text)}" for key, text in (labels | {"instance": instance}).items()
        )
        yield {"series": f"rackward_{metric}{{{pairs}}}", "values": values}


@pytest.fixture
def check(promtool, tmp_path):
    def run(tests):
        (tmp_path / "tests.yaml").write_text(
            json.dumps({"rule_files": [str(ALERTS)], "evaluation_interval": "5m", "tests": tests})
        )
        promtool("check", "rules", ALERTS)
        promtool("test", "rules", tmp_path / "tests.yaml")

    return run


def test_each_alert_is_quiet_while_all_is_well_and_fires_once_for_two_processes(check):
    assert {f"Rackward{name}" for name in CASES} == set(RULES)
    tests = [{"interval": "1m", "alert_rule_test": [firing("RackwardDown", {})]}]  # it never started
    for name, (labels, series) in CASES.items():
        alert, labels, inputs = f"Rackward{name}", {"cluster": "c"} | labels, []
        for metric, more, values in series:
            inputs += of_two_processes(metric, labels | more, values)
        checks = [firing(alert, at="1h"), firing(alert, labels)]
        tests.append({"interval": "1m", "input_series": inputs, "alert_rule_test": checks})
    check(tests)


def test_with_names_an_alert_is_of_the_job_or_node_and_of_the_pool_only_for_those_left_out(check):
    tests, pool = [], {"cluster": "c"} | POOL
    for name, (metric, labels, count, more) in NAMING.items():
        alert, labels = f"Rackward{name}", pool | labels
        inputs = [
            *of_two_processes(metric, labels, "1x240 stale"),
            *of_two_processes(count, pool | more, "1x120 2x119 0x120"),
            *of_two_processes("pool_unnamed", pool | {"metric": metric}, "0x120 1x119 0x120"),
            *of_two_processes("pool_unnamed", pool | {"metric": "other"}, "0x360"),
        ]
        checks = [firing(alert, labels, at="1h"), firing(alert, labels, pool, at="3h"), firing(alert)]
        tests.append({"interval": "1m", "input_series": inputs, "alert_rule_test": checks})
        assert labels.get("job_id", labels.get("node_name")) in summary_of(RULES[alert], labels)
    check(tests)
