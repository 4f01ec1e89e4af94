"""Which of a gang's pods get the condition, and what that costs."""

from msgspec.structs import replace

from rackward.adapters.kubernetes.act.tell.pod_condition import MOST_PODS, edits_for
from rackward.adapters.kubernetes.act.tell.wording import Said
from rackward.adapters.kubernetes.api.objects import Meta, Pod, PodStatus
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.workloads.blueprint import PLAIN_PODS

WAITING = Said("Waiting", "It needs 4000 nodes")


def gang_of(size):
    pods = [(rank, Pod(metadata=Meta(uid=str(rank)))) for rank in reversed(range(size))]
    return Gang(kind=PLAIN_PODS, meta=Meta(), name="default/llm", size=size, pods=pods)


def changed(gang, change):
    return replace(gang, pods=[(rank, change(rank, pod) or pod) for rank, pod in gang.pods])


def after(gang, said):
    new = {edit.pod.metadata.uid: edit.condition for edit in edits_for(gang, said)}
    status = {uid: PodStatus(conditions=(each,) if each else ()) for uid, each in new.items()}
    return changed(gang, lambda _, pod: replace(pod, status=status.get(pod.metadata.uid, pod.status)))


def ranks(edits):
    return {int(edit.pod.metadata.uid): edit.condition and edit.condition.reason for edit in edits}


def test_a_gang_of_thousands_costs_a_few_writes_for_a_change_and_none_for_no_change():
    gang = gang_of(4000)
    assert ranks(edits_for(gang, WAITING)) == dict.fromkeys(range(MOST_PODS), "Waiting")

    gang = after(gang, WAITING)

    assert not edits_for(gang, WAITING)
    assert ranks(edits_for(gang, None)) == dict.fromkeys(range(MOST_PODS))


def test_the_ranks_that_it_is_about_come_first_and_no_pod_keeps_an_older_word():
    gang = after(gang_of(100), WAITING)

    found = ranks(edits_for(gang, Said("Degraded", "It has lost a node", frozenset({70}))))

    assert found == dict.fromkeys([*range(MOST_PODS - 1), 70], "Degraded") | {MOST_PODS - 1: None}


def test_a_replacement_gets_the_condition_of_the_pod_that_it_replaces():
    gang = changed(after(gang_of(8), WAITING), lambda rank, _: rank == 3 and Pod(metadata=Meta(uid="33")))

    assert ranks(edits_for(gang, WAITING)) == {33: "Waiting"}


def test_what_a_restart_finds_stays_while_it_holds_but_not_on_a_pod_that_has_ended():
    gang = after(gang_of(4), WAITING)
    assert not edits_for(gang, None, keeps=lambda reason: reason == "Waiting")
    assert len(edits_for(gang, None, keeps=lambda reason: reason == "Degraded")) == 4

    gang = changed(
        gang, lambda rank, pod: rank == 2 and replace(pod, status=replace(pod.status, phase="Failed"))
    )

    assert ranks(edits_for(gang, None, keeps=lambda _: True)) == {2: None}


def test_what_is_untrue_is_corrected_before_what_is_missing_and_figures_come_last():
    waiting = after(gang_of(1), WAITING)
    cases = ((waiting, None), (gang_of(1), WAITING), (waiting, Said("Waiting", "It needs 2 nodes")))

    assert [edits_for(*case)[0].urgency for case in cases] == [0, 1, 2]
