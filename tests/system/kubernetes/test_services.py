"""A LeaderWorkerSet's replicas lie in several racks, and a defrag moves one within the set's own budget."""

import pytest

from support.controllers import controllers
from support.kube_kinds import make, url
from support.kube_objects import is_running, pod_template
from support.kube_site import lab, rack_of, site
from support.kubernetes import kubernetes_lab

__all__ = ["lab", "site"]

pytestmark = pytest.mark.full

POLICY = {"spares": 0, "defrag_after": 1}


@pytest.fixture(scope="module")
def control_plane():
    with kubernetes_lab(racks=3) as started, controllers(started, "lws"):
        yield started


def serve(lab, replicas, size=4, **budget):
    template = pod_template(restart_safe=True, grace=1, pod_spec={"restartPolicy": "Always"})
    spec = {"replicas": replicas, "leaderWorkerTemplate": {"size": size, "workerTemplate": template}}
    spec["rolloutStrategy"] = {"type": "RollingUpdate", "rollingUpdateConfiguration": budget}
    lab.create(make("LeaderWorkerSet", "llm", spec=spec))
    lab.wait(lambda: counts(lab) == (replicas, replicas), "the service to be ready")


def counts(lab):
    found = lab.api.get(url("LeaderWorkerSet", "llm"))
    return found["spec"]["replicas"], found.get("status", {}).get("readyReplicas", 0)


def racks(lab):
    pods = (one for one in lab.pods() if one["metadata"]["name"].startswith("llm") and is_running(one))
    return {rack_of(one["spec"]["nodeName"]) for one in pods}


def move_for_a_large_job(site, lab):
    """Returns the replicas that were asked for and ready, whenever they were looked at."""
    seen = []

    def is_done():
        seen.append(counts(lab))
        return sum(map(is_running, lab.pods("big"))) == 16 and seen[-1] == (2, 2)

    site.submit("big", 16, slice=16)
    lab.wait(is_done, "the large job to run beside the service", 120)
    return seen


def test_replicas_are_shared_between_two_racks(site, lab):
    with site.up():
        serve(lab, 4)
        assert len(racks(lab)) == 2


def test_with_a_surge_a_move_leaves_no_replica_missing(site, lab):
    site.occupy(lab.racks["r003"][:3])
    with site.up(**POLICY):
        serve(lab, 2, maxSurge=1, maxUnavailable=0)
        site.occupy(spoiled := spoil_empty_racks(site, lab))
        seen = move_for_a_large_job(site, lab)

    assert spoiled
    assert (max(asked for asked, _ in seen), min(ready for _, ready in seen)) == (3, 2)
    assert len(racks(lab)) == 2


def test_with_no_surge_one_replica_is_missing_and_the_set_is_not_scaled(site, lab):
    site.occupy(lab.racks["r003"][:3])
    with site.up(**POLICY):
        serve(lab, 2)
        site.occupy(spoil_empty_racks(site, lab))
        seen = move_for_a_large_job(site, lab)

    assert {asked for asked, _ in seen} == {2}
    assert min(ready for _, ready in seen) >= 1


def test_with_no_room_for_a_surge_no_replica_goes_that_the_set_cannot_spare(site, lab):
    site.occupy(lab.racks["r003"][:14])
    with site.up(**POLICY):
        serve(lab, 2, maxSurge=1, maxUnavailable=0)
        site.occupy(lab.racks["r002"][:14])
        before = site.uids()
        site.submit("big", 16, slice=16)
        lab.wait(lambda: counts(lab)[0] == 3, "the surge")
        lab.wait(lambda: counts(lab)[0] == 2, "the surge to be called off")

        assert before <= site.uids()


def spoil_empty_racks(site, lab):
    """Three nodes of each rack that has no replica, so that it takes no slice of 16."""
    return [node for rack in lab.racks.keys() - racks(lab) - {"r003"} for node in lab.racks[rack][:3]]
