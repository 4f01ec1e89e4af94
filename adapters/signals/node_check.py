"""`health check`: judges a node once, from saved files or on the node itself, with no debounce."""

import asyncio
import re
import shutil
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.signals.boot_log import read_boot_log
from rackward.adapters.signals.burn_in.judge import reading_of
from rackward.adapters.signals.burn_in.output import read_output
from rackward.adapters.signals.dcgm import read_dcgm
from rackward.adapters.signals.findings import GPU_MISSING, Finding, Reading
from rackward.adapters.signals.imex import read_imex, split_imex
from rackward.adapters.signals.imex_service import read_live_imex
from rackward.adapters.signals.kernel import NO_LOG, read_log
from rackward.adapters.signals.local import Reader, boot, read_machine
from rackward.adapters.signals.parts import parts_of
from rackward.adapters.signals.ports.check import DEFINITE, check_ibstat, check_sysfs
from rackward.adapters.signals.ports.ibstat import has_ibstat, without_ibstat
from rackward.adapters.signals.rules import Rules
from rackward.adapters.signals.smi import read_smi
from rackward.files.text import lines_of, read_text

NO_PORTS = "--nics needs the output of `ibstat`, or --sysfs"
_BOOT_GRACE = 300.0
_PORTS, _BANDWIDTH = "ports", "bandwidth"  # in the counters of a file that has any
_NO_FORMAT = f"{NO_LOG}, nor the output of ibstat, nvidia-imex-ctl, dcgmi diag, nccl-tests or nvbandwidth"
_OF_GPUS = re.compile(r"NVRM:|Xid \(|DCGM_\w{1,80}\{|<gpu id=")


class Expected(Struct, frozen=True):
    """The least that the node should have. With 0, any will do."""

    gpus: int = 0
    nics: int = 0
    bandwidth: float = 0.0


_ANYTHING = Expected()


def check_files(
    paths: Sequence[Path], rules: Rules, expected: Expected = _ANYTHING, sysfs: Path | None = None
) -> Reading:
    """The files, and the ports in `sysfs`, as signals of one node."""
    reading = _joined([_read_file(path, rules, expected) for path in paths])
    if sysfs:
        reading = check_sysfs(sysfs, rules, expected.nics, beside=reading)
    elif expected.nics and _PORTS not in reading.counters:
        reading = _joined([reading, Reading(unknown=NO_PORTS)])
    if expected.bandwidth and _BANDWIDTH not in reading.counters:
        unused = Finding("test-note", None, "no file has a bandwidth to hold against --min-bandwidth")
        reading = _joined([reading, Reading([unused])])
    # A file does not say how long ago the boot was, so a fabric that is not up may yet come up.
    return _settled(reading, ("fabric-unhealthy", *DEFINITE))


async def check_machine(
    rules: Rules,
    expected: Expected = _ANYTHING,
    sysfs: Path | None = None,
    *,
    timeout: float,
    reader: Reader = "auto",
    since: float | None = None,
) -> Reading:
    """This machine's GPUs, IMEX and ports, and the Xids of this boot or of the last `since` seconds."""
    state, imex = await asyncio.gather(
        read_machine(rules, _expecting(expected.gpus), timeout=timeout, reader=reader),
        read_live_imex(rules, timeout=timeout),
    )
    is_gpu_node = not state.unknown or state.hung or expected.gpus or shutil.which("nvidia-smi")
    if sysfs and not is_gpu_node:  # so the folder is a copy
        return _settled(check_sysfs(sysfs, rules, expected.nics, timeout=timeout), DEFINITE)
    _, uptime = boot()
    reading = _joined([state, imex, read_boot_log(rules, 0.0 if since is None else uptime - since)])
    reading = check_sysfs(sysfs, rules, expected.nics, timeout=timeout, beside=reading)
    if uptime < _BOOT_GRACE:
        excuse = "That is normal so soon after a boot."
        return _rejudged(reading, lambda finding: finding.link, severity=None, action=excuse)
    return _settled(reading, ("fabric-unhealthy", "fabric-down", *DEFINITE))


def _read_file(path: Path, rules: Rules, expected: Expected) -> Reading:
    text = read_text(path, kernel_log=True).replace("\xa0", " ")  # as a ticket or a chat gives spaces back
    documents, metrics, rest = parts_of(text)
    readings = [read_smi(document.encode(), rules, _expecting(expected.gpus)) for document in documents]
    if metrics:
        readings.append(_read_metrics(metrics, rules, expected.gpus))
    reports = read_output(_with_comments(metrics, rest))
    if reports:
        has_bandwidth = any(report.bandwidth is not None for report in reports)
        counters = {_BANDWIDTH: 1} if has_bandwidth else {}
        readings.append(replace(reading_of(reports, expected.bandwidth), counters=counters))
    if has_ibstat(rest):
        readings.append(replace(check_ibstat(rest, rules, expected.nics), counters={_PORTS: 1}))
        rest = without_ibstat(rest)
    imex, rest = split_imex(rest)
    if imex.strip():
        readings.append(read_imex(imex, rules))
    if readings:
        reading = _joined([*readings, _read_rest(rest, rules, chatty=bool(reports))])
    else:
        reading = read_log(rest, rules)
    unknown = _NO_FORMAT if reading.unknown == NO_LOG else reading.unknown
    return replace(reading, unknown=unknown and f"{path}: {unknown}")


def _with_comments(metrics: str, rest: str) -> str:
    """Those of nccl-tests look like those of metrics."""
    if not metrics:
        return rest
    pairs = zip_longest(lines_of(metrics), lines_of(rest), fillvalue="")
    return "".join(metric if metric.lstrip().startswith("#") else line for metric, line in pairs)


def _read_metrics(text: str, rules: Rules, gpus: int) -> Reading:
    # With no earlier reading, so that the Xid gauge counts.
    reading = read_dcgm(text.encode(), rules)
    if 0 < reading.gpus < gpus:
        missing = rules.finding(GPU_MISSING, detail=f"{reading.gpus} of {gpus} are there")
        return replace(reading, findings=[*reading.findings, missing])
    return reading


def _read_rest(text: str, rules: Rules, *, chatty: bool) -> Reading:
    """What stands beside a capture: a kernel log, or such text as a shell's prompt or a `chatty` test's."""
    if not (first := re.search(r"\S", text)):
        return Reading()
    reading = read_log(text, rules)
    if reading.unknown != NO_LOG:
        return reading
    grave = _OF_GPUS.search(text)
    line = text.count("\n", 0, (grave or first).start()) + 1
    if grave:
        return Reading(unknown=f"line {line} is about GPUs, in a form that cannot be read")
    if chatty:
        return Reading()
    others = sum(1 for _ in re.finditer(r"\S.*", text))
    what = f"line {line} is in no known format, and was not checked ({others:,} in all)"
    return Reading([Finding("text-unread", None, what)])


def _expecting(gpus: int) -> Reading:
    return Reading(counters={"gpus": gpus})


def _joined(readings: Sequence[Reading]) -> Reading:
    return Reading(
        [finding for reading in readings for finding in reading.findings],
        next((reading.rack for reading in readings if reading.rack), ""),
        max(reading.gpus for reading in readings),
        "; ".join(dict.fromkeys(reading.unknown for reading in readings if reading.unknown)),
        {key: value for reading in readings for key, value in reading.counters.items()},
        nics=max(reading.nics for reading in readings),
    )


def _rejudged(reading: Reading, applies: Callable[[Finding], bool], **changes: object) -> Reading:
    findings = [replace(each, **changes) if applies(each) else each for each in reading.findings]
    return replace(reading, findings=findings)


def _settled(reading: Reading, definite: tuple[str, ...]) -> Reading:
    """Nothing debounces a single look, so what is definitely broken fails at once."""
    return _rejudged(reading, lambda one: one.severity == "flaky" and one.rule in definite, severity="fatal")
