"""Fail, drain, return or test nodes, or show their history.

An operator's verdict takes effect at once, and lasts until `node return`. If any name is unknown, nothing
changes.
"""

from pathlib import Path
from typing import Annotated, Literal, get_args

from msgspec.structs import replace
from typer import Argument, Option

from rackward.adapters.signals.findings import Finding
from rackward.adapters.signals.rules import load_rules
from rackward.analysis.story import RESULTS
from rackward.analysis.text import full_stop, host_list, is_or_are, plain
from rackward.analysis.trust import PROVING, what_keeps_out
from rackward.cli.options import Json, LogFile, Reason, RulesFile, ServerFlags, names_in, one_of, seconds_of
from rackward.cli.render.node_history import records, riskiest
from rackward.cli.render.screen import announce, say, say_json
from rackward.events import decisions as d
from rackward.events.errors import InputError, RackwardError, UnreachableError
from rackward.events.facts import Severity, SignalCleared, SignalRaised, VerdictRequested
from rackward.events.groups import grouped
from rackward.files.hostlist import compress, is_plain_host
from rackward.operations.log.node_history import find_histories
from rackward.operations.log.source import open_log
from rackward.operations.names import raise_refusals
from rackward.operations.node_tests import Answer, run_tests
from rackward.operations.nodes import JobsHit, check_known, freeze_ranks, report_signals
from rackward.operations.server import Server
from rackward.runtime.log.client import changing
from rackward.runtime.log.follower import Log
from rackward.runtime.log.requests import ask
from rackward.state.records import Node
from rackward.state.transitions import NODE_HEALTH
from rackward.state.validation import awaits_rack_test

Nodes = Annotated[list[str], Argument(metavar="NODE...", help="Names, or host lists such as r001-n[01-04].")]

_SOURCE = "report"
_MAX_NAME_LENGTH = 128
_TEST_IS: dict[str, str] = {
    **{result or "called_off": words for result, words in RESULTS.items()},
    "pending": "is queued",
    "refused": "is refused",
}
# The first that applies gives the exit status.
_TEST_ERRORS = (
    (RackwardError, ("failed",), "{} failed the test."),
    (InputError, ("refused", "called_off", "inconclusive"), "nothing is proved of {}."),
    (UnreachableError, ("pending",), "the test of {} goes on: `rackward node history` will have the result."),
)


async def fail(server: ServerFlags, nodes: Nodes, reason: Reason = "") -> None:
    """Take nodes out of service at once, and repair their jobs.

    It says how each job was repaired, or what it waits for. The nodes of one command fail as one incident.
    """
    await _judge(server, nodes, "fail", reason)


async def drain(server: ServerFlags, nodes: Nodes, reason: Reason = "") -> None:
    """Give nodes no new work.

    A restart-safe job moves to a spare if there is one. Any other job finishes where it is.
    """
    await _judge(server, nodes, "drain", reason)


async def return_(
    server: ServerFlags,
    nodes: Nodes,
    untested: Annotated[bool, Option("--untested", help="Skip the site's test.")] = False,
    reason: Reason = "",
) -> None:
    """Put nodes back in service, unless their signals keep them out.

    This also ends a quarantine. With [validation] in the config, a node is proving until its test has passed.
    """
    await _judge(server, nodes, "return", reason, untested)


async def test(
    server: ServerFlags,
    nodes: Nodes,
    wait: Annotated[bool, Option("--wait/--no-wait", help="Wait for the results, or only ask.")] = True,
    timeout: Annotated[
        str | None, Option(metavar="D", help="How long to wait. By default, until every test has ended.")
    ] = None,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Run the site's test on idle nodes, and print each result.

    The test is the command of [validation]. A node that fails it leaves service, and a test gives way to any
    job. It exits with 0 if all passed, and with 1 if any failed. Otherwise it exits with 2 if a test was
    refused, called off or inconclusive, and with 3 at --timeout. Tests go on without this command.
    """
    if timeout is not None and not wait:
        raise InputError("--timeout says how long to wait: leave out --no-wait.")
    names = names_in(nodes, "node", "r001-n[01-04]")
    patience = seconds_of("--timeout", timeout, above_zero=True) if wait else 0.0
    async with changing(*server.find()) as log:
        check_known(log, names)

        def tell(news: dict[str, Answer]) -> None:
            for answer, alike in grouped((answer, name) for name, answer in news.items()).items():
                detail = answer.detail and f": {answer.detail}"
                announce(log, full_stop(f"the test of {compress(alike)} {_TEST_IS[answer.result]}{detail}"))

        answers = await run_tests(log, names, reason, patience, (lambda _: None) if as_json else tell)
        passed = (log.cluster.nodes[name] for name, answer in answers.items() if answer.result == "passed")
        held = (node for node in passed if node.health == "proving" and awaits_rack_test(log.cluster, node))
        failed = (log.cluster.nodes[name] for name, answer in answers.items() if answer.result == "failed")
        excused = [node.name for node in failed if node.health == "healthy"]
        if not as_json:
            _tell(log, dict.fromkeys(excused, "still in service, since the test is taken to be broken"))
            _tell(log, {node.name: f"still proving: {what_keeps_out(log.cluster, node)}" for node in held})
    if as_json:
        say_json({"nodes": answers})
    for error, results, what in _TEST_ERRORS:
        found = [name for name, answer in answers.items() if answer.result in results]
        if found and (wait or "pending" not in results):
            raise error(plain(f"cluster {log.stream.cluster}: {what.format(host_list(found))}"))


async def history(
    server: ServerFlags,
    nodes: Annotated[
        list[str] | None, Argument(metavar="[NODE...]", help="Names or host lists, for their whole records.")
    ] = None,
    log: LogFile = None,
    as_json: Json = False,
    everything: Annotated[bool, Option("--all", help="Show every row.")] = False,
) -> None:
    """Show the faults, tests and risk of nodes, the riskiest first.

    With no names it lists the nodes that have had a fault or a test. With names it gives the whole record of
    each, for a ticket to the vendor. It reads the whole log.
    """
    names = names_in(nodes, "node", "r001-n[01-04]") if nodes else []
    async with open_log(log, server) as source:
        found, damage = await find_histories(source, names)
    if as_json:
        say_json(found)
    else:
        say(records(found) if names else riskiest(found, everything))
    if damage is not None:
        raise damage


async def report(
    server: ServerFlags,
    nodes: Nodes,
    xid: Annotated[
        int | None, Option(metavar="N", min=1, max=999_999, help="Judge this Xid by the rules.")
    ] = None,
    reason: Reason = "",
    severity: Annotated[
        str | None,
        Option(
            metavar="WORD", help="fatal (the default without --xid), flaky, drain, cordon, watch or silent."
        ),
    ] = None,
    signal: Annotated[str | None, Option(metavar="NAME", help="Name the signal report:NAME.")] = None,
    clear: Annotated[bool, Option("--clear", help="End that signal, or all that were reported.")] = False,
    rules: RulesFile = None,
) -> None:
    """Report an Xid or another fault of nodes, and print the verdict.

    This is for any script of your own. Give --xid or --reason; the health controller judges it.
    """
    names = names_in(nodes, "node", "r001-n[01-04]")
    if signal is not None:
        signal = signal.removeprefix(f"{_SOURCE}:")
        # Another source's signal may be cleared, since that source may have been removed.
        words = signal.split(":", 1) if clear else [signal]
        if len(signal) > _MAX_NAME_LENGTH or not all(map(is_plain_host, words)):
            raise InputError(f"--signal takes 1 to {_MAX_NAME_LENGTH} letters, digits, '.', '_' and '-'.")
    if clear and severity is not None:
        raise InputError("--clear ends a signal, and --severity is for raising one: give one of them.")
    if not clear and xid is None and not reason.strip():
        raise InputError("say what is wrong: give --xid N or --reason TEXT.")
    finding = _finding(xid, reason, severity, signal, rules)
    only = "" if signal is None and xid is None else finding.rule
    async with changing(*server.find()) as log:
        check_known(log, names)
        if clear:
            await _clear(log, names, only if ":" in only or not only else f"{_SOURCE}:{only}")
        else:
            await _raise(log, names, finding)


async def hang(server: ServerFlags, nodes: Nodes) -> None:
    """Freeze the ranks on nodes of an emulated fleet, to see a hang found and mended.

    The nodes give no signal. Any other backend refuses this.
    """
    names = names_in(nodes, "node", "r001-n[01-04]")
    async with changing(*server.find()) as log:
        check_known(log, names)
        announce(log, *await freeze_ranks(log, names))


SUBCOMMANDS = fail, drain, return_, test, history, report, hang


async def _judge(
    server: Server,
    nodes: list[str],
    verdict: Literal["fail", "drain", "return"],
    reason: str,
    untested: bool = False,
) -> None:
    names = names_in(nodes, "node", "r001-n[01-04]")
    async with changing(*server.find()) as log:
        check_known(log, names)
        hit = JobsHit(log, names if verdict == "fail" else [])
        requests = [VerdictRequested(name, verdict, untested, note=reason) for name in names]
        results, refusals = {}, []
        for name, [answer, *_] in zip(names, await ask(log, requests, "health controller"), strict=True):
            if answer.reason.code == "unchanged":
                results[name] = f"{answer.reason.data['health']} already"
            elif answer.reason.code == "still_proving":
                results[name] = "proving already; `node return --untested` skips the test"
            elif answer.reason.code == "to_prove":
                results[name] = PROVING
            elif isinstance(answer, d.Verdict) and answer.reason.code == "operator":
                results[name] = NODE_HEALTH[type(answer)]
            else:
                refusals.append(answer.reason.text)
        _tell(log, results)
        announce(log, *await hit.fates())
        raise_refusals(log.stream.cluster, refusals)


def _finding(
    xid: int | None, reason: str, severity: str | None, name: str | None, rules: Path | None
) -> Finding:
    table = load_rules(rules)
    given = None if severity is None else one_of("--severity", severity, get_args(Severity))
    # The reason may be the rest of the kernel's line, which decides some Xids.
    found = Finding("reason", "fatal") if xid is None else table.for_xid(xid, reason)
    return replace(
        found,
        rule=name or found.rule,
        severity=given or found.severity,
        what=f"{found.what} ({reason})" if found.what and reason else found.what or reason,
    )


async def _raise(log: Log, names: list[str], finding: Finding) -> None:
    if finding.severity is None:
        announce(log, f"{finding.what}. That is no fault of the node, so nothing was changed.")
        return
    detail = f"{finding.what}. {finding.action}" if finding.action else finding.what
    signal = f"{_SOURCE}:{finding.rule}"
    hit = JobsHit(log, names if finding.severity == "fatal" else [])
    await report_signals(
        log,
        names,
        [
            SignalRaised(name, signal, finding.severity, detail, latched=True, fabric=finding.fabric)
            for name in names
        ],
    )
    _tell(log, {name: log.cluster.nodes[name].health for name in names})
    announce(log, *await hit.fates())


async def _clear(log: Log, names: list[str], only: str) -> None:
    facts = [
        SignalCleared(name, signal)
        for name in names
        for signal in log.cluster.nodes[name].signals
        if (signal == only if only else signal.startswith(f"{_SOURCE}:"))
    ]
    await report_signals(log, names, facts)
    cleared = {fact.node for fact in facts}

    def result(node: Node) -> str:
        if node.name not in cleared:
            return f"{node.health}, with no {'signal ' + only if only else 'reported signal'} to clear"
        if node.health == "healthy":
            return node.health
        if why := what_keeps_out(log.cluster, node):
            return f"{node.health}: {why}"
        if node.signals:
            return f"still {node.health}, for {', '.join(node.signals)}"
        return f"still {node.health}, until {'`node return`' if node.pinned else 'a clean check'}"

    _tell(log, {name: result(log.cluster.nodes[name]) for name in names})


def _tell(log: Log, results: dict[str, str]) -> None:
    """Nodes with the same result share a line."""
    for result, names in grouped((result, name) for name, result in results.items()).items():
        announce(log, f"{compress(names)} {is_or_are(len(names))} {result}.")
