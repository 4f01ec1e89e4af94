import asyncio
import os
import shutil
import signal
import time
from contextlib import AsyncExitStack, aclosing, suppress

import pytest

from rackward.events.errors import BrokenLogError, InputError, UnreachableError
from rackward.events.subjects import decision_subject, fact_subject, stream_name, stream_subjects
from rackward.runtime.log.snapshots import Snapshot, load_snapshot, save_snapshot
from rackward.runtime.nats.jetstream import ConflictError
from rackward.runtime.nats.options import NatsOptions
from rackward.runtime.nats.stream_reader import PULL_MESSAGES
from support.nats import administer, eventually, free_ports, open_stream, read_all


async def add_facts(stream, *bodies):
    return [
        await stream.append_fact(fact_subject(stream.cluster, "test"), body, body.hex()) for body in bodies
    ]


async def create_by_hand(url, cluster, **config):
    """Unlike Rackward's own, this stream lets messages be deleted."""
    async with administer(url) as js:
        await js.add_stream(**{"name": stream_name(cluster), "subjects": stream_subjects(cluster)} | config)


async def take(reader, count):
    messages = []
    while len(messages) < count:
        messages += await anext(reader)
    return [message.data for message in messages]


async def count_up(stream, target):
    """Writes the next number after the last one in the log, until it reaches `target`. Returns its wins."""
    seq, value, wins = 0, 0, []
    while value < target:
        try:
            seq = await stream.append_decision(b"%d" % (value + 1), f"{id(stream)}-{value}", seq)
            value += 1
            wins.append(value)
        except ConflictError:
            for message in await read_all(stream, seq):
                seq, value = message.seq, int(message.data)
    return wins


async def test_facts_and_decisions_are_read_in_the_order_stored(stream):
    await add_facts(stream, b"fact")
    await stream.append_decision(b"decision", "d", expected=0)

    messages = await read_all(stream)

    assert [(message.seq, message.subject, message.data) for message in messages] == [
        (1, fact_subject(stream.cluster, "test"), b"fact"),
        (2, decision_subject(stream.cluster), b"decision"),
    ]
    assert messages[0].stamp == pytest.approx(time.time(), abs=3600)
    assert await stream.last_seq() == 2


async def test_get_gives_the_same_message_as_read(stream):
    await add_facts(stream, b"\x00\xff", *(b"%d" % n for n in range(50)))

    assert [await stream.get(seq) for seq in range(1, 52)] == await read_all(stream)
    assert [await stream.get(0), await stream.get(52)] == [None, None]


async def test_reading_starts_after_the_given_sequence(stream):
    assert await read_all(stream) == []
    await add_facts(stream, b"a", b"b", b"c")

    assert [message.data for message in await read_all(stream, 2)] == [b"c"]
    assert await read_all(stream, 3) == []


async def test_a_log_of_many_pulls_is_read_whole(stream):
    count = 2 * PULL_MESSAGES + 7
    await add_facts(stream, *(b"%d" % n for n in range(count)))

    assert [int(message.data) for message in await read_all(stream)] == list(range(count))


async def test_large_commits_are_read_across_the_byte_limit_of_a_pull(stream):
    for n in range(24):
        await stream.append_fact(fact_subject(stream.cluster, "test"), bytes([n]) * (512 << 10), str(n))

    assert [message.data[0] for message in await read_all(stream)] == list(range(24))


async def test_a_repeated_fact_is_stored_once(stream):
    assert await add_facts(stream, b"a", b"b", b"a") == [1, 2, 1]
    assert await stream.last_seq() == 2


async def test_a_stale_decision_conflicts_and_can_be_written_again_with_its_id(stream):
    first = await stream.append_decision(b"a", "a", expected=0)

    with pytest.raises(ConflictError):
        await stream.append_decision(b"b", "b", expected=0)

    assert await stream.append_decision(b"b", "b", expected=first) == 2


async def test_facts_do_not_make_a_decision_stale(stream):
    first = await stream.append_decision(b"a", "a", expected=0)
    await add_facts(stream, b"fact")

    assert await stream.append_decision(b"b", "b", expected=first) == 3


async def test_racing_writers_never_both_win(nats_url, cluster_name):
    async def writer():
        async with open_stream(nats_url, cluster_name) as stream:
            return await count_up(stream, 150)

    wins = await asyncio.gather(*(writer() for _ in range(4)))

    assert sorted(value for won in wins for value in won) == list(range(1, 151))


async def test_a_message_that_is_too_big_with_its_headers_is_refused_and_the_connection_lives(stream):
    with pytest.raises(InputError, match="max_payload"):
        await stream.append_decision(bytes((1 << 20) - 10), "big", expected=0)

    assert await stream.append_decision(b"small", "small", expected=0) == 1


async def test_a_follower_gets_messages_stored_later(stream):
    await add_facts(stream, b"old")
    async with aclosing(stream.read(0, follow=True)) as reader:
        assert await take(reader, 1) == [b"old"]
        await add_facts(stream, b"new")
        assert await take(reader, 1) == [b"new"]


async def test_a_cancelled_follower_leaves_no_consumer_behind(stream, nats_url):
    async with administer(nats_url) as js:

        async def consumers_are(count):
            return (await js.stream_info(stream.name)).state.consumer_count == count

        following = asyncio.create_task(take(stream.read(0, follow=True), 1))
        await eventually(lambda: consumers_are(1))
        following.cancel()

        with pytest.raises(asyncio.CancelledError):
            await following
        await eventually(lambda: consumers_are(0))


async def test_a_follower_outlives_its_consumer(stream, nats_url):
    await add_facts(stream, b"a")
    async with administer(nats_url) as js, aclosing(stream.read(0, follow=True)) as reader:
        await take(reader, 1)
        (consumer,) = await js.consumers_info(stream.name)
        await js.delete_consumer(stream.name, consumer.name)
        await add_facts(stream, b"b")

        assert await take(reader, 1) == [b"b"]


@pytest.mark.parametrize("ending", ["kill", "stop"])
async def test_readers_and_writers_carry_on_after_a_server_restart(start_server, ending):
    server = start_server()
    async with open_stream(server.url) as stream, aclosing(stream.read(0, follow=True)) as reader:
        await add_facts(stream, b"before")
        assert await take(reader, 1) == [b"before"]

        reading = asyncio.create_task(take(reader, 1))
        await asyncio.to_thread(getattr(server, ending))
        writing = asyncio.create_task(add_facts(stream, b"before", b"after"))
        await asyncio.to_thread(server.start)

        assert await writing == [1, 2]
        assert await reading == [b"after"]


async def test_an_unanswered_decision_is_a_conflict_and_its_retry_cannot_double_it(start_server):
    server = start_server()
    async with open_stream(server.url) as stream:
        server.process.send_signal(signal.SIGSTOP)
        await asyncio.to_thread(os.waitpid, server.process.pid, os.WUNTRACED)
        with pytest.raises(ConflictError, match="may or may not be stored"):
            await stream.append_decision(b"once", "id", expected=0)
        server.process.send_signal(signal.SIGCONT)

        with pytest.raises(ConflictError):
            await stream.append_decision(b"once", "id", expected=0)
        assert [message.data for message in await read_all(stream)] == [b"once"]


async def test_a_client_gives_up_when_its_patience_ends(start_server):
    server = start_server()
    async with open_stream(server.url, patience=0) as stream:
        server.kill()

        outcomes = await asyncio.gather(
            add_facts(stream, b"a"), read_all(stream), stream.last_seq(), return_exceptions=True
        )

    assert [type(outcome) for outcome in outcomes] == [UnreachableError] * 3


@pytest.mark.parametrize("missing", [1, 2, 3])
async def test_a_gap_is_reported_after_all_that_precedes_it(nats_url, cluster_name, missing):
    await create_by_hand(nats_url, cluster_name)
    async with open_stream(nats_url, cluster_name) as stream, administer(nats_url) as js:
        await add_facts(stream, b"a", b"b", b"c")
        await js.delete_msg(stream.name, missing)
        read = []

        with pytest.raises(BrokenLogError, match=f"message {missing} is missing"):
            async for batch in stream.read(0, follow=False):
                read += [message.seq for message in batch]

    assert read == list(range(1, missing))


async def test_reading_from_beyond_the_end_means_that_the_stream_went_backwards(stream):
    await add_facts(stream, b"a")

    with pytest.raises(BrokenLogError, match="went backwards"):
        await read_all(stream, after=5)


async def test_a_follower_notices_a_lost_tail_even_when_its_sequences_are_reused(start_server):
    server = start_server()
    async with open_stream(server.url) as stream, aclosing(stream.read(0, follow=True)) as reader:
        await add_facts(stream, b"a", b"b")
        await take(reader, 2)
        server.kill()
        shutil.rmtree(server.folder / "store")
        server.start()
        async with open_stream(server.url) as newcomer:
            await add_facts(newcomer, b"x", b"y", b"z")

        with pytest.raises(BrokenLogError, match="went backwards"):
            await anext(reader)


async def test_a_follower_notices_that_the_stream_was_deleted(stream, nats_url):
    await add_facts(stream, b"a")
    async with administer(nats_url) as js, aclosing(stream.read(0, follow=True)) as reader:
        await take(reader, 1)
        await js.delete_stream(stream.name)

        with pytest.raises(BrokenLogError, match="is gone"):
            await anext(reader)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"max_age": 3600}, "max_age"),
        ({"max_bytes": 1 << 20}, "max_bytes"),
        ({"max_msgs": 10}, "max_msgs"),
        ({"max_msgs_per_subject": 10}, "max_msgs_per_subject"),
        ({"storage": "memory"}, "memory storage"),
        ({"retention": "interest"}, "interest retention"),
        ({"subjects": ["something.else"]}, "subjects"),
    ],
)
async def test_a_stream_that_could_forget_is_refused(nats_url, cluster_name, config, words):
    await create_by_hand(nats_url, cluster_name, **config)

    with pytest.raises(InputError, match=words):
        async with open_stream(nats_url, cluster_name):
            pass


async def test_a_client_finds_the_only_cluster_and_must_choose_among_several(start_server):
    url = start_server().url

    async def opened(cluster, create=False):
        async with open_stream(url, cluster, create) as stream:
            return stream.cluster

    with pytest.raises(InputError, match="no Rackward cluster"):
        await opened(None)
    await opened("east", create=True)
    assert await opened(None) == "east"
    with pytest.raises(InputError, match=r"no cluster named west.*east"):
        await opened("west")
    await opened("west", create=True)
    with pytest.raises(InputError, match=r"east, west.*--cluster"):
        await opened(None)


async def test_replicas_on_a_lone_server_are_refused_by_name(nats_url, cluster_name):
    with pytest.raises(InputError, match=r"\[nats\] replicas"):
        async with open_stream(NatsOptions(url=nats_url, replicas=3), cluster_name):
            pass


@pytest.mark.full
async def test_a_cluster_loses_and_doubles_nothing_when_its_leader_is_killed(start_server):
    ports = free_ports(3)
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
    servers = {
        f"n{port}": start_server(
            f'server_name: n{port}\ncluster {{ name: c, listen: "127.0.0.1:{port}", routes: [{routes}] }}'
        )
        for port in ports
    }

    async def has_formed():  # a new leader can take longer to count its peers than opening waits
        with suppress(UnreachableError):
            async with open_stream(NatsOptions(url=servers[f"n{ports[0]}"].url, replicas=3)):
                return True

    await eventually(has_formed)
    async with AsyncExitStack() as streams:
        # Each writer is told of one server, so the leader's writer must move to one that it discovered.
        writers = [
            await streams.enter_async_context(open_stream(NatsOptions(url=server.url, replicas=3)))
            for server in servers.values()
        ]
        await save_snapshot(writers[0], Snapshot(0, "", 1, b"state"))
        reader = await streams.enter_async_context(aclosing(writers[0].read(0, follow=True)))
        racing = asyncio.gather(*(count_up(writer, 600) for writer in writers))
        seen = await take(reader, 100)

        servers[(await writers[0].jetstream.info(writers[0].name))["cluster"]["leader"]].kill()

        seen += await take(reader, 600 - len(seen))
        wins = [value for won in await racing for value in won]
        assert [int(data) for data in seen] == list(range(1, 601))
        assert len(wins) == len(set(wins))
        assert await add_facts(writers[1], b"fact", b"fact") == [601, 601]
        assert await load_snapshot(writers[2]) == Snapshot(0, "", 1, b"state")
