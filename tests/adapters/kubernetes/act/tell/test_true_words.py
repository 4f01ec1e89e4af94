"""Events and conditions in the cases where the usual words would be untrue."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from rackward.adapters.base.intents import intent_of
from rackward.adapters.base.protocol import Notice
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import reconcile, writes
from rackward.adapters.kubernetes.act.growth import why_partly_placed
from rackward.adapters.kubernetes.act.tell.nodes import why_out
from rackward.adapters.kubernetes.act.tell.owners import Owners
from rackward.adapters.kubernetes.act.tell.wording import for_owner, of_intent, of_notice
from rackward.adapters.kubernetes.api.objects import Meta, Pod
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.workloads.blueprint import PLAIN_PODS, Role
from rackward.events.jobs import Kin, Terms
from rackward.operations.names import which_job
from rackward.runtime.loops.notices import REWORD_EVERY, Notices
from support.scenario import Scenario

GANG = Gang(kind=PLAIN_PODS, meta=Meta(), name="default/llm", size=0)
GATED = {"schedulingGates": [{"name": names.GATE}]}


def pod(name="p", spec=None, status=None, **meta):
    meta |= {"name": name, "uid": name}
    return msgspec.convert({"metadata": meta, "spec": spec or {}, "status": status or {}}, Pod)


def unbound(message):
    return pod(status={"conditions": [{"type": "PodScheduled", "status": "False", "message": message}]})


def hear(s, notices):
    notices.due(s.cluster, s.world.now)
    due = {notice.job: notice for notice in notices.due(s.cluster, s.world.now)}
    for notice in due.values():
        notices.sent(notice, s.world.now)
    return due


def told(s, gang=GANG):
    return of_notice(hear(s, Notices())["llm"], s.cluster.jobs["llm"], gang, None).message


def swapped():
    s = Scenario("a")
    s.submit("llm", 2)
    before = tuple(s.cluster.jobs["llm"].nodes)
    s.fail(before[0])
    owners = Owners(None, None, SimpleNamespace(cluster=s.cluster, now=lambda: s.world.now))
    view = SimpleNamespace(rack_of=dict.fromkeys(s.cluster.nodes, "a"))
    return s, owners, view, intent_of(s.cluster, s.cluster.jobs["llm"]), before


def test_a_restart_that_follows_a_swap_is_a_part_of_it_and_a_later_one_is_not():
    s, owners, view, intent, before = swapped()
    swap = owners.begin(view, GANG, intent, before)

    assert swap.reason == "NodeSwapped" and owners.begin(view, GANG, intent, intent.nodes) is None
    assert owners._of("llm").repair == swap
    s.wait(600)
    assert owners.begin(view, GANG, intent, intent.nodes).reason == "Resumed"


def test_no_swap_is_told_of_a_pod_that_nothing_creates_again():
    _, owners, view, intent, before = swapped()
    bare = replace(GANG, fragile="it has no controller")

    assert owners.begin(view, bare, intent, before) is None
    assert owners.begin(view, replace(bare, pods=[(0, pod(spec=GATED))]), intent, before).ranks == {0}


def test_a_new_cause_is_told_at_once_and_new_figures_after_a_minute():
    s, notices = Scenario("a"), Notices()
    s.submit("first", 8)
    s.submit("small", 2)
    s.submit("llm", 16)
    assert hear(s, notices)["llm"].topic == "waiting"

    s.finish("small")
    notices.look_at(["llm"])
    assert not hear(s, notices)
    s.wait(REWORD_EVERY)
    assert hear(s, notices)

    s.pause()
    assert "is paused" in hear(s, notices)["llm"].text


def test_in_a_pause_no_node_is_asked_for_and_a_failed_one_may_still_be_used():
    s = Scenario("a")
    s.submit("llm", 16)
    s.pause()
    s.fail("a03")
    node = s.cluster.nodes["a03"]

    assert "is paused" in told(s) and "healthy node" not in told(s)
    assert "Kubernetes may still use it until `rackward resume`" in why_out(s.cluster, node, False)[1]
    assert "may still use" not in why_out(s.cluster, node, True)[1]


@pytest.mark.parametrize(("notes", "named"), [({}, True), ({names.PINNED: "llm"}, False)])
def test_a_template_with_gpus_and_no_gate_is_named_unless_its_pods_got_one(notes, named):
    roles = (Role("lead", 1, pod()), Role("work", 1, pod(spec=GATED)))
    gang = replace(GANG, roles=roles, size=2, pods=[(0, pod(annotations=notes)), (1, pod(spec=GATED))])

    assert why_partly_placed(gang).startswith("Its template lead has GPUs and no gate") == named


def test_a_gang_that_others_keep_out_gets_no_remedy():
    s = Scenario("a")
    s.submit("other", 4, Terms(kin=Kin(("sets",), "sets", "the annotation x")))
    s.submit("llm", 4, Terms(kin=Kin(("sets",))))

    assert "other workloads have the annotation x" in told(s) and "create it again" not in told(s)


def test_templates_of_one_slice_size_are_said_to_be_one_role():
    s = Scenario("a")
    s.submit("llm", 2, Terms(racks=(), restriction="its nodeSelector"))
    roles = tuple(Role(name, 1, pod(spec={"nodeSelector": {"is": name}})) for name in ("p", "d"))

    message = told(s, replace(GANG, roles=roles))

    assert "are one role, so these get only nodes that suit them all: p, d" in message


def test_a_claim_that_fits_nowhere_is_what_to_change():
    s = Scenario("a")
    s.submit("llm", 2, Terms(racks=(), restriction="its claim gpus for 9 of gpu.nvidia.com"))

    assert told(s).endswith("create it again with a claim that allows them")


@pytest.mark.parametrize("word", ["ex", "default/ex"])
def test_the_groups_of_a_workload_are_suggested_before_a_name_that_is_alike(word):
    hint = which_job(word, ["default/exjs", "default/ex-0", "default/ex-1"])

    assert hint == " (did you mean 'default/ex-0' or 'default/ex-1'?)"


def test_the_events_of_a_gang_by_label_go_to_a_live_pod():
    old, sent = pod("old", deletionTimestamp="2026-01-01T00:00:00Z"), []
    gang = replace(GANG, meta=old.metadata, pods=[(0, old), (0, pod("new"))])

    async def call_unless(_statuses, _method, _path, event):
        sent.append(event["involvedObject"]["name"])

    cache = SimpleNamespace(api=SimpleNamespace(call_unless=call_unless))
    asyncio.run(writes.emit_event(cache, gang, "Placed", "", ""))

    assert sent == ["new"]


@pytest.mark.parametrize(
    ("nodes", "words"), [(("a01",), "1 pod, on rack a"), (("b01", "a01"), "of 2, on racks a and b")]
)
def test_pods_and_racks_are_counted(nodes, words):
    s, _, _, intent, _ = swapped()

    assert words in of_intent(replace(intent, nodes=nodes), (), {"a01": "a", "b01": "b"}, s.cluster).message


def test_a_cordon_is_named_once():
    assert for_owner("(a01: kubernetes:cordon: the node is cordoned)") == "(a01: the node is cordoned)"


def test_a_gang_that_kube_scheduler_does_not_bind_is_told_its_cause():
    s, *_ = swapped()
    notice, gang = Notice("llm", "", "waiting", "it waits", cause="host"), replace(GANG, size=1)
    gang = replace(gang, pods=[(0, unbound("0/6 nodes are available."))])

    assert of_notice(notice, s.cluster.jobs["llm"], gang, None).message.endswith("0/6 nodes are available")


@pytest.mark.parametrize(("times", "end"), [(1, "scheduling"), (99, "scheduling. [...]")])
def test_a_refusal_ends_with_a_whole_word_and_no_full_stop(monkeypatch, times, end):
    _, _, view, intent, _ = swapped()
    for name in ("closed_nodes", "awaited_nodes"):
        monkeypatch.setattr(reconcile, name, lambda *_: {})
    gang = replace(GANG, size=2, pods=[(0, unbound(" scheduling." * times))])

    why = str(reconcile.why_unbound(view, gang, intent))

    assert why.endswith(end) and len(why) <= 300
