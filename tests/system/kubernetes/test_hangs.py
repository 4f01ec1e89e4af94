"""Gangs of real processes, whose logs and exec come through the real API server, under the chart's rights."""

import signal
import sys

import pytest

from support.kube_api import path
from support.kube_objects import GPU, is_running
from support.kube_site import changes, lab, site
from support.kubelet_server import NO_SHELL
from support.kubernetes import kubernetes_lab

__all__ = ["lab", "site"]

pytestmark = pytest.mark.full

SIZE = 3
SMALL = {"rack_size": 5, "max_slice": SIZE, "protect_from": SIZE, "breaker": 1, "incident_size": 100}
# The ranks keep in step through files. A rank crashes if a peer that it has met goes, as with gloo.
TRAINER = """
import fcntl, os, sys, time
folder, size, rank = sys.argv[1], int(sys.argv[2]), int(os.environ["JOB_COMPLETION_INDEX"])
os.chdir(folder)
if os.path.exists("wedge"):
    os.remove("wedge") if rank == 0 else time.sleep(1)
files = [open(str(each), "ab", buffering=0) for each in range(size)]
fcntl.lockf(files[rank], fcntl.LOCK_EX)
met = set()
while True:
    time.sleep(0.2)
    for peer in set(range(size)) - {rank}:
        try:
            fcntl.lockf(files[peer], fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 1 + rank)
        except OSError:
            met.add(peer)
        else:
            fcntl.lockf(files[peer], fcntl.LOCK_UN, 1, 1 + rank)
            if peer in met and os.path.exists("brittle"):
                sys.exit("a peer has gone")
    steps = [os.path.getsize(str(each)) for each in range(size)]
    if steps[rank] == min(steps) and not os.path.exists("wedge"):
        files[rank].write(b".")
        if rank == size - 1:
            print(f"completed step: {steps[rank] + 1}, token hunter2", flush=True)
"""


@pytest.fixture(scope="module")
def control_plane():
    with kubernetes_lab(racks=1, rack_size=5, runs_pods=True) as lab:
        yield lab


class Training:
    def __init__(self, site, folder, image="trainer", hang_after="6s", **more):
        self.site, self.lab, self.folder = site, site.lab, folder
        command = [sys.executable, "-S", "-c", TRAINER, str(folder), str(SIZE)]
        main = {"name": "main", "image": image, "command": command, "resources": {"limits": {GPU: "4"}}}
        notes, spec = {"rackward.dev/hang-after": hang_after}, {"containers": [main]}
        site.submit("llm", SIZE, annotations=notes, pod_spec=spec | more.pop("pod_spec", {}), **more)
        self.nodes = self.lab.running("llm", SIZE)

    def container(self, rank):
        return self.lab.kubelet.container([*filter(is_running, self.lab.pods("llm"))][rank])

    def said(self, kind):
        return [event for event in self.site.events() if event["type"] == kind]

    def hears(self, kind, count=1):
        return self.lab.wait(lambda: self.said(kind)[count - 1 :], f"{count} of {kind}")[0]

    def steps(self, more):
        def step():
            return (self.folder / "0").stat().st_size if (self.folder / "0").exists() else 0

        goal = step() + more
        self.lab.wait(lambda: step() >= goal, f"step {goal}")

    def is_watched(self):
        self.hears("progress_seen")
        self.steps(8)

    def is_mended(self, uids):
        """Returns its nodes, once new pods make steps and the Job has counted no failure."""
        self.lab.wait(lambda: len(self.site.uids("llm") - uids) == SIZE, "new pods")
        self.steps(5)
        status = self.lab.job("llm")["status"]
        assert not status.get("failed") and not status.get("conditions")
        return self.lab.running("llm", SIZE)


@pytest.fixture
def server(lab):
    server = lab.kubelet.server
    server.reads, server.execs, server.slow, server.frozen, server.refusing = [], [], set(), False, False
    return server


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "run").mkdir()
    return folder


def test_a_stopped_rank_is_named_and_gets_a_spare_and_its_owner_finds_the_evidence(site, lab, server, folder):
    with site.up(logs=True, execs=True, **SMALL):
        job = Training(site, folder)
        job.is_watched()
        uids, pods = site.uids("llm"), [pod["metadata"]["name"] for pod in lab.pods("llm")]
        (folder / "brittle").touch()

        job.container(1).signal(signal.SIGSTOP)

        hung = job.hears("job_hung")
        assert (hung["why"], hung["culprit"]["rank"], hung["culprit"]["sign"]) == ("evidence", 1, "stopped")
        assert list(changes(job.nodes, job.is_mended(uids))) == [1]
        assert pods[1] not in server.reads and {pods[0], pods[2]} <= set(server.reads)
        command = site.tells("llm", "To see what each rank")["message"].partition("run: ")[2]
        assert f"Rank 1 on {job.nodes[1]} holds up the job" in lab.attempt("sh", "-c", command).stdout
        assert "hunter2" not in str([site.events(), lab.api.items(path("events"))])


def test_with_no_shell_nobody_is_blamed_and_the_gang_restarts_where_it_is(site, lab, server, folder):
    with site.up(logs=True, execs=True, **SMALL):
        job = Training(site, folder, image=NO_SHELL)
        job.is_watched()
        uids = site.uids("llm")

        job.container(1).signal(signal.SIGSTOP)

        hung = job.hears("job_hung")
        assert (hung["why"], hung.get("culprit")) == ("hang_after", None)
        assert job.is_mended(uids) == job.nodes
        site.tells("llm", "needs a shell")


def test_a_pod_that_is_slow_to_answer_is_not_blamed_for_a_hang_of_all(site, lab, server, folder):
    with site.up(logs=True, execs=True, **SMALL):
        job = Training(site, folder)
        job.is_watched()
        uids, server.slow = site.uids("llm"), {lab.pods("llm")[1]["metadata"]["name"]}

        (folder / "wedge").touch()

        hung = job.hears("job_hung")
        assert (hung["why"], hung.get("culprit")) == ("hang_after", None) and hung["kept_in"]
        assert job.is_mended(uids) == job.nodes


def test_a_healthy_gang_is_left_alone_whatever_becomes_of_its_logs(site, lab, server, folder):
    with site.up(logs=True, execs=True, **SMALL):
        job = Training(site, folder, pod_spec={"restartPolicy": "OnFailure"}, spec={"backoffLimit": 5})
        job.is_watched()
        uids = site.uids("llm")
        server.drop_connections()
        job.steps(5)
        job.container(2).rotate()
        job.steps(5)
        job.container(2).signal(signal.SIGKILL)
        job.steps(15)
        server.frozen = True
        job.steps(45)
        server.frozen, server.refusing = False, True
        server.drop_connections()
        assert "kubectl -n default logs" in job.hears("watch_ended")["why"]
        site.tells("llm", "kubectl -n default logs")
        seen, server.refusing = len(job.said("progress_seen")), False
        job.hears("progress_seen", seen + 1)
        seen = len(job.said("progress_seen"))  # now, since the next process reports as soon as it starts
    with site.up(logs=True, execs=True, **SMALL):
        job.hears("progress_seen", seen + 1)
        job.steps(10)

        steps = [event["last"]["step"] for event in job.said("progress_seen")]
        assert steps == sorted(steps)
        assert (job.said("job_hung"), site.uids("llm"), server.execs) == ([], uids, [])


def test_a_namespace_that_is_not_listed_is_not_read_and_the_owner_is_told_the_remedy(site, server, folder):
    with site.up(**SMALL):
        job = Training(site, folder)

        assert "progress.namespaces" in job.hears("watch_ended")["why"]
        site.tells("llm", "progress.namespaces")
        assert server.reads == []


def test_observe_mode_sees_a_hang_and_neither_writes_nor_execs(site, lab, server, folder):
    with site.up(mode="observe", logs=True, execs=True, **SMALL):
        writes = lab.writes()
        job = Training(site, folder, gated=False)
        job.is_watched()

        (folder / "wedge").touch()

        lab.wait(
            lambda: [e for e in job.said("job_stalled") if e.get("passed") and "evidence" in e], "a hang"
        )
        assert (lab.writes(), server.execs, job.said("job_hung")) == (writes, [], [])
