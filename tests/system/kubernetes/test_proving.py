"""Nodes that are proved by real processes, on a real control plane, under the chart's rights."""

import pytest

from support.kube_api import path_of
from support.kube_objects import HOSTNAME, is_gated, is_running, pod_template
from support.kube_site import changes, lab, site
from support.kubernetes import kubernetes_lab
from support.process_kubelet import NO_SUCH_IMAGE
from support.workloads import pod

__all__ = ["lab", "site"]

full = pytest.mark.full

NODE = "r001-n02"
SMALL = {"rack_size": 5, "max_slice": 3, "protect_from": 3, "breaker": 1, "incident_size": 100}
SLEEPER = {
    "name": "main",
    "image": "trainer",
    "command": ["sh", "-c", "trap exit TERM; sleep 600 & wait"],
    "resources": {"limits": {"nvidia.com/gpu": "4"}},
}


@pytest.fixture(scope="module")
def control_plane():
    with kubernetes_lab(racks=1, rack_size=5, runs_pods=True) as lab:
        yield lab


class Bench:
    """The site's test notes each run, and ends with the status that `finish` gives it."""

    def __init__(self, site, folder):
        self.site, self.lab, self.folder = site, site.lab, folder
        script = (
            f"cd {folder}; echo $RACKWARD_NODE >>runs; until [ -s go ]; do sleep 0.1; done; exit $(cat go)"
        )
        self.validation = {"command": ["sh", "-c", script], "spares_every": 0}

    def up(self, validation=(), **more):
        return self.site.up(validation=self.validation | dict(validation), **SMALL | more)

    def finish(self, status):
        (self.folder / "go").write_text(str(status))

    def runs(self):
        return (self.folder / "runs").read_text().split()

    def pods(self):
        return self.lab.pods(namespace="rackward")

    def running(self, count=1):
        def found():
            return now if len(now := [*filter(is_running, self.pods())]) == count else None

        return self.lab.wait(found, f"{count} tests to run")

    def fail(self):
        self.site.fail(NODE)
        self.lab.wait(lambda: NODE in self.lab.tainted(), "its taint")

    def bring_back(self):
        self.site.cli.run("node", "return", NODE)

    def has(self, health, node=NODE):
        self.site.status_when(lambda status: status["nodes"][node]["health"] == health, f"{node} {health}")

    def said(self, kind):
        return [event for event in self.site.events() if event["type"] == kind]

    def is_clean(self):
        self.lab.wait(lambda: not self.pods() and NODE not in self.lab.tainted(), "no test and no taint")


@pytest.fixture
def bench(site, tmp_path):
    site.lab.kubelet.hung.clear()
    site.lab.kubelet.rejected.clear()
    return Bench(site, tmp_path)


def test_a_returned_node_takes_no_pod_until_the_test_has_passed_on_it(bench, site, lab):
    with bench.up():
        bench.fail()
        spec = {"nodeSelector": {HOSTNAME: NODE}, "containers": [SLEEPER | {"resources": {}}]}
        lab.create(pod("eager", pod_template(managed=False, pod_spec=spec)))

        bench.bring_back()

        bench.running()
        site.tells(NODE, "until it has passed the site's test")
        assert [(t["key"], t["value"]) for t in lab.tainted()[NODE]] == [("rackward.dev/barred", "proving")]
        status = site.status()
        assert status["nodes"][NODE]["health"] == "proving" and not status["jobs"]
        assert "nodeName" not in lab.pods()[0]["spec"]

        bench.finish(0)

        lab.wait(lambda: is_running(lab.pods()[0]), "the user's pod to run")
        bench.is_clean()
        assert bench.runs() == [NODE] and len(bench.said("node_proved")) == 1


@full
def test_a_node_that_fails_its_test_stays_out(bench, site, lab):
    with bench.up():
        bench.fail()
        bench.bring_back()
        bench.running()
        bench.finish(3)
        bench.has("failed")
        site.tells(NODE, "status 3")
        lab.wait(lambda: not bench.pods(), "the test to go")
        site.cli.run("release", "--config", "rackward.toml")
        assert list(lab.tainted()) == [NODE]


@full
def test_a_test_whose_image_is_missing_blames_nobody_and_proves_nothing(bench, lab):
    with bench.up(image=NO_SUCH_IMAGE, start_timeout=3):
        bench.fail()
        bench.bring_back()
        report = lab.wait(lambda: bench.said("validation_finished"), "the report")[0]
        assert "inconclusive" in str(report) and "ImagePullBackOff" in str(report)
        bench.has("proving")
        assert NODE in lab.tainted()


@full
def test_after_maintenance_a_rack_is_tested_together_and_halved_to_the_bad_node(bench, site, lab):
    together = f"echo $RACKWARD_RANK/$RACKWARD_SIZE >>{bench.folder}/ranks; [ $RACKWARD_NODE != {NODE} ]"
    bench.finish(0)
    with bench.up({"rack_command": ["sh", "-c", together]}):
        site.cli.run("rack", "drain", "r001")
        lab.wait(lambda: len(lab.tainted("rackward.dev/barred")) == 5, "the rack to close")

        site.cli.run("rack", "resume", "r001")

        bench.has("failed")
        lab.wait(lambda: list(lab.tainted()) == [NODE] and not bench.pods(), "the others to be proved")
        assert {f"{rank}/5" for rank in range(5)} <= {*(bench.folder / "ranks").read_text().split()}
        assert sorted(bench.runs()) == [node for node in lab.racks["r001"] if node != NODE]


@full
@pytest.mark.parametrize("point", ["returned", "pending", "running", "ended", "proved"])
def test_a_node_is_proved_by_one_run_wherever_rackward_is_killed(bench, site, lab, point):
    with bench.up() as first:
        bench.fail()
        lab.kubectl("taint", "node", NODE, "example.org/wait:NoSchedule")
        bench.bring_back()
        if point != "returned":
            lab.wait(bench.pods, "the test's pod")
        if point not in ("returned", "pending"):
            lab.kubectl("taint", "node", NODE, "example.org/wait-")
            [test] = bench.running()
        if point == "proved":  # its pod is still there
            lab.api.patch(path_of(test), {"metadata": {"finalizers": ["example.org/wait"]}})
            bench.finish(0)
            bench.has("healthy")
        site.kill_9(first)
    if point in ("returned", "pending"):
        lab.kubectl("taint", "node", NODE, "example.org/wait-")
    if point == "ended":
        bench.finish(0)
        lab.wait(lambda: bench.pods()[0]["status"]["phase"] == "Succeeded", "the test to end")
    with bench.up():
        bench.finish(0)
        if point == "proved":
            lab.api.patch(path_of(test), {"metadata": {"finalizers": None}})
        bench.has("healthy")
        bench.is_clean()
        assert bench.runs() == [NODE] and len(bench.said("node_proved")) == 1


def train(bench, site):
    """A job on three nodes, and the tests that run on its rack's two spares."""
    site.submit("llm", 3, slice=3, pod_spec={"containers": [SLEEPER]})
    return site.protects("llm", 3), bench.running(2)


@full
def test_a_swap_ends_the_test_on_its_spare_and_starts_only_once_the_gpus_are_free(bench, site, lab):
    with bench.up({"spares_every": 1}):
        before, tests = train(bench, site)
        lab.kubelet.hung |= {test["metadata"]["uid"] for test in tests}

        site.fail(before[1])

        def ending():
            return [one for one in bench.pods() if "deletionTimestamp" in one["metadata"]]

        [test] = lab.wait(ending, "a test to be deleted")
        lab.wait(lambda: [*map(is_gated, lab.pods("llm"))] == [False, True, False], "the new pod to wait")
        lab.kubelet.hung.clear()
        after = site.runs_again("llm", 3, without=before[1])
        assert changes(before, after) == {1: test["spec"]["nodeName"]} and not lab.kubelet.rejected
        assert not lab.job("llm")["status"].get("failed") and not bench.said("validation_finished")


@full
def test_a_swap_goes_elsewhere_if_the_test_on_its_spare_cannot_be_killed(bench, site, lab):
    with bench.up({"spares_every": 1}):
        before, tests = train(bench, site)
        lab.kubelet.hung |= {test["metadata"]["uid"] for test in tests}
        site.fail(before[1])
        [stuck] = lab.wait(lambda: [p for p in bench.pods() if not is_running(p)], "a test to be deleted")
        lab.kubelet.hung &= {stuck["metadata"]["uid"]}
        after = site.runs_again("llm", 3, without=before[1])
        assert stuck["spec"]["nodeName"] not in after and not lab.kubelet.rejected
    lab.kubelet.hung.clear()


@full
@pytest.mark.parametrize("alive", [True, False])
def test_a_release_removes_the_test_and_returns_its_node(bench, site, lab, alive):
    def release(*flags):
        return site.cli.run("release", "--config", "rackward.toml", *flags).stdout

    with bench.up() as running:
        bench.fail()
        bench.bring_back()
        [test] = bench.running()
        site.tells(NODE, "until it has passed")
        if not alive:
            site.kill_9(running)
            assert test["metadata"]["name"] in release("--dry-run")
        release()
        assert not bench.pods() and not lab.tainted()


@full
def test_the_watchdog_removes_the_test_and_returns_its_node_only_once_rackward_is_down(bench, site, lab):
    with bench.up(fail_open_after=8) as running:
        bench.fail()
        bench.bring_back()
        bench.running()
        site.tells(NODE, "until it has passed")
        account = lab.kubeconfig_for("rackward", "rackward-watchdog")
        site.cli.write("watchdog.toml", f'[backend]\nkind = "kubernetes"\nkubeconfig = "{account}"\n')
        assert site.cli.run("watchdog", "--config", "watchdog.toml").stdout == "Nothing to do.\n"
        site.kill_9(running)
    with site.cli.started("watchdog", "--config", "watchdog.toml", "--every", "1s") as watchdog:
        watchdog.wait_for_output(f"Ended the tests on {NODE}.")
        bench.is_clean()
