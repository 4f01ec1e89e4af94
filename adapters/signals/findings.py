"""What a reader found, and how that becomes a verdict or signals."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from rackward.events.facts import Fabric, Severity, SignalRaised, mildness
from rackward.events.groups import grouped
from rackward.files.messages import first_few
from rackward.state.records import Health

UNRULED = "driver-error"  # the rule whose findings each quote another line
GPU_MISSING = "gpu-missing"
_MAX_DETAIL = 400


class Finding(Struct, frozen=True):
    rule: str
    severity: Severity | None  # None: healthy, with a note
    what: str = ""
    gpu: str = ""  # its PCI address, as the kernel log writes it, or a network port's name
    action: str = ""
    xid: int | None = None
    link: bool = False  # a state of a link or a fabric, which is normal just after a boot
    latched: bool = False  # it happened, and no later reading will say that it is over
    count: int = 1  # how many lines of a log it stands for
    fabric: Fabric | None = None  # whose switches it may be a fault of


class Reading(Struct, frozen=True):
    findings: list[Finding] = []
    rack: str = ""  # "<cluster UUID>.<clique>"
    gpus: int = 0
    unknown: str = ""  # why it says nothing reliable
    counters: dict[str, int] = {}  # for the next reading; an unknown reading passes them on
    hung: bool = False  # it is unknown because the driver does not answer
    nics: int = 0  # the network ports that are up, less those for management

    def signals(self, node: str, source: str) -> list[SignalRaised]:
        """That of missing GPUs says how many there were, so that a source that restarts still knows."""
        missing, expected = f"{source}:{GPU_MISSING}", self.counters.get("gpus", 0)
        signals = signals_of(node, source, self.findings)
        return [replace(each, expected_gpus=expected) if each.signal == missing else each for each in signals]


def unread(why: str, before: Reading | None = None, *, hung: bool = False) -> Reading:
    """A reading that says nothing, and forgets nothing."""
    return Reading(unknown=why, counters=before.counters if before else {}, hung=hung)


def gravest_first(finding: Finding) -> int:
    return mildness(finding.severity)


def verdict_of(reading: Reading) -> Health:
    """What is certain before any debounce: a flaky link may yet clear, and a reason to drain will not."""
    found = {finding.severity for finding in reading.findings}
    if "fatal" in found:
        return "failed"
    if found & {"drain", "cordon"}:
        return "draining"
    if reading.unknown:  # what was not read may be worse than a mild finding
        return "unknown"
    return "suspect" if found & {"flaky", "watch"} else "unknown" if "silent" in found else "healthy"


def signals_of(node: str, source: str, findings: Iterable[Finding]) -> list[SignalRaised]:
    """One signal for each rule that is more than a note."""
    signals = []
    for rule, alike in grouped((finding.rule, finding) for finding in findings).items():
        worst = min(alike, key=gravest_first)
        if worst.severity is not None:
            latched = any(finding.latched for finding in alike)
            name, detail = f"{source}:{rule}", describe(alike)
            if not latched and (worst.gpu or worst.what.endswith(")")):
                # The log keeps a lasting signal's first detail, while its devices and figures change.
                detail = f"as first seen, {detail}"[:_MAX_DETAIL]
            signals.append(
                SignalRaised(node, name, worst.severity, detail, worst.link, latched, fabric=worst.fabric)
            )
    return signals


def describe(alike: list[Finding]) -> str:
    """Where, what happened and what to do, for the findings of one rule."""
    worst = min(alike, key=gravest_first)
    gpus = sorted({finding.gpu for finding in alike if finding.gpu})
    where = f" on {first_few(gpus)}" if gpus else ""
    return f"{worst.what}{where}. {worst.action}".strip()[:_MAX_DETAIL]
