import asyncio
import json
import subprocess
import sys

import pytest
from aiohttp import web

from rackward.adapters.kubernetes.api import client
from rackward.adapters.kubernetes.api.client import Api, ApiError
from rackward.adapters.kubernetes.api.objects import Node, Pod
from support.kube_script import Stream, page, refusal, scripted, thing, write_kubeconfig
from support.kubernetes import kubernetes_lab
from support.nats import eventually

NODES = "/api/v1/nodes"
AT_ONCE = {"Retry-After": "0"}


@pytest.fixture
async def script(tmp_path):
    async with scripted(tmp_path) as script:
        yield script


@pytest.fixture
def api(script):
    return Api(script.kubeconfig)


@pytest.fixture(scope="module")
def lab():
    with kubernetes_lab(racks=1) as lab:
        yield lab


async def refused(call):
    with pytest.raises(ApiError) as caught:
        await call
    return caught.value


async def test_a_throttled_call_waits_as_long_as_it_is_told(script, api, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    script.reply(refusal(429, headers={"Retry-After": "3"}), web.Response(body=b"done"))
    assert await api.call("POST", "/pods/a/eviction", {}) == b"done"
    assert 3 <= max(pauses) <= 3.6


@pytest.mark.parametrize(("wait", "requests"), [("0", 6), ("3600", 1)])
async def test_throttling_is_borne_only_so_long(script, api, wait, requests):
    script.reply(*(refusal(429, "slow down", {"Retry-After": wait}) for _ in range(7)))
    error = await refused(api.call("GET", NODES))
    assert (error.status, len(script.requests)) == (429, requests)
    assert "slow down" in str(error)


async def test_a_budget_refuses_an_eviction_at_once(script, api):
    script.reply(refusal(429, headers=AT_ONCE, details={"causes": [{"reason": "DisruptionBudget"}]}), page(1))
    assert (await refused(api.call("POST", "/pods/a/eviction", {}))).status == 429


async def test_a_write_that_may_have_happened_is_not_repeated(script, api):
    async def hang_up(request):
        request.transport.abort()
        return web.Response()

    script.reply(hang_up, page(1))
    assert (await refused(api.call("PATCH", NODES, {}))).status == 0


async def test_a_redirect_is_not_followed(script, api):
    script.reply(web.Response(status=302, headers={"Location": "/elsewhere"}), page(1))
    assert (await refused(api.call("GET", NODES))).status == 302


async def test_a_silent_server_is_unreachable(api, monkeypatch):
    monkeypatch.setattr(client, "CALL_TIMEOUT", 0.05)
    error = await refused(api.call("GET", NODES))
    assert error.status == 0
    assert "no answer in time" in str(error)


async def test_a_sign_in_page_is_not_an_empty_list(script, api):
    script.reply(web.Response(text="<html>"), web.json_response({}))
    for _ in range(2):
        assert "not what Kubernetes sends" in str(await refused(api.list(NODES, Node)))


async def test_a_list_starts_again_when_its_pages_expire_and_at_last_asks_for_one_piece(script, api):
    for _ in range(2):
        script.reply(page(1, thing("old", 1), more="next"), refusal(410))
    script.reply(page(9, thing("new", 8)))
    nodes, version = await api.list(NODES, Node)
    assert ([node.metadata.name for node in nodes], version) == (["new"], "9")
    assert [sorted(request.query) for request in script.requests] == [
        ["limit"],
        ["continue", "limit"],
    ] * 2 + [[]]


async def test_calls_queue_beyond_the_limit(script, api, monkeypatch):
    monkeypatch.setattr(client, "CONCURRENCY", 3)
    answered, open_at_once, gate = [], [], asyncio.Event()

    async def slow(request):
        open_at_once.append(len(script.requests) - len(answered))
        await gate.wait()
        answered.append(request)
        return page(1)

    script.always = slow
    calls = asyncio.gather(*(api.call("GET", NODES) for _ in range(12)))
    await eventually(lambda: len(script.requests) >= 3)
    gate.set()
    await calls
    assert max(open_at_once) == 3


async def test_connections_last_until_the_last_user_leaves(script, api):
    script.reply(page(1), page(1), page(1))
    async with api:
        async with api:
            await api.call("GET", NODES)
        await api.call("GET", NODES)
        first, second = (request.protocol for request in script.requests)
        assert first is second
    await eventually(lambda: first.transport is None)
    async with api:
        assert await api.call("GET", NODES)


async def test_the_proxy_is_used_and_its_password_is_not_shown(script, tmp_path):
    proxy = script.url.replace("//", "//me:hunter2@")
    cluster = {"server": script.url.replace("http", "https"), "proxy-url": proxy}
    script.reply(web.Response(status=407))
    error = await refused(Api(write_kubeconfig(tmp_path / "proxied", cluster)).call("GET", NODES))
    assert script.requests[0].method == "CONNECT"
    assert "the proxy answered 407" in str(error)
    assert "hunter2" not in str(error)


def test_importing_needs_no_aiohttp():
    code = "import sys, rackward.adapters.kubernetes.api.informer; print('aiohttp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.full
async def test_a_real_server_pages(lab, monkeypatch):
    monkeypatch.setattr(client, "PAGE", 5)
    api = Api(str(lab.kubeconfig))
    nodes, _ = await api.list(NODES, Node)
    assert [node.metadata.name for node in nodes] == lab.racks["r001"]


@pytest.mark.full
async def test_a_real_server_takes_both_patches_and_explains_a_refusal(lab):
    api, node = Api(str(lab.kubeconfig)), f"{NODES}/r001-n01"
    await api.call("PATCH", node, {"metadata": {"labels": {"a": "1"}}})
    reply = await api.call("PATCH", node, [{"op": "add", "path": "/metadata/labels/b", "value": "2"}])
    assert json.loads(reply)["metadata"]["labels"].items() >= {("a", "1"), ("b", "2")}
    error = await refused(api.call("PATCH", node, {"metadata": {"resourceVersion": "1"}}))
    assert error.status == 409
    assert "the object has been modified" in str(error)


@pytest.mark.full
async def test_a_real_budget_is_asked_once(lab):
    lab.submit("kept", 1, managed=False)
    lab.running("kept", 1)
    spec = {"minAvailable": 1, "selector": {}}
    lab.create({"kind": "PodDisruptionBudget", "metadata": {"name": "all"}, "spec": spec})
    name = lab.pods("kept")[0]["metadata"]["name"]
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/default/pods/{name}/eviction"
    assert (await refused(Api(str(lab.kubeconfig)).call("POST", path, body))).status == 429
    assert lab.requests("admin").count(f"create {path}") == 1


async def test_a_bookmark_of_pods_is_read_although_its_containers_are_null(script):
    script.reply(Stream().send("BOOKMARK", thing("", 7) | {"spec": {"containers": None}}).end())

    async with Api(script.kubeconfig, "").watch("/api/v1/pods", Pod, "1") as events:
        seen = [(change, pod.metadata.resource_version) async for change, pod in events]

    assert seen == [("BOOKMARK", "7")]
