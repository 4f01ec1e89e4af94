"""Each check can fail, and does not blame what Kubernetes does by itself. The clusters here are made up."""

import pytest

from everyday.kubernetes.checker import DEADLINE, Checker
from everyday.kubernetes.manifests import WORK
from everyday.kubernetes.record import Record, Scene, Trouble, Work
from support import kube_objects
from support.kube_objects import HOSTNAME, INDEX, condition

LATER = DEADLINE + 1


class Cluster:
    """Job `a` runs on n0 to n2, and n3 is idle."""

    def __init__(self):
        self.record = Record({"a": Work("a", "Job", {"size": 3, "safe": True})}, rackward="enforcing")
        self.work, self.checker = self.record.work["a"], Checker(self.record)
        self.job = {"metadata": {"name": "a"}, "spec": {}, "status": {}}
        self.events = []
        self.nodes = [kube_objects.node(f"n{n}", "r") for n in range(4)]
        self.quotas, self.pods = [], [pod(f"a-{rank}", rank, f"n{rank}") for rank in range(3)]
        for one in self.pods:
            self.checker.pod_changed(one, 0)

    def scene(self):
        objects = {self.work.kind: [self.job], "Node": self.nodes, "Pod": self.pods, "Workload": self.quotas}
        return Scene(self.record, objects | {"Event": self.events})

    def checks(self, status=None, lasting=LATER):
        for now in (0, lasting):
            self.checker.look(self.scene(), status, now)
        return {check for check, _ in self.checker.findings}


def pod(name, rank, node="", **spec):
    return {
        "metadata": {"name": name, "uid": name, "labels": {WORK: "a"}, "annotations": {INDEX: str(rank)}},
        "spec": {"nodeName": node, "priority": 0, **spec},
        "status": {"phase": "Running" if node else "Pending"},
    }


def told(pod, blocked="True"):
    pod["status"]["conditions"] = [condition("rackward.dev/blocked", blocked) | {"message": "No room"}]
    return pod


def status(state, *nodes):
    jobs = {"default/a": {"kind": "placed", "state": state, "nodes": list(nodes)}}
    return {"jobs": jobs, "nodes": {"n3": {"health": "healthy"}}}


@pytest.fixture
def cluster():
    return Cluster()


@pytest.mark.parametrize(("fragile", "hurt"), [(False, True), (True, False), (True, True)])
def test_a_job_may_fail_only_if_it_is_fragile_and_something_hurt_it(cluster, fragile, hurt):
    cluster.work.asked["fragile"], cluster.record.hurt = fragile, {"a"} if hurt else set()
    cluster.job["status"]["conditions"] = [condition("Failed", "True")]
    assert cluster.checks() == (set() if fragile and hurt else {"lost"})


@pytest.mark.parametrize("word", ["suspended", "ended"])
def test_no_pod_runs_on_against_its_owners_word(cluster, word):
    setattr(cluster.work, word, True)
    assert cluster.checks(lasting=1) == set()
    assert cluster.checks() == {word}


@pytest.mark.parametrize(("kind", "check"), [("fault", "faulty"), ("cordon", "closed")])
def test_no_pod_is_bound_to_a_faulty_or_closed_node(cluster, kind, check):
    cluster.record.troubles["x"] = Trouble(kind, "n3", 0, *[0] * (kind == "fault"))
    cluster.checker.pod_changed(pod("late", 0, "n3"), LATER)
    assert cluster.checks(lasting=0) == {check}


@pytest.mark.parametrize(("kind", "check"), [("fault", "faulty"), ("cordon", "undone"), ("taint", "undone")])
def test_a_node_stays_out_until_the_operator_returns_it(cluster, kind, check):
    cluster.record.troubles["x"] = Trouble(kind, "n3", 0, *[0] * (kind == "fault"))
    assert cluster.checks() == {check}


@pytest.mark.parametrize("check", ["consent", "budget", "priority", None])
def test_a_sound_gang_is_stopped_only_with_consent_and_for_its_equal(cluster, check):
    cluster.work.asked |= {"safe": check != "consent", "priority": "high" if check == "priority" else ""}
    cluster.work.budget_since = 0 if check == "budget" else LATER
    cluster.record.work["b"] = Work("b", "Job", {"size": 4})
    scene = cluster.scene()
    scene.named["Job"]["b"] = {"spec": {}}
    cluster.checker.pod_stopped("a-0", scene, LATER)
    assert cluster.checks(lasting=0) == {check} - {None}


@pytest.mark.parametrize("cordoned", [False, True])
def test_no_rank_is_preempted_beside_an_idle_node(cluster, cordoned):
    cluster.nodes[3]["spec"]["unschedulable"] = cordoned
    cluster.checks()
    cluster.pods[0]["status"]["conditions"] = [condition("DisruptionTarget", "True", "PreemptionByScheduler")]
    cluster.checker.pod_changed(cluster.pods[0], DEADLINE / 2)
    assert cluster.checks() == (set() if cordoned else {"preempted"})


@pytest.mark.parametrize(
    ("spec", "check"), [({"nodeSelector": {HOSTNAME: "n0"}}, "pinned"), ({"priority": 1000}, "urgent")]
)
def test_a_pinned_or_urgent_pod_does_not_stay_pending(cluster, spec, check):
    cluster.pods[0] = pod("a-0-again", 0, **spec)
    assert cluster.checks() == {check}


@pytest.mark.parametrize("deleted", [False, True])
def test_the_pods_of_a_deleted_job_are_not_let_loose(cluster, deleted):
    cluster.checker.pod_changed(pod("late", 0, schedulingGates=[{"name": "gate"}]), 0)
    cluster.checker.gone = {"a"} if deleted else set()
    cluster.checker.pod_changed(pod("late", 0), 0)
    assert cluster.checks() == ({"ended"} if deleted else set())


@pytest.mark.parametrize(
    ("rackward", "blocked", "event", "silent"),
    [
        ("enforcing", None, "Placed", True),
        ("enforcing", None, "Released", True),
        ("enforcing", "False", "Placed", True),
        ("enforcing", "True", "Placed", False),
        ("released", None, "Placed", True),
        ("released", None, "Released", False),
        ("dead", None, "Placed", False),
    ],
)
def test_no_pod_stays_gated_with_nothing_said_to_its_owner(cluster, rackward, blocked, event, silent):
    cluster.record.rackward = rackward
    cluster.pods[2] = pod("a-2-again", 2, schedulingGates=[{"name": "gate"}])
    cluster.events = [{"metadata": {"name": "e"}, "involvedObject": {"name": "a"}, "reason": event}]
    if blocked:
        told(cluster.pods[0], blocked)
    assert cluster.checks(lasting=1) == set()
    assert cluster.checks() == ({"silent"} if silent else set())


@pytest.mark.parametrize(
    ("ranks", "wrong"), [("012", set()), ("021", {"status"}), ("011", {"ranks", "status"})]
)
def test_the_ranks_that_rackward_gives_are_distinct_and_as_status_has_them(cluster, ranks, wrong):
    for one, rank in zip(cluster.pods, ranks, strict=True):
        one["metadata"]["annotations"] = {"rackward.dev/rank": rank}
    assert cluster.checks(status("running", "n0", "n1", "n2")) == wrong


@pytest.mark.parametrize(("last", "agrees"), [("n2", True), ("n3", False)])
def test_a_replica_of_rays_is_known_by_its_nodes_whatever_its_number(cluster, last, agrees):
    cluster.work.kind, cluster.work.asked["groups"] = "RayCluster", 1
    for one in cluster.pods:
        one["metadata"]["labels"]["ray.io/worker-group-replica-index"] = "1"
    said = status("running", "n0", "n1", last)
    said["jobs"] = {"default/a-gpu-0": said["jobs"]["default/a"]}
    assert cluster.checks(said) == (set() if agrees else {"status"})


def test_a_job_that_can_never_start_holds_no_quota(cluster):
    cluster.work.asked["oversliced"] = True
    cluster.pods = [told(pod("a-0", 0, schedulingGates=[{"name": "gate"}]))]
    owned = {"name": "job-a", "ownerReferences": [{"name": "a"}]}
    cluster.quotas = [{"metadata": owned, "status": {"conditions": [condition("QuotaReserved", "True")]}}]
    assert cluster.checks() == {"quota"}


@pytest.mark.parametrize(
    ("pods", "said", "agrees"),
    [
        (3, status("running", "n0", "n1", "n2"), True),
        (3, status("running", "n0", "n1", "n3"), False),
        (3, status("queued"), False),
        (2, status("running", "n0", "n1", "n2"), False),
        (2, status("starting", "n0", "n1", "n2"), True),
        (2, status("finished"), False),
    ],
)
def test_status_says_running_exactly_while_all_ranks_run_on_those_nodes(cluster, pods, said, agrees):
    del cluster.pods[pods:]
    assert cluster.checks(said) == (set() if agrees else {"status"})
