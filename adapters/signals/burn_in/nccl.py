"""nccl-tests' table, and the file of its `-J`, after its src/util.cu and common.cu up to version 2.19."""

import re
from collections.abc import Iterator

from msgspec import Struct

from rackward.adapters.signals.burn_in.report import Report, json_reports

TOOL = "nccl-tests"
_FILLS_A_LINK = 2**20  # bytes. Smaller messages measure latency.
_COLLAPSED = 0.25  # of the peak
_JSON = re.compile(r'(?=\{\s*+"version"\s*+:\s*+\d++\s*+,\s*+"start_time")')
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?(?:e[+-][0-9]{1,2})?"
_HALF = rf" +{_NUMBER} +({_NUMBER}) +({_NUMBER}) +({_NUMBER}|N/A)"
_TYPE = r"([0-9]{1,15}) +[0-9]{1,15} +(?:u?int\d+|half|b?float\d*|double|f8e\dm\d)\b"
_ROW = re.compile(rf"{_TYPE}(?: +[a-z]+)?(?: +-?\d{{1,6}})?{_HALF}(?:(?:(?: +{_NUMBER}){{4}})?{_HALF})(?!\S)")
_ROW_START = re.compile(_TYPE)
_BANNER = re.compile(r"# (?:nThread \d|Collective test starting)")
_COLUMNS = re.compile(r"# +size +count +type ")
_RANK = re.compile(r"# +Rank +\d+ .{0,40}? on +(\S+) device")
_BOUNDS = re.compile(r"# Out of bounds values +: \d+ (OK|FAILED)")
_AVERAGE = re.compile(r"# Avg bus bandwidth +: \S+ *(FAILED)?")


class _Half(Struct):
    alg_bw: float
    bus_bw: float
    nwrong: float | None = None


class _Row(Struct):
    size: int
    out_of_place: _Half | None = None
    in_place: _Half | None = None


class _Device(Struct):
    hostname: str


class _Config(Struct):
    devices: list[_Device] = []


class _Check(Struct):
    okay: bool | str = True


class _Run(Struct):
    config: _Config | None = None  # a table that was quoted alone has none, and needs no footer
    results: list[_Row] = []
    out_of_bounds: _Check | None = None
    average_bus_bandwidth: _Check | None = None


def read_nccl(text: str) -> Iterator[Report]:
    yield from json_reports(TOOL, text, _JSON, _Run, _report)
    run: _Run | None = None
    in_row = False
    for line in map(str.strip, text.split("\n")):
        banner, columns = _BANNER.match(line), _COLUMNS.match(line)
        if run and (banner or columns) and run.results:
            yield _report(run, in_row=in_row)
            run, in_row = None, False
        if banner or columns:
            run = run or _Run()
            run.config = _Config() if banner else run.config
        elif _ROW_START.match(line):
            run, row = run or _Run(), _ROW.match(line)
            in_row = row is None  # NCCL_DEBUG's lines break a row too, but then more follows
            if row:
                run.results.append(_Row(int(row[1]), _half(*row.group(2, 3, 4)), _half(*row.group(5, 6, 7))))
        elif bounds := _BOUNDS.match(line):
            run = run or _Run()
            run.out_of_bounds = _Check(bounds[1] == "OK")
        elif run and run.config and (rank := _RANK.match(line)):
            run.config.devices.append(_Device(rank[1]))
        elif run and (average := _AVERAGE.match(line)):
            run.average_bus_bandwidth = _Check(not average[1])
            yield _report(run)
            run, in_row = None, False
    if run:
        yield _report(run, in_row=in_row)


def _half(algorithm: str, bus: str, wrong: str) -> _Half:
    # Old versions print the largest error here, which is a fraction if it comes from rounding.
    return _Half(float(algorithm), float(bus), wrong != "N/A" and float(wrong) >= 1)


def _report(run: _Run, *, in_row: bool = False) -> Report:
    halves = [half for row in run.results for half in (row.out_of_place, row.in_place) if half]
    devices = run.config.devices if run.config else []
    if (run.out_of_bounds and run.out_of_bounds.okay is False) or any(half.nwrong for half in halves):
        return Report(TOOL, fault="it got wrong values")
    if run.average_bus_bandwidth and run.average_bus_bandwidth.okay is False:
        return Report(TOOL, fault="its average bus bandwidth is below NCCL_TESTS_MIN_BW")
    if in_row or (not run.average_bus_bandwidth and (run.config or run.out_of_bounds or not halves)):
        return Report(TOOL, cut=True, measured="some sizes" if halves else "")
    if not halves:
        return Report(TOOL, untested="it has no result that can be read")
    hosts = frozenset(device.hostname for device in devices)
    peak = max((half.bus_bw for half in halves if 0 <= half.bus_bw < 1e9), default=0.0)
    if len(devices) == 1 or (not peak and any(half.alg_bw >= 1 for half in halves)):
        return Report(TOOL, measured="one GPU, which has no bus bandwidth", hosts=hosts)
    largest = max(row.size for row in run.results)
    ends = (half for row in run.results if row.size == largest for half in (row.out_of_place, row.in_place))
    last, brief = max((half.bus_bw for half in ends if half), default=peak), largest < _FILLS_A_LINK
    fell = not brief and last < peak * _COLLAPSED
    oddity = f"its largest messages get {last:g} GB/s, and smaller ones {peak:g}" if fell else ""
    return Report(
        TOOL, bandwidth=peak, measured="peak bus bandwidth", brief=brief, hosts=hosts, oddity=oddity
    )
