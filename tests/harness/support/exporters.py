"""Stand-in dcgm-exporters on one loopback port, and a real Prometheus that scrapes them."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
from collections import Counter
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import pytest
from aiohttp import web

from support.nats import free_ports


def metrics(host, gpus=4, **fields):
    """A healthy node's page, with `fields` (less their DCGM_FI_DEV_) changed on GPU 0."""
    healthy = {"GPU_TEMP": 30, "XID_ERRORS": 0, "ROW_REMAP_FAILURE": 0, "ECC_DBE_VOL_TOTAL": 0}
    lines = []
    for field in healthy | fields:
        lines.append(f"# TYPE DCGM_FI_DEV_{field} gauge")
        for gpu in range(gpus):
            value = (healthy | fields if gpu == 0 else healthy).get(field, 0)
            labels = (
                f'gpu="{gpu}",UUID="GPU-{host}-{gpu}",pci_bus_id="00000000:0{gpu}:00.0",Hostname="{host}"'
            )
            if field == "XID_ERRORS":  # as the exporter does, so a new Xid is a new series
                labels += f',err_code="{value}"'
            lines.append(f"DCGM_FI_DEV_{field}{{{labels}}} {value}")
    return "\n".join(lines) + "\n"


def computed(host, xids=(), **watches):
    """The exporter's own series for GPU 0: the Xids of its window, and each watch's (code, result)."""
    gpu = f'gpu="0",UUID="GPU-{host}-0",pci_bus_id="00000000:00:00.0",Hostname="{host}"'
    counts = [(f',xid="{code}"', count) for code, count in Counter(xids).items()] or [("", 0)]
    lines = [f'DCGM_EXP_XID_ERRORS_COUNT{{{gpu},window_size_in_ms="300000"{xid}}} {n}' for xid, n in counts]
    for watch, (code, result) in (dict.fromkeys(("ALL", "MEM", "NVLINK"), ("OK", 0)) | watches).items():
        labels = f'{gpu},health_error_code="DCGM_FR_{code}",health_watch="{watch}"'
        lines.append(f"DCGM_EXP_GPU_HEALTH_STATUS{{{labels}}} {result}")
    return "\n".join(lines) + "\n"


class Exporters:
    """`pages[node]` is text, an HTTP status, or an async function that answers. The default is healthy."""

    def __init__(self, port):
        self.address = f"127.0.0.1:{port}"
        self.url = f"http://{self.address}/{{node}}/metrics"
        self.pages = {}
        self.scrapes = Counter()

    async def answer(self, request):
        node = request.match_info["node"]
        self.scrapes[node] += 1
        page = self.pages[node] if node in self.pages else metrics(node)
        if callable(page):
            page = await page(request)
        if isinstance(page, int):
            return web.Response(status=page, headers={"Location": "/elsewhere/metrics"})
        return web.Response(text=page)


@asynccontextmanager
async def exporters():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        served, app = Exporters(listener.getsockname()[1]), web.Application()
        app.router.add_get("/{node}/{rest:.*}", served.answer)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        try:
            yield served
        finally:
            await runner.cleanup()


async def never(request):
    await asyncio.Event().wait()


def _installed(name):
    if (program := shutil.which(name)) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {name} on PATH")
    return program


def _free_address():
    return f"127.0.0.1:{free_ports(1)[0]}"


@contextmanager
def node_exporter(sysfs):
    """A function that gives the InfiniBand series of a real one, which reads `sysfs` for /sys."""
    program, address = _installed("prometheus-node-exporter"), _free_address()
    flags = ["--collector.disable-defaults", "--collector.infiniband", f"--path.sysfs={sysfs}"]

    async def scrape():
        async with aiohttp.request("GET", f"http://{address}/metrics") as response:
            return await response.text()

    process = subprocess.Popen([program, *flags, f"--web.listen-address={address}"])
    try:
        yield scrape
    finally:
        process.kill()
        process.wait()


@contextmanager
def prometheus(folder, served, nodes, interval="200ms"):
    """Its URL. Each target's `instance` is NODE:9400, as with an exporter on each node."""
    program = _installed("prometheus")
    targets = [
        {
            "targets": [served.address],
            "labels": {"__metrics_path__": f"/{n}/metrics", "instance": f"{n}:9400"},
        }
        for n in nodes
    ]
    job = {"job_name": "dcgm", "scrape_interval": interval, "static_configs": targets}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = _free_address()
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
    flags.append("--scrape.discovery-reload-interval=100ms")
    with (folder / "prometheus.log").open("w") as log:
        process = subprocess.Popen([program, *flags], cwd=folder, stderr=log)
    try:
        yield f"http://{address}"
    finally:
        process.kill()
        process.wait()
