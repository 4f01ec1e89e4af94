"""What the commands say of the host, from a state alone."""

from msgspec.structs import replace

from rackward.cli.fences import status_with_fences, to_undo
from rackward.cli.mode_changes import effects_of
from rackward.cli.pausing import _under_way
from rackward.cli.rack_map import print_status
from rackward.events import facts as f
from rackward.events.settings import PoolSettings
from support.scenario import Scenario, pool


def reclaiming():
    fleet = Scenario("a")
    fleet.submit("llm", 16, kind="hosted")
    fleet.submit("eval", 2, kind="hosted", restart_safe=True)
    fleet.fail("a01")
    return fleet


def test_hosted_and_foreign_jobs_are_told_apart_on_the_map(capsys):
    fleet = Scenario("a b")
    fleet.submit("llm", 16, kind="hosted")
    fleet.submit("other", 3, kind="foreign")
    print_status(fleet.cluster, fleet.world.now)
    shown = capsys.readouterr().out
    assert "a  AAAAAAAAAAAAAAAA++  A llm (hosted)\nb  ***...............  * other\n" in shown
    assert "2 spares fenced from the host" in shown


def test_a_fence_that_the_backend_refuses_does_not_count():
    fleet = Scenario("a")
    fleet.submit("llm", 16, kind="hosted")
    assert status_with_fences(fleet.cluster).racks["a"].fenced == 2
    fleet.tell(f.ActionRefused("no permission", rack="a"))
    rack = status_with_fences(fleet.cluster).racks["a"]
    assert (rack.fenced, rack.refusal) == (0, "no permission")


def test_a_release_would_undo_fences_holds_and_stops():
    fence, *jobs = to_undo(reclaiming().cluster, ["default"])
    assert "held for llm" in fence and "a01 barred" in fence
    assert jobs == ["the hold on llm, which waits for its repair", "the order for eval to stop"]
    assert not list(to_undo(reclaiming().cluster, ["another"]))


def test_a_pause_names_what_is_under_way():
    assert list(_under_way(reclaiming().cluster, ["default"])) == ["a reclaim for llm, which stops eval"]
    slow = Scenario("a", delay=5)
    slow.submit("llm", 16)
    assert list(_under_way(slow.cluster, ["default"])) == ["the backend has yet to start llm"]


def test_a_rack_that_leaves_for_an_observed_pool_loses_its_fence_as_announced():
    fleet = Scenario("a b")
    fleet.submit("llm", 32, kind="hosted")
    assert not list(effects_of(fleet.cluster, fleet.cluster.settings))
    settings = replace(fleet.cluster.settings, pools={"new": PoolSettings(racks=("b",))})
    [effect] = effects_of(fleet.cluster, settings)
    assert "drops the fences of b (pool new)" in effect
    fleet.apply(settings)
    assert list(fleet.host.fences) == ["a"]


def test_removing_an_enforced_pool_is_not_said_to_undo_it():
    fleet = Scenario("a b")
    fleet.apply(replace(fleet.cluster.settings, mode="observe", pools={"trial": pool("b")}))
    [effect] = effects_of(fleet.cluster, replace(fleet.cluster.settings, pools={}))
    assert "stays for up to" in effect and "rackward release --pool trial" in effect
