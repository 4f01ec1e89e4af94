"""List the faults and hangs, each with its timeline and its cost.

It names the jobs that each one hit, and the GPU-hours that they lost. It shows the latest 20.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated

from typer import Argument, Option

from rackward.analysis.incidents import post_mortem
from rackward.analysis.incidents.incident import Incident
from rackward.analysis.incidents.post_mortem import Tariff, after, fates, headline
from rackward.analysis.text import called, counted, host_list, listed, plain, to_the_second
from rackward.cli.options import Json, LogFile, ServerFlags, Since, WholeLog
from rackward.cli.render.screen import paint, say, say_json
from rackward.cli.render.table import cut_short
from rackward.events.errors import InputError, shown
from rackward.events.groups import grouped
from rackward.operations.feedback import note
from rackward.operations.log.incidents import find_incidents
from rackward.operations.log.source import open_log, parse_moment
from rackward.runtime.log.garbage import no_collection

_LATEST = 20
_ALIKE = 2


async def incidents(
    server: ServerFlags,
    which: Annotated[
        str | None,
        Argument(
            metavar="[ID]", help="An incident's id, a node for its latest, a job for all of its own, or last."
        ),
    ] = None,
    since: Since = None,
    price: Annotated[float | None, Option(metavar="P", min=0, help="The price of a GPU-hour.")] = None,
    gpus_per_node: Annotated[
        int | None, Option(metavar="N", min=1, max=1024, help="GPUs in a node.  [default: the policy's]")
    ] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print one incident as a post-mortem.")] = False,
    log: LogFile = None,
    as_json: Json = False,
    everything: WholeLog = False,
) -> None:
    if markdown and (which is None or as_json):
        raise InputError("--markdown is for one incident, in place of --json: give its id, or `last`.")
    if price is not None and not math.isfinite(price * 1e15):
        raise InputError(f"--price {price:g}: give the price of one GPU-hour.")
    with no_collection():
        async with open_log(log, server) as source:
            result = await find_incidents(
                source, which, parse_moment("--since", since, source.now), everything
            )
    found, state, damage, horizon = result
    tariff = Tariff(gpus_per_node or post_mortem.gpus_per_node(state), price)
    if which is not None and not found:
        raise damage or InputError(
            f"the log has no incident {shown(which)}: `rackward incidents` lists them."
        )
    earlier = result.failed_earlier
    if horizon:
        note(f"The log is long, so only incidents after {horizon.text} are counted; see --since and --all.")
    if earlier:
        note(f"Still failed from before that: {host_list(earlier)}; see `rackward incidents NODE`.")
    if as_json:
        documents = [post_mortem.document(each, tariff) for each in found]
        left_out = {"history_after": horizon, "failed_earlier": earlier}
        say_json({"seq": state.seq, "totals": _totals(found, tariff), "incidents": documents, **left_out})
    elif not found:
        say([f"No node has failed{f' after {horizon.text}' if horizon else ''}."])
    else:
        say(post_mortem.markdown(found[-1], tariff) if markdown else _lines(found, tariff, everything))
    if damage is not None:
        raise damage


def _totals(found: Sequence[Incident], tariff: Tariff) -> dict[str, float | None]:
    lost = sum(each.lost_node_hours for each in found)
    return {
        "incidents": len(found),
        "faults": sum(len(each.faults) for each in found),
        "hangs": sum(each.hang is not None for each in found),
        "jobs_hit": len({hit.job for each in found for hit in each.jobs}),
        "lost_gpu_hours": tariff.gpu_hours(lost),
        "lost_cost": tariff.cost(lost),
        "down_gpu_hours": tariff.gpu_hours(sum(each.down_node_hours for each in found)),
    }


def _lines(found: Sequence[Incident], tariff: Tariff, everything: bool) -> Iterator[str]:
    burst = [each for each in found if _is_only_doubted(each)]
    burst = burst if len(burst) > 1 and not everything else []
    rest = [each for each in found if not (burst and _is_only_doubted(each))]
    listing = rest if everything else rest[-_LATEST:]
    for incident in listing:
        title = f"{incident.id}  {to_the_second(incident.began_at)}  {plain(headline(incident))}"
        yield paint(title, None, bold=True)
        yield from _timeline(incident, everything)
        hits = fates(incident.jobs)
        lost = f"; lost {tariff.loss(incident.jobs)}" * any(h.interrupted for h in incident.jobs)
        yield from (f"  Hit {plain(listed(hits, 12))}{lost}." if hits else "  No job was hit.", "")
    if burst:
        yield from _as_one(burst)
    if len(found) > 1:
        faults = sum(len(each.faults) for each in found)
        more = f" The latest {len(listing)} are shown; see --all." if len(listing) < len(rest) else ""
        hangs = sum(each.hang is not None for each in found)
        also = f" and {counted(hangs, 'hang')}" if hangs else ""
        yield (
            f"{counted(len(found), 'incident')} of {counted(faults, 'fault')}{also}. "
            f"Jobs lost {tariff.loss([hit for each in found for hit in each.jobs])}; "
            f"nodes were out for {tariff.text(sum(each.down_node_hours for each in found))}.{more}"
        )


def _timeline(incident: Incident, everything: bool) -> Iterator[str]:
    """A switch does the same to many nodes, so a few of each of their steps stand for the rest."""
    seen: Counter[str] = Counter()
    most = _ALIKE if incident.kind == "switch" and not everything else math.inf
    for step in incident.timeline:
        seen[step.type] += 1
        if seen[step.type] <= most:
            yield f"  {after(incident, step.at):>10}  {plain(step.text)}"
    if left_out := sum(count - _ALIKE for count in seen.values() if count > most):
        yield f"  {'...':>10}  and {counted(left_out, 'more step')} like these; see --all"
    if incident.kind in ("switch", "test"):
        yield f"  Nodes: {plain(host_list(incident.nodes))}."


def _is_only_doubted(incident: Incident) -> bool:
    stopped = any(hit.interrupted for hit in incident.jobs)
    alone = incident.kind not in ("switch", "test")
    return alone and not stopped and all(fault.doubted for fault in incident.faults)


def _as_one(burst: Sequence[Incident]) -> Iterator[str]:
    first, nodes = burst[0], [node for each in burst for node in each.nodes]
    title = f"the breaker doubts the verdicts on {counted(len(nodes), 'node')}"
    yield paint(f"{first.id} to {burst[-1].id}  {to_the_second(first.began_at)}  {title}", None, bold=True)
    reasons = grouped((fault.reason, fault.node) for each in burst for fault in each.faults)
    yield from cut_short([plain(f"  {host_list(own)}: {why}") for why, own in reasons.items()], _LATEST)
    jobs = list(dict.fromkeys(called(hit.job) for each in burst for hit in each.jobs))
    hit = f"Hit {plain(listed(jobs, 12))} (not seen to stop)." if jobs else "No job was hit."
    yield from (f"  {hit} --all lists these {counted(len(burst), 'incident')} one by one.", "")
