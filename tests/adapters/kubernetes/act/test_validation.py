"""The tester by itself, on a real control plane under the chart's rights. Pods are real processes."""

import asyncio
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.validation import MAX_OUTPUT, NodeTest, Ran
from rackward.adapters.kubernetes.act.validation import PodTester
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.options import Options
from support.kube_api import path, path_of
from support.kube_objects import GATE, is_running, pod_template
from support.kubernetes import kubernetes_lab
from support.nats import free_ports
from support.process_kubelet import NO_SUCH_IMAGE
from support.workloads import pod

full = pytest.mark.full
NODES = ("r001-n01", "r001-n02", "r001-n03")
TEMPLATE = path("podtemplates", "rackward-test", "rackward")


@pytest.fixture(scope="module")
def started():
    with kubernetes_lab(racks=1, rack_size=3, runs_pods=True) as lab:
        values = {
            "enabled": True,
            "pod": {"image": "dcgm", "env": [{"name": "ON", "value": "$(RACKWARD_NODE)"}]},
        }
        kubeconfig = lab.chart_kubeconfig(mode="enforce", validation=values)
        options = Options(kubeconfig=str(kubeconfig), test_template="rackward-test")
        yield lab, options, lab.api.get(TEMPLATE)["template"]


@pytest.fixture
def lab(started):
    lab, _, template = started
    yield lab
    lab.kubelet.server.refusing = False
    lab.reset()
    lab.api.patch(TEMPLATE, {"template": template})


@pytest.fixture
def process(started, lab):
    """Each call is a new process of Rackward's."""
    return lambda: PodTester(ClusterCache(started[1]), SimpleNamespace(now=time.time))


def order(script, nodes=1, name="t-1", timeout=60, start_timeout=60, shell=("sh", "-c")):
    times = {"timeout": timeout, "start_timeout": start_timeout}
    return NodeTest(
        id=name, pool="default", rack="r001", nodes=NODES[:nodes], command=(*shell, script), **times
    )


def pods(lab):
    return lab.pods(namespace="rackward")


async def running(lab, count=1):
    def found():
        return now if len(now := [*filter(is_running, pods(lab))]) == count else None

    return await asyncio.to_thread(lab.wait, found, f"{count} pods of tests to run")


async def abandon(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def test_the_command_runs_as_it_is_written_on_a_barred_node_and_its_status_and_log_come_back(
    lab, process
):
    lab.kubectl("taint", "node", NODES[0], "rackward.dev/barred=proving:NoSchedule")
    script = "echo $RACKWARD_NODE $RACKWARD_RACK $ON '$(RACKWARD_NODE) $$ $'; exit 3"
    assert await process().run(order(script)) == Ran(3, "r001-n01 r001 r001-n01 $(RACKWARD_NODE) $$ $\n")
    assert [one["spec"]["nodeName"] for one in pods(lab)] == [NODES[0]]
    await process().end_all_but([])
    assert not pods(lab)


@full
async def test_a_new_process_finds_a_test_that_runs_or_has_ended_and_removes_only_the_others(
    lab, process, tmp_path
):
    test = order(
        f"cd {tmp_path}; echo once >>runs; until [ -e go ]; do sleep 0.1; done; cat runs", name="9" * 70
    )
    first = asyncio.create_task(process().run(test))
    await running(lab)
    await abandon(first)
    await process().end_all_but([test.id])
    second = asyncio.create_task(process().run(test))
    (tmp_path / "go").touch()
    assert await second == await process().run(test) == Ran(0, "once\n")


@full
async def test_a_group_meets_at_its_first_pod(lab, process):
    script = f"""
import os, socket, time
rank, size, first = (os.environ["RACKWARD_" + name] for name in ("RANK", "SIZE", "FIRST_ADDRESS"))
address = (first, {free_ports(1)[0]})
if rank == "0":
    server = socket.create_server(address)
    print(*sorted(server.accept()[0].recv(99).decode() for _ in range(int(size) - 1)))
    print(os.environ["RACKWARD_NODES"])
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.1)
    peer.send(f"{{rank}}={{os.environ['RACKWARD_NODE']}}".encode())
"""
    ran = await process().run(order(script, nodes=3, shell=(sys.executable, "-S", "-c")))
    assert ran == Ran(0, "1=r001-n02 2=r001-n03\nr001-n01,r001-n02,r001-n03\n")
    assert sorted(one["spec"]["nodeName"] for one in pods(lab)) == list(NODES)


@full
async def test_a_group_fails_with_its_first_pod_to_fail_though_the_others_hang(process):
    ran = await process().run(order("[ $RACKWARD_RANK = 1 ] && echo broken && exit 7; sleep 600", nodes=3))
    assert ran == Ran(7, "broken\n")


@full
async def test_a_group_of_which_one_pod_never_starts_has_not_failed(lab, process):
    lab.kubectl("taint", "node", NODES[2], "example.org/closed:NoSchedule")
    with pytest.raises(RefusedError, match="on r001-n03 did not start in time: Unschedulable"):
        await process().run(order("exit 1", nodes=3, start_timeout=4))


@full
async def test_a_group_that_lost_a_pod_while_rackward_was_down_has_not_failed(lab, process):
    test = order("exit $((RACKWARD_RANK == 0))", nodes=2)
    assert (await process().run(test)).status == 1
    lab.api.delete(path_of(max(pods(lab), key=lambda one: one["spec"]["nodeName"])), gracePeriodSeconds=0)
    with pytest.raises(RefusedError, match="on r001-n02 was deleted"):
        await process().run(test)


@full
async def test_a_test_that_runs_too_long_has_no_status(process):
    assert await process().run(order("echo begun; sleep 600", timeout=1)) == Ran(None, "begun\n")


@full
async def test_only_the_end_of_a_long_log_is_kept_and_an_unreadable_one_says_so(lab, process):
    test = order(f"head -c {MAX_OUTPUT + 9999} /dev/zero | tr '\\0' x; printf '\\377end'")
    ran = await process().run(test)
    assert len(ran.output) == MAX_OUTPUT and ran.output.endswith("x\ufffdend")
    lab.kubelet.server.refusing = True
    ran = await process().run(test)
    assert (ran.status, ran.output) == (0, "") and "/log" in ran.unread


@full
@pytest.mark.parametrize(
    ("container", "program", "why"),
    [
        ({"image": NO_SUCH_IMAGE}, "sh", "did not start in time: ImagePullBackOff"),
        ({"resources": {"limits": {"nvidia.com/gpu": 8}}}, "sh", "Insufficient nvidia.com/gpu"),
        ({}, "/no/such/program", "StartError"),
    ],
)
async def test_a_pod_that_never_starts_is_no_failure(lab, process, container, program, why):
    lab.api.patch(
        TEMPLATE, {"template": {"spec": {"containers": [{"name": "t", "image": "dcgm"} | container]}}}
    )
    with pytest.raises(RefusedError, match=why):
        await process().run(order("exit 1", start_timeout=3, shell=(program, "-c")))


@full
@pytest.mark.parametrize("how", ["evicted", "deleted", "deleted at once", "OOMKilled", "Unknown", "Evicted"])
async def test_a_pod_that_something_else_ends_is_no_failure(lab, process, how):
    task = asyncio.create_task(process().run(order("trap 'exit 1' TERM; sleep 600 & wait")))
    [one] = await running(lab)
    if how == "evicted":
        lab.evict(one)
    elif how.startswith("deleted"):
        lab.api.delete(path_of(one), gracePeriodSeconds=int(how == "deleted"))
    elif how == "Evicted":  # by the kubelet, under pressure
        lab.api.patch(f"{path_of(one)}/status", {"status": {"phase": "Failed", "reason": how}})
    else:
        lab.kubelet.end(one, 137, how)
    with pytest.raises(RefusedError, match=how.split()[0]):
        await task


@full
async def test_a_refusal_does_not_quote_the_command(lab, process):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    quoting = {"expression": "false", "messageExpression": "'no ' + object.spec.containers[0].command[2]"}
    specs = {
        "policies": {"matchConstraints": {"resourceRules": [rule]}, "validations": [quoting]},
        "policybindings": {"policyName": "rackward-guard", "validationActions": ["Deny"]},
    }
    for kind, spec in specs.items():  # under the name that the lab's reset removes
        url = f"/apis/admissionregistration.k8s.io/v1/validatingadmission{kind}"
        lab.api.post(url, {"metadata": {"name": "rackward-guard"}, "spec": spec})

    def is_refused():
        probe = ("run", "probe", "--image=x", "--dry-run=server", "--command", "--", "a", "b", "c")
        return "no c" in lab.attempt("kubectl", *probe).stderr

    lab.wait(is_refused, "the policy")
    with pytest.raises(RefusedError, match="refused") as refusal:
        await process().run(order("check --token hunter2-hunter2"))
    assert "hunter2" not in str(refusal.value)
    lab.reset()
    lab.wait(lambda: not is_refused(), "the policy to go")


@full
async def test_a_test_is_no_gang_even_if_its_template_opts_in_and_a_users_pod_is_no_test(
    started, lab, process
):
    opted = {
        "metadata": {"labels": {"rackward.dev/managed": "true"}},
        "spec": {"schedulingGates": [{"name": GATE}]},
    }
    lab.api.patch(TEMPLATE, {"template": opted})
    task = asyncio.create_task(process().run(order("sleep 600")))
    [own] = await running(lab)
    assert "rackward.dev/managed" not in own["metadata"]["labels"]
    alike = {key: own["metadata"][key] for key in ("labels", "annotations")}
    template = pod_template(managed=False, pod_spec={"nodeName": NODES[1]}, **alike)
    template["spec"]["containers"][0]["command"] = ["sleep", "600"]
    lab.create(pod(own["metadata"]["name"], template))
    async with ClusterCache(started[1]) as cache:
        assert list((await cache.observe()).gangs) == [f"default/{own['metadata']['name']}"]
    await abandon(task)
    await process().end_all_but([])
    lab.wait(lambda: not pods(lab), "the test to go")
    assert [is_running(one) for one in lab.pods()] == [True]
