"""Take racks out for maintenance, and bring them back."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated

from typer import Argument, Option

from rackward.analysis.text import host_list, is_or_are, jobs_listed, plain, to_the_second
from rackward.analysis.trust import PROVING
from rackward.analysis.windows import remaining
from rackward.cli.options import DryRun, Reason, ServerFlags, names_in, seconds_of
from rackward.cli.render.screen import announce
from rackward.events.decisions import BaseDecision, RequestDeclined
from rackward.events.errors import InputError, RackwardError, shown
from rackward.events.facts import MaintenanceRequested, RackResumeRequested
from rackward.events.reasons import Reason as Grounds
from rackward.events.reasons import job_called
from rackward.events.times import parse_duration, parse_time, rough_duration
from rackward.operations.names import raise_refusals, refuse_unknown
from rackward.runtime.log.client import changing
from rackward.runtime.log.follower import Log
from rackward.runtime.log.requests import ask, within
from rackward.state.cluster import Cluster
from rackward.state.records import Rack
from rackward.state.views import host_name

Racks = Annotated[list[str], Argument(metavar="RACK...", help="Names, or host lists such as r[001-004].")]

_FURTHEST = 366 * 86_400
_LATEST = 60.0  # a time this far past is taken for "now", as typed a moment ago
# What `--wait` allows, after the window opens, for moves that are under way.
_GRACE = 600.0
_FATES = {"stays": "may not be moved", "moves": "will move", "ends": "need not move"}


async def drain(
    server: ServerFlags,
    racks: Racks,
    at: Annotated[
        str | None,
        Option(
            metavar="TIME", help="When they must be empty: RFC 3339, or from now as +2h. By default, now."
        ),
    ] = None,
    wait: Annotated[bool, Option("--wait", help="Return once they are empty, or name who remains.")] = False,
    timeout: Annotated[
        str | None, Option(metavar="D", help="How long --wait waits. By default, until no more will leave.")
    ] = None,
    dry_run: DryRun = False,
    reason: Reason = "",
) -> None:
    """Set a maintenance window, and say what will become of each job.

    New work is kept off the racks, and restart-safe jobs are moved out in time. A second window replaces the
    first. Without --timeout, --wait gives up once the window is open and only jobs that may not be moved are
    left, or 10 minutes after it opens.
    """
    if timeout is not None and not wait:
        raise InputError("--timeout says how long --wait waits: give --wait too.")
    names, opening = names_in(racks, "rack", "r[001-004]"), _opening(at)
    patience = seconds_of("--timeout", timeout)
    async with changing(*server.find()) as log:
        _check_known(log, names)
        opens = opening(_now(log))
        answers = []
        if not dry_run:
            requests = [MaintenanceRequested(name, opens, note=reason) for name in names]
            answers = await ask(log, requests, "health controller")
        now = _now(log)
        refused = _refused(names, answers)
        for name in (name for name in names if name not in refused):
            window = None if dry_run else log.cluster.racks[name].window
            for line in _outlook(log, name, now, window.opens if window else opens or now, dry_run):
                announce(log, line)
        raise_refusals(log.stream.cluster, [why.text for why in refused.values()])
        if wait and not dry_run:
            await _wait(log, names, patience)


async def resume(server: ServerFlags, racks: Racks, reason: Reason = "") -> None:
    """End the maintenance window of racks, or call it off.

    With [validation] in the config, the nodes of a rack that was in maintenance are then proving.
    """
    names = names_in(racks, "rack", "r[001-004]")
    async with changing(*server.find()) as log:
        # A rack whose nodes have all left the fleet keeps its window.
        _check_known(log, [name for name in names if name not in log.cluster.ledger.windows_of_absent_racks])
        answers = await ask(
            log, [RackResumeRequested(name, note=reason) for name in names], "health controller"
        )
        refused = _refused(names, answers)
        had_none = [name for name, why in refused.items() if why.code == "no_window"]
        resumed = [name for name in names if name not in refused]
        proving = [name for name in resumed if _is_proving(log.cluster, name)]
        if back := [name for name in resumed if name not in proving]:
            announce(log, f"{host_list(back)} {is_or_are(len(back))} back in service.")
        if proving:
            announce(
                log, f"{host_list(proving)} {is_or_are(len(proving))} out of maintenance, and {PROVING}."
            )
        if had_none:
            announce(log, f"{host_list(had_none)} had no maintenance window.")
        raise_refusals(log.stream.cluster, [why.text for why in refused.values() if why.code != "no_window"])


SUBCOMMANDS = drain, resume


def _opening(at: str | None) -> Callable[[float], float | None]:
    """From the log's time now, the time at which the window opens, or None for at once."""
    text = (at or "").strip().lower()
    if at is None or text == "now":
        return lambda now: None
    ahead = text.removeprefix("+").removeprefix("in ")
    try:
        if text[:4].isdigit() and text[4:5] == "-":
            moment = parse_time(at, 0.0)
            return lambda now: _checked(at, moment, now)
        # A bare number may be meant as a Unix time, and 10:30:00 as a time of day.
        if ahead != text or (text[:1].isdigit() and text[-1:].isalpha()):
            seconds = parse_duration(ahead)
            return lambda now: _checked(at, now + seconds, now)
    except InputError as error:
        if "time zone" in str(error):
            raise InputError(f"--at: {error}") from None
    raise InputError(
        f"--at: {shown(at)} is not a time to come: write it as 2026-12-25T10:00:00Z, or from now as +2h."
    )


def _checked(at: str, opens: float, now: float) -> float | None:
    if opens < now - _LATEST:
        raise InputError(
            f"--at: {shown(at)} was {rough_duration(now - opens)} ago: "
            "give a time to come, or leave --at out to drain now."
        )
    if opens > now + _FURTHEST:
        raise InputError(f"--at: {shown(at)} is more than a year from now: give an earlier time.")
    return opens if opens > now else None


def _outlook(log: Log, name: str, now: float, opens: float, dry_run: bool) -> Iterator[str]:
    cluster = log.cluster
    when = f"{to_the_second(opens)}, in {rough_duration(opens - now)}" if opens > now else "now on"
    jobs = remaining(cluster, name, now, opens)
    empty = "" if jobs else " It has no jobs."
    yield f"{name} {'would be' if dry_run else 'is'} closed for maintenance from {when}.{empty}"
    for fate, words in _FATES.items():
        for job in (job for job in jobs if job.fate == fate):
            yield f"  {job_called(job.job)} {words}{' ' if fate == 'moves' else ': '}{job.why}."
    pool = cluster.pools[cluster.racks[name].pool]
    if not pool.writes:
        state = "only observed" if pool.mode == "observe" else "released"
        yield f"  pool {pool.name} is {state}, so {host_name(cluster)} is not told, and may start work there."


async def _wait(log: Log, names: list[str], patience: float | None) -> None:
    def racks() -> list[Rack]:
        return [rack for name in names if (rack := log.cluster.racks.get(name))]

    def left() -> dict[str, str]:
        """Each job that is still there, and its fate."""
        now = log.cluster.time
        opens = {rack.name: rack.window.opens if rack.window else now for rack in racks()}
        return {job.job: job.fate for name in opens for job in remaining(log.cluster, name, now, opens[name])}

    def over() -> bool:
        windows = [rack.window for rack in racks()]
        if None in windows or not (jobs := left()):
            return True
        opened = all(window.open for window in windows if window)
        return patience is None and opened and all(fate == "stays" for fate in jobs.values())

    opens = max((w.opens for name in names if (w := log.cluster.racks[name].window)), default=0.0)
    await within(max(opens - _now(log), 0.0) + _GRACE if patience is None else patience, log, over)
    where, cluster = host_list(names), log.stream.cluster
    if resumed := [rack.name for rack in racks() if not rack.window]:
        raise RackwardError(plain(f"cluster {cluster}: {host_list(resumed)} was resumed during the wait."))
    if jobs := list(left()):
        raise RackwardError(
            plain(f"cluster {cluster}: {jobs_listed(jobs, 20)} {is_or_are(len(jobs))} still in {where}.")
            + "\nThe window stands, and `rackward status` says why each job remains."
        )
    announce(log, f"{where} {is_or_are(len(names))} empty.")


def _is_proving(cluster: Cluster, name: str) -> bool:
    nodes = cluster.racks[name].nodes if name in cluster.racks else ()
    return any(cluster.nodes[node].health == "proving" for node in nodes)


def _now(log: Log) -> float:
    return max(log.now(), log.cluster.time)


def _refused(names: list[str], answers: Sequence[Sequence[BaseDecision]]) -> dict[str, Grounds]:
    return {
        name: answer.reason
        for name, [answer, *_] in zip(names, answers, strict=False)
        if isinstance(answer, RequestDeclined)
    }


def _check_known(log: Log, names: list[str]) -> None:
    cluster = log.cluster
    node = cluster.nodes.get(next((name for name in names if name not in cluster.racks), ""))
    if node and node.rack:
        raise InputError(f"{node.name} is a node: name its rack, {node.rack}, or use `rackward node drain`.")
    refuse_unknown(log.stream.cluster, "rack", names, cluster.racks)
