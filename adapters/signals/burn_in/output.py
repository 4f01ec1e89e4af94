"""A test's whole output: any of the tools, one after another, from one node or from many."""

import re

from rackward.adapters.signals.burn_in import dcgm_diag, nccl, nvbandwidth
from rackward.adapters.signals.burn_in.report import Report

MAX_CHARACTERS = 16 * 2**20
_MARKS = (
    *('Diagnostic"', "| Diagnostic", "Error: Diagnostic", "complete diagnostic"),
    *("connect to host engine", "connection to the specified host"),
    *("busbw", "# nThread", "Out of bounds", "Collective test", '"start_time"', "Test CUDA", "Test NCCL"),
    *("nvbandwidth", "(GB/s)", "  float  "),
)
_DEBRIS = re.compile(r"\x1b\[[0-9;]{0,20}[mK]|\ufeff|\r(?=\n)")
_TIME = r"(?:\d{4}-\d\d-\d\dT[\d:.]{8,20}(?:Z|[+-][\d:]{4,5}) (?:std(?:out|err) F )?)?"
# kubectl logs --prefix and --timestamps; then srun --label, pdsh or mpirun --tag-output.
_PREFIX = re.compile(
    rf"(\[pod/\S{{1,600}}\] )?{_TIME}"
    r"( {0,8}(?=[\w.-]{0,63}\d)[\w.-]{1,64}:(?: |$)|\[[\w@.,-]{1,80}\] ?<std(?:out|err)>: ?)?"
)
# nccl-tests' may come in the middle of a row.
_NCCL_ERROR = re.compile(
    r"^(?: *+\d++ +\d++ .{0,200}?|\S{1,255}: )?Test (?:CUDA|NCCL) failure \S++ '(.*)", re.MULTILINE
)
_CUDA_ERROR = re.compile(r"\[(?:CUDA_ERROR_|cudaError)\w++\] (.{0,200}?) in expression ")
_WRONG_COPY = "Invalid value when checking the pattern"
_OF_HARDWARE = ("uncorrectable ECC error", "uncorrectable NVLink error", "unspecified launch failure")
_OF_SET_UP = (
    "driver version is insufficient",
    "no CUDA-capable device",
    "invalid device ordinal",
    "busy or unavailable",
    "out of memory",
    "no kernel image",
    "unsupported display driver",
    "unsupported toolchain",
    "invalid usage",
    "invalid argument",
)
_NOT_STARTED = re.compile(
    r"error while loading shared libraries|error: execve\(\): |^srun: error: Unable to (?:create step|alloc)"
    r"|^(?:mpi|prte)run (?:was unable to (?:find|launch)|has detected an attempt to run as root)"
    r"|^There are not enough slots available|^Invalid number of GPUs: |: command not found$",
    re.MULTILINE,
)


def read_output(text: str, nodes: int = 1) -> list[Report]:
    if not any(mark in text for mark in _MARKS):
        return []
    if len(text) > MAX_CHARACTERS:
        return [Report("a test", untested=f"its output is larger than {MAX_CHARACTERS // 2**20} MiB")]
    streams = _streams(text)
    readers = (dcgm_diag.read_diag, nccl.read_nccl, nvbandwidth.read_nvbandwidth)
    reports = [report for stream in streams for read in readers for report in read(stream)]
    whole = "\n".join(streams)  # any rank may report an error, and only the first prints results
    errors = {nccl.TOOL: _NCCL_ERROR.findall(whole)}
    if any(report.tool == nvbandwidth.TOOL for report in reports):
        errors[nvbandwidth.TOOL] = _CUDA_ERROR.findall(whole)
        reports += [Report(nvbandwidth.TOOL, fault="it got wrong values")] if _WRONG_COPY in whole else []
    begun = {report.tool for report in reports if report.measured}
    stops = [_stopped(tool, "\n".join(said), tool in begun, nodes) for tool, said in errors.items() if said]
    return stops + reports


def could_not_start(text: str) -> bool:
    """Whether a shell, the loader, srun or mpirun says that it could not start a program."""
    return any(_NOT_STARTED.search(stream) for stream in _streams(text))


def _streams(text: str) -> list[str]:
    """The lines of each writer, without their prefixes."""
    streams: dict[tuple[str, ...], list[str]] = {}
    for line in filter(None, _DEBRIS.sub("", text).split("\n")):
        prefix = _PREFIX.match(line)
        assert prefix
        writer = tuple(label.strip() for label in prefix.groups(""))
        streams.setdefault(writer, []).append(line[prefix.end() :])
    return ["\n".join(lines) for lines in streams.values()]


def _stopped(tool: str, errors: str, begun: bool, nodes: int) -> Report:
    """From the errors of all its ranks, since one that cannot start takes the others down."""
    if known := next((each for each in _OF_HARDWARE if each in errors), ""):
        return Report(tool, fault=f"CUDA reported an {known}")
    if known := next((each for each in _OF_SET_UP if each in errors), ""):
        return Report(tool, untested=f"it could not start ({known})")
    if begun:
        return Report(tool, fault="an error of CUDA or NCCL stopped it midway")
    if nodes > 1:  # which is what a test of several is there to find
        return Report(tool, fault="the nodes could not connect to one another")
    return Report(tool, untested="an error of CUDA or NCCL kept it from starting")
