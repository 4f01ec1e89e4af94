"""Real processes, with a real Prometheus and a stand-in collector."""

import asyncio
import json
import math
import os
import re
import shutil
import socket
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import aiohttp
import pytest
import yaml

from rackward.analysis.measures.log_measures import Measures
from rackward.analysis.text import plain
from rackward.events import facts as f
from rackward.events.commit import decode
from rackward.events.progress import StepAt
from rackward.runtime.log.follower import Log, until
from rackward.runtime.service import PARTS
from rackward.runtime.tasks import tasks
from rackward.runtime.telemetry.named import MAX_NAME, MAX_NODES, NAMED
from rackward.runtime.telemetry.pages import listening, parse_address
from rackward.state.cluster import Cluster
from rackward.state.views import job_state
from support.collector import collecting
from support.nats import eventually, free_ports, read_all
from support.scenario import job_spec
from support.troubles import ODD, measured, troubled

ROOT = Path(__file__).parents[2]
WITH_NAMES = {f"rackward_{name.replace('.', '_')}" for name in NAMED}


@pytest.fixture(autouse=True)
def otel(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)

    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"OTEL_{name}", str(value))

    set_variables(BSP_SCHEDULE_DELAY=50, METRIC_EXPORT_INTERVAL=200)
    return set_variables


@pytest.fixture
def config(stream, nats_url, tmp_path):
    path = tmp_path / "rackward.toml"
    policy = "checkpoint_time = 0.1\nrestart_time = 0.05"
    path.write_text(f'cluster = "{stream.cluster}"\n[nats]\nurl = "{nats_url}"\n[policy]\n{policy}\n')
    return path


@asynccontextmanager
async def following(stream):
    log = Log(stream)
    await log.load()
    async with tasks() as start:
        start(log.follow())
        await until(log, lambda: log.cluster.ready and not log.cluster.unracked)
        yield log


@pytest.fixture
def scraping(spawn, tmp_path):
    """An address for `--listen`, and the URL of a Prometheus that scrapes it and has the alert rules."""
    if (program := shutil.which("prometheus")) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs prometheus on PATH")
    target, own = (f"127.0.0.1:{port}" for port in free_ports(2))
    job = {"job_name": "rackward", "scrape_interval": "200ms", "static_configs": [{"targets": [target]}]}
    settings = {"scrape_configs": [job], "rule_files": [str(ROOT / "deploy/monitoring/alerts.yaml")]}
    settings["global"] = {"evaluation_interval": "500ms"}
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={own}"]
    spawn(*flags, "--scrape.discovery-reload-interval=100ms", program=program)
    return target, f"http://{own}"


async def ask(session, url, cluster, query):
    try:
        async with session.get(
            f"{url}/api/v1/query", params={"query": query.replace("$cluster", cluster)}
        ) as got:
            if got.status == 503:  # it is starting
                return []
            assert got.status == 200, await got.text()
            return (await got.json())["data"]["result"]
    except aiohttp.ClientConnectionError:
        return []


def dashboard_queries(named):
    """Those that need `names_in_metrics`, or the others."""
    panels = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())["panels"]
    chosen = [panel for panel in panels if ("names_in_metrics" in panel.get("description", "")) == named]
    assert chosen
    return [target["expr"] for panel in chosen for target in panel["targets"]]


async def submit(log, name, nodes, wait=True, **more):
    await log.report("test", [f.JobSubmitted(name, job_spec(name=name, nodes=nodes, **more))])
    await until(log, lambda: not wait or job_state(log.cluster.jobs[name]) == "running")


async def break_node_of(log, name):
    """With a fact that has no trace, as an agent's. Returns the node once the job runs again."""
    job = log.cluster.jobs[name]
    node = job.nodes[0]
    await log.report("test", [f.SignalRaised(node, "xid-79", "fatal")])
    await until(log, lambda: node not in job.nodes and job_state(job) == "running")
    return node


def ancestry(span, spans):
    """From the root down, or None while a span of it has not arrived."""
    if not span.parent:
        return [span]
    parent = next((each for each in spans if (each.trace, each.id) == (span.trace, span.parent)), None)
    above = parent and ancestry(parent, spans)
    return above and [*above, span]


async def test_one_trace_follows_a_fault_through_separate_processes(spawn, stream, config, otel, capfd):
    async with collecting() as collector:
        otel(EXPORTER_OTLP_ENDPOINT=collector.url)
        for part in set(PARTS) - {"defrag"}:
            otel(SERVICE_NAME=part)
            spawn("run", "--config", config, "--only", part)
        async with following(stream) as log:
            await submit(log, "llm", 16)
            node = await break_node_of(log, "llm")

        def chain():
            chains = (ancestry(span, collector.spans) for span in collector.spans if span.name == "running")
            return next((each for each in chains if each and each[0].name == "signal_raised"), None)

        await eventually(lambda: chain() and "rackward.pool.occupancy" in collector.metrics)
        assert [(span.name, span.resource["service.name"]) for span in chain()] == [
            ("signal_raised", "health"),
            ("node_failed", "health"),
            ("node_swapped", "hotswap"),
            ("running", "backend"),
        ]
        signal, _, swap, _ = chain()
        assert signal.attributes["rackward.node"] == swap.attributes["rackward.old"] == node
        await eventually(
            lambda: any(s.name == "call to the backend" and s.parent == swap.id for s in collector.spans)
        )
        trace = [span for span in collector.spans if span.trace == signal.trace]
        assert all(ancestry(span, trace) for span in trace)
        assert len({span.id for span in trace}) == len(trace)
    stated = [decode(message, 0, 0).commit.trace for message in await read_all(stream)]
    assert f"00-{swap.trace}-{swap.id}-01" in stated
    assert re.search(f"node_swapped .*trace_id='{swap.trace}'", capfd.readouterr().err)


async def test_prometheus_scrapes_and_every_dashboard_query_returns_data(spawn, stream, config, scraping):
    address, url = scraping
    endpoint = config.with_name("endpoint.url")  # any server will do, for the metrics of notifications
    endpoint.write_text(url.replace("http", "json", 1))
    config.write_text(f'{config.read_text()}[[notify]]\nurl_file = "{endpoint}"\n')
    spawn("run", "--config", config, "--listen", address)
    async with aiohttp.ClientSession() as session, following(stream) as log:
        series = partial(ask, session, url, stream.cluster)

        async def values(query):
            return [float(each["value"][1]) for each in await series(query)]

        async def scraped():
            return await values("rackward_log_sequence") == [log.cluster.seq]

        for name in ("llm-a", "llm-b"):  # a rate needs a change between two scrapes
            await submit(log, name, 16)
            await break_node_of(log, name)
            await eventually(scraped)
        await log.append("test", [f.ProgressSeen("llm-a", StepAt(9, 0), StepAt(1, 0.1))], "test")
        await submit(log, "too-late", 16 * len(log.cluster.racks), wait=False)
        await until(log, lambda: log.cluster.jobs["too-late"].phase == "queued")
        await eventually(scraped)

        await eventually(lambda: series("rackward_notifications_waiting"))
        for query in dashboard_queries(named=False):
            assert any(map(math.isfinite, await values(query))), query
        everything = [each["metric"] for each in await series('{__name__=~"rackward_.*"}')]
        names = {labels["__name__"] for labels in everything}
        [group] = yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())["groups"]
        for rule in group["rules"]:
            assert set(re.findall(r"rackward_\w+", rule["expr"])) <= names | WITH_NAMES
        assert _listed("Metrics") == {re.sub("_(bucket|sum|count)$", "", n) for n in names}
        private = {*log.cluster.jobs, *log.cluster.nodes}
        assert private.isdisjoint(value for labels in everything for value in labels.values())

        assert await values("rackward_swaps_total") == await values("rackward_pool_down_nodes") == [2]
        assert await values("rackward_rack_spares") == [1, 1]
        assert await values("rackward_pool_occupancy") == [32 / (len(log.cluster.nodes) - 2)]
        report, cluster = Measures(), Cluster()
        for message in await read_all(stream):
            report.apply(cluster, decode(message, cluster.time, 0))
        report.finish(cluster, log.now())
        assert await values("rackward_recovery_seconds_count") == [report.recovery.count] == [2]
        both = pytest.approx([report.recovery.median + report.recovery.longest], abs=0.002)
        assert await values("rackward_recovery_seconds_sum") == both


def _listed(title):
    section = (ROOT / "docs/operate/telemetry.md").read_text().split(f"## {title}\n")[1].split("\n## ")[0]
    names = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", section, re.M)))
    return {f"rackward_{name}" for name in names}


async def test_prometheus_names_each_trouble_in_the_dashboard_and_in_alerts(scraping):
    """From a scenario, since some of the troubles take days."""
    address, url = scraping
    expected = {
        "JobDegraded": 'Job "broken" (id "broken") ',
        "JobStalled": 'Job "silent" (id "silent") ',
        "JobShrunken": 'Job "elastic" (id "elastic") ',
        "JobWaiting": 'Job "a \\"b\\" ',
        "NodeQuarantined": "Node e01 of rack e ",
        "ProvingStuck": "Node e02 of rack e ",
    }
    async with (
        aiohttp.ClientSession() as session,
        measured(troubled()) as page,
        listening(parse_address(address), {"/metrics": page}),
    ):
        series = partial(ask, session, url, "default")
        await eventually(lambda: series('ALERTS{alertname="RackwardJobWaiting", alertstate="firing"}'))
        for alert in expected:  # each group of rules is evaluated at times of its own
            await eventually(partial(series, f'ALERTS{{alertname="Rackward{alert}"}}'))
        for query in dashboard_queries(named=True):
            assert await series(query), query
        names = {each["metric"]["__name__"] for each in await series('{__name__=~"rackward_.*"}')}
        assert _listed("Naming jobs and nodes") == WITH_NAMES <= names
        async with session.get(f"{url}/api/v1/alerts") as answer:
            alerts = (await answer.json())["data"]["alerts"]
    said = {(each["labels"]["alertname"], each["annotations"]["summary"]) for each in alerts}
    for alert, words in expected.items():
        [summary] = [text for name, text in said if name == f"Rackward{alert}"]
        assert summary.startswith(words) and summary.isprintable()
    assert sum(name == "RackwardNodeFailed" for name, _ in said) == 6


@pytest.mark.full
async def test_with_the_setting_a_process_names_odd_jobs_and_some_of_thousands_of_nodes(
    spawn, stream, config, scraping
):
    address, url = scraping
    config.write_text(f"names_in_metrics = true\n{config.read_text()}[backend]\nracks = 170\n")
    spawn("run", "--config", config, "--listen", address)
    async with aiohttp.ClientSession() as session, following(stream) as log:
        series = partial(ask, session, url, stream.cluster)

        async def has(query, label, expected):
            return sorted(each["metric"][label] for each in await series(query)) == expected

        await submit(log, ODD, 16)
        nodes = sorted(log.cluster.nodes)
        await log.report("test", [f.VerdictRequested(node, "fail") for node in nodes])
        await eventually(lambda: series(f"rackward_pool_down_nodes == {len(nodes)}"))
        await eventually(lambda: has("rackward_job_degraded", "job_id", [ODD]))
        assert await has("rackward_job_degraded", "job_name", [plain(ODD)[:MAX_NAME]])
        assert len(await series("rackward_node_failed")) == MAX_NODES
        assert await series(f'rackward_pool_unnamed{{metric="node_failed"}} == {len(nodes) - MAX_NODES}')

        await log.report("test", [f.VerdictRequested(node, "return") for node in nodes[:-1]])
        await eventually(lambda: has("rackward_node_failed", "node_name", nodes[-1:]))
        await log.report("test", [f.CancelRequested(ODD)])
        await eventually(lambda: has("rackward_job_degraded", "job_id", []))


@pytest.mark.full
async def test_a_collector_that_hangs_holds_up_neither_a_repair_nor_a_stop(spawn, stream, config, otel):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        deaf.setblocking(False)
        # Anything that waited for an export would wait for longer than the test may take.
        otel(EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{deaf.getsockname()[1]}", EXPORTER_OTLP_TIMEOUT=3600)
        process = spawn("run", "--config", config)
        async with following(stream) as log:
            accept = asyncio.get_running_loop().sock_accept
            with (await accept(deaf))[0], (await accept(deaf))[0]:  # traces and metrics
                await submit(log, "llm", 16)
                await break_node_of(log, "llm")
                process.terminate()
                await eventually(lambda: process.poll() is not None)
    assert process.returncode == 0


@pytest.mark.full
async def test_a_collector_that_refuses_costs_one_warning_with_no_secret(spawn, config, otel, capfd):
    async with collecting() as collector:
        collector.status = 401
        otel(EXPORTER_OTLP_ENDPOINT=collector.url, EXPORTER_OTLP_HEADERS="hunter2", METRIC_EXPORT_INTERVAL=20)
        process = spawn("run", "--config", config)
        await eventually(lambda: collector.requests > 10)
        process.terminate()
        await eventually(lambda: process.poll() is not None)
    printed = capfd.readouterr().err
    assert printed.count("telemetry is being lost") == 1 and len(printed.splitlines()) <= 2
    assert "hunter2" not in printed


@pytest.mark.parametrize("disabled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_opentelemetry_is_not_imported_while_it_is_off(output, otel, tmp_path, disabled):
    listen = []
    if disabled:
        otel(SDK_DISABLED="true")
        listen = ["--listen", f"127.0.0.1:{free_ports(1)[0]}"]
    code = (
        "import atexit, sys; from rackward.cli.main import main; atexit.register(print, sys.modules); main()"
    )
    up = ("up", "--racks", 1, "--exit-when-done", "--data-dir", tmp_path / "up", *listen)
    modules = output("-c", code, *up, program=sys.executable)
    assert "'rackward.runtime.log.follower'" in modules and "'opentelemetry'" not in modules
