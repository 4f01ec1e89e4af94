"""What the cache does after a stall, and what it reads of a node."""

import asyncio
import itertools
import time
from types import SimpleNamespace

import msgspec
import pytest

from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.api.objects import Node
from rackward.adapters.kubernetes.observe import cache as module
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.fleet import switch_of
from rackward.adapters.kubernetes.options import Options
from support.kube_script import Stream, page, scripted, thing


async def test_after_a_standstill_nothing_is_written_until_all_is_listed_again(tmp_path, monkeypatch):
    versions, offset = itertools.count(1), [0.0]

    async def answer(request):
        if "watch" in request.query:
            return await Stream()(request)  # open, and with no news
        return page(version := next(versions), *[thing("n", version)] * request.path.endswith("/nodes"))

    clocks = SimpleNamespace(
        time=time.time, thread_time=lambda: 0.0, monotonic=lambda: time.monotonic() + offset[0]
    )
    monkeypatch.setattr(module, "time", clocks)
    async with scripted(tmp_path) as script, asyncio.timeout(60):
        script.always = answer
        async with ClusterCache(Options(kubeconfig=script.kubeconfig)) as cache:
            before, gaps = await cache.observe(), cache.gaps

            offset[0] += 2 * module.STALL_SECONDS

            with pytest.raises(ApiError, match="was stalled"):
                await cache.api.call("DELETE", "/stale")
            assert (await cache.observe()).nodes != before.nodes and cache.gaps > gaps
            await cache.api.call("DELETE", "/fresh")
    assert [request.path for request in script.requests if request.method != "GET"] == ["/fresh"]


@pytest.mark.parametrize("layers", [3, 4])
def test_the_switch_on_aws_is_the_last_layer(layers):
    labels = {f"topology.k8s.aws/network-node-layer-{n}": f"nn-{n}" for n in range(1, layers + 1)}
    assert switch_of(msgspec.convert({"metadata": {"labels": labels}}, Node)) == f"nn-{layers}"
