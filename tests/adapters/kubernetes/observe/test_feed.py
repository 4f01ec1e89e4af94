"""Views and reports are made from what has changed. They must always equal those that are made afresh."""

import random
from contextlib import ExitStack

import msgspec
import pytest

from rackward.adapters.base.changes import new_facts
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act.fences import RackNodes
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.changes import Changed, Journal
from rackward.adapters.kubernetes.observe.extras import EVERYTHING
from rackward.adapters.kubernetes.observe.feed import ChangeFeed
from rackward.adapters.kubernetes.observe.records import Record, record_name
from rackward.adapters.kubernetes.observe.reports import Reporter
from rackward.adapters.kubernetes.options import Options
from rackward.events import facts as f
from support.kube_objects import CLIQUE, GPU, HOSTNAME, INDEX, condition, indexed_job, node, pod_template
from support.scenario import Scenario
from support.workloads import JOBSET, jobset

NODES = [f"r{rack}-n{slot}" for rack in range(2) for slot in range(4)]
JOBS = {"a": 2, "b": 2, "c": 3, "d": 1}
KUEUE = "kueue.x-k8s.io/v1beta2"


class Site(Scenario):
    """The real adapter's reports reach the real controllers. Nobody carries out what those decide."""

    def __init__(self, mode="enforce"):
        self.listeners, self.version, self.uids = [], 0, {}
        super().__init__({}, mode=mode, rack_size=4, max_slice=3, spares=1)
        self.host.reconcile = lambda *_: None
        self.cache, self.reporter = ClusterCache(Options()), Reporter(Options(), self)
        self.feed = ChangeFeed(self.cache, self).__enter__()
        for name in NODES:
            self.put(self.cache.nodes, node(name, name[:2]))

    def now(self):
        return self.world.now

    def listen(self, listener):
        self.listeners.append(listener)
        return ExitStack()

    def _fold(self, cluster, entry):
        changes = super()._fold(cluster, entry)
        for listener in self.listeners:
            listener(changes)
        return changes

    def workloads(self, kind):
        return next(each for known, each in self.cache.workloads.items() if known.name == kind)

    def put(self, informer, made, gone=False):
        self.version += 1
        meta = made["metadata"]
        if informer is not self.cache.nodes:
            meta.setdefault("namespace", "default")
        key = (informer, meta["name"])
        born = self.uids.setdefault(key, self.version)
        meta |= {"uid": f"{born:06}", "resourceVersion": str(self.version)}
        informer._apply("DELETED" if gone else "MODIFIED", msgspec.convert(made, informer.kind))
        if gone:
            del self.uids[key]

    def owner(self, name, kind="Job"):
        version = "batch/v1" if kind == "Job" else "jobset.x-k8s.io/v1alpha2"
        uid = f"{self.uids.get((self.workloads(kind), name), 0):06}"
        return {"apiVersion": version, "kind": kind, "name": name, "uid": uid, "controller": True}

    def report(self):
        """Until the log has it all. Returns the view, and all that was said."""
        observed, said = self.cache._read(), []
        while True:
            facts = self.reporter.report_of(observed, self.feed.take(observed))
            said += facts
            if not (news := new_facts(self.cluster, facts)):
                return observed, said
            self.tell(*news, by="kubernetes")


def some_node(dice, site):
    made = node(name := dice.choice(NODES), name[:2])
    made["metadata"]["labels"] |= dice.choice([{}] * 6 + [{"kind": "x"}] * 3 + [{CLIQUE: ""}, {CLIQUE: "r9"}])
    made["spec"] = dice.choice([{}] * 6 + [{"unschedulable": True}, {"taints": [{"key": "theirs"}]}])
    made["status"]["conditions"] = [condition("Ready", dice.choice(["True"] * 4 + ["Unknown"]))]
    return site.cache.nodes, made


def rank(site, job, index, place="", **more):
    spec = {"nodeName": place, "nodeSelector": {HOSTNAME: place}} if place else {}
    notes = {INDEX: str(index)} | ({names.PINNED: job} if place else {})
    made = pod_template(gated=not place, annotations=notes, pod_spec=spec, gpus=4 - 3 * (job == "d"), **more)
    made["metadata"] |= {"name": f"{job}-{index}", "ownerReferences": [site.owner(job)]}
    return made | {"status": {"phase": "Running" if place else "Pending"}}


def some_rank(dice, site):
    job, place = dice.choice(list(JOBS)), dice.choice(["", dice.choice(NODES)])
    labels = dice.choice([{}] * 6 + [{names.RETIRED: "true"}, {names.GANG: "a"}, {"app": "x"}, {"app": "x"}])
    made = rank(site, job, dice.randrange(JOBS[job] + 1), place, labels=labels | {f"{JOBSET}job-index": "0"})
    made["spec"].setdefault("nodeSelector", dice.choice([{}, {}, {"kind": "x"}]))
    if dice.random() < 0.1:
        made["status"]["phase"] = "Succeeded"
    return site.cache.pods, made


def some_other_pod(dice, site):
    asked = dice.choice([{"cpu": "144"}, {"cpu": "1"}, {"memory": "900Gi"}, {GPU: "4"}])
    spec = {"nodeName": dice.choice(["", *NODES]), "containers": [{"resources": {"requests": asked}}]}
    meta = {"name": f"other-{dice.randrange(4)}", "labels": dice.choice([{}, {names.PREEMPTIBLE: "true"}])}
    waits = {"conditions": [condition("PodScheduled", "False")]}
    return site.cache.pods, {"metadata": meta, "spec": spec, "status": waits}


def some_workload(dice, site):
    job = dice.choice(list(JOBS))
    if dice.random() < 0.15:
        return site.workloads("JobSet"), jobset(job, {"": (1, 2, pod_template())})
    made = indexed_job(job, JOBS[job], spec={"suspend": dice.random() < 0.1}, gpus=4 - 3 * (job == "d"))
    made["metadata"]["ownerReferences"] = [site.owner(job, "JobSet")] * (dice.random() < 0.1)
    made["status"] = {"conditions": [condition("Complete", "True")] * (dice.random() < 0.1)}
    return site.workloads("Job"), made


def some_budget(dice, site):
    selector = dice.choice([{}, {"matchLabels": {"app": "x"}}, {"matchLabels": {"app": "y"}}])
    status = {"disruptionsAllowed": dice.choice([0, 9])}
    return site.cache.budgets, {"metadata": {"name": "b"}, "spec": {"selector": selector}, "status": status}


def some_quota(dice, site):
    meta = {"name": f"q{dice.randrange(3)}", "ownerReferences": [site.owner(dice.choice(list(JOBS)))]}
    return site.cache.quotas[-1], {"apiVersion": KUEUE, "metadata": meta, "spec": {"priority": site.version}}


def some_record(dice, site):
    job = dice.choice(sorted(site.cluster.jobs) or ["default/a#1"])
    size = site.cluster.jobs[job].spec.nodes if job in site.cluster.jobs else 1
    text = msgspec.json.encode(Record(job, nodes=tuple(dice.sample(NODES, size)))).decode()
    meta = {"name": record_name(job), "namespace": "rackward", "labels": {names.RECORD: "true"}}
    return site.cache.config_maps, {"metadata": meta, "data": {"record": text}}


CHANGES = [
    some_node,
    *[some_rank] * 4,
    *[some_other_pod] * 2,
    some_workload,
    some_budget,
    some_quota,
    some_record,
]


def contents(observed):
    fields = msgspec.structs.asdict(observed)
    for name in ("journal", "serial", "endings"):  # these depend on the past
        del fields[name]
    return fields | {
        "quotas": {name: observed.quotas.of(gang) for name, gang in observed.gangs.items()},
        "gated_gangs": observed.gated,
        "tests": sorted(pod.metadata.name for pod in observed.tests),
        "unschedulable": sorted(pod.metadata.name for pod in observed.unschedulable),
    }


def afresh(cache):
    """It is told only what no list shows: lost rack labels, ranks that were given, and deleted workloads."""
    fresh = ClusterCache(cache.options)
    fresh.known_racks = cache.known_racks
    fresh._index._sorter._memories = dict(cache._index._sorter._memories)
    for deleted in cache._index._workloads._deleted:
        fresh._index.put_workload(deleted, None)
    for theirs, ours in zip(fresh._informers, cache._informers, strict=True):
        theirs._replace(ours.items)
    return fresh._read()


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(4, 30))]
)
def test_the_view_and_the_log_are_always_as_a_fresh_start_would_have_them(seed):
    dice, site = random.Random(seed), Site("observe" if seed % 4 == 3 else "enforce")
    earlier, partial = (view := site.report()[0], contents(afresh(site.cache))), 0
    for _ in range(250):
        for _ in range(dice.choice([1, 1, 1, 4])):
            site.put(*dice.choice(CHANGES)(dice, site), gone=dice.random() < 0.15)

        view, said = site.report()

        fresh, reporter = afresh(site.cache), Reporter(Options(), site)
        assert contents(view) == contents(fresh)
        assert contents(earlier[0]) == earlier[1], "a view has changed under its reader"
        # The nodes that a gang has been given before are remembered, and a fresh start cannot know them.
        for own in site.reporter._reported.values():
            for job, last in own.items():
                reporter._last(job).crowded = last.crowded
        assert new_facts(site.cluster, reporter.full_report(fresh)) == []
        earlier = (view, contents(fresh))
        partial += bool(said) and not any(isinstance(fact, f.SourceSynced) for fact in said)
    assert partial > 100


@pytest.fixture
def site():
    site = Site()
    for job, places in (("a", NODES[:2]), ("b", NODES[4:6])):
        site.put(site.workloads("Job"), indexed_job(job, 2))
        for index, place in enumerate(places):
            site.put(site.cache.pods, rank(site, job, index, place, labels={"app": job}))
    site.report()
    return site


def subjects(site):
    return {getattr(fact, "node", "") or fact.job.partition("#")[0] for fact in site.report()[1]} - {*NODES}


def test_a_changed_pod_has_only_its_own_gang_built_and_reported(site):
    before = site.cache._read()

    site.put(site.cache.pods, rank(site, "a", 0, NODES[0]))

    assert subjects(site) == {"default/a"}
    assert site.cache._read().gangs["default/b"] is before.gangs["default/b"]


def test_an_unrelated_pod_has_nothing_reported_unless_it_leaves_too_little_of_its_node(site):
    for cpus, told in (("1", set()), ("144", {"default/a", "default/b"})):
        spec = {"nodeName": NODES[7], "containers": [{"resources": {"requests": {"cpu": cpus}}}]}
        site.put(site.cache.pods, {"metadata": {"name": "other"}, "spec": spec})

        assert subjects(site) == told


def test_a_budget_concerns_only_the_gangs_that_it_may_select(site):
    budget = {"metadata": {"name": "b"}, "spec": {"selector": {"matchLabels": {"app": "b"}}}}
    site.put(site.cache.budgets, budget)

    assert subjects(site) == {"default/b"}


def test_a_deleted_job_keeps_its_nodes_until_its_pods_have_left_them_even_in_a_complete_report(site):
    [job], pods = site.cluster.names["default/a"], [rank(site, "a", n, NODES[n]) for n in (0, 1)]
    site.put(site.workloads("Job"), indexed_job("a", 2), gone=True)
    site.cache.mark([EVERYTHING])

    assert f.SourceSynced("kubernetes") in site.report()[1] and site.cluster.jobs[job].phase == "placed"

    for pod in pods:
        site.put(site.cache.pods, pod, gone=True)
    site.report()

    assert site.cluster.jobs[job].outcome == "cancelled"


async def test_a_task_hears_of_marks_timers_and_gaps(site):
    observed = site.cache._read()
    site.cache.mark(["default/a"])
    site.feed.again("default/b", 0)
    site.feed.again("default/later", 3600)

    assert site.feed.take(observed := site.cache._read()) == Changed({"default/a", "default/b"})
    assert site.feed.take(observed) == Changed()

    site.cache.gaps += 1

    assert site.feed.take(observed) == Changed({"default/a", "default/b"}, {*NODES}, everything=True)


def test_for_a_reader_that_is_too_far_behind_everything_has_changed():
    journal = Journal()
    serials = [journal.add(Changed({str(n)})) for n in range(5000)]

    assert journal.between(serials[-1], serials[-3]) == Changed({"4998", "4999"})
    assert journal.between(serials[0], serials[-1]).everything


def test_a_fence_finds_the_nodes_of_its_rack_and_those_that_have_its_mark_in_another(site):
    racks, moved = RackNodes(), node(NODES[4], "r1")
    assert racks.of("r0", site.cache._read()) == {*NODES[:4]}

    moved["metadata"]["annotations"] = {names.FENCE: '{"rack":"r0"}'}
    site.put(site.cache.nodes, moved)
    assert racks.of("r0", site.cache._read()) == {*NODES[:5]}

    site.put(site.cache.nodes, node(NODES[0], "r0"), gone=True)
    assert racks.of("r0", site.cache._read()) == {*NODES[1:5]}
