"""Notifiers on a real NATS server, with a webhook on loopback. A scenario's commits make the log."""

import zlib
from contextlib import asynccontextmanager

import msgspec
import pytest

from rackward.analysis.attention import attention
from rackward.events import facts as f
from rackward.events.commit import encode
from rackward.events.progress import Evidence, StepAt
from rackward.events.settings import Settings, ValidationSettings
from rackward.events.subjects import fact_subject
from rackward.runtime.config.notify import NotifyTable
from rackward.runtime.log.follower import Log
from rackward.runtime.notify.endpoint import Endpoint
from rackward.runtime.notify.message import digest
from rackward.runtime.notify.notifier import BURST, Notifier
from rackward.runtime.notify.outbox import MAX_KNOWN, MAX_WAITING, Outbox, read_outbox
from rackward.runtime.notify.watch import Watch
from rackward.runtime.tasks import tasks
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from support.endpoints import SECRET, Webhook, listening
from support.nats import eventually
from support.recording import Recording
from support.scenario import span
from support.stormy import stormy, switchy

CONSOLE = "https://console.example.org/"


class Site:
    def __init__(self, stream):
        self.stream, self.fleet = stream, Recording("a b c d e f g h")
        self.stored = self.decided = 0

    async def store(self):
        for entry in self.fleet.entries[self.stored :]:
            data, commit = encode(entry.commit), entry.commit
            if entry.decision:
                self.decided = await self.stream.append_decision(data, commit.id, self.decided)
            else:
                await self.stream.append_fact(fact_subject(self.stream.cluster, "test"), data, commit.id)
        self.stored = len(self.fleet.entries)

    async def lose(self, *jobs):
        for job in jobs:
            self.fleet.foreign(job, ["h01"])
            self.fleet.crash(job)
        self.fleet.fail("h01")
        self.fleet.bring_back("h01")
        await self.store()

    @asynccontextmanager
    async def process(self, *tables, alone=True):
        await self.store()
        named = (NotifyTable(name=str(n), **table) for n, table in enumerate(tables, 1))
        notifier, log = Notifier([Endpoint(table) for table in named], CONSOLE), Log(self.stream)
        await log.load()
        async with notifier.running(log, alone=alone), tasks() as start:
            start(log.follow())
            yield log


@pytest.fixture
def site(stream):
    return Site(stream)


@pytest.fixture
def hook():
    with listening(Webhook()) as server:
        yield server


async def told(log, hook, count):
    """Waits until the sender has recorded that too."""
    await eventually(lambda: len(hook.taken) >= count and not any(n for _, n, _ in log.notifications()))


async def test_a_first_start_sends_no_history_and_a_restart_repeats_nothing(site, hook):
    await site.lose("old")
    async with site.process({"url": hook.url}) as log:
        await site.lose("llm")
        await told(log, hook, 1)
    async with site.process({"url": hook.url}) as log:
        await site.lose("moe")
        await told(log, hook, 2)
    assert hook.titles == ["llm is lost", "moe is lost"]
    first = hook.tried[0]
    assert (first["kind"], first["link"], first["subjects"]) == ("job_lost", f"{CONSOLE}#/job/llm", ["llm"])
    assert first["header"] == first["id"] != hook.tried[1]["id"]
    command = f"rackward explain --cluster {site.stream.cluster} llm"
    for part in ("the fault of h01", "Rackward did not restart it", "To do: ", command):
        assert part in first["message"]


async def test_a_dead_endpoint_gets_it_after_a_restart_with_the_same_id(site, hook):
    hook.status = 503
    async with site.process({"url": hook.url}) as log:
        await site.lose("llm")
        await eventually(
            lambda: any(waiting == 1 and failures > 1 for _, waiting, failures in log.notifications())
        )
    stored = await site.stream.jetstream.message(
        site.stream.bucket, last_by_subj=f"$KV.{site.stream.name}.outbox"
    )
    assert b"llm" in zlib.decompress(stored.data) and SECRET.encode() not in zlib.decompress(stored.data)
    hook.status = 200
    async with site.process({"url": hook.url}) as log:
        await told(log, hook, 1)
    assert len(hook.tried) > 2 and len({each["id"] for each in hook.tried}) == 1


@pytest.mark.parametrize("snapshot", ["before", "after"])
async def test_what_came_and_went_while_it_was_down_is_sent(site, hook, snapshot):
    async with site.process({"url": hook.url}) as log:
        await log.save()
    site.fleet.break_nodes(*span("a", 1, 6))
    site.fleet.wait(600)
    await site.store()
    if snapshot == "after":
        await (log := Log(site.stream)).load()
        await log.save()
    async with site.process({"url": hook.url}) as log:
        assert not log.cluster.incidents
        await told(log, hook, 1)
    assert hook.titles == ["Rack a has an incident"]
    assert hook.taken[0]["message"].startswith("Still out of service: a[01-06].")


async def test_of_two_processes_one_sends_and_the_other_takes_over(site, hook):
    table = {"url": hook.url}
    first = site.process(table, alone=False)
    log = await first.__aenter__()
    await site.lose("one")
    await told(log, hook, 1)
    async with tasks() as start:

        async def stand_by():
            async with site.process(table, alone=False) as log:
                logs.append(log)
                await eventually(lambda: done)

        logs, done = [], []
        second = start(stand_by())
        await eventually(lambda: logs)
        await site.lose("two")
        await told(log, hook, 2)
        await first.__aexit__(None, None, None)
        await site.lose("three")
        await told(logs[0], hook, 3)
        done.append(True)
        await second
    assert hook.titles == ["one is lost", "two is lost", "three is lost"]


async def test_a_storm_is_summed_up_and_hides_no_other_kind(site, hook):
    hook.status = 503
    async with site.process({"url": hook.url}) as log:
        await site.lose(*(f"job{n}" for n in range(MAX_WAITING + 10)))
        site.fleet.break_nodes(*span("a", 1, 6))
        await site.store()
        await eventually(lambda: hook.tried)
        hook.status = 200
        await told(log, hook, 2)
    assert sorted(hook.titles) == ["60 jobs are lost", "Rack a has an incident"]
    assert max(len(each["ids"]) for each in hook.taken) == MAX_WAITING
    assert (await read_outbox(site.stream))[0].items == {}


async def test_an_endpoint_that_hangs_holds_up_no_other_and_each_gets_only_its_kinds(site, hook):
    hook.answers.clear()
    with listening(Webhook()) as other:
        async with site.process({"url": hook.url}, {"url": other.url, "on": ("rack_incident",)}):
            await site.lose("llm")
            await eventually(lambda: hook.tried)
            site.fleet.break_nodes(*span("a", 1, 6))
            await site.store()
            await eventually(lambda: other.taken)
        assert other.titles == ["Rack a has an incident"] and not hook.taken


async def test_a_damaged_record_is_made_anew(site, hook):
    await site.stream.create_bucket()
    await site.stream.jetstream.append(f"$KV.{site.stream.name}.outbox", b"junk")
    async with site.process({"url": hook.url}) as log:
        await site.lose("llm")
        await told(log, hook, 1)


def test_what_only_time_brings_about_is_found_though_the_next_commit_ends_it():
    fleet, watch, cluster = Recording("a"), Watch("c"), Cluster()
    fleet.lose_source()
    fleet.wait(400)
    fleet.sync()
    for entry in fleet.entries:
        watch.apply(fold, cluster, entry)
    assert [found.item.kind for found in watch.fresh.values()] == ["backend_silent"]


def found_in(fleet):
    watch, cluster = Watch("c"), Cluster()
    for entry in fleet.entries:
        watch.apply(fold, cluster, entry)
    return [found.item for found in watch.fresh.values()]


def test_the_hang_that_ends_a_job_is_told_only_as_its_loss():
    fleet, hangs = Recording("a b"), 0
    fleet.hosted("llm", span("a", 1, 16), restart_safe=True)
    fleet.tell(f.ProgressSeen("llm", StepAt(5, 0.0), saved=StepAt(4, 1.0)))
    while fleet.state("llm") == "running" and (hangs := hangs + 1) < 9:
        fleet.wait(400)
        fleet.tell(f.JobStalled("llm", 100.0, "training", "learned", Evidence(None, "/stacks")))
    assert [item.kind for item in found_in(fleet)] == ["job_hung"] * (hangs - 1) + ["job_lost"]


@pytest.mark.parametrize("latched", [True, False])
@pytest.mark.parametrize("end", ["failed", "overdue", "succeeded"])
def test_a_remedy_that_fails_is_told_at_once_and_only_once(end, latched):
    fleet = Recording("a b", remediation="rackward", remedy_timeout=60)
    fleet.tell(f.SignalRaised("a01", "agent:xid", "fatal", latched=latched), by="agent")
    order = fleet.cluster.nodes["a01"].remedy.order
    fleet.tell(f.RemedyStarted("a01", order, "runner"))
    if end != "overdue":
        fleet.tell(f.RemedyFinished("a01", order, end == "succeeded", "exit status 3"))
    fleet.wait(120)
    if end == "succeeded":
        assert found_in(fleet) == []
        return
    [item] = found_in(fleet)
    assert item.kind == "node_down" and "Its remedy failed" in item.done
    assert len(attention(fleet.cluster, fleet.world.now)) == latched
    fleet.wait(4000)
    fleet.sync()
    assert found_in(fleet) == [item]


async def test_failed_tests_that_the_breaker_has_undone_are_not_sent(site, hook):
    fleet = site.fleet = Recording("a b", settings=Settings(validation=ValidationSettings()))
    async with site.process({"url": hook.url}):
        pass
    fleet.tell(*(f.ValidationRequested(node) for node in span("a", 1, 4)))
    while not fleet.cluster.pools["default"].testing.breaker:
        fleet.tell(f.ValidationFinished(next(iter(fleet.cluster.ledger.tests)), "failed", "no driver"))
    assert "test_failed" in {item.kind for item in found_in(fleet)}
    async with site.process({"url": hook.url}) as log:
        await told(log, hook, 1)
    assert [each["kind"] for each in hook.tried] == ["test_broken"]


def test_the_fullest_record_of_ids_fits_in_a_nats_message():
    outbox = Outbox(1, "", 2e9, {digest(str(n)): int(2e9) - n for n in range(MAX_KNOWN + 1)})
    outbox.forget({})
    assert len(outbox.known) == MAX_KNOWN and digest("0") in outbox.known
    assert len(zlib.compress(msgspec.msgpack.encode(outbox), 1)) < 600_000


async def test_past_a_burst_a_kind_waits_and_is_then_summed_up(site, hook):
    async with site.process({"url": hook.url}) as log:
        await site.lose(*(f"job{n}" for n in range(BURST)))
        await told(log, hook, BURST)
        await site.lose("late")
        await site.lose("later")
        await eventually(lambda: [*log.notifications()] == [("1", 2, 0)])
        assert len(hook.taken) == BURST
    async with site.process({"url": hook.url}) as log:
        await site.lose(*(f"more{n}" for n in range(BURST + 1)))
        await eventually(lambda: sum(len(each["ids"]) for each in hook.taken) == 2 * BURST + 3)
    assert hook.titles[-1].endswith("jobs are lost")


@pytest.mark.parametrize("play", [lambda: stormy(1), lambda: stormy(2), lambda: switchy(1)])
def test_a_watch_finds_what_the_console_lists_after_any_commit(play):
    watch, cluster, listed = Watch("c"), Cluster(), set()
    for entry in play().entries:
        watch.apply(fold, cluster, entry)
        listed |= {digest("c", item.id) for item in attention(cluster, cluster.time)}
    watch.scan(cluster, cluster.time)
    assert listed and listed <= watch.fresh.keys()
