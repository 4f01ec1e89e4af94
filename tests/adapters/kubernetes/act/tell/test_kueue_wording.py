"""What the owner of a gang reads where Kueue has a part in it."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import msgspec
import pytest

from rackward.adapters.base.protocol import Notice
from rackward.adapters.kubernetes.act import tas_repair
from rackward.adapters.kubernetes.act.tell.owners import Owners
from rackward.adapters.kubernetes.act.tell.tas_wording import of_eviction, unusable
from rackward.adapters.kubernetes.act.tell.wording import of_notice
from rackward.adapters.kubernetes.api.objects import Node, PodSpec, Workload
from rackward.adapters.kubernetes.observe.admission_check import Flavor, checks_in
from rackward.adapters.kubernetes.observe.gang_members import PodSorter
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.kueue_flavors import naming_flavors
from rackward.adapters.kubernetes.observe.workloads.job import JOB
from rackward.adapters.kubernetes.observe.workloads.kinds import read_blueprint
from rackward.adapters.kubernetes.options import Options
from rackward.events.jobs import Terms
from support.kube_kinds import make
from support.kube_objects import GPU, indexed_job, node
from support.scenario import Scenario

ADMISSION = {"podSetAssignments": [{"name": "main", "flavors": {GPU: "new"}}]}
QUOTA = msgspec.convert({"metadata": {}, "status": {"admission": ADMISSION}}, Quota)


def gang_of(**pod):
    job = indexed_job("llm", 20, **pod)
    job["metadata"] |= {"namespace": "default", "uid": "u"}
    return PodSorter(Options()).sort([], [read_blueprint(JOB, msgspec.convert(job, Workload))], 4).gangs[0]


def test_an_evicted_gang_is_told_which_of_its_kept_nodes_it_cannot_use():
    s, made = Scenario("a"), {name: node(name, "a") for name in ("a01", "a02", "a03")}
    s.fail("a03")
    made["a02"]["spec"] = {"unschedulable": True}
    closed = unusable(s.cluster, msgspec.convert(made, dict[str, Node]), [*made], [PodSpec()])

    said = of_eviction(3, "rack a", "5m", closed)

    assert "Only 1 of the 3 nodes" in said and "a02 is cordoned" in said and "a03" in said
    assert "a01" not in said and "3 nodes in rack a are kept" in of_eviction(3, "rack a", "5m", [])


async def test_each_of_two_dead_nodes_is_announced_once_though_the_second_brings_a_new_intent(monkeypatch):
    s, told, events = Scenario("a"), {}, []

    async def emit(_cache, _gang, _reason, message, *_):
        events.append(message)

    monkeypatch.setattr(tas_repair.writes, "emit_event", emit)
    for generation, later in enumerate([(), ("a02",), ("a02",)]):
        job, intent = SimpleNamespace(id="llm"), SimpleNamespace(generation=generation)
        step = tas_repair._Step(None, None, s.cluster, job, gang_of(), QUOTA, intent, 0, None, None, told)
        await step._announce("a01", ["a17"], later)

    assert [message.removeprefix("Kueue is to replace ")[:3] for message in events] == ["a01", "a02"]


@pytest.mark.parametrize("on_template", [True, False])
def test_a_rejection_for_an_annotation_on_the_template_says_to_create_it_again(on_template):
    s, gang = Scenario("a"), gang_of(annotations={"rackward.dev/slice": "16"} if on_template else {})
    s.submit("llm", 20, slice=16)

    said = of_notice(Notice("llm", "default", "rejected", "no"), s.cluster.jobs["llm"], gang, QUOTA).message

    assert ("delete it and create it again" in said, "patch workload" not in said) == (on_template,) * 2


@pytest.mark.parametrize(
    ("selector", "named"),
    [
        ("gpu=gb300", "its ResourceFlavor new (gpu=gb300)"),
        ("gpu=gb300,zone=b", "its ResourceFlavor new (gpu=gb300) with its nodeSelector zone=b"),
        ("zone=b", "its nodeSelector zone=b"),
    ],
)
def test_a_gang_that_its_flavor_limits_is_told_of_the_flavor(selector, named):
    flavor = msgspec.convert(make("ResourceFlavor", "new", spec={"nodeLabels": {"gpu": "gb300"}}), Flavor)
    s, why = Scenario("a"), naming_flavors(f"its nodeSelector {selector}", QUOTA, checks_in([], [flavor]))
    s.submit("llm", 2, Terms(racks=(), restriction=why))
    notice = Notice("llm", "default", "waiting", why, "restriction")

    said = of_notice(notice, s.cluster.jobs["llm"], gang_of(), QUOTA).message

    assert why == named and ("pod template" in said) == ("Flavor" not in named)


@pytest.mark.parametrize("in_log", ["a02", None, "a17"])
async def test_a_swap_is_told_whether_or_not_the_log_has_heard_of_the_new_node(monkeypatch, in_log):
    pods = [(rank, SimpleNamespace(spec=PodSpec(node_name=name))) for rank, name in enumerate(("a01", "a17"))]
    gang = SimpleNamespace(live=pods, missing=0, suspended=False)
    job = SimpleNamespace(id="llm#1", observed=SimpleNamespace(nodes=("a01", in_log)))
    owners, intent = Owners(None, None, None), SimpleNamespace(generation=1, nodes=())
    owners.note_nodes(job.id, ("a01", "a02"))
    monkeypatch.setattr(tas_repair.writes, "emit_event", emit := AsyncMock())
    monkeypatch.setattr(tas_repair, "assigned_nodes", lambda *_: {"a01", "a17"})
    seen, cluster = SimpleNamespace(rack_of={}), Scenario("a").cluster
    step = tas_repair._Step(None, seen, cluster, job, gang, QUOTA, intent, 0, AsyncMock(), owners, {})

    await step._await_pods(overdue=False)

    assert emit.call_args.args[2:4] == ("NodeSwapped", "Kueue has given it a17 in place of a02, for rank 1")
