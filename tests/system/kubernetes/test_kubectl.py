"""What owners and administrators learn with `kubectl` alone, under the chart's rights."""

import pytest

from support.cli import COMMAND
from support.kube_api import STRATEGIC, path, path_of
from support.kube_objects import condition, index_of, is_gated
from support.kube_site import control_plane, lab, site

__all__ = ["control_plane", "lab", "site"]

pytestmark = pytest.mark.full
BLOCKED = "rackward.dev/blocked"


def conditions(pod):
    return {each["type"]: each for each in pod["status"].get("conditions", ())}


def says(lab, job, reason, count, *words):
    """Waits until just so many of the Job's pods have the condition, all with this reason. By rank."""

    def found():
        own = {index_of(pod): conditions(pod)[BLOCKED] for pod in lab.pods(job) if BLOCKED in conditions(pod)}
        right = (one["reason"] == reason and all(w in one["message"] for w in words) for one in own.values())
        return [own] if len(own) == count and all(right) else None

    return lab.wait(found, f"{count} pods of {job} to say {reason} {words}")[0]


def is_silent(lab, job):
    return says(lab, job, "", 0) == {}


def reasons_on(lab, name):
    events = lab.api.items(path("events", namespace="default"), fieldSelector=f"involvedObject.name={name}")
    ours = [one for one in events if one["source"].get("component") == "rackward"]
    return [one["reason"] for one in sorted(ours, key=lambda one: int(one["metadata"]["resourceVersion"]))]


def test_a_gang_says_why_it_waits_on_a_few_pods_until_it_starts(site, lab):
    site.occupy(lab.racks["r002"] + lab.racks["r003"])
    with site.up():
        asked = lab.writes()
        site.submit("llm", 24, slice=8)

        first = says(lab, "llm", "Waiting", 16, "It needs 24 nodes", "come free")
        assert sorted(first) == list(range(16)) and first[0]["status"] == "True"
        assert site.tells("llm", first[0]["message"])["reason"] == "Waiting"
        assert all(conditions(pod)["PodScheduled"]["reason"] == "SchedulingGated" for pod in lab.pods("llm"))

        site.vacate(lab.racks["r002"])
        lab.running("llm", 24)
        assert is_silent(lab, "llm")
        assert all(conditions(pod)["Ready"]["status"] == "True" for pod in lab.pods("llm"))
        assert len([each for each in lab.requests()[asked:] if "/status" in each]) <= 3 * 16


def test_a_fault_shows_on_the_node_and_on_the_pods_from_the_loss_to_the_repair(site, lab):
    rack = site.leave_only("r001")
    with site.up():
        nodes = site.train("llm")
        spares = sorted(set(rack) - set(nodes))
        for spare in spares:
            lab.kubectl("cordon", spare)
        lab.wait(lambda: len(lab.tainted("rackward.dev/barred")) == 2, "the spares to be out")
        other = next(pod for pod in lab.pods("llm") if index_of(pod) == 0)
        own = {"status": {"conditions": [condition("example.org/own", "True")]}}
        lab.api.patch(f"{path_of(other)}/status", own, STRATEGIC)

        lab.kill_node(nodes[5])

        assert site.tells(nodes[5], "NodeStatusUnknown")["reason"] == "NodeFailed"
        says(lab, "llm", "Degraded", 16, nodes[5], "node in the same rack")
        assert [index_of(pod) for pod in lab.pods("llm") if is_gated(pod)] == [5]

        lab.kubectl("uncordon", spares[0])
        site.runs_again("llm", without=nodes[5])
        moved = f"Rank 5 from {nodes[5]} to {spares[0]}"
        assert says(lab, "llm", "NodeSwapped", 16, moved, "NodeStatusUnknown")[5]["status"] == "False"
        kept = conditions(lab.api.get(path_of(other)))
        assert kept["Ready"]["status"] == kept["example.org/own"]["status"] == "True"

        lab.mend_node(nodes[5])
        site.tells(nodes[5], "healthy again")
        shown = lab.kubectl("describe", "node", nodes[5]).partition("Events:")[2]
        assert "NodeFailed" in shown and "NodeReturned" in shown
        assert reasons_on(lab, nodes[5]) == ["NodeFailed", "NodeReturned"]


def test_no_condition_is_left_stale_by_a_death_a_restart_or_a_release(site, lab):
    rack, config = site.leave_only("r001"), site.cli.home / "rackward.toml"
    site.occupy(rack)
    with site.up(fail_open_after=6) as running:
        site.submit("small", 2)
        site.submit("big", 4)
        site.submit("odd", 3, slice=2)
        says(lab, "small", "Waiting", 2)
        says(lab, "big", "Waiting", 4)
        says(lab, "odd", "Rejected", 3, "Change the annotation rackward.dev/slice")
        site.kill_9(running)

    account = lab.kubeconfig_for("rackward", "rackward-watchdog")
    own = site.cli.write("watchdog.toml", f'[backend]\nkind = "kubernetes"\nkubeconfig = "{account}"\n')
    lab.wait(
        lambda: "its gate holds" in lab.attempt(COMMAND, "watchdog", "--config", own).stdout, "the lapse"
    )
    says(lab, "big", "RackwardDown", 4, "stay gated")

    site.vacate(rack[:2])
    with site.up():
        lab.running("small", 2)
        assert is_silent(lab, "small")
        says(lab, "big", "Waiting", 4)
        says(lab, "odd", "Rejected", 3)

        site.cli.run("release", "--config", config)
        assert is_silent(lab, "big") and is_silent(lab, "odd")
        assert site.tells("big", "released its pool")["reason"] == "Released"
        site.submit("late", 4)
        assert site.tells("late", "released its pool")["reason"] == "Released"
        assert reasons_on(lab, "big").count("Released") == 1

        site.cli.run("resume")
        says(lab, "big", "Waiting", 4)
        lab.wait(lambda: reasons_on(lab, "big")[-1] == "Waiting", "its last Event to be true again")


def test_observe_mode_writes_nothing_and_is_not_called_a_pause(site, lab):
    node = lab.racks["r001"][0]
    with site.up(mode="observe"):
        asked = lab.writes()
        site.submit("llm", 2)
        site.submit("odd", 3, slice=2, annotations={"rackward.dev/slices": "2"})
        lab.gpu_fault(node)
        site.job("llm", "queued")
        lab.wait(lambda: site.status()["nodes"][node]["health"] == "failed", "the verdict")

        assert "Blocked by: observe mode." in site.cli.run("explain", "default/llm").stdout
        assert "did you mean 'default/llm'?" in site.cli.run("explain", "llm", status=2).stderr
        assert lab.requests()[asked:] == []
