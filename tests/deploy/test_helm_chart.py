"""The chart, on a real API server. No image runs: a container's command is run here, with its account."""

import base64
import json
import re
import socket
import ssl
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
import yaml

from rackward.runtime.config.file import read_config
from rackward.runtime.config.keys import ValidationTable
from support.cli import wait_for
from support.console import Console
from support.controllers import add_queue, controllers, kueue_workload, queued
from support.kube_api import path
from support.kube_kinds import holds, url
from support.kube_objects import GATE, indexed_job, pod_template
from support.kubernetes import CHART, RACKWARD, kubernetes_lab
from support.nats import free_ports

pytestmark = pytest.mark.full

EVERYTHING = {
    "mode": "enforce",
    "restartFailedJobs": True,
    "progress": {"namespaces": ["default"], "evidenceNamespaces": ["default"]},
    "validation": {
        "enabled": True,
        "rack_command": ["sh", "-c", 'all_reduce "$(echo $RACKWARD_NODES)"'],
        "max_at_once": 5,
        "pod": {
            "image": "dcgm",
            "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
            "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
            "resources": {"claims": [{"name": "imex"}]},
            "resourceClaims": [{"name": "imex", "resourceClaimTemplateName": "test-channel"}],
            "securityContext": {
                "runAsNonRoot": True,
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        },
    },
    "notify": {"secret": "urls", "endpoints": [{"key": "slack"}, {"key": "pager", "kinds": ["job_lost"]}]},
    "gateInjection": {"enabled": True},
    "watchdog": {"ungate": True},
    "console": {"enabled": True, "hosts": ["ops.example.org"], "natsSecret": "viewer", "tokenSecret": "own"},
    "backend": {"rack_label": "example.org/rack", "signals": {"Hot=True": "drain"}},
    "policy": {"spares": 1, "breaker": 0.5, "hold_after": "20m", "max_stops_per_hour": 1_000_000},
    "pools": {"trial": {"racks": ["r002"], "mode": "observe"}},
    "classes": [{"name": "wide", "slice": 8}],
    "rules": [{"namespace": ["a", 'b"\n<é>'], "labels": {"example.org/team": "x"}, "restart_safe": True}],
    "nats": {
        "url": "tls://nats:4222",
        "replicas": 3,
        "secret": "nats",
        "keys": {"creds": "user.creds", "tlsCa": "ca.crt"},
    },
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"role": "system"},
    "tolerations": [{"operator": "Exists"}],
}
ONE_POOL = {"pools": {"trial": {"racks": "r002", "mode": "enforce"}}, "gateInjection": {"enabled": True}}
SECRET_URL = {"nats": {"secret": "nats", "keys": {"url": "url"}}}


@pytest.fixture(scope="module")
def started():
    with kubernetes_lab() as lab:
        yield lab


@pytest.fixture
def lab(started):
    yield started
    started.helm("uninstall", "rackward", "--namespace=rackward", "--no-hooks", "--ignore-not-found")
    started.reset()


def named(objects, kind, name):
    return next(one for one in objects if (one["kind"], one["metadata"]["name"]) == (kind, name))


def install(lab, **values):
    command = ("upgrade", "--install", "rackward", CHART, "--namespace=rackward", "--no-hooks", "--values=-")
    lab.helm(*command, "--reset-values", stdin=json.dumps(values))


@pytest.mark.parametrize("values", [{}, EVERYTHING, ONE_POOL, SECRET_URL])
def test_the_api_server_accepts_the_chart_with_restricted_pods(lab, values):
    lab.kubectl("label", "--overwrite", "namespace/rackward", "pod-security.kubernetes.io/warn=restricted")
    strict = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    objects = lab.render_chart(**values)
    created = lab.kubectl(
        "apply",
        "--server-side",
        "--force-conflicts",
        *strict,
        "--filename=-",
        stdin=yaml.safe_dump_all(objects),
    )
    assert len(created.splitlines()) == len(objects)


def test_the_values_reach_the_config(started, cli):
    text = named(started.render_chart(**EVERYTHING), "ConfigMap", "rackward-config")["data"]["rackward.toml"]
    config = read_config(cli.write("rackward.toml", text))
    settings, options = config.settings, config.options
    assert (settings.mode, settings.pools["trial"].mode) == ("enforce", "observe")
    assert (settings.policy.spares, settings.policy.breaker, settings.policy.hold_after) == (1, 0.5, 1200)
    assert 'b"\\n<é>' in repr(settings.rules) and settings.classes[0].name == "wide"
    assert (options.namespace, options.restart_failed, options.signals) == (
        "rackward",
        True,
        {"Hot=True": "drain"},
    )
    assert options.progress_namespaces == options.evidence_namespaces == ("default",)
    assert (options.test_template, settings.validation.max_at_once) == ("rackward-test", 5)
    assert list(config.validation.rack_command) == EVERYTHING["validation"]["rack_command"]
    assert (config.nats.replicas, config.nats.tls_ca) == (3, "/etc/rackward-nats/tls_ca")


def test_only_rackwards_own_pods_get_the_urls_for_notifications(started, cli):
    objects = started.render_chart(
        **EVERYTHING | {"console": {"enabled": True, "url": "https://ops.example.org"}}
    )
    text = named(objects, "ConfigMap", "rackward-config")["data"]["rackward.toml"]
    config, own = read_config(cli.write("rackward.toml", text)), named(objects, "Deployment", "rackward")
    given = {
        each["name"]: each["valueFrom"] for each in own["spec"]["template"]["spec"]["containers"][0]["env"]
    }
    assert [(table.name, table.on, given[table.url_env]["secretKeyRef"]) for table in config.notify] == [
        ("slack", None, {"name": "urls", "key": "slack"}),
        ("pager", ("job_lost",), {"name": "urls", "key": "pager"}),
    ]
    assert [one for one in objects if '"urls"' in json.dumps(one)] == [own]
    assert config.console_url == "https://ops.example.org/"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("notify.endpoints[0].key=slack", "set notify.secret too"),
        ("notify.secret=urls,notify.endpoints[0].key=a,notify.endpoints[0].url=json://hunter2", "'url'"),
        ("mode=enforced", "/mode"),
        ("watchdog.ungated=true", "ungated"),
        ("backend.restart_failed=true", "restart_failed"),
        ("progress.evidenceNamespaces={ml}", "add it to progress.namespaces"),
        ("progress.namespaces={ML}", "/progress/namespaces"),
        ("validation.enabled=true", "validation.pod.image"),
        ("validation.pod.gpus=4", "gpus"),
        ("validation.timout=5m", "timout"),
        ("validation.timeout=banana", "/validation/timeout"),
        ("validation.spares_every=1fortnight", "/validation/spares_every"),
        ("validation.max_at_once=0", "/validation/max_at_once"),
        ("validation.min_bandwidth=fast", "/validation/min_bandwidth"),
        ("watchdog.every=banana", "/watchdog/every"),
        ("agent.interval=banana", "/agent/interval"),
        ("nats.password=hunter2", "password"),
        ("nats.url=nats://a:hunter2@nats", "put the URL in a Secret"),
        ("nats.secret=nats", "set both"),
        ("nats.replicas=3", "set nats.url too"),
        ("agent.enabled=true,nats.secret=nats,nats.keys.url=url", "needs agent.natsSecret"),
    ],
)
def test_bad_values_are_refused(started, setting, message):
    done = started.attempt("helm", "template", CHART, "--set", setting)
    assert done.returncode and message in done.stderr and "hunter2" not in done.stderr


def test_the_schema_takes_every_key_of_validation_and_every_form_of_a_duration(started):
    with open(f"{CHART}/values.schema.json") as file:
        keys = json.load(file)["properties"]["validation"]["properties"].keys()
    assert keys - {"enabled", "pod"} == set(ValidationTable.__struct_fields__) - {"tests_racks"}
    for duration in (90, 1.5, "90", "1h30m", "2 Hours", "1-02:03:04", "00:30:00", "1-12"):
        assert started.render_chart(validation={"timeout": duration})


@pytest.mark.parametrize(
    ("pod", "resources"),
    [
        ({}, {"limits": {"nvidia.com/gpu": 4}}),
        ({"resources": {"limits": {"cpu": 8}}}, {"limits": {"cpu": 8, "nvidia.com/gpu": 4}}),
        ({"resources": {"limits": {"amd.com/gpu": 8}}}, {"limits": {"amd.com/gpu": 8}}),
        (
            {"resources": {"limits": {"nvidia.com/gpu": None, "amd.com/gpu": 8}}},
            {"limits": {"amd.com/gpu": 8}},
        ),
        (
            {"resourceClaims": [{"name": "all", "resourceClaimTemplateName": "t"}]},
            {"claims": [{"name": "all"}]},
        ),
    ],
)
def test_the_tests_pod_asks_for_the_sites_gpus_alone(started, pod, resources):
    objects = started.render_chart(mode="enforce", validation={"enabled": True, "pod": {"image": "i", **pod}})
    [template] = [one["template"] for one in objects if one["kind"] == "PodTemplate"]
    assert template["spec"]["containers"][0]["resources"] == resources


def test_observe_mode_can_only_read_whatever_else_is_on(lab):
    values = {**EVERYTHING, "mode": "observe"}
    objects = lab.render_chart(**values)
    rules = (rule for one in objects for rule in one.get("rules", ()))
    more = [(rule["verbs"], rule["resources"]) for rule in rules if rule["verbs"] != ["list", "watch"]]
    assert more == [(["get"], ["pods/log"])]
    assert not [one for one in objects if "Admission" in one["kind"] or "watchdog" in one["metadata"]["name"]]
    install(lab, **values)
    kubectl = ("kubectl", "--kubeconfig", lab.kubeconfig_for("rackward", "rackward"))
    lab.wait(lambda: lab.attempt(*kubectl, "get", "nodes").returncode == 0, "the right to read")
    refused = lab.attempt(*kubectl, "taint", "nodes", "--all", "rackward.dev/spare:NoSchedule")
    assert "forbidden" in refused.stderr and not lab.tainted()


def test_the_examples_jobs_are_accepted(started):
    files = (CHART.parents[1] / "kubernetes").glob("*.yaml")
    objects = [one for file in files for one in yaml.safe_load_all(file.read_text())]
    built_in = yaml.safe_dump_all(one for one in objects if one["kind"] in ("Job", "Service"))
    created = started.kubectl(
        "create", "--dry-run=server", "--validate=strict", "--filename=-", stdin=built_in
    )
    assert created.count("job.batch/") == sum(one["kind"] == "Job" for one in objects) >= 3


def admitted(lab, pool=None, **pod):
    """The gates that the API server gives such a pod."""
    template = pod_template(**{"gated": False, "annotations": pool and {"rackward.dev/pool": pool}} | pod)
    template["metadata"]["name"] = "probe"
    stored = lab.api.post(path("pods", namespace="default") + "?dryRun=All", template)
    return [gate["name"] for gate in stored["spec"].get("schedulingGates", ())]


def test_the_gate_is_injected_only_in_pools_that_enforce_and_are_not_released(lab):
    pools = {"trial": {"racks": "r002", "mode": "observe"}, "other": {"racks": "r003"}}
    install(lab, mode="enforce", pools=pools, gateInjection={"enabled": True})
    lab.wait(lambda: admitted(lab) == [GATE], "the policy, with no ConfigMap of releases")
    another = {"schedulingGates": [{"name": "example.org/quota"}]}
    assert admitted(lab, "other") == admitted(lab, gated=True) == [GATE]
    assert sorted(admitted(lab, pod_spec=another)) == ["example.org/quota", GATE]
    assert admitted(lab, "trial") == admitted(lab, "unknown") == []
    assert admitted(lab, managed=False) == admitted(lab, pod_spec={"nodeName": "r001-n01"}) == []
    assert GATE not in admitted(lab, pod_spec={"schedulingGates": [{"name": "kueue.x-k8s.io/topology"}]})

    marker = {"metadata": {"name": "rackward-released"}, "data": {"default": ""}}
    lab.api.post(path("configmaps", namespace="rackward"), marker)
    lab.wait(lambda: admitted(lab) == [], "the release to stop the injection")
    assert admitted(lab, pod_spec=another) == ["example.org/quota"]
    assert admitted(lab, "other") == admitted(lab, gated=True) == [GATE]
    lab.api.patch(path("configmaps", "rackward-released", "rackward"), {"data": None})
    lab.wait(lambda: admitted(lab) == [GATE], "the injection to resume")

    install(lab, **ONE_POOL)
    lab.wait(lambda: admitted(lab) == [] and admitted(lab, "trial") == [GATE], "the new modes")

    # The API server's cache of ConfigMaps must outlive the policies.
    lab.helm("uninstall", "rackward", "--namespace=rackward", "--no-hooks")
    lab.wait(lambda: admitted(lab, "trial") == [], "the policies to go")
    lab.api.patch(path("configmaps", "rackward-released", "rackward"), {"data": {"other": ""}})
    install(lab, mode="enforce", pools=pools, gateInjection={"enabled": True})
    lab.wait(lambda: admitted(lab) == [GATE] and admitted(lab, "other") == [], "the marker to be read")


def variables(container, secret):
    """A container's environment, as the kubelet expands it."""
    found = {}
    for one in container["env"]:
        key = one.get("valueFrom", {}).get("secretKeyRef", {}).get("key", "")
        value = secret + key if "valueFrom" in one else one["value"]
        found[one["name"]] = re.sub(r"\$\((\w+)\)", lambda match: found[match[1]], value)
    return found


def mounted(objects, kind, name, root):
    """Writes a pod's ConfigMaps and Secrets under `root`, as the kubelet does. Returns its container."""
    pod = named(objects, kind, name)["spec"]["template"]["spec"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in pod["containers"][0]["volumeMounts"]:
        volume, files = volumes.get(mount["name"], {}), {}
        if source := volume.get("configMap"):
            data = named(objects, "ConfigMap", source["name"])["data"]
            files = {key: text.replace('"/etc/', f'"{root}/etc/') for key, text in data.items()}
        elif source := volume.get("secret"):
            data = named(objects, "Secret", source["secretName"])["data"]
            items = source.get("items") or [{"key": key, "path": key} for key in data]
            files = {item["path"]: base64.b64decode(data[item["key"]]).decode() for item in items}
        folder = root / mount["mountPath"].lstrip("/")
        folder.mkdir(parents=True)
        for file, text in files.items():
            (folder / file).write_text(text)
    return pod["containers"][0]


@pytest.mark.parametrize("console", [False, True])
def test_the_bundled_server_takes_only_tls_and_its_own_tokens(
    started, cli, start_server, monkeypatch, console
):
    objects = started.render_chart(agent={"enabled": True}, console={"enabled": console})
    container = mounted(objects, "StatefulSet", "rackward-nats", cli.home / "server")
    for name, value in variables(container, "1e5Token").items():
        monkeypatch.setenv(name, value)
    text = (cli.home / "server/etc/nats/server.conf").read_text()
    server = start_server(text.replace('"/data"', "store").replace("port: 8222", "port: -1"), jetstream=False)

    def client(kind, name):
        root = cli.home / name
        url = variables(mounted(objects, kind, name, root), "1e5Token")["NATS_URL"]
        assert not [file for file in root.rglob("*") if file.is_file() and "PRIVATE KEY" in file.read_text()]
        config = root / "etc/rackward/rackward.toml"
        config.write_text(re.sub(r"(?m)^backend = .*", "", config.read_text()))
        # The name that the pods dial, checked as strictly as Python 3.13 and later do.
        context = ssl.create_default_context(cafile=read_config(config).nats.tls_ca)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        with socket.create_connection(("127.0.0.1", server.port)) as plain:
            assert b'"tls_required":true' in plain.recv(4096)
            context.wrap_socket(plain, server_hostname=urlsplit(url).hostname).close()
        return "--nats", url.replace("rackward-nats:4222", f"127.0.0.1:{server.port}"), "--config", config

    own, agents = client("Deployment", "rackward"), client("DaemonSet", "rackward-agent")
    with cli.started("run", *own) as running:
        running.wait_for_output("Running ")
        assert cli.run("status", *own).stdout
        assert "cannot trust" in cli.error("status", *own[:2], status=3)
        assert "refused the credentials" in cli.error("status", "--nats", server.url, *own[2:], status=3)
        assert "permission" in cli.error("pause", *agents)
        kernel = cli.write("kern.log", "[1.0] NVRM: Xid (PCI:0008:01:00): 79, pid=7, name=python, gone\n")
        with cli.started("agent", *agents, "--node=r001-n01", "--reader=none", "--kernel-log", kernel):
            wait_for(lambda: "r001-n01 has failed" in cli.run("tail", "--no-follow", *own).stdout)
        if console:
            viewers = client("Deployment", "rackward-console")
            assert "permission" in cli.error("pause", *viewers)
            check_console(cli, named(objects, "Deployment", "rackward-console"), viewers)


def check_console(cli, deployment, flags):
    container, (port,) = deployment["spec"]["template"]["spec"]["containers"][0], free_ports(1)
    token = cli.env["RACKWARD_CONSOLE_TOKEN"] = variables(container, "sixteen-or-more")[
        "RACKWARD_CONSOLE_TOKEN"
    ]
    arguments = [f"127.0.0.1:{port}" if each == ":8080" else each for each in container["args"][:-2]]
    with cli.started(*arguments, *flags) as running:
        running.wait_for_output("The console is at ")
        page = Console(f"http://127.0.0.1:{port}/?token={token}")
        assert page.settled()["incidents"] == 1 and token not in running.stdout + running.stderr
        assert page.ask("/api/now", Host="rackward-console.rackward.svc:8080")[0].status == 200
        assert page.ask(container["readinessProbe"]["httpGet"]["path"], Authorization="")[0].status == 200


def test_the_console_is_off_by_default_and_uses_the_secrets_that_are_named(started):
    assert "console" not in json.dumps(started.render_chart())
    objects = started.render_chart(**EVERYTHING)
    pod = named(objects, "Deployment", "rackward-console")["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["env"][0]["valueFrom"]["secretKeyRef"] == {"name": "own", "key": "token"}
    assert re.findall(r'"secretName": "([^"]+)"', json.dumps(pod)) == ["viewer"]
    assert "--allow-host=ops.example.org" in container["args"] and not pod["automountServiceAccountToken"]
    assert not [one for one in objects if one["kind"] == "Secret"]


def test_an_upgrade_keeps_the_tokens_and_the_certificate_and_only_a_new_one_restarts_the_server(lab):
    def upgraded():
        install(lab)
        tokens, tls = (
            lab.api.get(path("secrets", name, "rackward"))["data"]
            for name in ("rackward-nats", "rackward-nats-tls")
        )
        pod = lab.kubectl("get", "sts/rackward-nats", "-n", "rackward", "-o=jsonpath={.spec.template}")
        return tokens, tls, pod

    first = upgraded()
    assert upgraded() == first

    lab.kubectl("delete", "secret/rackward-nats-tls", "-n", "rackward")
    assert [new == old for new, old in zip(upgraded(), first, strict=True)] == [True, False, False]


def test_a_certificate_of_ones_own_takes_the_place_of_the_charts(started):
    objects = started.render_chart(agent={"enabled": True}, nats={"bundled": {"tlsSecret": "own"}})
    assert set(re.findall(r'"secretName": "([^"]+)"', json.dumps(objects))) == {"own"}
    assert [one["metadata"]["name"] for one in objects if one["kind"] == "Secret"] == ["rackward-nats"]


def as_process(lab, cli, pod, container):
    """The container's arguments. `cli` gets its service account, and the config that is installed."""
    text = lab.api.get(path("configmaps", "rackward-config", "rackward"))["data"]["rackward.toml"]
    local = {
        "/etc/rackward/rackward.toml": cli.write("rackward.toml", text),
        ":8080": f"127.0.0.1:{free_ports(1)[0]}",
    }
    cli.env["KUBECONFIG"] = str(lab.kubeconfig_for("rackward", pod["spec"]["serviceAccountName"]))
    return [local.get(argument, argument) for argument in container["args"]]


@contextmanager
def deployed(lab, cli, name):
    deployment = json.loads(lab.kubectl("get", "deployment", name, "--namespace=rackward", "--output=json"))
    pod = deployment["spec"]["template"]
    with cli.started(*as_process(lab, cli, pod, pod["spec"]["containers"][0])) as running:
        yield running


def helm_with_hooks(lab, cli, *arguments):
    """Runs helm to its end, and each pod of a hook when it appears. Returns the commands of those."""
    ran = []

    def run_hooks():
        for pod in lab.pods(namespace="rackward"):
            if (
                pod["status"]["phase"] == "Running"
                and "batch.kubernetes.io/job-name" in pod["metadata"]["labels"]
            ):
                for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
                    cli.run(*as_process(lab, cli, pod, container))
                    ran.append(container["args"][0])
                lab.end_pod(pod)
        return helm.poll() is not None

    command = ["helm", *arguments, "--namespace=rackward"]
    with subprocess.Popen(command, env=lab.env, stdout=subprocess.DEVNULL) as helm:
        try:
            lab.wait(run_hooks, "helm")
        finally:
            helm.kill()
    assert helm.returncode == 0
    return ran


def test_upgrades_change_the_mode_both_ways_and_uninstall_releases(lab, cli, start_server):
    def upgrade(mode):
        return helm_with_hooks(lab, cli, "upgrade", "rackward", CHART, "--reuse-values", f"--set=mode={mode}")

    install(lab, nats={"url": start_server().url})
    writes = lab.writes(RACKWARD)
    with deployed(lab, cli, "rackward") as running:
        running.wait_for_output("Running ")
        lab.submit("llm", 16, slice=16)
        config = ("--config", cli.home / "rackward.toml")
        lab.wait(lambda: "default/llm" in cli.run("status", *config).stdout, "the job to be seen")
        assert upgrade("observe") == ["policy"] and lab.writes(RACKWARD) == writes

        assert upgrade("enforce") == ["policy"]
        lab.running("llm", 16)
        lab.wait(lab.tainted, "spares")

        assert upgrade("observe") == ["release", "policy", "resume"]
        assert not lab.tainted()
        assert "it is in observe mode" in cli.run("doctor", *config).stdout

        assert upgrade("enforce") == ["policy"]
        lab.wait(lab.tainted, "spares again")

        assert helm_with_hooks(lab, cli, "uninstall", "rackward") == ["release"]
        assert not lab.tainted() and len(lab.placement("llm")) == 16


def test_no_queue_waits_for_the_check_when_rackward_is_down_turned_off_or_uninstalled(lab, cli, start_server):
    def check_with(*names):
        strategy = {"admissionChecks": [{"name": name} for name in names]}
        lab.api.patch(url("ClusterQueue", "main"), {"spec": {"admissionChecksStrategy": strategy}})

    def checks():
        strategy = lab.api.get(url("ClusterQueue", "main"))["spec"].get("admissionChecksStrategy", {})
        return [rule["name"] for rule in strategy.get("admissionChecks", ())]

    def submit(name, until):
        lab.create(queued(indexed_job(name, 1), "main"))
        wait_until(name, until)

    def wait_until(name, condition):
        lab.wait(lambda: holds(kueue_workload(lab, name) or {}, condition), f"{name} to be {condition}")

    with controllers(lab, "kueue"):
        values = {"nats": {"url": start_server().url}, "watchdog": {"every": "1s"}}
        install(lab, **values, admissionCheck={"enabled": True})
        add_queue(lab, "main", 100)
        with deployed(lab, cli, "rackward"):
            lab.wait(lambda: holds(lab.api.get(url("AdmissionCheck", "rackward")), "Active"), "the check")
            doctor = cli.run("doctor", "--config", cli.home / "rackward.toml").stdout
            assert "ClusterQueues lack Rackward's check" in " ".join(doctor.split())
        check_with("rackward")
        with deployed(lab, cli, "rackward-watchdog"):
            submit("first", until="Admitted")
        submit("second", until="QuotaReserved")

        assert helm_with_hooks(lab, cli, "uninstall", "rackward") == ["watchdog"]

        wait_until("second", "Admitted")
        assert not checks() and "leave-queues" not in lab.kubectl("get", "clusterroles")

        lab.wait(lambda: not lab.api.items(url("AdmissionCheck")), "the check to go")
        install(lab, **values, admissionCheck={"enabled": True})
        check_with("other", "rackward")
        with deployed(lab, cli, "rackward") as running:
            running.wait_for_output("Running ")
            off = ("upgrade", "rackward", CHART, "--reuse-values", "--set=admissionCheck.enabled=false")
            assert helm_with_hooks(lab, cli, *off) == ["watchdog", "policy"]
        assert checks() == ["other"]


def test_of_the_charts_two_copies_the_other_repairs_once_the_first_is_killed(lab, cli, start_server):
    install(lab, mode="enforce", nats={"url": start_server().url})
    assert lab.api.get(path("deployments", "rackward", "rackward"))["spec"]["replicas"] == 2
    with deployed(lab, cli, "rackward") as first:
        lab.submit("llm", 16, slice=16)
        broken = lab.running("llm", 16)[3]
        with deployed(lab, cli, "rackward") as second:
            second.wait_for_output("Running ")
            first.process.kill()

            lab.gpu_fault(broken)

            lab.wait(lambda: lab.placement("llm").get(3, broken) != broken, "the rank to run on a spare")


def test_the_watchdog_fails_open_once_rackward_is_killed(lab, cli, start_server):
    values = {"mode": "enforce", "nats": {"url": start_server().url}, "policy": {"fail_open_after": "6s"}}
    install(lab, **values, watchdog={"every": "1s"})
    with deployed(lab, cli, "rackward-watchdog") as watchdog:
        with deployed(lab, cli, "rackward") as running:
            lab.submit("llm", 16, slice=16)
            lab.running("llm", 16)
            lab.wait(lab.tainted, "spares")
            running.process.kill()
        lab.submit("late", 4)
        watchdog.wait_for_output("Lifted Rackward's taints from r00")
        watchdog.wait_for_output("its gate holds default/late")
        assert not lab.tainted() and not lab.placement("late")
    assert "default/late" in cli.run("watchdog", "--config", "rackward.toml", status=1).stdout

    install(lab, **values, watchdog={"every": "1s", "ungate": True})
    with deployed(lab, cli, "rackward-watchdog"):
        lab.running("late", 4)
    assert cli.run("watchdog", "--config", "rackward.toml").stdout == "Nothing to do.\n"


@pytest.mark.parametrize(("values", "secret"), [({}, ""), (EVERYTHING, "own"), (SECRET_URL, "own")])
def test_the_agents_tolerate_taints_and_get_their_own_secret(lab, values, secret):
    objects = lab.render_chart(**values, agent={"enabled": True, "natsSecret": secret, "args": ["--nics=4"]})
    agents = named(objects, "DaemonSet", "rackward-agent")
    strict = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    done = lab.attempt("kubectl", "create", *strict, "--filename=-", stdin=yaml.safe_dump(agents))
    # The lab's server allows no privileged container. It lists all its objections, and has no other.
    objections = done.stderr.strip().partition(" is invalid: ")[2]
    privileged = "spec.template.spec.containers[0].securityContext.privileged"
    assert objections == f"{privileged}: Forbidden: disallowed by cluster policy"
    pod = agents["spec"]["template"]["spec"]
    assert pod["tolerations"] == [{"operator": "Exists"}] and not pod["automountServiceAccountToken"]
    agent = pod["containers"][0]
    assert agent["args"][-1] == "--nics=4"
    assert {"name": "sys", "mountPath": "/sys", "readOnly": True} in agent["volumeMounts"]
    secrets = re.findall(r'"(?:secretName|secretKeyRef": \{"name)": "([^"]+)"', json.dumps(pod))
    assert secrets == ([secret] if secret else ["rackward-nats-tls", "rackward-nats"])
