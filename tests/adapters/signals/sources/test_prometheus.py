"""The prometheus source, against a real Prometheus that scrapes stand-in exporters."""

import time

import pytest

from rackward.adapters.signals.ports.counters import LIMITS
from rackward.adapters.signals.sources.prometheus import check_setup
from rackward.events import facts as f
from rackward.events.settings import Settings
from support.exporters import computed, metrics, never, node_exporter, prometheus
from support.nats import eventually
from support.ports import Tree
from support.shared import shared_data


async def rounds_until(bench, condition):
    """The news of all the rounds that it took."""
    facts = []

    async def reached():
        facts.extend(await bench.round(after=0))
        return condition()

    await eventually(reached)
    return facts


def checked(bench, *nodes):
    return lambda: all(bench.cluster.nodes[node].checkers for node in nodes)


async def test_faults_and_boots_come_through_prometheus_and_its_outage_silences_no_node(
    bench_of, served, tmp_path
):
    def page(boot, **fields):
        return metrics("a.example", GPU_RECOVERY_ACTION=0, **fields) + f"node_boot_time_seconds {boot}\n"

    booted = int(time.time()) - 5000
    served.pages["a"] = page(booted, XID_ERRORS=119, ECC_DBE_AGG_TOTAL="NaN", ROW_REMAP_PENDING="+Inf")
    with prometheus(tmp_path, served, ["a", "b"]) as url:
        bench = bench_of("a", "b", "c").start(f'kind = "prometheus"\nurl = "{url}"\nshort_names = true')
        facts = await rounds_until(bench, checked(bench, "a", "b"))
        [boot] = [fact for fact in facts if isinstance(fact, f.NodeBooted)]
        assert boot.node == "a" and boot.uptime >= 5000 and len(facts) == 3
        check, _ = await check_setup(bench.options, Settings())
        assert "2 hosts" in check.found

        # The new code is the lower, so the series of the old one must not linger.
        served.pages["a"] = page(booted, XID_ERRORS=79)
        [raised] = await rounds_until(bench, lambda: bench.signals("a"))
        assert (raised.signal, raised.latched) == ("prometheus:xid-79", True)

        bench.time += 100
        served.pages["a"] = page(int(time.time()) - 5)
        await rounds_until(bench, lambda: bench.cluster.nodes["a"].signals["prometheus:xid-79"].over)

        other = bench_of("a", "b").start(f'kind = "prometheus"\nurl = "{url}"\nlabels = {{job = \'d"\'}}')
        assert "no fresh DCGM series" in await other.failure_of_round()
    await bench.round()
    await bench.round(after=60)
    assert bench.signals("b") == bench.signals("c") == []  # Prometheus is down, which is no node's fault


async def test_the_exporters_own_series_come_through_prometheus(bench_of, served, tmp_path):
    def page(*xids, **watches):
        return metrics("a", ROW_REMAP_PENDING=0, GPU_RECOVERY_ACTION=0) + computed("a", xids, **watches)

    served.pages["a"] = page()
    with prometheus(tmp_path, served, ["a", "b"]) as url:
        bench = bench_of("a", "b").start(f'kind = "prometheus"\nurl = "{url}"\nlabels = {{job = "dcgm"}}')
        await rounds_until(bench, checked(bench, "a", "b"))
        _, series = await check_setup(bench.options, Settings())
        assert "on 'b', for lack of DCGM_EXP_XID_ERRORS_COUNT, DCGM_EXP_GPU_HEALTH_STATUS" in series.found

        served.pages["a"] = page(62, 45, ALL=("FALLEN_OFF_BUS", 20), NVLINK=("NVLINK_DOWN", 20))
        expected = {"prometheus:xid-62", "prometheus:gpu-lost", "prometheus:nvlink-down"}
        await rounds_until(bench, lambda: set(bench.signals("a")) == expected)

        served.pages["a"] = page()
        await rounds_until(bench, lambda: bench.signals("a") == ["prometheus:xid-62"])


async def test_a_sample_that_prometheus_still_serves_is_unknown_past_max_age(bench_of, served, tmp_path):
    """Samples with timestamps of their own are never marked stale, as with federation."""

    async def stamped(request):
        lines = [line for line in metrics("a").splitlines() if not line.startswith("#")]
        return "".join(f"{line} {stamp}\n" for line in lines)

    stamp = int(time.time() - 200) * 1000
    served.pages["a"] = stamped
    with prometheus(tmp_path, served, ["a"]) as url:
        patient = bench_of("a").start(f'kind = "prometheus"\nurl = "{url}"\nmax_age = "5m"')
        await rounds_until(patient, checked(patient, "a"))
        strict = bench_of("a").start(f'kind = "prometheus"\nurl = "{url}"')
        assert "no fresh DCGM series" in await strict.failure_of_round()


async def test_a_real_capture_is_clean_under_each_way_of_naming_its_node(bench_of, served, tmp_path):
    served.pages["t"] = shared_data("dcgm/gb200.txt").read_text()
    with prometheus(tmp_path, served, ["t"]) as url:
        toml = f'kind = "prometheus"\nurl = "{url}"\n'
        for node, naming in [
            ("lyris0073", "short_names = true"),
            ("t", 'node_label = "instance"'),
            ("n7", 'node_label = "instance"\nrename = {t = "n7"}'),
        ]:
            bench = bench_of(node).start(toml + naming)
            assert await rounds_until(bench, checked(bench, node)) == [f.NodeChecked(node, "prometheus")]
        shared = bench_of("lyris0073.east", "lyris0073.west").start(toml + "short_names = true")
        assert "no node can be read" in await shared.failure_of_round()


@pytest.mark.parametrize(
    ("page", "why"),
    [
        ("<html>", "not what Prometheus sends"),
        ('{"data": {"result": [1, "1"]}, "warnings": ["a store is down"]}', "may be partial"),
        (401, "status 401"),
        (never, "no answer in time"),
    ],
)
async def test_an_answer_that_cannot_be_trusted_is_a_failure(bench_of, served, page, why):
    served.pages["prom"] = page
    toml = (
        f'kind = "prometheus"\nurl = "http://{served.address}/prom"\ntimeout = {0.2 if page is never else 30}'
    )
    assert why in await bench_of("a").start(toml).failure_of_round()


def with_ports(*states, downed=0):
    """Node a, whose last port is a slower one for management."""
    lines = [f'node_infiniband_link_downed_total{{device="mlx5_0",port="1"}} {downed}']
    for index, state in enumerate(states):
        labels, rate = f'{{device="mlx5_{index}",port="1"}}', 25e9 if index == len(states) - 1 else 50e9
        lines.append(f"node_infiniband_state_id{labels} {state}")
        lines.append(f"node_infiniband_rate_bytes_per_second{labels} {rate}")
    return metrics("a", GPU_RECOVERY_ACTION=0) + "\n".join(lines) + "\n"


async def test_a_port_that_is_down_outlasts_a_restart_until_an_operator_clears_it(bench_of, served, tmp_path):
    served.pages["a"] = with_ports(4, 4, 1, 4, downed=255)
    with prometheus(tmp_path, served, ["a"]) as url:
        toml = f'kind = "prometheus"\nurl = "{url}"\nstable_for = 0'
        bench = bench_of("a").start(toml)
        assert await rounds_until(bench, checked(bench, "a")) == [f.NodeChecked("a", "prometheus")]

        served.pages["a"] = with_ports(4, 1, 1, 1, downed=255)
        [raised] = await rounds_until(bench, lambda: bench.signals("a"))
        assert (raised.signal, raised.fabric) == ("prometheus:port-down", "network")
        assert "1 of 2 ports are up" in raised.detail and "mlx5_1" in raised.detail

        node = bench.start(toml).cluster.nodes["a"]
        node.health, node.checked = "failed", False
        assert await bench.round() == await bench.round() == []  # so its GPUs alone have not checked it
        bench.fold([f.SignalCleared("a", "prometheus:port-down")])
        assert await bench.round() == [f.NodeChecked("a", "prometheus")]


@pytest.mark.full
async def test_a_real_node_exporter_shows_a_flap_that_ends_by_itself(bench_of, served, tmp_path):
    tree = Tree(tmp_path / "sys").like_a_real_node()
    with node_exporter(tree.root) as scrape, prometheus(tmp_path, served, ["a"]) as url:

        async def page(request):
            return metrics("a", GPU_RECOVERY_ACTION=0) + await scrape()

        served.pages["a"] = page
        bench = bench_of("a").start(f'kind = "prometheus"\nurl = "{url}"\nstable_for = 1\nnics = 8')
        assert await rounds_until(bench, checked(bench, "a")) == [f.NodeChecked("a", "prometheus")]

        for counter, limit in LIMITS.items():
            tree.count("mlx5_4", **{counter: 1000})
            [raised] = await rounds_until(bench, lambda: bench.signals("a"))
            assert raised.signal == f"prometheus:{limit.rule}" and counter in raised.detail
            await rounds_until(bench, lambda: not bench.signals("a"))

        tree.up("mlx5_4", rate=200)
        [raised] = await rounds_until(bench, lambda: bench.signals("a"))
        assert "200 Gb/s, and it had 400" in raised.detail
        tree.remove("mlx5_5")
        await rounds_until(bench, lambda: "prometheus:port-missing" in bench.signals("a"))
