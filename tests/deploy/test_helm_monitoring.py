"""The chart's objects for the Prometheus Operator."""

import pytest
import yaml

from rackward.runtime.config.file import read_config
from support.kubernetes import CHART, kubernetes_lab

pytestmark = pytest.mark.full

BOTH = {
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}, "interval": "15s"},
    "prometheusRule": {"enabled": True, "labels": {"role": "true", "app.kubernetes.io/name": "alerts"}},
    "mode": "enforce",
    "agent": {"enabled": True},
}


@pytest.fixture(scope="module")
def lab():
    with kubernetes_lab(racks=1, rack_size=1) as started:
        yield started


def monitoring(lab, **values):
    return {one["kind"]: one for one in lab.render_chart(**values) if "coreos" in one["apiVersion"]}


def test_each_is_made_only_when_asked_for(lab):
    assert not monitoring(lab)
    assert not monitoring(lab, podMonitor=None, prometheusRule=None)  # the values of an older release
    assert list(monitoring(lab, podMonitor={"enabled": True})) == ["PodMonitor"]
    assert list(monitoring(lab, prometheusRule={"enabled": True})) == ["PrometheusRule"]


def test_the_monitor_selects_just_the_pods_that_serve_metrics(lab):
    monitor = monitoring(lab, **BOTH)["PodMonitor"]
    [endpoint], wanted = monitor["spec"]["podMetricsEndpoints"], monitor["spec"]["selector"]["matchLabels"]
    pods = [one["spec"]["template"] for one in lab.render_chart(**BOTH) if "template" in one.get("spec", {})]

    [pod] = [pod for pod in pods if wanted.items() <= pod["metadata"]["labels"].items()]
    [container] = pod["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert f":{ports[endpoint['port']]}" in container["args"]
    assert (endpoint["interval"], monitor["metadata"]["labels"]["release"]) == ("15s", "prometheus")


def test_the_rule_has_the_alerts_that_are_tested_and_the_labels_of_the_site(lab):
    rule = monitoring(lab, **BOTH)["PrometheusRule"]

    assert rule["spec"] == yaml.safe_load((CHART.parents[1] / "monitoring/alerts.yaml").read_text())
    assert BOTH["prometheusRule"]["labels"].items() < rule["metadata"]["labels"].items()


@pytest.mark.parametrize("value", [None, False, True])
def test_metrics_name_jobs_and_nodes_only_when_asked_to(lab, tmp_path, value):
    objects = lab.render_chart(**({} if value is None else {"namesInMetrics": value}))
    [config] = [one for one in objects if one["metadata"]["name"] == "rackward-config"]
    (tmp_path / "rackward.toml").write_text(config["data"]["rackward.toml"])

    assert read_config(tmp_path / "rackward.toml").names_in_metrics is bool(value)
