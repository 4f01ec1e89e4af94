"""StatefulSets, Jobs and pods by label under Kubernetes' own controllers, and pods that are of no gang."""

import pytest

from support.kube_api import path
from support.kube_builtins import in_gang, plain_job, replica_set, stateful_set
from support.kube_objects import GATE, HOSTNAME, is_gated, is_running, pod_template
from support.kube_site import changes, control_plane, lab, rack_of, site
from support.workloads import pod

__all__ = ["control_plane", "lab", "site"]

pytestmark = pytest.mark.full

ON_DELETE = {"type": "OnDelete", "rollingUpdate": None}


def rank_of(one):
    meta = one["metadata"]
    keys = ("rackward.dev/rank", "batch.kubernetes.io/job-completion-index", "apps.kubernetes.io/pod-index")
    marks = meta.get("labels", {}) | meta.get("annotations", {})
    return int(next((marks[key] for key in keys if key in marks), -1))


def runs(site, job, size, without=None):
    """Waits until just so many pods run, each where Rackward has the rank that the pod reads."""

    def nodes():
        found = {rank_of(one): one["spec"]["nodeName"] for one in site.lab.pods() if is_running(one)}
        whole = sorted(found) == list(range(size)) and without not in found.values()
        return whole and [found[rank] for rank in range(size)]

    found = site.lab.wait(nodes, f"{size} pods of {job} to run")

    def agrees(status):
        known = status["jobs"].get(f"default/{job}", {})
        busy = {name for name, node in status["nodes"].items() if node["job"]}
        return (known.get("state"), known.get("nodes"), busy) == ("running", found, set(found))

    site.status_when(agrees, f"{job} to have those nodes and no other")
    return found


def repairs(site, job, size, rank):
    before, uids = runs(site, job, size), site.uids()

    site.lab.kill_node(before[rank])

    [(moved, spare)] = changes(before, runs(site, job, size, without=before[rank])).items()
    assert (moved, rack_of(spare), len(uids - site.uids())) == (rank, rack_of(before[rank]), 1)


def scales(site, job, url, sizes, *fields):
    """The pods that stay are not restarted, and all are in one rack."""
    for size in sizes:
        uids = site.uids()
        site.lab.api.patch(url, {"spec": dict.fromkeys(fields, size)})
        assert len(set(map(rack_of, runs(site, job, size)))) == 1
        assert len(uids & site.uids()) == min(size, len(uids))


def waits_for(site, job, words):
    def says_so(status):
        known = status["jobs"].get(f"default/{job}", {})
        return known.get("state") == "queued" and words in known["reason"]

    site.status_when(says_so, f"{job} to wait, and to say {words!r}")


def cancels(site, job):
    site.cli.run("cancel", f"default/{job}")
    site.lab.wait(lambda: not site.lab.pods(), "its pods to go")
    site.status_when(
        lambda status: not any(n["job"] for n in status["nodes"].values()), "its nodes to be free"
    )
    site.job(job, "cancelled")


@pytest.mark.parametrize(
    ("policy", "job", "template"),
    [("OrderedReady", "serve", in_gang("serve", 4)), ("Parallel", "set", {"slice": 4})],
    ids=["ordered-by-label", "parallel"],
)
def test_a_stateful_set_is_placed_scaled_repaired_and_cancelled(site, lab, policy, job, template):
    url = path("statefulsets", "set", "default")
    with site.up():
        lab.create(stateful_set("set", 4, policy, **template))
        assert len(set(map(rack_of, runs(site, job, 4)))) == 1

        scales(site, job, url, (8, 4, 8, 4, 2), "replicas")
        repairs(site, job, 2, 0)

        cancels(site, job)
        assert lab.api.get(url)["spec"]["replicas"] == 0
        lab.api.patch(url, {"spec": {"replicas": 4}})
        runs(site, job, 4)


def test_an_indexed_job_grows_in_its_rack_and_shrinks(site, lab):
    with site.up():
        site.submit("llm", 4)
        runs(site, "llm", 4)

        scales(site, "llm", path("jobs", "llm", "default"), (8, 2), "completions", "parallelism")

        assert site.tells("llm", "It now has 8 pods", "racks of their slices")
        repairs(site, "llm", 2, 1)
        cancels(site, "llm")


def test_the_added_pods_run_elsewhere_when_their_slices_rack_is_full(site, lab):
    with site.up():
        site.submit("llm", 4)
        nodes = runs(site, "llm", 4)
        site.occupy(set(lab.racks[rack_of(nodes[0])]) - set(nodes))
        site.status_when(
            lambda status: sum(bool(n["job"]) for n in status["nodes"].values()) == 18, "a full rack"
        )

        lab.api.patch(path("jobs", "llm", "default"), {"spec": {"completions": 6, "parallelism": 6}})

        assert lab.running("llm", 6)[:4] == nodes
        assert site.tells("llm", "No rack has room")["type"] == "Warning"


def test_a_job_that_is_not_indexed_keeps_the_ranks_that_it_was_given_across_a_restart(site, lab):
    with site.up():
        lab.create(plain_job("plain", 4, slice=4))
        repairs(site, "plain", 4, 1)  # so that the pods' ages are no longer in rank order
        nodes = runs(site, "plain", 4)
    with site.up():
        assert runs(site, "plain", 4) == nodes
        repairs(site, "plain", 4, 2)
        cancels(site, "plain")


def test_a_replica_sets_pods_are_a_gang_by_label_and_one_too_many_is_told_so(site, lab):
    url = path("replicasets", "serve", "default")
    with site.up():
        lab.create(replica_set("serve", 4, **in_gang("serve", 4)))
        repairs(site, "serve", 4, 2)
        uids = site.uids()

        lab.api.patch(url, {"spec": {"replicas": 5}})

        extra = lab.wait(lambda: next(filter(is_gated, lab.pods()), None), "a fifth pod")["metadata"]["name"]
        waits_for(site, extra, "has its 4 pods already")
        site.tells(extra, "rackward.dev/nodes")
        assert site.uids() == uids
        lab.api.patch(url, {"spec": {"replicas": 4}})
        site.job(extra, "cancelled")
        site.cli.run("cancel", "default/serve")
        lab.wait(lambda: not uids & site.uids(), "its pods to go")
        runs(site, "serve", 4)  # their controller has made others


def test_a_deleted_job_that_is_not_rackwards_is_one_job_which_is_cancelled(site, lab):
    with site.up():
        lab.submit("theirs", 32, managed=False, ignores_sigterm=True, grace=3)
        site.job("theirs", "running")
        lab.running("theirs", 32)

        lab.kubectl("delete", "job", "theirs")

        site.job("theirs", "cancelled")
        assert not [one for one in lab.pods() if one["status"]["phase"] == "Running"]
        assert list(site.status()["jobs"]) == ["default/theirs"]


def test_a_gated_pod_that_is_of_no_gang_is_shown_and_its_owner_is_told_what_is_missing(site, lab):
    def owned(name, version, kind, **more):
        made = pod(name, pod_template(**more))
        # The garbage collector leaves a pod alone while the kind of its owner is not installed.
        owner = {"apiVersion": version, "kind": kind, "name": "own", "uid": "0" * 8, "controller": True}
        made["metadata"]["ownerReferences"] = [owner]
        return made

    hints = {
        "unknown": "rackward.dev/gang",
        "unseen": "jobsets.jobset.x-k8s.io",
        "sizeless": "rackward.dev/nodes",
    }
    with site.up():
        lab.create(owned("unknown", "example.com/v1", "Trainer", slice=4))
        lab.create(owned("unseen", "jobset.x-k8s.io/v1alpha2", "JobSet"))
        lab.create(pod("sizeless", pod_template(**in_gang("sizeless", None))))

        for name, hint in hints.items():
            waits_for(site, name, hint)
            assert hint in site.cli.run("explain", f"default/{name}").stdout
            site.tells(name, hint)
        assert all(map(is_gated, lab.pods()))


def test_an_added_pod_whose_node_is_taken_before_it_is_bound_gets_another(site, lab):
    url, late = path("statefulsets", "set", "default"), path("pods", "set-2", "default")

    def pinned_to():
        return (lab.api.find(late) or {"spec": {}})["spec"].get("nodeSelector", {}).get(HOSTNAME)

    with site.up():
        lab.create(stateful_set("set", 2, slice=2))
        runs(site, "set", 2)
        slow = {"spec": {"schedulingGates": [{"name": GATE}, {"name": "example.com/slow"}]}}
        lab.api.patch(url, {"spec": {"replicas": 3, "template": slow, "updateStrategy": ON_DELETE}})
        first = lab.wait(pinned_to, "the added pod to be pinned")

        site.occupy([first])
        lab.api.patch(late, {"spec": {"schedulingGates": None}})

        lab.wait(lambda: pinned_to() not in (None, first), "its replacement to be pinned to another node")
        assert rack_of(pinned_to()) == rack_of(first)
