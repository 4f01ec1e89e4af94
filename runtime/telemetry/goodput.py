"""The metrics of jobs whose steps are watched. They are by pool, so no job or user adds a series."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from rackward.analysis.goodput.account import Goodput
from rackward.analysis.goodput.figures import CLASSES, Seconds, Total, goodput_of, no_seconds
from rackward.runtime.telemetry.readings import Sample


def read_goodput(goodput: Goodput, pools: Iterable[str], now: float) -> Iterator[Sample]:
    """Counters must not fall, so they leave out the time since a job's last step, whose class may change."""
    settled: defaultdict[str, Seconds] = defaultdict(no_seconds)
    live: defaultdict[str, Total] = defaultdict(Total)
    stalls, hangs = Counter[str](), Counter[str]()
    for owner, total in goodput.ended_totals.items():
        stalls[owner.pool] += total.stalls
        hangs[owner.pool] += total.hangs
        for name in CLASSES:
            settled[owner.pool][name] += total.measured[name]
    for account in goodput.accounts():
        job = account.job
        stalls[job.pool] += account.stalls
        hangs[job.pool] += account.hangs
        if account.measured:
            for name in CLASSES:
                settled[job.pool][name] += account.settled[name] * job.full_size
            if account.ended_at is None:
                live[job.pool].add_job(account.figures(now))
    for pool in pools:
        labels = {"pool": pool}
        yield "pool.stalls", labels, stalls[pool]
        yield "pool.hangs", labels, hangs[pool]
        yield "pool.measured_node_seconds", labels, round(sum(settled[pool].values()), 3)
        for name in CLASSES[1:]:
            yield "pool.lost_node_seconds", labels | {"cause": name}, round(settled[pool][name], 3)
        if (share := goodput_of(live[pool].measured)) is not None:
            yield "pool.goodput", labels, share
