"""What `launch` takes from its racks and gives back, and what it tells the server of its size."""

import json

import pytest
from msgspec.structs import replace

from rackward.events import facts as f
from rackward.events.jobs import JobSpec, Terms
from rackward.node.launch import free_nodes
from rackward.node.launch.free_nodes import FreeNodes
from rackward.node.launch.rank_table import Layout, RankTable
from rackward.node.launch.shape import Shape
from rackward.runtime.embedded.server_binary import VARIABLE
from support.cli import wait_for
from support.launching import STEPPING, shell, status_of
from support.scenario import Scenario, span

TWO = "--hosts r001-n[01-02],r002-n[01-02] --slice 2 --min-slices 1 --name train"
SAVING = shell("while sleep 0.2; do echo checkpointed 1 >$RACKWARD_CONTROL/progress; done")


@pytest.fixture
def server(site, nats_binary):
    site.cli.env[VARIABLE] = str(nats_binary)
    return site.cleanup.enter_context(site.cli.up("--racks", 2, "--set", "protect_from=2"))


def report(fleet, job, ranks, standbys):
    terms = Terms(stoppable=False, repair="none", standbys=tuple(standbys), launcher="present")
    spec, revision = JobSpec(name=job, nodes=2, slice=2, kind="hosted", external=True), fleet.cluster.seq
    seen = f.AllocationSeen(job, 0, revision, tuple(ranks))
    fleet.tell(f.JobSubmitted(job, spec, terms), f.JobChanged(job, revision, terms), seen)


def launched(fleet, job, ranks):
    report(fleet, job, ranks, [])
    rack_of = {name: node.rack for name, node in fleet.cluster.nodes.items()}
    table = RankTable(Layout(tuple(ranks), ()), rack_of)
    table.supply = FreeNodes(table, lambda: (fleet.cluster, job))
    return table


async def test_of_two_launchers_that_name_one_node_only_the_first_gets_it(monkeypatch):
    monkeypatch.setattr(free_nodes, "_SETTLE", 0)
    fleet = Scenario("a")
    tables = {"one": launched(fleet, "one", span("a", 1, 2)), "two": launched(fleet, "two", span("a", 3, 4))}
    for table in tables.values():
        assert table.supply.offers()[0][0] == "a05"
        table.supply.claim("a05")
        table.add("a05")
        table.supply.review()
        assert not table.is_usable("a05")

    for job in ("two", "one"):
        report(fleet, job, tables[job].ranks, ["a05"])
    for table in tables.values():
        table.supply.review()

    assert tables["two"].verdict("a05") is None and tables["one"].verdict("a05").health == "failed"


async def test_a_node_that_the_scheduler_has_just_given_out_is_not_taken(monkeypatch):
    monkeypatch.setattr(free_nodes, "_SETTLE", 0)
    fleet = Scenario("a")
    table = launched(fleet, "one", span("a", 1, 2))
    fleet.submit("small", 1)
    [node] = fleet.cluster.find("small").nodes
    assert node not in table.supply.offers()[0]

    table.supply.claim(node)
    table.add(node)
    report(fleet, "one", table.ranks, [node])
    table.supply.review()

    assert table.verdict(node).health == "failed"


async def test_it_is_offered_only_its_own_rack_and_not_the_spares_of_another_job():
    fleet = Scenario("a b")
    table = launched(fleet, "one", span("a", 1, 2))
    assert table.supply.offers() == (span("a", 3, 18), True)

    fleet = Scenario("a")
    table = launched(fleet, "one", span("a", 1, 2))
    fleet.submit("other", 12, slice=12)
    assert fleet.cluster.find("other").protected
    assert len(table.supply.offers()[0]) == 18 - 2 - 12 - 2


async def test_it_leaves_the_nodes_that_a_waiting_job_holds_and_does_not_grow_ahead_of_it():
    fleet = Scenario("a")
    table = launched(fleet, "one", span("a", 1, 2))
    fleet.submit("first", 4)
    fleet.submit("waiting", 14)
    fleet.wait(3600)
    offers, grows = table.supply.offers()
    assert len(offers) < 18 - 2 - 4 and not grows


async def test_an_own_node_does_not_come_back_while_it_is_held_for_a_waiting_job():
    fleet = Scenario("a")
    table = launched(fleet, "one", span("a", 1, 2))
    fleet.submit("first", 4)
    table.away = [name for name, node in fleet.cluster.nodes.items() if node.free]
    table.supply.review()
    assert not any(map(table.verdict, table.away))

    fleet.submit("waiting", 14)
    fleet.wait(3600)
    table.supply.review()

    assert table.verdict(table.away[0]).why == "it is held for a waiting job"


async def test_out_of_reach_of_the_log_it_keeps_its_standbys_and_takes_no_node_of_the_fleet():
    fleet, views = Scenario("a"), []
    report(fleet, "one", span("a", 1, 2), ["a03"])
    table = RankTable(Layout(("a01", "a02"), ("a03", "a04", "alien")), dict.fromkeys(span("a", 1, 18), "a"))
    table.supply = FreeNodes(table, views.pop)
    table.drop("a04"), table.drop("alien")
    views += [None, None, (fleet.cluster, "one")]
    table.supply.review()

    for node in ("a04", "alien"):
        table.supply.claim(node)
        table.add(node)
    table.supply.review()

    assert [node for node in table.standbys if table.is_usable(node)] == ["a03", "alien"]
    assert table.supply.offers() == ([], False)


async def test_a_successor_that_knows_only_the_hosts_puts_a_free_node_in_the_rack_of_its_slice():
    table = RankTable(Layout(("a1", "a2"), ("a3",)), dict.fromkeys(("a1", "a2", "a3"), "0"), Shape(2, 2))
    table.restore(["a7", "a2"], ["a8", "a3"])
    assert table.standbys_for("a7") == table.standbys == ["a3"]


@pytest.mark.parametrize("source", ["slurm", "kubernetes"])
async def test_beside_another_scheduler_it_takes_nothing(source):
    fleet = Scenario("a")
    table = launched(fleet, "one", span("a", 1, 2))
    fleet.cluster.ledger.source = replace(fleet.cluster.ledger.source, name=source)
    assert table.supply.offers()[0] == []


def wait_for_job(site, ranks, standbys, name="train"):
    def shown():
        status = json.loads(site.cli.run("status", "--json").stdout)
        held = {node for node, of in status["nodes"].items() if of["job"] == name}
        return status["jobs"].get(name, {}).get("nodes") == ranks.split() and held == {
            *f"{ranks} {standbys}".split()
        }

    wait_for(shown, "the job in the server's state")


@pytest.mark.full
def test_a_free_node_refills_the_standbys_until_the_jobs_own_is_back(site, server):
    site.refuse("r001-n04")
    launcher = site.launch("--hosts r001-n[01-03] --slice 2 --standby 1 --name train")
    wait_for_job(site, "r001-n01 r001-n02", "r001-n03")

    site.cli.run("node", "fail", "r001-n02")
    launcher.wait_for_output("r001-n05 is a standby now")
    wait_for_job(site, "r001-n01 r001-n03", "r001-n05")

    site.cli.run("node", "return", "r001-n02")
    launcher.wait_for_output("r001-n02 is a standby now")
    wait_for_job(site, "r001-n01 r001-n03", "r001-n02")
    site.cli.run("replay", "--verify")


@pytest.mark.full
def test_the_server_shows_a_job_that_starts_small_grows_and_shrinks(site, server):
    site.cli.run("node", "drain", "r001-n[02-18],r002-n[03-18]")
    site.refuse("r001-n02")
    site.launch(TWO, SAVING)
    wait_for_job(site, "r002-n01 r002-n02", "r001-n01")

    site.cli.run("node", "return", "r001-n09")
    wait_for_job(site, "r002-n01 r002-n02 r001-n01 r001-n09", "")

    site.cli.run("node", "fail", "r002-n01")
    wait_for_job(site, "r001-n01 r001-n09", "r002-n02")
    assert json.loads(site.cli.run("status", "--json").stdout)["jobs"]["train"]["full_size"] == 4
    resizes = site.cli.run("tail", "--from-start", "--no-follow", "--type", "job_resized").stdout
    assert len(resizes.splitlines()) >= 2
    site.cli.run("replay", "--verify")


@pytest.mark.full
def test_nodes_that_it_has_gathered_for_growth_go_to_a_job_that_comes_to_wait(site, server):
    site.cli.run("node", "drain", "r001-n[03-18],r002-n[03-18]")
    launcher = site.launch(TWO)
    wait_for_job(site, "r001-n01 r001-n02 r002-n01 r002-n02", "")
    site.cli.run("node", "fail", "r002-n01")
    launcher.wait_for_output("goes on with 1 of its 2 slices")
    site.cli.run("node", "return", "r001-n[03-04]")
    launcher.wait_for_output("at its next checkpoint")

    site.cli.run("submit", "other", "--nodes", 1)

    wait_for_job(site, "r001-n03", "", name="other")
    launcher.wait_for_output("r001-n03 goes back to the fleet")
    site.cli.run("replay", "--verify")


@pytest.mark.full
def test_goodput_counts_a_job_that_has_half_its_slices_at_half(site, server):
    site.cli.run("node", "drain", "r001-n[03-18],r002-n[03-18]")
    site.refuse("r002-n01")
    launcher = site.launch(f"{TWO} --progress 'at (?P<step>\\d+)'", shell(STEPPING))
    wait_for_job(site, "r001-n01 r001-n02", "r002-n02")
    launcher.wait_for_output("at 100\n")

    launcher.process.terminate()

    status_of(launcher)
    [job] = json.loads(site.cli.run("goodput", "--json").stdout)["jobs"].values()
    seconds = job["seconds"]
    assert job["measured"] and 0 < job["goodput"] <= 0.5
    assert seconds["waiting"] == pytest.approx(sum(seconds.values()) / 2, rel=0.2), seconds


@pytest.mark.full
def test_more_losses_than_standbys_are_mended_with_free_nodes(site, server):
    site.launch("--hosts r001-n[01-04] --slice 3 --standby 1 --name train")
    first = site.ranks(3)
    wait_for_job(site, "r001-n01 r001-n02 r001-n03", "r001-n04")

    site.cli.run("node", "fail", "r001-n[02-03]")

    after = site.ranks(5)
    assert after[0] == first[0] and [rank.node for rank in after[1:]] == ["r001-n04", "r001-n05"]
    wait_for_job(site, "r001-n01 r001-n04 r001-n05", "r001-n06")


@pytest.mark.full
def test_a_backup_takes_over_a_job_that_has_free_nodes_and_gives_them_back(site, server):
    flags = "--hosts r001-n[01-03] --slice 2 --standby 1 --name train"
    first = site.launch(flags)
    wait_for_job(site, "r001-n01 r001-n02", "r001-n03")
    site.cli.run("node", "fail", "r001-n[01-02]")
    wait_for_job(site, "r001-n03 r001-n04", "r001-n05")
    before = site.ranks(4)
    backup = site.launch(flags)
    backup.wait_for_output("backup")

    first.process.kill()

    backup.wait_for_output("taking the job over")
    site.cli.run("node", "return", "r001-n02")
    backup.wait_for_output("r001-n05 goes back to the fleet")
    wait_for_job(site, "r001-n03 r001-n04", "r001-n02")
    assert site.ranks(4) == before
