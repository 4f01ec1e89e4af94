"""`doctor`, `release --dry-run` and `watchdog` against a real API server."""

import json

import pytest

from rackward.adapters.kubernetes import checks
from rackward.adapters.kubernetes.checks import check_setup
from rackward.adapters.kubernetes.options import Options
from rackward.adapters.kubernetes.rights import Right, needed_rights
from rackward.events.settings import Settings, ValidationSettings
from support.cli import Cli
from support.kube_api import path
from support.kube_objects import CLIQUE, pod_template
from support.kubernetes import kubernetes_lab

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def started():
    with kubernetes_lab() as lab:
        yield lab


@pytest.fixture
def lab(started):
    yield started
    started.reset()


async def examine(kubeconfig, mode="enforce", **options):
    """Each finding as a line, without `kubernetes` in its name."""
    found = await check_setup(Options(kubeconfig=str(kubeconfig), **options), Settings(mode=mode))
    assert all(check.remedy for check in found if check.result != "ok")
    return [f"{check.result} {check.name.removeprefix('kubernetes ')}: {check.found}" for check in found]


def problems(lines):
    return [line for line in lines if not line.startswith("ok ")]


def submit(lab, name, size=2, **more):
    lab.submit(name, size, **more)
    lab.wait(lambda: len(lab.pods(name)) == size, f"the pods of {name}")


@pytest.mark.parametrize("mode", ["observe", "enforce"])
@pytest.mark.parametrize("restart", [False, True])
def test_the_chart_gives_exactly_the_rights_that_doctor_asks_for(started, mode, restart):
    read, probed = (("a", "b"), ("b",)) if restart else ((), ())
    values = {"watchdog": {"enabled": False}, "progress": {"namespaces": read, "evidenceNamespaces": probed}}
    values["validation"] = {"enabled": restart, "pod": {"image": "dcgm"}}
    values["admissionCheck"] = {"enabled": restart}
    given = {
        Right(verb, group, resource, one["metadata"].get("namespace", ""), name)
        for one in started.render_chart(mode=mode, restartFailedJobs=restart, **values)
        if "helm.sh/hook" not in one["metadata"].get("annotations", {})
        for rule in one.get("rules", ())
        for verb in rule["verbs"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for name in rule.get("resourceNames", [""])
    }
    options = Options(
        restart_failed=restart,
        admission_check=restart,
        progress_namespaces=read,
        evidence_namespaces=probed,
        test_template="rackward-test" * restart,
    )
    assert given == set(needed_rights(options, mode == "enforce"))


async def test_the_rights_to_observe_suffice_for_that_and_not_to_enforce(lab):
    kubeconfig = lab.chart_kubeconfig()
    lab.api.post(path("configmaps", namespace="rackward"), {"metadata": {"name": "rackward-config"}})
    assert not problems(await examine(kubeconfig, "observe"))
    [line] = problems(await examine(kubeconfig, "enforce"))
    assert line.startswith("failed rights") and "list" not in line and "create pods/eviction" in line
    assert "patch nodes" in line and "create, patch, delete configmaps in rackward" in line
    assert not lab.writes()


async def test_the_rights_to_watch_are_checked_in_each_namespace_and_open_no_other_secret(lab):
    watching = {"progress_namespaces": ("default",), "evidence_namespaces": ("default",)}
    lab.api.post(path("configmaps", namespace="rackward"), {"metadata": {"name": "rackward-config"}})
    kubeconfig = lab.chart_kubeconfig(mode="enforce", progress={"namespaces": ["default"]})
    [line] = problems(await examine(kubeconfig, **watching))
    assert "get, create pods/exec in default" in line and "pods/log" not in line

    both = {"namespaces": ["default"], "evidenceNamespaces": ["default"]}
    kubeconfig = lab.chart_kubeconfig(mode="enforce", progress=both)
    assert not problems(await examine(kubeconfig, **watching))
    for asked in ("patch secrets/other", "create secrets", "get pods --subresource=log -n rackward"):
        answer = lab.attempt("kubectl", f"--kubeconfig={kubeconfig}", "auth", "can-i", *asked.split())
        assert answer.stdout == "no\n"


async def test_doctor_tries_the_pod_of_the_sites_test_and_the_chart_lets_it_be_made_nowhere_else(lab):
    async def found(kubeconfig, template="rackward-test"):
        options = Options(kubeconfig=str(kubeconfig), test_template=template)
        checks = await check_setup(options, Settings(mode="enforce", validation=ValidationSettings()))
        return " ".join(f"{check.found} {check.remedy}" for check in checks if check.result != "ok")

    lab.api.post(path("configmaps", namespace="rackward"), {"metadata": {"name": "rackward-config"}})
    lacking = await found(lab.chart_kubeconfig(mode="enforce"))
    assert "create pods in rackward" in lacking and "validation.enabled" in lacking
    kubeconfig = lab.chart_kubeconfig(mode="enforce", validation={"enabled": True, "pod": {"image": "dcgm"}})
    assert not await found(kubeconfig) and not lab.pods(namespace="rackward")
    assert "names no PodTemplate" in await found(kubeconfig, "")
    for asked in ("create pods -n default", "get podtemplates/other -n rackward"):
        answer = lab.attempt("kubectl", f"--kubeconfig={kubeconfig}", "auth", "can-i", *asked.split())
        assert answer.stdout == "no\n"
    lab.kubectl("label", "namespace/rackward", "pod-security.kubernetes.io/enforce=restricted")
    try:
        assert "violates PodSecurity" in await found(kubeconfig)
    finally:
        lab.kubectl("label", "namespace/rackward", "pod-security.kubernetes.io/enforce-")


async def test_a_gang_that_asks_to_be_watched_where_logs_are_not_read_is_named(lab):
    submit(lab, "llm", annotations={"rackward.dev/progress": "true"})
    assert any("default/llm is not watched" in line for line in problems(await examine(lab.kubeconfig)))
    assert "progress" not in str(await examine(lab.kubeconfig, progress_namespaces=("default",)))


async def test_a_user_with_no_rights_is_told_which_it_lacks(lab):
    rights, _ = problems(await examine(lab.kubeconfig_for("default", "nobody"), "observe"))
    assert "list, watch nodes; list, watch pods" in rights


async def test_an_old_server_a_missing_namespace_and_a_wrong_label_fail(lab, monkeypatch):
    monkeypatch.setattr(checks, "_OLDEST", (1, 100))
    lines = problems(await examine(lab.kubeconfig, namespace="absent", rack_label="example.org/rack"))
    assert [line.partition(":")[0] for line in lines] == [
        "failed version",
        "failed namespace",
        "failed racks",
    ]


async def test_gangs_are_listed_by_who_places_them(lab):
    submit(lab, "waits")
    submit(lab, "bare", gated=False)
    submit(lab, "tas", gated=False, annotations={"kueue.x-k8s.io/podset-required-topology": CLIQUE})
    pod = pod_template(labels={"rackward.dev/gang": "sizeless"})
    lab.api.post(path("pods", namespace="default"), pod | {"metadata": pod["metadata"] | {"name": "a"}})
    lines = await examine(lab.kubeconfig)
    assert "ok gate: these are gated until Rackward places them: default/sizeless, default/waits." in lines
    kueue, bare, sizeless = problems(lines)
    assert kueue.endswith("their spares to other Workloads: default/tas.")
    assert bare.endswith("may split them: default/bare.")
    assert "default/sizeless (its annotation rackward.dev/nodes" in sizeless

    observed = problems(await examine(lab.kubeconfig, "observe"))
    assert "observe mode or released" in observed[0] and "default/bare" not in str(observed)
    marker = {"metadata": {"name": "rackward-released"}, "data": {"default": ""}}
    lab.api.post(path("configmaps", namespace="rackward"), marker)
    released = problems(await examine(lab.kubeconfig))
    assert released[0] == observed[0] and "marks pool default as released" in released[-1]


async def test_odd_racks_and_intolerant_daemons_are_named(lab):
    lab.api.patch(path("nodes", "r002-n18"), {"metadata": {"labels": {CLIQUE: None}}})
    for name, node, tolerations in [
        ("picky", "r001-n01", [{"key": "rackward.dev/spare", "operator": "Exists"}]),
        ("easy", "r001-n01", [{"operator": "Exists"}]),
        ("elsewhere", "r002-n18", []),
    ]:
        pod = pod_template(managed=False, gpus=0, pod_spec={"nodeName": node, "tolerations": tolerations})
        selector = {"matchLabels": {"app": name}}
        template = {"metadata": {"labels": {"app": name}}, "spec": pod["spec"] | {"restartPolicy": "Always"}}
        body = {"metadata": {"name": name}, "spec": {"selector": selector, "template": template}}
        uid = lab.api.post("/apis/apps/v1/namespaces/default/daemonsets", body)["metadata"]["uid"]
        owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": uid, "controller": True}
        pod["metadata"] |= {"name": name, "ownerReferences": [owner]}
        lab.api.post(path("pods", namespace="default"), pod)
    racks, outside, daemons = problems(await examine(lab.kubeconfig))
    assert outside.endswith("GPU nodes are in no rack, so no gang is placed on them: r002-n18.")
    assert racks.endswith("35 nodes in 2 racks. These differ from rack_size: r002 (17 of 18).")
    assert daemons.endswith("node: default/picky.")


def write_config(cli, kubeconfig, server):
    return cli.write(
        "rackward.toml",
        f'[nats]\nurl = "{server.url}"\n[pools.trial]\nracks = "r002"\n'
        f'[backend]\nkind = "kubernetes"\nkubeconfig = {json.dumps(str(kubeconfig))}\n',
    )


def test_a_dry_release_lists_gated_gangs_with_and_without_nats(lab, tmp_path, nats_binary, start_server):
    cli, server = Cli(tmp_path, nats_binary), start_server()
    config = write_config(cli, lab.chart_kubeconfig(), server)
    submit(lab, "one")
    submit(lab, "two", annotations={"rackward.dev/pool": "trial"})
    with cli.started("run", "--config", config) as running:
        running.wait_for_output("Running ")
        with_nats = cli.run("release", "--dry-run", "--config", config).stdout
    server.kill()
    assert "  default/one: the gate on 2" in with_nats and "  default/two: " in with_nats
    without = cli.run("release", "--dry-run", "--config", config, "--pool", "trial").stdout
    assert "  default/two: " in without and "default/one" not in without
    assert not lab.writes()


def test_each_command_says_when_the_api_server_is_down(lab, tmp_path, nats_binary, start_server):
    cli, server = Cli(tmp_path, nats_binary), start_server()
    config = write_config(cli, lab.kubeconfig, server)
    server.kill()
    lab.stop_apiserver()
    try:
        assert "Cannot reach" in cli.run("doctor", "--config", config, status=1).stdout
        assert "Cannot reach" in cli.error("watchdog", "--config", config, status=3)
        assert "did not list" in cli.run("release", "--dry-run", "--config", config, status=3).stderr
        with cli.started("watchdog", "--config", config, "--every", "1s") as running:
            lab.wait(lambda: running.stderr.count("this pass failed") > 1, "a second pass")
    finally:
        lab.start_apiserver()
