"""What `status` lists below the racks: jobs, the queue, nodes out of service, drift, advice and pools."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rackward.analysis.measures.quality import warnings_of
from rackward.analysis.pools import pools_in_use
from rackward.analysis.status import JobStatus, NodeStatus, PoolStatus, Status
from rackward.analysis.text import counted, host_list, jobs_listed, plain
from rackward.analysis.trust import OCCASIONS
from rackward.cli.render.table import table
from rackward.events.groups import grouped
from rackward.events.reasons import job_called
from rackward.events.times import rough_duration
from rackward.state.cluster import Cluster
from rackward.state.records import Validation
from rackward.state.views import host_name

_MOST_ROWS = 20
_MOST_ENDED = 5
_MOST_ADVICE = 5
_RACKS_WIDTH = 36
_TROUBLE_FIRST = ("degraded", "stalled", "moving", "starting", "suspended", "running")
_RELEASE = {"asked": "being released", "done": "released", "lifting": "lifting its release"}

_Item = TypeVar("_Item")


def _kind_label(job: JobStatus) -> str:
    if job.external:
        return " (external)"
    return "" if job.kind == "placed" else f" ({job.kind})"


def _size(job: JobStatus) -> tuple[object, object]:
    """The nodes and the slice, role by role."""
    if job.gpus:
        return counted(job.gpus, "GPU"), job.slice
    if not job.roles:
        return job.size, ",".join(map(str, job.slice_sizes)) or job.slice
    return "+".join(str(role.nodes) for role in job.roles), ",".join(str(role.slice) for role in job.roles)


def _note(job: JobStatus) -> str:
    unseen = job.unseen and f"its progress cannot be seen: {job.unseen}"
    return job.reason or job.growth or unseen or ("" if job.step is None else f"step {job.step}")


def job_tables(cluster: Cluster, status: Status, now: float, everything: bool) -> list[list[str]]:
    jobs = status.jobs
    most, most_ended = (None, None) if everything else (_MOST_ROWS, _MOST_ENDED)

    def on_nodes(name: str) -> Sequence[object]:
        job = jobs[name]
        racks = sorted({status.nodes[node].rack for node in job.nodes if node in status.nodes})
        state = job.state + _kind_label(job)
        return name, state, *_size(job), job.priority, host_list(racks, _RACKS_WIDTH), _note(job)

    def queued(name: str) -> Sequence[object]:
        job, record = jobs[name], cluster.jobs[jobs[name].id]
        since = record.exit.at if record.exit else record.queued_at or record.submitted_at
        waited = rough_duration(now - since)
        return name + _kind_label(job), *_size(job), job.priority, waited, job.reason

    def ended(name: str) -> Sequence[object]:
        return (
            name,
            jobs[name].outcome,
            _size(jobs[name])[0] if jobs[name].gpus else jobs[name].size,
            jobs[name].reason,
        )

    active = [name for name, job in jobs.items() if job.state in _TROUBLE_FIRST]
    active.sort(key=lambda name: (_TROUBLE_FIRST.index(jobs[name].state), -jobs[name].size))
    names = {job.id: name for name, job in jobs.items()}
    latest_first = [names[job] for job in reversed(cluster.ledger.ended) if job in names]
    return [
        _table("JOB STATE NODES SLICE PRIORITY RACKS NOTE", active, on_nodes, most),
        _table("QUEUED NODES SLICE PRIORITY WAITED WHY", status.queue, queued, most),
        _table("ENDED OUTCOME NODES WHY", latest_first, ended, most_ended),
        _out_of_service(status, most),
        _tests(cluster, now, most),
        _windows(status, most),
    ]


def host_tables(status: Status, everything: bool) -> list[list[str]]:
    """What the backend has done against the guarantees, and what Rackward would have done in its place."""
    advice = status.advice
    latest = advice.latest[::-1][: None if everything else _MOST_ADVICE]
    advised = _table("ADVISED JOB ADVICE", latest, lambda one: (f"{one.at[:19]}Z", one.job, one.text), None)
    if advised:
        counts = ", ".join(f"{count:,} {action}" for action, count in advice.counts.items() if count)
        advised.append(f"advice so far: {counts}; it would have stopped {counted(advice.stops, 'job')}")
    most = None if everything else _MOST_ROWS
    return [_table("DRIFT WHAT", status.drift, lambda drift: (drift.guarantee, drift.text), most), advised]


def pool_lines(cluster: Cluster, status: Status, now: float) -> list[str]:
    heard = cluster.ledger.last_fact_at
    facts = "no facts yet" if heard is None else f"last fact {rough_duration(now - heard)} ago"
    lines = []
    for name in pools_in_use(cluster, status.pools):
        pool = status.pools[name]
        lines.append(f"pool {name}: {_pool(pool)}, {facts}")
        lines += [f"  paused: {pool.why_paused}"] if pool.why_paused else []
        if cluster.pools[name].testing.breaker:
            lines.append(f"  its test is broken, so nodes return untested: {pool.test_broken}")
            lines.append("  fix `[validation]`; a pass on a node in service, or `rackward resume`, ends that")
        elif pool.test_broken:
            lines.append(f"  its test of racks is broken: {pool.test_broken}")
            lines.append("  fix `rack_command`; a pass of a rack's test, or `rackward resume`, ends that")
        lines += [f"  {line}" for line in (*_fenced(cluster, status, name), *warnings_of(pool.quality))]
    if status.backend and status.backend.lost:
        why = status.backend.why and f": {status.backend.why}"
        lines.append(f"{host_name(cluster)} does not answer{why}")
    for plan in status.plans:
        if plan.purpose != "grow" and plan.stops:  # the job's own row tells of that
            lines.append(f"a {plan.purpose} for {job_called(plan.job)} is stopping {jobs_listed(plan.stops)}")
    if status.skipped:
        last = status.skipped[-1]
        skipped = counted(status.totals["skipped"], "malformed fact")
        lines.append(f"{skipped} skipped, the last at sequence {last.seq}: {last.problem}")
    return [plain(line) for line in lines]


def _fenced(cluster: Cluster, status: Status, pool: str) -> Iterator[str]:
    nodes = [node for node in status.nodes.values() if status.racks[node.rack].pool == pool]
    if not any(node.fenced for node in nodes):
        return
    spares, kept = sum(node.kept for node in nodes), sum(node.kept and node.fenced for node in nodes)
    text = counted(spares, "spare") if kept == spares else f"{kept:,} of its {counted(spares, 'spare')}"
    text += f" reserved in {host_name(cluster)}"
    if coming := sum(node.fenced and not node.kept for node in nodes):
        text += f", and {counted(coming, 'more node')} once free"
    yield text


def _pool(pool: PoolStatus) -> str:
    states = (
        f"{pool.mode} mode",
        "paused" if pool.paused else "not paused",
        _RELEASE.get(pool.release, ""),
        "breaker tripped (`rackward resume` ends its doubt)" if pool.breaker else "breaker not tripped",
        f"holds {host_list(pool.hold.racks, _RACKS_WIDTH)} for {job_called(pool.hold.job)}"
        if pool.hold
        else "",
        f"keeps {host_list(pool.reserve, _RACKS_WIDTH)} in reserve" if pool.reserve else "",
    )
    return ", ".join(filter(None, states))


def _out_of_service(status: Status, most: int | None) -> list[str]:
    out = ((name, node) for name, node in status.nodes.items() if node.health != "healthy" or node.unusable)
    alike = grouped(((node.health, _why_out(node)), name) for name, node in out)
    return _table(
        "OUT HEALTH WHY", list(alike), lambda why: (host_list(alike[why], _RACKS_WIDTH), *why), most
    )


def _why_out(node: NodeStatus) -> str:
    if node.health == "healthy":
        return node.unusable
    flagged = node.flagged and f"its NVLink clique is that of {node.flagged}"
    remedy = ""
    if node.remedy is not None:
        state = "is running" if node.remedy.running else "has yet to start"
        remedy = f"its remedy, ordered at {node.remedy.ordered_at[:19]}Z, {state}"
    return "; ".join(filter(None, (node.reason, flagged, remedy)))


def _tests(cluster: Cluster, now: float, most: int | None) -> list[str]:
    def row(test: Validation) -> Sequence[object]:
        return host_list(test.nodes, _RACKS_WIDTH), rough_duration(now - test.at), OCCASIONS[test.occasion]

    return _table("TESTING FOR WHY", list(cluster.ledger.tests.values()), row, most)


def _windows(status: Status, most: int | None) -> list[str]:
    rows: list[tuple[str, ...]] = []
    for name, rack in status.racks.items():
        if window := rack.window:
            opens = f"{window.opens_at[:19]}Z" + (" (open)" if window.open else "")
            jobs = [(job.job, job.fate, job.why) for job in window.remaining] or [("-", "", "it is empty")]
            rows += [(name, opens, *job) for job in jobs]
    rows.sort(key=lambda row: row[3] != "stays")  # these need an operator, so a cut list keeps them
    return _table("MAINTENANCE FROM JOB FATE WHY", rows, lambda row: row, most)


def _table(
    titles: str, items: Sequence[_Item], row: Callable[[_Item], Sequence[object]], most: int | None
) -> list[str]:
    if not items:
        return []
    lines = table([titles.split(), *([plain(str(cell)) for cell in row(item)] for item in items[:most])])
    if most is not None and len(items) > most:
        lines.append(f"... and {len(items) - most:,} more; --all lists them")
    return lines
