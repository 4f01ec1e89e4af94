"""`node history` for people: a table of the riskiest nodes, or a record of each that a vendor can read."""

from collections.abc import Iterator
from itertools import zip_longest

from rackward.analysis.node_history import FaultRecord, Histories, NodeHistory, ResultRecord, SignalRecord
from rackward.analysis.text import counted, host_list, plain
from rackward.analysis.trust import OCCASIONS
from rackward.cli.render.screen import paint
from rackward.cli.render.table import cut_short, table
from rackward.events.times import rough_duration
from rackward.state.risk import HALF_LIFE

_MOST_ROWS = 40
_WIDEST_REASON = 80
_FADES = f"Each fault that counts adds 1 to the risk, and that halves every {rough_duration(HALF_LIFE)}."


def riskiest(found: Histories, everything: bool) -> list[str]:
    if not found.nodes:
        return ["No node has had a fault or a test."]

    def row(name: str, own: NodeHistory) -> list[str]:
        reason = own.faults[-1].reason if own.faults else ""
        cells = (
            name,
            own.rack or "-",
            own.state,
            f"{own.risk:.2f}",
            own.fault_count,
            rough_duration(own.out_seconds) if own.faults else "-",
            own.tests[-1].result if own.tests else "-",
            _time(own.faults[-1].at) if own.faults else "-",
            reason if len(reason) <= _WIDEST_REASON else f"{reason[:_WIDEST_REASON]}...",
        )
        return [plain(cell) for cell in cells]

    titles = ["NODE", "RACK", "HEALTH", "RISK", "FAULTS", "OUT", "LAST TEST", "LAST FAULT", "WHY"]
    header, *rows = table([titles, *(row(name, own) for name, own in found.nodes.items())])
    rows = cut_short(rows, None if everything else _MOST_ROWS, "--all lists them")
    return [header, *rows, "", _FADES, "`rackward node history NODE` gives a node's whole record."]


def records(found: Histories) -> Iterator[str]:
    for name, own in found.nodes.items():
        yield paint(plain(f"Node {name}{own.rack and f', in rack {own.rack}'}"), None, bold=True)
        yield from map(plain, _record(own))
        yield ""
    yield f"Times are in UTC. The log runs from {_time(found.since or '')} to {_time(found.at or '')}."
    yield _FADES


def _record(own: NodeHistory) -> Iterator[str]:
    until = f" until {_time(own.quarantined_until)}" if own.quarantined_until else ""
    yield f"  State:   {own.state}{until}{own.reason and f': {own.reason}'}"
    yield f"  Risk:    {own.risk:.2f}"
    out = f"; out of service for {rough_duration(own.out_seconds)} in all" if own.faults else ""
    yield f"  Faults:  {own.fault_count}{out}"
    # At one time, a test comes before the fault that it found, and a fault before what it leads to.
    if steps := sorted(_steps(own), key=lambda step: step[0]):
        yield ""
    for at, first, *more in steps:
        yield f"  {_time(at)}  {first}"
        yield from (f"{'':26}{line}" for line in more)
    if own.signals:
        yield from ("", "  The latest report of each signal:")
    for signal in own.signals:
        yield f"  {_time(signal.at)}  {_signal(signal)} [{counted(signal.reports, 'report')}]"


def _steps(own: NodeHistory) -> Iterator[tuple[str, ...]]:
    """A time, and the lines for it."""
    yield from ((test.at, *_test(test)) for test in own.tests)
    for number, (fault, later) in enumerate(zip_longest(own.faults, own.faults[1:]), 1):
        yield fault.at, *_fault(number, fault, later)
    for remedy in own.remedies:
        yield remedy.at, f"Remedy {remedy.result}{remedy.detail and f': {remedy.detail}'}"
    for quarantine in own.quarantines:
        yield quarantine.at, f"Quarantined: {quarantine.reason}"
        if quarantine.ended_at:
            yield quarantine.ended_at, "Quarantine ended"
    yield from ((at, "Back in service") for at in {fault.back_at for fault in own.faults} if at)


def _fault(number: int, fault: FaultRecord, later: FaultRecord | None) -> Iterator[str]:
    yield f"Fault {number}{fault.rack and f', in rack {fault.rack}'}: {fault.reason}"
    for signal in fault.signals:
        if signal.signal not in fault.reason or signal.detail not in fault.reason:
            yield f"Since {_time(signal.at)}: {_signal(signal)}"
    if later and later.back_at == fault.back_at:
        yield f"Still out of service at fault {number + 1}."
    else:
        yield f"Out of service for {rough_duration(fault.out_seconds)}{'' if fault.back_at else ' so far'}."
    yield from _excuse(fault.excuse)
    if fault.not_quarantined:
        yield f"It had enough faults for a quarantine, but {fault.not_quarantined}."


def _test(test: ResultRecord) -> Iterator[str]:
    group = f"{host_list(test.nodes)} " if len(test.nodes) > 1 else ""
    measured = f" at {test.bandwidth:g} GB/s" if test.bandwidth and "GB/s" not in test.detail else ""
    result = f"{test.result}{measured} ({group}{OCCASIONS[test.occasion]})"
    yield f"Test {result}{test.detail and f': {test.detail}'}"
    yield from _excuse(test.excuse)


def _excuse(why: str) -> list[str]:
    return [f"It does not count, because {why}."] if why else []


def _signal(signal: SignalRecord) -> str:
    return f"{signal.signal} ({signal.severity}){signal.detail and f': {signal.detail}'}"


def _time(at: str) -> str:
    return f"{at[:19]}Z"
