"""The console: how soon its page is usable, how soon it shows a fault, and what open pages cost a swap.

`rackward console` follows a real nats-server. The first two are in Chromium, up to the painted frame. The
twenty pages are HTTP clients that ask as the Fleet view does and draw nothing, since a site's browsers do not
run on Rackward's machine.
"""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from statistics import median

from benchmarks.lab import LabError
from benchmarks.long_log import store, week_log
from benchmarks.pages import Console, Tab, chromium, console, open_pages
from benchmarks.scenarios import Options
from benchmarks.site import Site, site
from benchmarks.swaps import SLICE, Spread, fill, paced, swap_round
from benchmarks.table import Row
from rackward.events.decisions import NodeSwapped
from rackward.events.facts import SignalCleared, SignalRaised
from rackward.runtime.embedded.server import embedded_server

RACKS, WEEK_RACKS = 128, 278
LOADS = 7
FAULTS = 30
PAGES = 20
_UNCACHED = 1.1  # seconds, after which the console makes its answers again
# With pages or without, in an order that cancels a drift.
_ROUNDS = (False, True, True, False, True, False, False, True)


def measure(options: Options) -> Iterator[Row]:
    log = week_log(options)
    with tempfile.TemporaryDirectory(prefix="rackward-bench-") as folder:
        asyncio.run(store(log, Path(folder)))
        commits = len(log)
        del log
        yield from asyncio.run(_rows(Path(folder), commits, options.length))


async def _rows(week: Path, commits: int, length: float) -> list[Row]:
    def some(count: int) -> int:
        return max(round(count * length), 2)

    # Every rack has a fault in each round, which by default would be an incident and trip the breaker.
    async with site(RACKS, incident_size=18, breaker=1.0) as fleet, console(fleet.url, fleet.folder) as fresh:
        with chromium() as tab:
            rows = await _opening(tab, fresh, week, commits, some(LOADS))
            await fill(fleet, RACKS)
            rows.append(await _fault_to_page(tab, fresh, fleet, some(FAULTS)))
        return [*rows, await _swaps(fresh, fleet, some(RACKS))]


async def _opening(tab: Tab, fresh: Console, folder: Path, commits: int, loads: int) -> list[Row]:
    async def load(served: Console, racks: int) -> float:
        tab.leave()
        await asyncio.sleep(_UNCACHED)
        return await asyncio.to_thread(tab.load, served, racks)

    async with embedded_server(folder) as url:
        began = time.perf_counter()
        async with console(url, folder) as week:
            read = time.perf_counter() - began
            await load(fresh, RACKS)  # the browser's own start is in neither
            pairs = [(await load(fresh, RACKS), await load(week, WEEK_RACKS)) for _ in range(loads)]
            peak = week.peak_bytes
    short, long = map(median, zip(*pairs, strict=True))
    name = f"a week of {WEEK_RACKS} racks"
    return [
        Row(
            f"opening the page on {name}",
            f"usable within 3 times the time of a fresh fleet of {RACKS}",
            f"{long / short:.2f} times: {1000 * long:.0f} ms against {1000 * short:.0f} ms",
            long / short <= 3,
        ),
        Row(
            f"starting the console on {name}",
            "",
            f"{read:.1f} s for {commits:,} commits, and {peak / 1e6:.0f} MB",
            None,
        ),
    ]


async def _fault_to_page(tab: Tab, served: Console, fleet: Site, count: int) -> Row:
    """Faults come at odd intervals, so that they meet each part of the console's round."""
    cluster, random = fleet.log.cluster, Random(0)
    victims = [name for job in cluster.jobs.values() for name in job.nodes[SLICE - 1 :: SLICE] if name][
        :count
    ]
    await asyncio.to_thread(tab.load, served, RACKS)
    fleet.forget()
    sent, shown = {}, []
    for name in victims:
        tab.watch_for_fault(cluster.nodes[name].rack)
        await asyncio.sleep(random.uniform(0, 0.4))
        sent[name] = time.time()
        await fleet.send(SignalRaised(name, "bench:xid", "fatal"))
        shown.append(await asyncio.to_thread(tab.painted_at) - sent[name])
    await fleet.send(*(SignalCleared(name, "bench:xid") for name in victims))
    await fleet.settle(lambda: all(cluster.nodes[name].health == "healthy" for name in victims))
    swap = median(at - sent[swap.old] for at, swap in fleet.events(NodeSwapped))
    return Row(
        f"fault to page, {RACKS} racks",
        "the slowest within 1 s",
        f"{1000 * max(shown):.0f} ms, the slowest of {len(shown)}; "
        f"the median, {1000 * median(shown):.0f} ms, is {median(shown) / swap:.0f} times that to the swap",
        max(shown) <= 1,
    )


async def _swaps(served: Console, fleet: Site, count: int) -> Row:
    """The console runs throughout, so the two differ only in the pages."""
    delays: dict[bool, list[float]] = {False: [], True: []}
    for rank, watched in enumerate(_ROUNDS):
        async with open_pages(served, PAGES * watched) as answers:
            delays[watched] += (each.seconds for each in await swap_round(fleet, rank, count, paced))
            if count == RACKS and not all(answers):
                raise LabError("a page was told of no change")
    alone, beside = Spread.of(delays[False]), Spread.of(delays[True])
    return Row(
        f"fault to swap, with {PAGES} open pages",
        "median under 1.1 times that with none",
        f"{beside.median / alone.median:.2f} times: {beside} against {alone}",
        beside.median < 1.1 * alone.median,
    )
