"""Gangs that claim their devices, which the real kube-scheduler allocates."""

import asyncio
from contextlib import contextmanager

import pytest
import yaml

from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.devices import objects
from rackward.adapters.kubernetes.observe.devices.fit import device_refusal
from rackward.adapters.kubernetes.options import Options
from support import dra_objects as dra
from support.dra_lab import DRIVER_NAMESPACE, DraLab
from support.kube_api import path, path_of
from support.kube_objects import pod_template
from support.kube_site import changes, lab, rack_of, site
from support.kubernetes import CHART, kubernetes_lab
from support.workloads import pod

__all__ = ["lab", "site"]

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def control_plane():
    with kubernetes_lab(racks=3, rack_size=4, kind=DraLab) as lab:
        yield lab


@contextmanager
def up(site, with_gpus, **policy):
    """Every node has IMEX, these have GPUs, and the template `gpus` claims four."""
    site.lab.add(*map(dra.imex_slice, site.lab.nodes), *map(dra.gpu_slice, with_gpus))
    site.lab.add(dra.claim_template("gpus", dra.request()))
    with site.up(**{"rack_size": 4, "spares": 1, "max_slice": 3, "protect_from": 3} | policy):
        yield


def start(site, name, size, *claims, **more):
    site.submit(name, size, **dra.claiming(*claims), **more)
    return site.protects(name, size)


def in_domain(site, name, size, **more):
    site.lab.compute_domain(name)
    nodes = start(site, name, size, "gpus", f"{name}-imex", **more)
    site.lab.has_domain(name, nodes)
    return nodes


def test_a_gang_gets_the_rack_that_has_its_devices_and_another_is_told_which_claim_fits_nowhere(site, lab):
    product = "device.attributes['gpu.nvidia.com'].productName == 'NVIDIA GB300'"
    with up(site, lab.racks["r003"]):
        assert set(map(rack_of, start(site, "llm", 3, "gpus", slice=3))) == {"r003"}
        assert "placement_withdrawn" not in str(site.events())

        site.submit("typo", 2, slice=2, **dra.claiming("gpsu"))
        site.tells("typo", "ResourceClaimTemplate gpsu, which does not exist")
        lab.add(dra.claim_template("gb300", dra.request(selector=product)))
        site.submit("next", 2, slice=2, **dra.claiming("gb300"))
        site.tells("next", "its claim gb300 for 4 of gpu.nvidia.com")
        lab.add(*(dra.gpu_slice(node, product="NVIDIA GB300") for node in lab.racks["r002"]))

        assert set(map(rack_of, lab.running("next", 2))) == {"r002"}


def test_the_examples_claim_template_is_accepted(lab):
    example = (CHART.parents[1] / "kubernetes" / "compute-domain.yaml").read_text()
    [template] = (one for one in yaml.safe_load_all(example) if one["kind"] == "ResourceClaimTemplate")

    assert "created" in lab.kubectl(
        "create", "--validate=strict", "--filename=-", stdin=yaml.safe_dump(template)
    )


def test_gpus_that_dra_serves_as_an_extended_resource_fit_and_are_shared(site, lab):
    with up(site, lab.racks["r002"]):
        site.submit("llm", 3, slice=3)
        nodes = site.protects("llm", 3)
        for name in ("one", "two"):
            site.submit(name, 1, gpus=1)

        assert lab.running("one", 1) == lab.running("two", 1) == [*{*lab.racks["r002"]} - {*nodes}]


def test_a_driver_that_restarts_stops_nobody_and_a_gpu_that_it_taints_is_repaired(site, lab):
    rack = lab.racks["r001"]
    with up(site, rack):
        nodes, pods = start(site, "llm", 3, "gpus", slice=3), site.uids("llm")

        lab.remove(*map(dra.gpu_slice, rack))
        site.submit("late", 1, **dra.claiming("gpus"))
        site.tells("late", "its claim gpus")
        lab.add(*map(dra.gpu_slice, rack))
        lab.running("late", 1)
        assert site.uids("llm") == pods

        xid = {"key": "gpu.nvidia.com/xid", "value": "79", "effect": "NoSchedule"}
        lab.add(dra.gpu_slice(nodes[1], generation=2, taints=[xid]))

        assert changes(nodes, site.runs_again("llm", 3, without=nodes[1])).keys() == {1}


def test_a_node_that_refuses_a_selector_that_rackward_cannot_read_is_not_chosen_again(site, lab):
    newest = "cel.bind(gpu, device.attributes['gpu.nvidia.com'], gpu.productName.endsWith('300'))"
    lab.add(dra.claim_template("newest", dra.request(selector=newest)))
    lab.add(*(dra.gpu_slice(node, product="NVIDIA GB300") for node in lab.racks["r002"]))
    with up(site, lab.racks["r001"], start_timeout=12):
        site.submit("llm", 3, slice=3, **dra.claiming("newest"))

        assert set(map(rack_of, lab.running("llm", 3))) == {"r002"}
        assert [each["type"] for each in site.events()].count("placement_withdrawn") == 1


def test_foreign_pods_use_their_node_by_a_claim_for_gpus_and_only_the_channel_by_one_for_imex(site, lab):
    rack = lab.racks["r001"]
    with up(site, rack, spares=0):
        lab.compute_domain("theirs")
        for name, node, claim in (("train", rack[0], "gpus"), ("launch", rack[1], "theirs-imex")):
            spec = dra.claiming(claim, nodeSelector={"kubernetes.io/hostname": node})
            lab.create(pod(name, pod_template(managed=False, **spec)))
        lab.has_domain("theirs", [rack[1]])
        site.job("train", "running")

        assert sorted(in_domain(site, "moe", 2, slice=2)) == rack[2:]
        assert start(site, "plain", 1, "gpus") == [rack[1]]
        assert "default/launch" not in site.sees("default/plain", "running")["jobs"]


def test_a_domain_follows_a_swap_onto_a_borrowers_spare_and_then_a_slice_move(site, lab):
    with up(site, lab.racks["r001"]):
        nodes = in_domain(site, "moe", 3, slice=3)
        [spare] = in_domain(site, "borrower", 1)
        survivors = site.uids("moe") - {lab.pods("moe")[0]["metadata"]["uid"]}

        site.fail(nodes[0])

        swapped = site.runs_again("moe", 3, without=nodes[0])
        assert changes(nodes, swapped) == {0: spare} and survivors < site.uids("moe")
        lab.has_domain("moe", swapped)
        lab.has_domain("borrower", [])

        lab.add(*map(dra.gpu_slice, lab.racks["r002"]))
        site.fail(swapped[1])

        moved = site.runs_again("moe", 3, without=swapped[1])
        assert set(map(rack_of, moved)) == {"r002"}
        lab.has_domain("moe", moved)


def test_a_domain_follows_a_defrag(site, lab):
    with up(site, [*lab.racks["r001"], *lab.racks["r002"][:2]], spares=0, max_slice=4, defrag_after=1):
        site.occupy(lab.racks["r002"][:2], gpus=0, **dra.claiming(containers=[_requesting_cpus(144)]))
        lab.compute_domain("small")
        claims = dra.claiming("gpus", "small-imex")
        claims["pod_spec"]["containers"][0]["resources"]["requests"] = {"cpu": "1"}
        site.submit("small", 1, **claims)
        assert rack_of(*lab.running("small", 1)) == "r001"
        site.vacate(lab.racks["r002"][:2])

        assert sorted(in_domain(site, "big", 4, slice=4)) == lab.racks["r001"]
        lab.has_domain("small", lab.running("small", 1))


def _requesting_cpus(count):
    return {"name": "main", "image": "build", "resources": {"requests": {"cpu": str(count)}}}


def test_a_rank_is_not_started_on_a_spare_that_keeps_the_label_of_a_borrowers_domain(site, lab):
    with up(site, lab.racks["r001"]):
        nodes = in_domain(site, "moe", 3, slice=3)
        [spare] = in_domain(site, "borrower", 1)
        lab.kubelet.wedged.add(spare)
        lab.add(*map(dra.gpu_slice, lab.racks["r002"]))

        site.fail(nodes[0])

        assert set(map(rack_of, site.runs_again("moe", 3, without=nodes[0]))) == {"r002"}


def test_the_admission_policy_lets_a_domains_daemon_that_has_waited_onto_a_gangs_node(site, lab):
    with up(site, lab.racks["r001"]):
        nodes = in_domain(site, "moe", 3, slice=3)
        stranger = lab.create(pod("stranger", pod_template(managed=False, **dra.claiming("gpus"))))
        # The node's one daemon device is still another domain's, as just after a reclaim.
        own = {"matchLabels": {"app": "second"}}
        spec = dra.claiming("moe-daemon", nodeSelector={"kubernetes.io/hostname": nodes[0]})["pod_spec"]
        template = {"metadata": {"labels": own["matchLabels"]}, "spec": spec}
        daemons = {"metadata": {"name": "second"}, "spec": {"selector": own, "template": template}}
        lab.api.post(f"/apis/apps/v1/namespaces/{DRIVER_NAMESPACE}/daemonsets", daemons)
        pods = path("pods", namespace=DRIVER_NAMESPACE)
        [daemon] = lab.wait(lambda: lab.api.items(pods, labelSelector="app=second"), "the daemon")
        lab.wait(lambda: "Unschedulable" in str(lab.api.get(path_of(daemon))), "the daemon to wait")
        later = lab.create(pod("later", pod_template(managed=False, **dra.claiming("gpus"))))

        def is_denied(one):
            binding = {"metadata": {"name": one["metadata"]["name"]}, "target": {"name": nodes[0]}}
            return site.is_denied("POST", f"{path_of(one)}/binding", binding)

        lab.wait(lambda: is_denied(stranger) and is_denied(later), "the policy to keep the gang's node")
        assert not is_denied(daemon)


@pytest.mark.parametrize("version", ["v1beta2", "v1beta1"])
def test_a_cluster_that_serves_only_a_beta_version_is_read_alike(lab, monkeypatch, version):
    monkeypatch.setattr(objects, "VERSIONS", ("v9", version))
    lab.add(
        dra.gpu_slice("r001-n01"), dra.gpu_slice("r001-n02", 3), dra.claim_template("gpus", dra.request())
    )
    lab.submit("llm", 1, **dra.claiming("gpus"))

    async def observe():
        async with ClusterCache(Options(kubeconfig=str(lab.kubeconfig))) as cache:
            return await cache.observe()

    observed = asyncio.run(observe())

    [spec] = observed.gangs["default/llm"].shapes.values()
    assert [name for name, node in observed.nodes.items() if not device_refusal(observed, spec, node)] == [
        "r001-n01"
    ]
