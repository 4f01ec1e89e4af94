"""`health check`: judges a node once, from saved files or on the node itself, with no debounce."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from rackward.adapters.signals.boot_log import read_boot_log
from rackward.adapters.signals.dcgm import read_dcgm
from rackward.adapters.signals.findings import GPU_MISSING, Finding, Reading
from rackward.adapters.signals.kernel import NO_LOG, read_log
from rackward.adapters.signals.local import Reader, boot, read_machine
from rackward.adapters.signals.parts import parts_of
from rackward.adapters.signals.rules import Rules
from rackward.adapters.signals.smi import read_smi
from rackward.files.text import read_text

_BOOT_GRACE = 300.0
_OF_GPUS = re.compile(r"NVRM:|Xid \(|DCGM_\w{1,80}\{|<gpu id=")


def check_files(paths: Sequence[Path], rules: Rules, gpus: int = 0) -> Reading:
    """The files as signals of one node, which should have at least `gpus`."""
    readings = [_read_file(path, rules, gpus) for path in paths]
    # A file does not say how long ago the boot was, so a fabric that is not up may yet come up.
    return _settled(_joined(readings), ("fabric-unhealthy",))


async def check_machine(
    rules: Rules, gpus: int = 0, *, timeout: float, reader: Reader = "auto", since: float | None = None
) -> Reading:
    """This machine's GPUs, and the Xids of this boot or of the last `since` seconds."""
    state = await read_machine(rules, _expecting(gpus), timeout=timeout, reader=reader)
    _, uptime = boot()
    reading = _joined([state, read_boot_log(rules, 0.0 if since is None else uptime - since)])
    if uptime < _BOOT_GRACE:
        excuse = "That is normal so soon after a boot."
        return _rejudged(reading, lambda finding: finding.link, severity=None, action=excuse)
    return _settled(reading, ("fabric-unhealthy", "fabric-down"))


def _read_file(path: Path, rules: Rules, gpus: int) -> Reading:
    text = read_text(path, kernel_log=True).replace("\xa0", " ")  # as a ticket or a chat gives spaces back
    documents, metrics, rest = parts_of(text)
    readings = [read_smi(document.encode(), rules, _expecting(gpus)) for document in documents]
    if metrics:
        readings.append(_read_metrics(metrics, rules, gpus))
    reading = _joined([*readings, _read_rest(rest, rules)]) if readings else read_log(rest, rules)
    return replace(reading, unknown=reading.unknown and f"{path}: {reading.unknown}")


def _read_metrics(text: str, rules: Rules, gpus: int) -> Reading:
    # With no earlier reading, so that the Xid gauge counts.
    reading = read_dcgm(text.encode(), rules)
    if 0 < reading.gpus < gpus:
        missing = rules.finding(GPU_MISSING, detail=f"{reading.gpus} of {gpus} are there")
        return replace(reading, findings=[*reading.findings, missing])
    return reading


def _read_rest(text: str, rules: Rules) -> Reading:
    """What stands beside a capture: a kernel log, or such text as a shell's prompt."""
    if not (first := re.search(r"\S", text)):
        return Reading()
    reading = read_log(text, rules)
    if reading.unknown != NO_LOG:
        return reading
    grave = _OF_GPUS.search(text)
    line = text.count("\n", 0, (grave or first).start()) + 1
    if grave:
        return Reading(unknown=f"line {line} is about GPUs, in a form that cannot be read")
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
        nics=max(reading.nics for reading in readings),
    )


def _rejudged(reading: Reading, applies: Callable[[Finding], bool], **changes: object) -> Reading:
    findings = [replace(each, **changes) if applies(each) else each for each in reading.findings]
    return replace(reading, findings=findings)


def _settled(reading: Reading, definite: tuple[str, ...]) -> Reading:
    """Nothing debounces a single look, so what is definitely broken fails at once."""
    return _rejudged(reading, lambda one: one.severity == "flaky" and one.rule in definite, severity="fatal")
