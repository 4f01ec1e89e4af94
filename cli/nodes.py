"""`node fail`, `node drain` and `node return`: an operator's verdicts."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rackward.analysis.text import plain
from rackward.cli.changing import Reason, on_log, say, typed, unknown
from rackward.cli.connect import ClusterName, ConfigFile, DataDir, NatsUrl, find_server
from rackward.events.errors import InputError, RackwardError
from rackward.files.hostlist import compress, expand

if TYPE_CHECKING:
    from rackward.runtime.log import Log
    from rackward.state.records import Job

Verdict = Literal["fail", "drain", "return"]

_HELP: dict[Verdict, str] = {
    "fail": "Take nodes out of service at once, and repair their jobs.",
    "drain": "Give nodes no new work, and swap restart-safe jobs off them.",
    "return": "Put nodes back in service.",
}
_REPAIR_PATIENCE = 2.0


def register(app: typer.Typer) -> None:
    node = typer.Typer(help="Give a verdict on nodes. It takes effect without debounce.")
    for verdict, text in _HELP.items():
        node.command(verdict, help=text)(_command(verdict))
    app.add_typer(node, name="node")


def _command(verdict: Verdict) -> Callable[..., None]:
    def judge(
        nodes: Annotated[
            list[str], typer.Argument(metavar="NODE...", help="Names, or host lists such as r001-n[01-04].")
        ],
        reason: Reason = "",
        nats: NatsUrl = None,
        config: ConfigFile = None,
        cluster: ClusterName = None,
        data_dir: DataDir = None,
    ) -> None:
        names = list(dict.fromkeys(expand(typed(",".join(nodes)))))
        if not names:
            raise InputError("no node is named: give names, or a host list such as r001-n[01-04].")
        on_log(find_server(nats, config, cluster, data_dir), lambda log: _judge(log, names, verdict, reason))

    return judge


async def _judge(log: "Log", names: list[str], verdict: Verdict, reason: str) -> None:
    from rackward.events import decisions as d
    from rackward.events.facts import VerdictRequested
    from rackward.runtime.asking import ask, within
    from rackward.state.fold_fleet import HEALTH_OF

    cluster = log.cluster
    _check_known(log, names)
    hit = cluster.in_order({cluster.nodes[name].job for name in names} - {""}) if verdict == "fail" else []
    before = {job.id: list(job.nodes) for job in hit}
    occupants = (
        {job for name in names for job in cluster.nodes[name].occupants} if verdict == "fail" else set()
    )
    foreign = [job.name for job in cluster.in_order(occupants) if job.spec.kind == "foreign"]
    requests = [VerdictRequested(name, verdict, note=reason) for name in names]
    answers = await ask(log, requests, "health controller")
    results: dict[str, list[str]] = {}
    refusals = []
    for name, [answer, *_] in zip(names, answers, strict=True):
        if answer.reason.code == "unchanged":
            results.setdefault(f"{answer.reason.data['health']} already", []).append(name)
        elif isinstance(answer, d.Verdict) and answer.reason.code == "operator":
            results.setdefault(HEALTH_OF[type(answer)], []).append(name)
        else:
            refusals.append(answer.reason.text)
    for result, judged in results.items():
        say(log, f"{compress(judged)} {'is' if len(judged) == 1 else 'are'} {result}.")
    await within(_REPAIR_PATIENCE, log, lambda: not any(_awaits_repair(log, job) for job in hit))
    for job in hit:
        say(log, _fate(log, job, before[job.id]))
    for name in foreign:
        say(log, f"{name} is foreign, and is left to the host.")
    if refusals:
        more = f" (and {len(refusals) - 1:,} more)" if len(refusals) > 1 else ""
        raise RackwardError(plain(f"cluster {log.stream.cluster}: {refusals[0]}{more}."))


def _check_known(log: "Log", names: list[str]) -> None:
    known = {node.name for node in log.cluster.nodes.values() if node.rack or node.seen_rack}
    if not (missing := [name for name in names if name not in known]):
        return
    first = missing[0]
    if first in log.cluster.racks:
        raise InputError(f"{first} is a rack: name its nodes, {compress(log.cluster.racks[first].nodes)}.")
    more = f", nor {len(missing) - 1:,} more of those given" if len(missing) > 1 else ""
    raise InputError(f"{unknown(log, 'node', first, known)}{more}. Nothing was changed.")


def _awaits_repair(log: "Log", job: "Job") -> bool:
    pool = log.cluster.pool_of(job)
    return bool(job.lost and not job.plans and not job.degraded_ranks and pool.acts and not pool.breaker)


def _fate(log: "Log", job: "Job", before: list[str | None]) -> str:
    from rackward.state.views import job_state

    pool = log.cluster.pool_of(job)
    if job.phase != "placed":
        return f"{job.name} is {job_state(job)}."
    if job.lost and job.plans:
        return f"{job.name} waits while other jobs are stopped for its repair."
    if job.lost and pool.mode == "observe":
        return f"{job.name} is degraded: pool {pool.name} is only observed. `rackward status` has the advice."
    if job.lost:
        stopped = f"Rackward is not repairing in pool {pool.name}" if pool.breaker or not pool.acts else ""
        return f"{job.name} is degraded: {stopped or job.reason or 'it awaits its repair'}."
    new = [node for node, old in zip(job.nodes, before, strict=True) if node and node != old]
    return f"{job.name} is repaired with {compress(new)}." if new else f"{job.name} keeps its nodes."
