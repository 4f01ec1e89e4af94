"""Series that come and go, through the real exporters."""

from prometheus_client.parser import text_string_to_metric_families

from rackward.runtime.telemetry import exporting
from rackward.runtime.telemetry.named import MAX_NODES
from support.collector import collecting
from support.nats import eventually
from support.recording import Recording
from support.troubles import measured


async def test_names_still_appear_after_thousands_of_others_have_gone(monkeypatch):
    """The SDK's own gauges would lump together all after the first 2,000."""
    monkeypatch.setattr(exporting, "_PAGE_SECONDS", 0)
    s = Recording({f"r{number}-": 18 for number in range(125)})
    s.run_only("health")
    nodes, gone = sorted(s.cluster.nodes), []
    async with collecting() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "200")

        def sent():
            metric = collector.metrics.get("rackward.node.failed")
            pairs = (
                (pair for point in metric.gauge.data_points for pair in point.attributes) if metric else ()
            )
            return {pair.value.string_value for pair in pairs if pair.key == "node_name"}

        async with measured(s, pushed=True) as page:
            for start in range(0, len(nodes), MAX_NODES):
                failed = nodes[start : start + MAX_NODES]
                s.bring_back(*gone)
                s.fail(*failed)
                families = {each.name: each for each in text_string_to_metric_families(page().text)}
                samples = families["rackward_node_failed"].samples
                assert [sample.labels["node_name"] for sample in samples] == failed
                gone = failed
            await eventually(lambda: sent() == set(failed))
            s.bring_back(*gone)
            assert "rackward_node_failed" not in page().text
