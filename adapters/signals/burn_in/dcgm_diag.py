"""`dcgmi diag`, as JSON or as a table, after dcgmi/Diag.cpp and dcgm_errors.h of DCGM 2.4 to 4.6."""

import re
from collections.abc import Iterator

from msgspec import Struct, field

from rackward.adapters.signals.burn_in.report import Report, json_reports
from rackward.files.messages import first_few

TOOL = "dcgmi diag"
FOUND_ERRORS = 226  # its exit status after any error, also one of set-up: DCGM_ST_NVVS_ERROR


class _SetUp(Struct, frozen=True):
    """An error that is not the hardware's. DCGM's own class for these also has a narrow PCIe link."""

    what: str
    ids: tuple[int, ...]
    words: str  # in its message, or in the name of its test before DCGM 4. Lower case, with no spaces.
    harmless: bool = False  # the tests run all the same


_SET_UP = (
    _SetUp("persistence mode is off", (29,), "persistencemode", True),
    _SetUp("a CUDA variable limits performance", (28,), "environment(?:al)?variable", True),
    _SetUp("graphics processes are running", (25,), "graphicsprocesses|graphicscontexts", True),
    _SetUp("a denied driver is loaded", (23,), "denylist|blacklist"),
    _SetUp("a library is missing", (22, 24), "cannotopenlibrary|^(?:nvml|cudamain|cudatoolkit)librar"),
    _SetUp("it cannot reach every GPU in /dev", (20,), "numberofdevicesnvmlreturns"),
    _SetUp("it lacks a permission", (18, 89, 90, 96, 124), "permissions|couldnotbeaccessed"),
    _SetUp("it cannot reach the host engine", (26,), "connecttothehostengine"),
    _SetUp("it was interrupted", (47,), "abortedearly"),
    _SetUp("memory is in use", (56, 73), "couldn'tallocateatleast|cannotallocate"),
    _SetUp("a test does not apply", (48, 55, 60, 68, 74, 78, 82, 117), "skipping(?:test|plugin)|isskipped"),
)
_NAMES = (
    "software|memory|GPU Memory|diagnostic|PCIe|memtest|memory.bandwidth|SM.stress|targeted.stress"
    "|targeted.power|pulse.test|context.create|(?:CPU.)?EUD(?: Test)?|nvbandwidth|nccl_tests"
    "|Page Retirement(?:/Row Remap)?|Inforom|Fabric Manager"
)
_KNOWN_NAME = re.compile(_NAMES.replace(".", "[ _]"), re.IGNORECASE | re.ASCII)
_KEY = r'"DCGM (?:GPU )?Diagnostic"'
_JSON = re.compile(rf"(?=\{{\s*+{_KEY})")
_LATER_KEY = re.compile(rf",\s*+{_KEY}\s*+:\s*+")  # as a tool that sorts keys otherwise leaves it
_NOT_RUN = re.compile(
    r"^Error: (?:(?P<engine>[Uu]nable to (?:connect to host engine|establish a connection))"
    r"|Unable to complete diagnostic|Diagnostic (?:can only be|could not be run)).*",
    re.MULTILINE,
)
_GPU_IS_LOST = "Return: (-18)"
_HEADER = re.compile(r"\| Diagnostic +\| Result +\|")
_CATEGORY = re.compile(r"[|+]-+ +(\w+) ")
_FOOTER = re.compile(r"\+-+\+-{48}\+$")
_STATUS = re.compile(r"(?:([A-Za-z]+)(\d+): )?(Pass|Fail|Warn|Skip|Not Run)(?: - (?:All|GPUs?:([\d, ]*)))?")


class _Warning(Struct):
    warning: str = ""
    warnings: str = ""  # DCGM 3's name for it under Deployment
    error_id: int = 0


class _Result(Struct):
    status: str
    warnings: str | list[_Warning | str | None] | None = None
    gpu_ids: str | int | list[int | str] = ""  # until DCGM 2
    gpu_id: str | int = ""  # DCGM 3
    entity_group: str = ""  # DCGM 4
    entity_id: int = 0

    @property
    def gpus(self) -> list[str]:
        named = self.entity_id if self.entity_group == "GPU" else f"{self.gpu_ids} {self.gpu_id}"
        return re.findall(r"(?<![\d-])[0-9]{1,3}(?!\d)", str(named))

    @property
    def errors(self) -> list[_Warning]:
        listed = [self.warnings] if isinstance(self.warnings, str) else self.warnings or []
        return [_Warning(each) if isinstance(each, str) else each for each in listed if each]


class _Test(Struct):
    name: str
    results: list[_Result | None] | None = None  # null for a GPU that was left out
    test_summary: _Result | None = None

    def that(self, *statuses: str) -> list[_Result]:
        results = (*(self.results or ()), self.test_summary)
        return [each for each in results if each and each.status.lower().startswith(statuses)]


class _Category(Struct):
    category: str = ""
    tests: list[_Test | None] = []


class _Run(Struct):
    test_categories: list[_Category | None] = []
    runtime_error: str = ""


class _Document(Struct):
    new: _Run | None = field(default=None, name="DCGM Diagnostic")
    old: _Run | None = field(default=None, name="DCGM GPU Diagnostic")


def read_diag(text: str) -> Iterator[Report]:
    yield from json_reports(TOOL, text, _JSON, _Document, lambda one: _report(one.new or one.old or _Run()))
    yield from json_reports(TOOL, text, _LATER_KEY, _Run, _report)
    yield from _tables(text)
    for found in _NOT_RUN.finditer(text):
        unreached = Report(TOOL, untested="it cannot reach the host engine")
        yield unreached if found["engine"] else _report(_Run(runtime_error=found[0]))


def _tables(text: str) -> Iterator[Report]:
    run: _Run | None = None
    tests: list[_Test | None] = []
    rows: list[_Result | None] = []
    message = _Warning()
    for line in map(str.strip, text.split("\n")):
        if _HEADER.match(line):
            yield from [_report(run, cut=True)] if run else []
            run = _Run()
        elif run is None:
            continue
        elif _FOOTER.match(line):
            yield _report(run)
            run = None
        elif category := _CATEGORY.match(line):
            tests = []
            run.test_categories += [_Category(category[1], tests)] if category[1] != "Metadata" else []
        elif line.startswith("|"):
            name, _, cell = (part.strip() for part in line[1:].removesuffix("|").partition("|"))
            if status := _STATUS.fullmatch(cell):
                if name:
                    rows = []
                    tests.append(_Test(name, rows))
                gpus = status[2] if status[1] == "GPU" else status[4]
                rows.append(_Result(status[3], gpu_ids=gpus or ""))
            elif name:
                message = _Warning(cell)
                if name.startswith(("Error", "Warning")):  # of the whole test, so it may explain any row
                    rows.append(_Result("explains", [message]))
            elif len(message.warning) < 1024:
                message.warning += cell
    yield from [_report(run, cut=True)] if run else []


def _set_up(error: _Warning) -> _SetUp | None:
    if error.error_id:
        return next((each for each in _SET_UP if error.error_id in each.ids), None)
    words = "".join((error.warning or error.warnings).lower().split())
    return next((each for each in _SET_UP if re.search(each.words, words)), None)


def _named(test: _Test, results: list[_Result]) -> str:
    name = test.name if _KNOWN_NAME.fullmatch(test.name) else "a test"
    gpus = sorted({gpu for result in results for gpu in result.gpus}, key=int)
    return name + (f" on GPU {first_few(gpus)}" if gpus else "")


def _report(run: _Run, *, cut: bool = False) -> Report:
    if _GPU_IS_LOST in run.runtime_error:
        return Report(TOOL, fault="a GPU is lost")
    if run.runtime_error:
        return Report(TOOL, untested="it could not run its tests")
    groups = [(each.category, test) for each in run.test_categories if each for test in each.tests if test]
    faults, notes, obstacles = [], [], []
    for _, test in groups:
        if failed := test.that("fail"):
            errors = [error for result in test.that("fail", "explains") for error in result.errors]
            causes = [_set_up(error) for error in errors or [_Warning(test.name)]]
            notes += [cause.what for cause in causes if cause and cause.harmless]
            obstacles += [cause.what for cause in causes if cause and not cause.harmless]
            if None in causes:
                ids = sorted({each.error_id for each in errors if 0 < each.error_id < 1000})
                codes = f" (DCGM error {first_few([str(each) for each in ids], 3)})" if ids else ""
                faults.append(f"{_named(test, failed)} failed{codes}")
        elif warned := test.that("warn"):
            cause = _set_up(_Warning(test.name))
            notes.append(cause.what if cause else f"{_named(test, warned)} gave a warning")
        elif skipped := [each for each in test.that("skip") if each.errors or test.that("explains")]:
            notes.append(f"{_named(test, skipped)} was skipped")
    hardware = [test for category, test in groups if category != "Deployment"]
    if not hardware and any(test.that("pass", "fail", "warn") for _, test in groups):
        untested, measured = "", "its software checks only"  # level 1
    else:
        untested, measured = _left_out(hardware), ""
    return Report(
        TOOL,
        fault="; ".join(faults[:5]),
        untested=next(iter(obstacles), "" if cut else untested),
        cut=cut,
        note=first_few(list(dict.fromkeys(notes)), 4),
        measured=measured,
    )


def _left_out(hardware: list[_Test]) -> str:
    passed = [[result.gpus for result in test.that("pass", "warn")] for test in hardware]
    if not any(passed):
        return "it ran no test of the hardware"
    if any(results and not any(results) for results in passed):  # as "Pass - All"
        return ""
    skipped = {gpu for test in hardware for result in test.that("skip") for gpu in result.gpus}
    left = sorted(skipped - {gpu for results in passed for gpus in results for gpu in gpus}, key=int)
    return f"it skipped every test of GPU {first_few(left)}" if left else ""
