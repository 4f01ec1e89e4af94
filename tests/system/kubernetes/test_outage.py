"""Outages longer than `fail_open_after`, each begun with a swap, a reclaim and a defrag plan in flight."""

import signal
from contextlib import ExitStack, contextmanager

import pytest

from support.kube_api import path
from support.kube_objects import CLIQUE, HOSTNAME, is_gated, is_running, pod_template
from support.kube_refusals import EVICTING, UNGATING, refusing
from support.kube_site import changes, lab, rack_of, site
from support.kubernetes import kubernetes_lab
from support.workloads import pod

__all__ = ["lab", "site"]

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def control_plane():
    with kubernetes_lab(racks=4) as started:
        yield started


class Installation:
    """As the chart has it: `run` on a NATS server of its own, and a watchdog with its own rights."""

    def __init__(self, site, nats, stack):
        self._cli, self._nats, self._stack = site.cli, nats, stack
        site.cli.env["NATS_URL"] = nats.url
        config = site.configure(fail_open_after=5, defrag_after=1, checkpoint_time=600).read_text()
        site.lab.kubeconfig_for("rackward", "rackward-watchdog")
        site.cli.write("watchdog.toml", config.replace(".rackward.kube", ".rackward-watchdog.kube"))
        self._start()

    def _start(self):
        self.rackward = self._stack.enter_context(self._cli.started("run", "--config", "rackward.toml"))
        self.rackward.wait_for_output("Running ")

    def watchdog(self, *flags):
        return self._cli.started("watchdog", "--config", "watchdog.toml", "--every", "1s", *flags)

    @contextmanager
    def killed(self):
        self.rackward.process.kill()
        yield
        self._start()

    @contextmanager
    def without_nats(self):
        self._nats.kill()
        try:
            yield
        finally:
            self._nats.start()

    @contextmanager
    def frozen(self):
        self.rackward.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.rackward.process.send_signal(signal.SIGCONT)


@pytest.fixture
def installation(site, start_server):
    with ExitStack() as stack:
        installed = Installation(site, start_server(), stack)
        yield installed
        # pytest shows these after a failure.
        print(installed.rackward.stderr[-3000:], site.cli.run("tail", "-n", "60", "--no-follow").stdout)


def within(*racks):
    term = {"matchExpressions": [{"key": CLIQUE, "operator": "In", "values": racks}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"affinity": {"nodeAffinity": required}}


def fill_the_fleet(site):
    """`llm` has two spares in r001, `big` one in r002 that `eval` borrows, and `small` is alone in r003."""
    lab = site.lab
    site.occupy([*lab.racks["r003"][:8], *lab.racks["r004"][:6]])
    site.status_when(lambda status: status["racks"].get("r004", {}).get("free") == 12, "the other pods")
    site.submit("small", 4, pod_spec=within("r003", "r004"))
    site.submit("llm", 16, slice=16, pod_spec=within("r001"))
    site.submit("big", 16, slice=16, pod_spec=within("r002"))
    llm, big = site.protects("llm"), site.protects("big")
    assert set(map(rack_of, lab.running("small", 4))) == {"r003"}
    lab.gpu_fault(min(set(lab.racks["r002"]) - set(big)))
    site.vacate(lab.racks["r003"][:8])
    site.status_when(lambda status: status["racks"]["r002"]["free"] == 1, "the spare to fail")
    site.submit("eval", 1, pod_spec=within("r002"))
    site.job("eval", "running")
    return llm, big


def begin_three_changes(site, llm, big):
    """Returns the spare that the swap is for, once each of the three is held up at its next write."""
    lab, asked = site.lab, site.lab.writes()
    lab.gpu_fault(llm[7])
    lab.gpu_fault(big[0])
    site.submit("large", 16, slice=16, pod_spec=within("r003", "r004"))
    site.tells("eval", "evicted", "default/big")
    site.tells("small", "evicted", "default/large")
    [gated] = lab.wait(lambda: list(filter(is_gated, lab.pods("llm"))), "the swap's new pod")
    name = gated["metadata"]["name"]
    lab.wait(lambda: any(name in request for request in lab.requests()[asked:]), "a try to pin it")
    [swap] = site.events("--type", "node_swapped")
    return swap["new"]


def others_take(lab, nodes):
    """Pods that have not opted in, which kube-scheduler binds only once the fences are gone."""
    assert set(nodes) <= lab.tainted().keys()
    for node in nodes:
        lab.create(
            pod(f"on-{node}", pod_template(managed=False, pod_spec={"nodeSelector": {HOSTNAME: node}}))
        )

    def running():
        return {one["spec"]["nodeName"] for one in filter(is_running, lab.pods())} >= set(nodes)

    return lambda: lab.wait(running, f"kube-scheduler to fill {nodes}")


@pytest.mark.parametrize(
    ("outage", "gates"),
    [
        ("killed", "kept"),
        ("killed", "removed"),
        ("without_nats", "removed"),
        ("frozen", "kept"),
        ("frozen", "removed"),
    ],
)
def test_the_host_schedules_by_itself_and_nothing_stale_is_done_afterwards(
    site, lab, installation, outage, gates
):
    llm, big = fill_the_fleet(site)
    with ExitStack() as down:
        with refusing(lab, f"{EVICTING} || {UNGATING}"):
            spare = begin_three_changes(site, llm, big)
            held = sorted(set(lab.racks["r003"]) - set(lab.running("small", 4)))
            lab.wait(lambda: {spare, llm[7], *held} <= lab.tainted().keys(), "the fences")
            lab.wait(lambda: len(lab.tainted("rackward.dev/barred")) == 3, "the faulty nodes' taints")
            faulty = set(lab.tainted("rackward.dev/barred"))
            down.enter_context(getattr(installation, outage)())
            # Each change loses its purpose. Where the gates go, `large` starts without its plan.
            taken = others_take(lab, [spare, *(held[:3] if gates == "kept" else [])])
            lab.api.delete(path("jobs", "big", "default"), propagationPolicy="Background")
            with installation.watchdog() as watchdog:
                taken()
                watchdog.wait_for_output("its gate holds")
                lab.wait(lambda: lab.tainted().keys() == faulty, "all but the faulty nodes to be open")
                lab.wait(lambda: not lab.pods("big"), "the pods of big to go")
        if gates == "removed":
            with installation.watchdog("--ungate"):
                lab.running("llm", 16)
                lab.running("large", 16)
        uids, asked = site.uids(), lab.writes()
        waiting = [one["metadata"]["name"] for one in filter(is_gated, lab.pods("llm"))]

    site.job("big", "cancelled")
    [(rank, node)] = changes(llm, site.runs_again("llm", without=llm[7])).items()
    assert (rank, rack_of(node)) == (7, "r001") and node != spare
    for job, size in [("eval", 1), ("small", 4), *[("large", 16)] * (gates == "removed")]:
        assert site.job(job, "running")["nodes"] == lab.running(job, size)
    if gates == "kept":
        site.job("large", "queued")
        site.waits_at_gate("large", 16)
    assert llm[7] in lab.tainted()
    # A pod's status has only the condition that says why it waits.
    about_pods = [each for each in lab.requests()[asked:] if "/pods/" in each and "/status" not in each]
    assert about_pods == [f"patch /api/v1/namespaces/default/pods/{name}" for name in waiting]
    assert uids <= site.uids()
    assert len(site.events("--type", "plan_abandoned")) == 2 and not site.events("--type", "plan_completed")
    site.cli.run("replay", "--verify")
    assert "Traceback" not in installation.rackward.stderr
