"""Judge the GPUs, network ports and test results of one node."""

import asyncio
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rackward.adapters.signals import node_check
from rackward.adapters.signals.findings import UNRULED, Finding, Reading, describe, gravest_first, verdict_of
from rackward.adapters.signals.gpu_state import GAUGE_ONLY
from rackward.adapters.signals.local import Reader
from rackward.adapters.signals.ports.sysfs import SYSFS
from rackward.adapters.signals.rules import load_rules
from rackward.adapters.slurm.act import health_drain
from rackward.analysis.text import counted, plain
from rackward.cli.options import Json, RulesFile, seconds_of
from rackward.cli.render.screen import paint, say, say_json
from rackward.events.errors import InputError
from rackward.operations.feedback import note

_COLOURS = {"healthy": "green", "failed": "red"}
_MAX_RULES_SHOWN = 50


def check(
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="[FILE]...",
            help="Kernel logs, DCGM metrics, or the output of `nvidia-smi -q -x`, ibstat, nvidia-imex-ctl, "
            "`dcgmi diag`, nccl-tests or nvbandwidth.",
        ),
    ] = None,
    rules: RulesFile = None,
    gpus: Annotated[
        int | None, Option(metavar="N", min=1, max=256, help="Fewer GPUs than this is a fault.")
    ] = None,
    nics: Annotated[
        int | None, Option(metavar="N", min=1, max=256, help="Fewer network ports up than this is a fault.")
    ] = None,
    sysfs: Annotated[
        Path | None, Option(metavar="DIR", help="Read the ports here, in place of /sys/class/infiniband.")
    ] = None,
    min_bandwidth: Annotated[
        float | None, Option(metavar="GBPS", help="Fewer GB/s in nccl-tests or nvbandwidth is a fault.")
    ] = None,
    reader: Annotated[Reader, Option(help="What reads this machine's GPUs.")] = "auto",
    timeout: Annotated[str, Option(metavar="D", help="How long to wait for the driver.")] = "20s",
    since: Annotated[
        str | None, Option(metavar="D", help="Only the Xids of the last D. By default, this boot's.")
    ] = None,
    drain: Annotated[bool, Option("--drain", help="Drain the node in Slurm if it must leave.")] = False,
    node: Annotated[
        str | None,
        Option(metavar="NAME", help="The node to drain. By default SLURMD_NODENAME, or the short host name."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Judge one node's saved signals and test results, or with no FILE this machine's GPUs and ports.

    It fails if the node must leave service, and needs no server. With --drain, as in a Slurm epilog, a node
    that cannot be judged passes.
    """
    if files and (since is not None or reader != "auto"):
        raise InputError("--since and --reader are for this machine: leave them out, or name no file.")
    if min_bandwidth is not None and not 0 <= min_bandwidth < math.inf:
        raise InputError("--min-bandwidth takes a number of GB/s, such as 400.")
    if min_bandwidth and not files:
        raise InputError("--min-bandwidth judges saved output of nccl-tests or nvbandwidth: name a file.")
    expected = node_check.Expected(gpus or 0, nics or 0, min_bandwidth or 0.0)
    target = health_drain.node_name(node) if drain else None
    table, patience = load_rules(rules), seconds_of("--timeout", timeout, above_zero=True)
    if files:
        reading = node_check.check_files(files, table, expected, sysfs)
    else:
        window = seconds_of("--since", since, above_zero=True)
        reading = asyncio.run(
            node_check.check_machine(table, expected, sysfs, timeout=patience, reader=reader, since=window)
        )
    verdict = verdict_of(reading)
    if as_json:
        fields = ("rack", "gpus", "nics", "unknown", "findings")
        say_json({"verdict": verdict} | {field: getattr(reading, field) for field in fields})
    else:
        say(_report(verdict, reading))
    if verdict in ("failed", "draining"):
        if target:
            cause = next(alike for alike in _by_rule(reading) if verdict_of(Reading(alike)) == verdict)
            note(asyncio.run(health_drain.drain(target, verdict, describe(cause))))
        raise typer.Exit(1)
    # Slurm drains a node whose epilog fails, and not knowing is no reason to.
    if verdict == "unknown" and not drain:
        raise InputError(f"no verdict: {reading.unknown}.\n{_remedy(reading, files or [], sysfs)}")


SUBCOMMANDS = (check,)


def _remedy(reading: Reading, files: list[Path], sysfs: Path | None) -> str:
    if gauge := next((each for each in reading.findings if each.rule == GAUGE_ONLY), None):
        return gauge.action
    if reading.unknown == node_check.NO_PORTS:
        return "Add one of those, or leave out --nics."
    if any(f"{file}: " in reading.unknown for file in files):
        return "Capture it again, whole."
    if sysfs and str(sysfs) in reading.unknown:
        return f"Give --sysfs a folder like {SYSFS}."
    return "Capture it again, whole." if files else "Run it on a GPU node, or name files to judge."


def _by_rule(reading: Reading) -> list[list[Finding]]:
    """The worst first."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in sorted(reading.findings, key=gravest_first):
        groups.setdefault((finding.rule, finding.what if finding.rule == UNRULED else ""), []).append(finding)
    return list(groups.values())


def _report(verdict: str, reading: Reading) -> Iterator[str]:
    facts = [counted(reading.gpus, "GPU")] if reading.gpus else []
    facts += [f"{counted(reading.nics, 'port')} up"] if reading.nics else []
    facts += [f"rack {reading.rack}"] if reading.rack else []
    yield paint(verdict, _COLOURS.get(verdict, "yellow"), bold=True) + (
        f": {', '.join(facts)}" if facts else ""
    )
    groups = _by_rule(reading)
    for alike in groups[:_MAX_RULES_SHOWN]:
        label = verdict_of(Reading(alike)) if alike[0].severity else "note"
        times = sum(finding.count for finding in alike)
        repeats = f" ({times:,} times)" if times > len({finding.gpu for finding in alike}) else ""
        yield f"  {label:<9} {plain(describe(alike))}{repeats}"
    if len(groups) > _MAX_RULES_SHOWN:
        yield f"  and {len(groups) - _MAX_RULES_SHOWN:,} more, which --json lists"
    if reading.unknown:
        yield f"  {'unknown':<9} {plain(reading.unknown)}"
