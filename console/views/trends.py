"""The figures, plots and tables of the whole log."""

from collections.abc import Collection, Iterator, Mapping
from heapq import nlargest

from rackward.analysis.goodput.figures import Total
from rackward.analysis.incidents.incident import Incident
from rackward.analysis.incidents.post_mortem import Tariff
from rackward.analysis.measures.log_measures import spread
from rackward.analysis.node_history import NodeHistory
from rackward.analysis.text import counted
from rackward.console.documents import Figure, RiskRow, RunRow, SliceRow, Some, StrandedRack, Trends, WaitRow
from rackward.console.placements import Placed, Placements
from rackward.console.survey import Survey
from rackward.console.usage import Totals
from rackward.console.views.parts import first, time_classes
from rackward.events.times import rough_duration
from rackward.state.cluster import Cluster
from rackward.state.fold.plans import HOUR

MAX_NODES = 50
MAX_SLICE_SIZES = 24
_PLACED: dict[Placed, str] = {"whole": "Slices whole", "split": "A slice split", "unsliced": "No rack asked"}


def trends(
    survey: Survey, cluster: Cluster, incidents: Collection[Incident], tariff: Tariff, now: float
) -> Trends:
    goodput, totals = survey.goodput.total(now), survey.usage.totals(cluster, now)
    waits, slices = survey.measures.waits_until(now), survey.placements.slices_so_far()
    wait_sizes = _commonest({size: each.count for size, each in waits.items()})
    slice_sizes = _commonest({size: each.total() for size, each in slices.items()})
    whole, every = sum(each[1] for each in slices.values()), sum(each.total() for each in slices.values())
    stranded = [
        StrandedRack(rack, round(idle / healthy, 6), hours)
        for rack, (idle, healthy) in survey.usage.by_rack(cluster, now).items()
        if healthy and (hours := tariff.gpu_hours(idle / HOUR))
    ]
    nodes = survey.historian.finish(cluster, now).nodes
    return Trends(
        figures=[*_of_use(goodput, totals, whole, every), *_of_faults(incidents, totals, tariff, now)],
        warnings=list(_warnings(cluster)),
        measured=time_classes(goodput.measured, 1, tariff),
        unmeasured=time_classes(goodput.unmeasured, 1, tariff),
        series=survey.usage.series(cluster, now),
        stranded=sorted(stranded, key=lambda each: (-each.share, each.rack)),
        waits=Some([WaitRow(size, waits[size]) for size in wait_sizes], len(waits) - len(wait_sizes)),
        slices=Some(
            [SliceRow(size, (slices[size][1], slices[size][2], slices[size][3])) for size in slice_sizes],
            len(slices) - len(slice_sizes),
        ),
        runs=list(_runs(survey.placements)),
        riskiest=first([_risk(name, each) for name, each in nodes.items()], MAX_NODES),
    )


def _commonest(counts: Mapping[int, int]) -> list[int]:
    return sorted(nlargest(MAX_SLICE_SIZES, sorted(counts), key=counts.__getitem__))


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "none"


def _of_use(goodput: Total, totals: Totals, whole: int, slices: int) -> Iterator[Figure]:
    if watched := sum(goodput.measured.values()):
        kept = "of the time of watched jobs went into progress that was kept"
        yield Figure("Goodput", _share(goodput.measured["productive"], watched), kept)
    yield Figure("Occupancy", _share(totals.allocated, totals.healthy), "of healthy GPU-hours were allocated")
    idle = "were idle while a job waited for a rack with room"
    yield Figure("Fragmentation", _share(totals.stranded, totals.healthy), idle)
    split = f"{slices - whole:,} of {counted(slices, 'slice')} ran across racks"
    yield Figure("Slices in one rack", _share(whole, slices), split)


def _of_faults(
    incidents: Collection[Incident], totals: Totals, tariff: Tariff, now: float
) -> Iterator[Figure]:
    lost = tariff.text(sum(each.lost_node_hours for each in incidents))
    yield Figure("Incidents", f"{len(incidents):,}", f"jobs lost {lost}")
    recovery = spread(
        [each.running_at - each.began_at for each in incidents if each.running_at is not None],
        [now - each.began_at for each in incidents if each.recovery == "under way"],
    )
    fatal = sum(each.recovery == "ended" for each in incidents)
    detail = "from the first sign until jobs were started again, without their start-up, "
    detail += f"in {counted(recovery.count, 'incident')}"
    detail += f", {recovery.unfinished:,} not over" * bool(recovery.unfinished)
    detail += f"; in {fatal:,} more, a job ended" * bool(fatal)
    yield Figure(
        "Median time to restart",
        "none" if recovery.median is None else rough_duration(recovery.median),
        detail,
    )
    down = _share(totals.down, totals.healthy + totals.down)
    yield Figure("Capacity down", down, f"{tariff.text(totals.down / HOUR)} of failed nodes")


def _warnings(cluster: Cluster) -> Iterator[str]:
    for pool in cluster.pools.values():
        if pool.testing.breaker:
            yield f"The test of pool {pool.name} is broken, so nodes return untested: {pool.testing.why}"
        if pool.testing.rack_broken:
            yield f"In pool {pool.name}, {pool.testing.rack_broken}"


def _runs(placements: Placements) -> Iterator[RunRow]:
    for kind, times in placements.run_times.items():
        if times.count:
            stretch = spread(placements.stretches[kind].values).median
            yield RunRow(_PLACED[kind], times.count, spread(times.values), stretch)


def _risk(name: str, node: NodeHistory) -> RiskRow:
    return RiskRow(
        node=name,
        state=node.state + (f" until {node.quarantined_until[:10]}" if node.quarantined_until else ""),
        risk=node.risk,
        faults=node.fault_count,
        out_seconds=node.out_seconds,
        last_test=node.tests[-1].result if node.tests else "none",
        last_fault=node.faults[-1].reason if node.faults else "none",
    )
