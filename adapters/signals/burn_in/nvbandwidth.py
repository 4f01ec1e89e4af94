"""nvbandwidth's text and its `--json`, after its output.cpp and json_output.cpp of version 0.8."""

import re
from collections.abc import Iterator

from msgspec import Struct, field

from rackward.adapters.signals.burn_in.report import Report, json_reports

TOOL = "nvbandwidth"
_SLOW_SHARE = 0.7
_JSON = re.compile(r'(?=\{\s*+"nvbandwidth"\s*+:\s*+\{)')
_RUNNING = re.compile(r"Running ((?:multinode|host|device|all|one)_\w+)\.$")
_PROCESS = re.compile(r"Process +\d+ \((\S+)\): device ")
_ROW = re.compile(r"\d+(?: *-> *\d+)?((?: +(?:N/A|[0-9]{1,9}\.[0-9]+))++)$")
_CELL = re.compile(r"[0-9]{1,9}(?:\.[0-9]+)?")
_OF_PAIRS = re.compile(r"GPU\(row\)|^Bisect")
_ONE_AT_A_TIME = re.compile(r"(?:host_to_device|device_to_host)_memcpy")  # so no GPU waits for another


class _Case(Struct):
    name: str = ""
    status: str = ""
    description: str = field(default="", name="bandwidth_description")
    matrix: list[list[str | float]] = field(default_factory=list, name="bandwidth_matrix")

    @property
    def cells(self) -> list[tuple[float, int, int]]:
        """Bandwidth, row and column, the slowest first. Latencies have none."""
        if "(ns)" in self.description:
            return []
        return sorted(
            (float(cell), row, column)
            for row, cells in enumerate(self.matrix)
            for column, cell in enumerate(cells)
            if _CELL.fullmatch(str(cell))
        )


class _Run(Struct):
    testcases: list[_Case] = []


class _Document(Struct):
    nvbandwidth: _Run


def read_nvbandwidth(text: str) -> Iterator[Report]:
    yield from json_reports(TOOL, text, _JSON, _Document, lambda one: _report(one.nvbandwidth.testcases))
    cases: list[_Case] | None = None
    hosts: set[str] = set()
    for line in map(str.strip, text.split("\n")):
        running = _RUNNING.match(line)
        if line.startswith("nvbandwidth Version:"):
            yield from [] if cases is None else [_report(cases, hosts)]
            cases, hosts = [], set()
        elif running:
            cases = cases or []
            cases.append(_Case(running[1], "Running"))
        elif cases is None:
            continue
        elif process := _PROCESS.match(line):
            hosts.add(process[1])
        elif line.startswith(("Waived:", "ERROR: Testcase")):
            cases.append(_Case(status=line.partition(":")[0]))
        elif cases:
            _add(cases, line)
    if cases is not None:
        yield _report(cases, hosts)


def _add(cases: list[_Case], line: str) -> None:
    case = cases[-1]
    if line.endswith(("(GB/s)", "(ns)", " CE BW")) and line.startswith(("mem", "multicast", "Device", "Bis")):
        if case.description:  # a test in both directions has three matrices
            cases.append(case := _Case(case.name, "Running"))
        case.description = line
    elif case.status != "Running":
        return
    elif row := _ROW.match(line):
        case.matrix.append([*row[1].split()])
    elif case.matrix and line.startswith(f"SUM {case.name}"):
        case.status = "Passed"
    elif line.startswith("Error: "):
        case.status = "Error"


def _report(cases: list[_Case], hosts: set[str] | None = None) -> Report:
    measured = [(case, cells) for case in cases if (cells := case.cells)]
    pairs = [(case, cells) for case, cells in measured if _OF_PAIRS.search(case.description)]
    # With no pair of GPUs, as on a node with one, the floor is for the links to the host.
    slowest = min((cells[0][0] for _, cells in pairs or measured), default=None)
    alike = pairs + [(case, cells) for case, cells in measured if _ONE_AT_A_TIME.match(case.name)]
    statuses = {case.status.lower() for case in cases}
    if statuses & {"error", "not found"}:
        untested = "it could not run one of its tests"
    else:
        untested = "it waived every test" if statuses == {"waived"} else ""
    return Report(
        TOOL,
        untested=untested,
        cut=not cases or "running" in statuses,
        bandwidth=slowest,
        measured="" if slowest is None else "slowest pair of GPUs" if pairs else "slowest copy",
        uneven=next(filter(None, (_uneven(case, cells) for case, cells in alike)), ""),
        oddity=next(filter(None, map(_unmeasured, cases)), ""),
        hosts=frozenset(hosts or ()),
    )


def _unmeasured(case: _Case) -> str:
    if not ("GPU(row)" in case.description and "GPU(column)" in case.description):
        return ""
    gaps = (
        f"it has no figure for GPUs {row} and {column}"
        for row, cells in enumerate(case.matrix)
        for column, cell in enumerate(cells)
        if cell == "N/A" and row != column
    )
    return next(gaps, "")


def _uneven(case: _Case, cells: list[tuple[float, int, int]]) -> str:
    # Not the median: of two nodes with a slow fabric between them, most pairs are slow.
    usual = cells[len(cells) * 3 // 4][0]
    slow = sum(1 for cell in cells if cell[0] < usual * _SLOW_SHARE)
    if not slow:
        return ""
    bandwidth, row, column = cells[0]
    if "GPU(row)" in case.description:
        link = f"GPUs {row} and {column} copy"
    else:
        link = f"GPU {column} and the host copy" if "CPU(row)" in case.description else f"GPU {row} copies"
    return f"{link} at {bandwidth:g} GB/s, and others at {usual:g} ({slow} of {len(cells)} are slow)"
