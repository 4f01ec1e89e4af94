import asyncio
import json
import time

import pytest

from rackward.console import feed as module
from rackward.console.feed import Feed
from rackward.runtime.tasks import tasks
from support.recording import eventful

ENTRIES = eventful().entries


def fed(count, last):
    feed = Feed("live log", live=True)
    feed.reached(last, ENTRIES[-1].at + 100)
    for entry in ENTRIES[:count]:
        feed.take(entry)
    return feed


def now_of(feed):
    return json.loads(feed.get("now").plain)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_while_it_reads_it_says_how_far_it_is_and_the_time_is_that_of_the_last_commit(count):
    feed = fed(count, 10)
    assert now_of(feed)["reading"] == count / 10 and now_of(feed)["at"] <= ENTRIES[count].at
    assert all(feed.get(path) for path in ("tape", "tape/0", "names", "incidents", "trends"))


def test_time_stands_while_the_log_is_out_of_reach(monkeypatch):
    feed, later = fed(len(ENTRIES), len(ENTRIES)), time.monotonic() + 10_000
    feed.lost("NATS is down.")
    lost = now_of(feed)
    monkeypatch.setattr(module.time, "monotonic", lambda: later)
    assert now_of(feed) == lost and lost["at"] >= ENTRIES[-1].at + 100 and lost["unreachable"]


async def test_all_pages_get_one_answer_and_a_quiet_log_gets_one_too(monkeypatch):
    feed = fed(5, 5)
    pages = [asyncio.create_task(feed.changes(5)) for _ in range(20)]
    await asyncio.sleep(0)
    feed.take(ENTRIES[5])
    monkeypatch.setattr(module, "_KEPT_SECONDS", 3600)
    async with tasks() as start:
        start(feed.publish())
        (body,) = set(await asyncio.gather(*pages))
    assert json.loads(body.plain)["now"]["seq"] == 6
    monkeypatch.setattr(module, "MAX_WAIT", 0.01)
    assert json.loads((await feed.changes(6)).plain)["frames"] == []


async def test_a_page_starts_afresh_on_another_log_that_begins_like_the_last():
    feed = fed(5, 5)
    page = asyncio.create_task(feed.changes(5))
    await asyncio.sleep(0)
    feed.begin()
    for entry in ENTRIES[:8]:
        feed.take(entry)
    async with tasks() as start:
        start(feed.publish())
        assert json.loads((await page).plain)["afresh"]
