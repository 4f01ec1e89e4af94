"""`submit --dry-run`: the forecast for a job, and how long its like have waited."""

import msgspec

from rackward.analysis.explain.forecast import Forecast, forecast
from rackward.analysis.explain.recent_waits import RecentWaits, recent_waits
from rackward.analysis.text import counted, host_list, job_size, plain
from rackward.cli.render.screen import announce, say, say_json
from rackward.events.jobs import JobSpec
from rackward.events.roles import one_role
from rackward.events.sizes import whole_slices
from rackward.events.times import rough_duration
from rackward.operations.log.source import latest_entries
from rackward.runtime.log.follower import Log
from rackward.state.views import host_name


async def show_forecast(log: Log, spec: JobSpec, refusal: str, as_json: bool) -> bool:
    """Returns whether the job would be taken. `refusal` is why `submit` would not even ask."""
    now, seq = log.now(), log.cluster.seq
    if refusal:
        result = Forecast(outcome="rejected", reason=refusal, kind=spec.kind)
    else:
        result = forecast(log.cluster, spec, now)
    lately = None
    if result.pool and result.slice:
        entries, since = await latest_entries(log.stream, seq, now)
        lately = recent_waits(entries, log.cluster, result.pool, result.slice, spec.nodes, since, now)
    if as_json:
        head = {"cluster": log.stream.cluster, "seq": seq, "name": spec.name, "size": spec.nodes}
        say_json(head | msgspec.structs.asdict(result) | {"lately": lately})
    else:
        announce(log, _verdict(spec, result))
        if result.outcome != "rejected" and result.slice and (why := why_never_smaller(spec, result.slice)):
            say([plain(why)])
        say(map(plain, _details(result, lately, host_name(log.cluster))))
    return result.outcome != "rejected"


def why_never_smaller(spec: JobSpec, size: int) -> str:
    """Empty unless slices of this size leave `--min-nodes` with no effect."""
    if not spec.min_nodes or not spec.min_nodes < spec.nodes <= whole_slices(spec.min_nodes, size):
        return ""
    fits = (
        n for n in range(1, size) if not spec.nodes % n and whole_slices(spec.min_nodes or n, n) < spec.nodes
    )
    return (
        f"{spec.name} can never shrink, since --min-nodes {spec.min_nodes} is rounded up to whole slices of "
        f"{size}: give {'a smaller ' if spec.slice else ''}--slice, such as --slice {max(fits)}."
    )


def _verdict(spec: JobSpec, result: Forecast) -> str:
    if result.outcome == "rejected":
        return f"{spec.name} would be rejected: {result.reason}."
    size = job_size(result.roles or one_role(spec.nodes, result.slice or 1), spec.gpus)
    if not result.roles and len(result.slice_sizes) > 1:
        size = f"{spec.nodes} nodes in slices of {' and '.join(map(str, result.slice_sizes))}"
    where = f" in pool {result.pool} ({size})" if result.pool else ""
    if result.start is None:
        return f"{spec.name} would wait{where}: {result.reason}."
    nodes = host_list(result.start.nodes)
    if len(result.start.nodes) < spec.nodes:
        nodes = f"{len(result.start.nodes)} of its {spec.nodes} nodes, {nodes}"
    if result.kind == "placed":
        return f"{spec.name} would start now{where}, on {nodes}."
    return f"{spec.name} has room to start now{where}, such as {nodes}."


def _details(result: Forecast, lately: RecentWaits | None, host: str) -> list[str]:
    lines = []
    if other := result.instead:
        fate = "would start" if result.kind == "placed" else "has room"
        lines.append(f"With --slice {other.slice} it {fate} now, on {host_list(other.nodes)}.")
    elif result.outcome == "waits" and not result.roles:
        lines.append("No other slice would start now.")
    if result.kind != "placed" and result.outcome != "rejected":
        lines.append(f"A {result.kind} job is started by {host}, whose priorities and limits also apply.")
    if lately:
        lines.append(_waits(lately, result.slice))
    return [*lines, "Nothing was submitted."]


def _waits(lately: RecentWaits, size: int | None) -> str:
    waits, since = lately.waits, f"Since {lately.since[:19]}Z"
    like = f"of {lately.min_nodes} to {lately.max_nodes} nodes in slices of {size}"
    if not waits.count:
        return f"{since}, the log has no job {like} to compare with."
    median, p95, longest = (rough_duration(each or 0.0) for each in (waits.median, waits.p95, waits.longest))
    figures = median if waits.count == 1 else f"{median} at the median, {p95} at p95 and {longest} at most"
    still = f" ({waits.unfinished:,} still waiting)" if waits.unfinished else ""
    return f"{since}, {counted(waits.count, 'job')} {like} waited {figures}{still}."
