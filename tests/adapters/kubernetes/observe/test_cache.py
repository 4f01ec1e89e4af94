"""The view and the reporter remember much. None of it may outlast what it was worked out from."""

import asyncio
import itertools
import random
import time
from types import SimpleNamespace

import msgspec
import pytest

from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.api.objects import Budget, Node, Pod, Workload
from rackward.adapters.kubernetes.observe import cache as module
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.fleet import switch_of
from rackward.adapters.kubernetes.observe.reports import Reporter
from rackward.adapters.kubernetes.observe.workloads.job import JOB
from rackward.adapters.kubernetes.options import Options
from rackward.events import facts as f
from rackward.state.cluster import Cluster
from support.kube_objects import INDEX, indexed_job, node, pod_template
from support.kube_script import Stream, page, scripted, thing

NODES = [f"r{rack}-n{slot}" for rack in range(2) for slot in range(3)]
JOBS = {"a": 2, "b": 2, "c": 3}


def some_node(dice, name):
    made = node(name, dice.choice([name[:2]] * 5 + ["r9"]))
    made["metadata"]["labels"]["kind"] = dice.choice("xxy")
    return made


def some_pod(dice, job, index):
    spec = {"nodeName": dice.choice(["", *NODES]), "nodeSelector": dice.choice([{}, {"kind": "x"}])}
    made = pod_template(gated=not spec["nodeName"], annotations={INDEX: str(index)}, pod_spec=spec)
    owner = {"apiVersion": "batch/v1", "kind": "Job", "uid": job, "controller": True}
    made["metadata"] |= {"name": f"{job}-{index}", "namespace": "default", "ownerReferences": [owner]}
    return made | {"status": {"phase": dice.choice(["Running"] * 3 + ["Succeeded"])}}


def change_something(dice, cache, version):
    job, name = dice.choice(list(JOBS)), dice.choice(NODES)
    hog = {"nodeName": name, "containers": [{"resources": {"requests": {"cpu": "144"}}}]}
    budget = {"spec": {"selector": {}}, "status": {"disruptionsAllowed": dice.choice([0, 9])}}
    informer, kind, made = dice.choices(
        [
            (cache.nodes, Node, some_node(dice, name)),
            (cache.pods, Pod, some_pod(dice, job, dice.randrange(JOBS[job] + 1))),
            (cache.pods, Pod, {"metadata": {"name": f"hog-{name}"}, "spec": hog}),
            (
                cache.workloads[JOB],
                Workload,
                indexed_job(job, JOBS[job], spec={"suspend": dice.random() < 0.2}),
            ),
            (cache.budgets, Budget, {"metadata": {"name": "all", "namespace": "default"}, **budget}),
        ],
        weights=[2, 6, 2, 1, 1],
    )[0]
    uid = job if kind is Workload else f"uid-{version}"
    made["metadata"] |= {"uid": uid, "resourceVersion": str(version)}
    item = msgspec.convert(made, kind)
    informer._apply("MODIFIED", item)
    if kind is Pod and dice.random() < 0.3:
        informer._apply("DELETED", item)


def findings(reporter, observed):
    """What is said of the gangs that exist, less the revisions, which depend on what was said before."""
    facts, present = reporter.full_report(observed), reporter.jobs(observed)
    terms = {present[one.job].name: one.terms for one in facts if isinstance(one, f.JobChanged)}
    seen = (one for one in facts if isinstance(one, f.AllocationSeen))
    return terms, {present[one.job].name: one.nodes for one in seen}


@pytest.mark.parametrize("seed", range(3))
def test_what_is_remembered_gives_the_same_report_as_a_fresh_start(seed):
    dice, options, around = random.Random(seed), Options(), SimpleNamespace(cluster=Cluster(), now=time.time)
    cache, reporter, compared = ClusterCache(options), Reporter(options, around), 0
    for version in range(250):
        change_something(dice, cache, version)
        fresh = ClusterCache(options)
        for theirs, ours in zip(fresh._informers, cache._informers, strict=True):
            theirs._replace(ours.items)

        observed, expected = cache._read(), fresh._read()

        assert observed.gangs == expected.gangs and observed.pods == expected.pods
        for said, due in zip(
            findings(reporter, observed), findings(Reporter(options, around), expected), strict=True
        ):
            assert due.items() <= said.items()
            compared += len(due)
    assert compared > 300


def test_a_gang_in_which_nothing_changed_is_not_built_again():
    cache = ClusterCache(Options())
    for job in "ab":
        cache.workloads[JOB]._store(
            msgspec.convert(
                indexed_job(job, 2) | {"metadata": {"name": job, "namespace": "default", "uid": job}},
                Workload,
            )
        )
    before = cache._read().gangs

    cache.pods._store(msgspec.convert(some_pod(random.Random(0), "a", 0), Pod))

    after = cache._read().gangs
    assert after["default/b"] is before["default/b"] and len(after["default/a"].pods) == 1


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
