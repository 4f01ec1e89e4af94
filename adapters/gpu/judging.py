"""One judgement of a GPU's state, whichever of nvidia-smi, NVML and DCGM told it."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from rackward.adapters.gpu.findings import Finding, Reading
from rackward.adapters.gpu.rules import Rules, recovery_rule

MAX_GPUS = 256
TOO_MANY_GPUS = f"it lists more than {MAX_GPUS} GPUs for one node"
_MAX_COUNTERS = 4096
_PCI = re.compile(r"([0-9a-f]{1,8}):([0-9a-f]{2}:[0-9a-f]{2})(?:\.0)?")
_RACK = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\.[0-9]{1,10}")
_SLOWDOWNS = {"thermal-slowdown": 0x20 | 0x40, "power-brake": 0x80}
_HARDWARE_SLOWDOWN = 0x08
# nvmlGpuFabricState_t
NOT_STARTED, IN_PROGRESS, COMPLETED = 1, 2, 3
# Where the fabric's health mask has each flag of two bits, in which 1 is true.
_DEGRADATIONS = {"less bandwidth": 0, "routes are recovering": 2, "recovering from an access timeout": 6}
_ROUTE_UNHEALTHY, _CONFIGURATION = 4, 8
_UNHEALTHY, _LIMITED = 2, 3


class Gpu(Struct):
    """None is what the source did not say. Numbers mean what they do in NVML."""

    name: str
    uuid: str = ""
    lost: bool = False
    recovery: int | None = None
    volatile_ecc: int | None = None  # uncorrectable errors since the driver loaded
    aggregate_ecc: int | None = None  # and in the GPU's life
    remapped_rows: int | None = None  # for uncorrectable errors
    remap_failed: bool | None = None
    repair_pending: bool | None = None
    worn_out: bool | None = None
    slowdowns: int | None = None  # the mask of clock event reasons
    last_xid: int | None = None
    links: int | None = None
    links_up: int | None = None
    fabric_state: int | None = None
    fabric_error: str = ""
    fabric_mask: int | None = None
    fabric_summary: int | None = None
    cluster: str = ""
    clique: int | None = None


def pci_address(text: str) -> str:
    """The address as an Xid line has it, so that all sources name a GPU alike."""
    found = _PCI.fullmatch(text.lower())
    return f"{int(found[1], 16):04x}:{found[2]}" if found else re.sub(r"[^\w:.-]", "?", text[:48])


def judge(gpus: Sequence[Gpu], source: str, rules: Rules, before: Reading | None) -> Reading:
    old = before.counters if before else {}
    if len(gpus) > MAX_GPUS:
        return Reading(unknown=TOO_MANY_GPUS, counters=old)
    # Those of a GPU that is away are kept, so that its old Xid is no news when it is back.
    counters = dict(old) if len(old) < _MAX_COUNTERS else {}
    counters["gpus"] = max(len(gpus), old.get("gpus", 0))
    findings: list[Finding] = []
    for gpu in gpus:
        if gpu.lost:
            findings.append(rules.finding("gpu-lost", gpu.name))
            continue
        findings += (rules.finding(rule, gpu.name, detail) for rule, detail in (*_states(gpu), *_fabric(gpu)))
        # Sources count differently, so one's number is never compared with another's.
        findings += _changes(gpu, f"{source}/{gpu.name}/{gpu.uuid}", counters, rules, before is None)
    if len(gpus) < counters["gpus"]:
        findings.append(rules.finding("gpu-missing", detail=f"{len(gpus)} of {counters['gpus']} are there"))
    racks = {rack for gpu in gpus if (rack := _rack(gpu))}
    if len(racks) > 1:
        findings.append(rules.finding("fabric-split"))
    faulty = any(finding.severity for finding in findings)
    rack = racks.pop() if len(racks) == 1 else ""
    return Reading(findings, rack, len(gpus), "" if faulty else _doubt(gpus), counters)


def _doubt(gpus: Sequence[Gpu]) -> str:
    for gpu in gpus:
        if (gpu.recovery, gpu.volatile_ecc, gpu.remap_failed, gpu.repair_pending, gpu.last_xid) == (
            None,
        ) * 5:
            return f"it has no ECC, row remap, recovery or Xid value for GPU {gpu.name}"
    return "" if gpus else "it lists no GPU"


def _states(gpu: Gpu) -> Iterator[tuple[str, str]]:
    if gpu.recovery:
        yield recovery_rule(gpu.recovery), ""
    if gpu.volatile_ecc:
        yield "ecc-uncorrectable", ""
    if gpu.remap_failed:
        yield "row-remap-failure", ""
    if gpu.worn_out:
        yield "memory-worn-out", ""
    if gpu.repair_pending:
        yield "repair-pending", ""
    mask = gpu.slowdowns or 0
    causes = [rule for rule, bits in _SLOWDOWNS.items() if mask & bits]
    for rule in causes or (["hardware-slowdown"] if mask & _HARDWARE_SLOWDOWN else []):
        yield rule, ""


def _fabric(gpu: Gpu) -> Iterator[tuple[str, str]]:
    mask = gpu.fabric_mask or 0
    if gpu.fabric_state in (NOT_STARTED, IN_PROGRESS):
        yield "fabric-down", "not started" if gpu.fabric_state == NOT_STARTED else "in progress"
    elif gpu.fabric_state == COMPLETED and gpu.fabric_error:
        yield "fabric-unhealthy", gpu.fabric_error[:60]
    elif mask >> _ROUTE_UNHEALTHY & 3 == 1:
        yield "fabric-unhealthy", "a route is unhealthy"
    elif mask >> _CONFIGURATION & 15 > 1:
        yield "fabric-unhealthy", "incorrect configuration"
    elif gpu.fabric_summary == _UNHEALTHY:
        yield "fabric-unhealthy", ""
    elif causes := [cause for cause, shift in _DEGRADATIONS.items() if mask >> shift & 3 == 1]:
        yield "fabric-degraded", ", ".join(causes)
    elif gpu.fabric_summary == _LIMITED:
        yield "fabric-degraded", "limited capacity"


def _changes(gpu: Gpu, key: str, counters: dict[str, int], rules: Rules, alone: bool) -> Iterator[Finding]:
    """What is new since `counters`, which it brings up to date."""

    def rose(name: str, value: int | None) -> bool:
        if value is None:
            return False
        last = counters.get(f"{key}/{name}", value)
        counters[f"{key}/{name}"] = value
        return value > last

    if rose("ecc", gpu.aggregate_ecc) and not gpu.volatile_ecc:
        yield rules.finding("ecc-uncorrectable", gpu.name, latched=True)
    # All that dcgm-exporter's default fields show of an uncorrectable error.
    if rose("rows", gpu.remapped_rows) and gpu.repair_pending is None:
        yield rules.finding("row-remapped", gpu.name, latched=True)

    # Some exporters have no series until the first Xid, so a GPU that is seen without one starts from 0.
    last_xid = counters.get(f"{key}/xid", 0 if alone else gpu.last_xid or 0)
    counters[f"{key}/xid"] = last_xid if gpu.last_xid is None else gpu.last_xid
    if gpu.last_xid and gpu.last_xid != last_xid:
        yield rules.for_xid(gpu.last_xid, gpu=gpu.name)

    if gpu.links_up is not None:
        # Outside a rack's fabric, links that were never cabled are down for good.
        cabled = (gpu.links or 0) if _rack(gpu) else 0
        expected = counters[f"{key}/links"] = max(gpu.links_up, cabled, counters.get(f"{key}/links", 0))
        if gpu.links_up < expected:
            yield rules.finding("nvlink-down", gpu.name, f"{gpu.links_up} of {expected} are up")


def _rack(gpu: Gpu) -> str:
    found = _RACK.fullmatch(f"{gpu.cluster.lower()}.{gpu.clique}")
    joined = gpu.fabric_state in (COMPLETED, None) and not gpu.fabric_error
    return found[0] if found and joined and found[1].strip("0-") else ""
