"""Judges a run of the site's test, by its exit status and its output together."""

from collections.abc import Sequence
from statistics import median_low

from msgspec import Struct

from rackward.adapters.base.validation import Ran
from rackward.adapters.signals.burn_in import dcgm_diag
from rackward.adapters.signals.burn_in.output import could_not_start, read_output
from rackward.adapters.signals.burn_in.report import Report
from rackward.adapters.signals.findings import Finding, Reading
from rackward.events.validation import Result

_MAX_DETAIL = 400
_ABSURD = 1.0  # GB/s, which is less than 10 Gb/s Ethernet carries
_PEER_SHARE = 0.7
_PEERS_AGREE = 0.15


class Judgement(Struct, frozen=True):
    result: Result
    detail: str = ""
    bandwidth: float = 0.0  # GB/s, the lowest of its tools' figures, or 0 if it measured none


def judge(ran: Ran, *, nodes: int, min_bandwidth: float = 0.0, peers: Sequence[float] = ()) -> Judgement:
    """`peers` are the bandwidths of the same test where it passed on as many other nodes."""
    reports = read_output(ran.output, nodes)
    result, detail = _verdict(ran, reports, nodes, min_bandwidth, _usual(peers))
    figures = [each.bandwidth for each in reports if each.bandwidth and not (each.cut or each.brief)]
    return Judgement(result, detail[:_MAX_DETAIL], min(figures, default=0.0))


def reading_of(reports: Sequence[Report], min_bandwidth: float = 0.0) -> Reading:
    """Saved output, which has no exit status and no peers."""
    findings = []
    for report in reports:
        if fault := _fault(report, min_bandwidth, 0.0):
            findings.append(Finding("test-failed", "fatal", fault, action="Repair it, and test it again."))
        elif absurd := _absurd(report, min_bandwidth):
            action = "Check that it ran over NVLink or RDMA, and set --min-bandwidth."
            findings.append(Finding("test-slow", "watch", absurd, action=action))
        elif report.oddity:
            what = f"{report.tool}: {report.oddity}"
            findings.append(Finding("test-odd", None, what, action="Check the links if that is new."))
        elif report.note:
            what = f"{report.tool}: {report.note}"
            findings.append(Finding("test-note", None, what, action="That is no fault of the hardware."))
    return Reading(findings, unknown=_untested(reports, min_bandwidth) or _cut(reports))


def _verdict(ran: Ran, reports: list[Report], nodes: int, floor: float, usual: float) -> tuple[Result, str]:
    if faults := [fault for report in reports if (fault := _fault(report, floor, usual))]:
        return "failed", _listed(faults)
    if ran.status is None:
        return "failed", "it did not end within its timeout"
    if ran.status in (126, 127):
        return "inconclusive", f"its command could not be run (status {ran.status})"
    if untested := _untested(reports, floor):
        return "inconclusive", untested
    if ran.status and (verdict := _of_status(ran, ran.status, reports)):
        return verdict
    if doubt := _cut(reports) or _listed([_absurd(report, floor) for report in reports]):
        return "inconclusive", doubt
    if ran.unread:
        if floor or usual:
            return "inconclusive", "its output could not be read, so its bandwidth is not known"
        return "passed", "by its exit status alone, since its output could not be read"
    hosts = {host for report in reports for host in report.hosts}
    if len(hosts) == 1 < nodes:
        return "inconclusive", f"it ran on only one of the {nodes} nodes: start it with srun or mpirun"
    return "passed", _listed([_summary(report) for report in reports])


def _of_status(ran: Ran, status: int, reports: list[Report]) -> tuple[Result, str] | None:
    """Where no tool reported a fault. None if the status is DCGM's for what it noted."""
    ended = f"signal {-status} ended it" if status < 0 else f"it exited with status {status}"
    diags = [report for report in reports if report.tool == dcgm_diag.TOOL]
    noted = next((report.note for report in diags if report.note), "")
    if status == dcgm_diag.FOUND_ERRORS and (ran.unread or _cut(diags)):
        return "inconclusive", f"{ended}, as dcgmi does for set-up too, and its output could not be read"
    if status == dcgm_diag.FOUND_ERRORS and noted:
        return None
    if status > 0 and could_not_start(ran.output):
        return "inconclusive", f"a program in it could not be started (status {status})"
    if 0 < status < 128 and noted and len(diags) == len(reports):
        # A script may have turned DCGM's status into its own, or have failed at something else.
        return "inconclusive", f"{ended}, which is not dcgmi's status, and dcgmi diag only says: {noted}"
    return "failed", ended


def _usual(peers: Sequence[float]) -> float:
    """0 unless most of them, and at least two, agree: others are of unlike hardware or unlike tests."""
    known = [peer for peer in peers if peer >= _ABSURD]
    middle = median_low(known) if known else 0.0
    alike = sum(1 for peer in known if abs(peer - middle) <= middle * _PEERS_AGREE)
    return middle if alike >= 2 and alike > len(known) / 2 else 0.0


def _fault(report: Report, floor: float, usual: float) -> str:
    if report.fault:
        return f"{report.tool}: {report.fault}"
    if report.bandwidth is None or report.brief:
        return ""
    uneven = report.uneven and f"{report.tool}: {report.uneven}"
    if floor:  # it also settles whether links that are unequal by design are fast enough
        below = f"{uneven or _figure(report)}, below the floor of {floor:g}"
        return below if report.bandwidth < floor else ""
    if not uneven and report.bandwidth < usual * _PEER_SHARE:
        return f"{_figure(report)}, where its peers have {usual:g}"
    return uneven


def _absurd(report: Report, floor: float) -> str:
    """With nothing to compare with, the test's set-up is as likely a cause as the node."""
    if floor or report.brief or report.bandwidth is None or report.bandwidth >= _ABSURD:
        return ""
    return f"{_figure(report)}, which is too slow for NVLink or RDMA"


def _untested(reports: Sequence[Report], floor: float) -> str:
    reasons = [f"{report.tool}: {report.untested}" for report in reports if report.untested]
    if not any(report.bandwidth is not None and not report.brief for report in reports):
        brief = [report for report in reports if report.brief and (report.bandwidth or 0) < floor]
        reasons += [f"{report.tool}: its messages are too small to measure bandwidth" for report in brief]
    return _listed(reasons)


def _cut(reports: Sequence[Report]) -> str:
    return _listed([f"{report.tool}: its output is cut short or garbled" for report in reports if report.cut])


def _figure(report: Report) -> str:
    return f"{report.tool}: {report.measured} {report.bandwidth:g} GB/s"


def _summary(report: Report) -> str:
    if report.bandwidth is not None:
        return _figure(report) + (report.oddity and f", but {report.oddity}")
    return f"{report.tool}: {', '.join(filter(None, (report.measured, report.note))) or 'no fault'}"


def _listed(parts: Sequence[str]) -> str:
    return "; ".join(dict.fromkeys(filter(None, parts)))[:_MAX_DETAIL]
