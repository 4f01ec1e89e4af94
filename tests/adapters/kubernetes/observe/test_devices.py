"""What claims and ResourceSlices make of pods and nodes, as one object after another changes."""

import msgspec
import pytest

from rackward.adapters.kubernetes.observe.allowed_nodes import AllowedNodes
from rackward.adapters.kubernetes.observe.capacity import Capacity
from rackward.adapters.kubernetes.observe.devices.node_devices import taint_signals
from rackward.adapters.kubernetes.observe.fleet import signals_of
from rackward.adapters.kubernetes.observe.view_builder import ViewBuilder
from rackward.adapters.kubernetes.observe.workloads.job import JOB
from rackward.adapters.kubernetes.options import Options
from support import dra_objects as dra
from support.kube_objects import GPU, indexed_job, node, pod_template

NODES = ["n1", "n2", "n3"]
TAINT = {"key": "example.com/team", "value": "a", "effect": "NoSchedule"}


class World(ViewBuilder):
    """Three nodes of one rack, with four GPUs and a channel each, and no device plugin."""

    def __init__(self):
        super().__init__(None, Options(), lambda: None)
        self._allowed = AllowedNodes(self.options)
        self.put(*dra.device_classes(), dra.claim_template("gpus", dra.request()))
        self.put(dra.domain_template("imex", "ours"), *map(bare_node, NODES))
        self.put(*map(dra.gpu_slice, NODES), *map(dra.imex_slice, NODES))

    def put(self, *things, change="MODIFIED"):
        own = self.inventory
        informers = {
            "Node": self.nodes,
            "Pod": self.pods,
            "Job": self.workloads[JOB],
            "ResourceSlice": own.slices,
            "DeviceClass": own.classes,
            "ResourceClaim": own.claims,
            "ResourceClaimTemplate": own.templates,
        }
        for thing in things:
            informer, meta = informers[thing["kind"]], thing["metadata"]
            informer._apply(
                change, msgspec.convert(thing | {"metadata": meta | {"uid": meta["name"]}}, informer.kind)
            )
        self.view = self._read()
        self._allowed.refresh(self.view)

    def remove(self, *things):
        self.put(*things, change="DELETED")

    def submit(self, *claims, size=1, **more):
        self.put(indexed_job("llm", size, **dra.claiming(*claims, **more)))

    @property
    def allowed(self):
        return self._allowed.of(self.view.gangs["default/llm"], (), self.view)

    def signals(self, name):
        own = taint_signals(name, self.view.devices[name], self.options)
        return [
            (each.severity, each.detail)
            for each in (*signals_of(self.view.nodes[name], self.options, True), *own)
        ]


@pytest.fixture
def world():
    return World()


def bare_node(name, labels=None):
    made = node(name, "r001")
    made["status"]["capacity"].pop(GPU)
    made["metadata"]["labels"] |= labels or {}
    return made


def running(name, on, *claims, **more):
    made = pod_template(managed=False, **dra.claiming(*claims, nodeName=on, **more))
    meta = {"name": name, "namespace": "default"}
    return made | {"kind": "Pod", "metadata": meta, "status": {"phase": "Running"}}


def allocated(name, on, device, *pods):
    driver, of = (dra.GPUS, dra.GPUS) if device.startswith("gpu") else (dra.DOMAINS, dra.CHANNEL)
    where = {
        "nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [on]}]}]
    }
    allocation = {
        "devices": {"results": [{"driver": driver, "pool": on, "device": device}]},
        "nodeSelector": where,
    }
    consumers = [{"resource": "pods", "name": pod, "uid": pod} for pod in pods]
    return dra.claim(name, dra.request(of, 1)) | {
        "status": {"allocation": allocation, "reservedFor": consumers}
    }


def test_a_node_that_has_lost_a_gpu_takes_no_work_until_it_is_back(world):
    world.submit("gpus")
    world.put(dra.gpu_slice("n2", 3, generation=2))

    assert (world.allowed.excluded, world.allowed.restriction) == (
        ("n2",),
        "its claim gpus for 4 of gpu.nvidia.com",
    )
    assert world.signals("n2") == [("cordon", "3 of its 4 GPUs are allocatable")]

    world.put(dra.gpu_slice("n2", generation=3))

    assert world.allowed.excluded == () and not world.signals("n2")


def test_a_pool_keeps_its_devices_until_its_next_generation_is_whole(world):
    halves = [dra.resource_slice("n1", dra.GPUS, [dra.gpu(number)], generation=2) for number in (0, 1)]
    halves[1]["metadata"]["name"] += "-b"
    for half in halves:
        half["spec"]["pool"]["resourceSliceCount"] = 2

    world.put(halves[0])
    assert not world.signals("n1")
    world.put(halves[1])
    assert world.signals("n1") == [("cordon", "2 of its 4 GPUs are allocatable")]


def test_a_gang_waits_while_the_driver_has_withdrawn_its_slices_and_is_not_too_large_for_the_fleet(world):
    world.submit("gpus", size=3)
    world.remove(*map(dra.gpu_slice, NODES))

    assert (world.allowed.racks, world.allowed.excluded) == (None, ())
    assert world.allowed.blocker == "too few nodes that can meet its claim gpus for 4 of gpu.nvidia.com"

    world.put(*map(dra.gpu_slice, NODES))
    assert not world.allowed.blocker


def test_a_new_machine_is_not_held_to_the_gpus_of_the_node_whose_name_it_has(world):
    world.remove(bare_node("n1"))
    world.remove(dra.gpu_slice("n1"))
    world.put(bare_node("n1"), dra.gpu_slice("n1", 2))

    assert not world.signals("n1")


@pytest.mark.parametrize(("tolerations", "excluded"), [([], ("n1",)), ([TAINT], ())])
def test_a_tainted_device_is_only_for_claims_that_tolerate_it(world, tolerations, excluded):
    world.put(
        dra.claim_template("gpus", dra.request(tolerations=tolerations)), dra.gpu_slice("n1", taints=[TAINT])
    )
    world.submit("gpus")

    assert world.allowed.excluded == excluded and not world.signals("n1")


@pytest.mark.parametrize(
    ("key", "value", "severities"), [("xid", "79", ["fatal"]), ("gpu-lost", "", ["fatal"]), ("xid", "13", [])]
)
def test_the_drivers_health_taints_are_judged_by_the_rule_table(world, key, value, severities):
    world.put(
        dra.gpu_slice("n1", taints=[{"key": f"gpu.nvidia.com/{key}", "value": value, "effect": "None"}])
    )

    assert [severity for severity, _ in world.signals("n1")] == severities


def test_two_requests_do_not_count_one_device_twice_nor_miss_a_way_to_share_them_out(world):
    new = dra.request(count=1, selector="device.attributes['gpu.nvidia.com'].productName == 'new'")
    world.put(dra.claim_template("mixed", dra.request(count=3), new))
    for name, count in (("n1", 4), ("n2", 3)):
        world.put(dra.resource_slice(name, dra.GPUS, [dra.gpu(0, "new"), *map(dra.gpu, range(1, count))]))
    world.submit("mixed")

    assert world.allowed.excluded == ("n2", "n3")


def test_a_later_choice_of_a_request_will_do(world):
    template = dra.claim_template("either")
    choices = [dra.request(count=8), dra.request(count=4)]
    template["spec"]["spec"]["devices"]["requests"] = [{"name": "gpus", "firstAvailable": choices}]
    world.put(template, dra.gpu_slice("n3", 3))
    world.submit("either")

    assert world.allowed.excluded == ("n3",)


def test_devices_that_belong_to_no_node_are_left_to_kube_scheduler(world):
    pool = dra.resource_slice(
        "", "disk.example.com", [{"name": "a", "attributes": {"type": {"string": "ssd"}}}]
    )
    world.put(
        dra.device_class("ssd", "disk.example.com", "ssd"), dra.claim_template("ssd", dra.request("ssd", 1))
    )
    world.submit("gpus", "ssd")
    assert world.allowed.racks == ()

    world.put(pool)
    assert world.allowed.racks is None


def test_a_pod_is_a_gpu_pod_until_its_claim_turns_out_to_be_for_a_channel(world):
    world.put(running("launcher", "n1", "later"))
    assert list(world.view.gangs) == ["default/launcher"]

    world.put(dra.domain_template("later", "theirs"))
    assert not world.view.gangs


def test_without_the_right_to_read_claims_each_may_be_for_a_gpu_and_none_keeps_a_gang_off_a_node(world):
    world.inventory.templates.absent = "403"
    world.put(running("launcher", "n1", "imex"))
    world.submit("unread")

    assert "default/launcher" in world.view.gangs
    assert (world.allowed.racks, world.allowed.blocker) == (None, "")


def test_a_template_of_another_namespace_is_not_the_gangs(world):
    world.put(dra.claim_template("theirs", dra.request(), namespace="other"))
    world.submit("theirs")

    assert world.allowed.blocker == "its ResourceClaimTemplate theirs, which does not exist"


def test_a_channel_is_out_of_reach_where_a_pod_that_is_no_job_has_it(world):
    world.submit("gpus", "imex")
    world.put(running("launcher", "n1", "imex"), allocated("a", "n1", "channel-0", "launcher"))
    world.put(running("train", "n2", "gpus", "imex"), allocated("b", "n2", "channel-0", "train"))

    assert world.allowed.excluded == ("n1",)


def test_a_node_is_avoided_while_it_has_the_label_of_another_domain_and_no_claim_explains_it(world):
    world.submit("gpus", "imex")
    world.put(running("train", "n1", "gpus", "imex"), held := allocated("a", "n1", "channel-0", "train"))
    world.put(bare_node("n1", {dra.DOMAIN_LABEL: "theirs"}), bare_node("n2", {dra.DOMAIN_LABEL: "ours"}))
    assert world.allowed.excluded == ()

    world.remove(held)
    assert world.allowed.excluded == ("n1",) and "ComputeDomain" in world.allowed.restriction

    world.put(bare_node("n1"))
    assert world.allowed.excluded == ()


def test_a_named_claim_holds_a_pod_to_its_node_while_another_pod_uses_it(world):
    world.put(
        running("other", "n2", "one", key="resourceClaimName"), allocated("one", "n2", "gpu-0", "other")
    )
    world.submit("one", key="resourceClaimName")
    assert world.allowed.excluded == ("n1", "n3") and "allocated on another node" in world.allowed.restriction

    world.put(dra.claim("one", dra.request(count=1)))
    assert world.allowed.excluded == ()


def test_a_pod_that_alone_has_a_named_claim_can_move(world):
    own = running("llm", "n2", "one", key="resourceClaimName")
    own["metadata"]["annotations"] = {"rackward.dev/pinned": "llm"}
    world.put(own, allocated("one", "n2", "gpu-0", "llm"))

    assert world.allowed.excluded == ()


def test_a_gang_whose_pods_all_name_one_claim_is_told_to_use_a_template(world):
    world.put(dra.claim("one", dra.request()))
    world.submit("one", size=2, key="resourceClaimName")

    assert "name a ResourceClaimTemplate" in world.allowed.blocker


def test_a_device_plugin_comes_before_dra_for_an_extended_resource(world):
    plugin = node("n1", "r001")
    plugin["status"]["capacity"][GPU] = "2"
    world.put(plugin, indexed_job("llm", 1))

    assert world.allowed.excluded == ("n1",)


def test_gpus_that_only_a_claim_can_get_serve_no_request_and_still_count_as_the_nodes(world):
    world.put(dra.device_class(dra.GPUS, dra.GPUS, "gpu"), indexed_job("llm", 1))
    world.put(dra.gpu_slice("n1", 3), running("whole", "n2", "gpus"))

    assert world.allowed.restriction == "its request for nvidia.com/gpu"
    assert world.signals("n1") == [("cordon", "3 of its 4 GPUs are allocatable")]
    assert not world.view.gangs["default/whole"].partial


def test_a_release_finds_room_for_a_gang_only_where_its_devices_are_free(world):
    world.put(running("other", "n1", "gpus"), allocated("a", "n1", "gpu-0", "other"))
    world.submit("gpus")
    pod = world.view.gangs["default/llm"].examples[0]
    room = Capacity(world.view, lambda _: True)

    assert [room.take([pod] * count) for count in (3, 2, 1)] == [False, True, False]
