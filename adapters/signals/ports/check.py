"""Judges one look at a node's ports. With no history, a port that is down may just have no cable."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from rackward.adapters.signals.findings import Finding, Reading, unread
from rackward.adapters.signals.ports.ibstat import ports_in
from rackward.adapters.signals.ports.port import Port, UnreadableError, excused, for_jobs, management_cards
from rackward.adapters.signals.ports.sysfs import SYSFS, Sysfs
from rackward.adapters.signals.rules import Rules
from rackward.files.messages import first_few

DEFINITE = ("port-down", "port-missing")  # the rules that need no debounce once a node has booted


def check_ibstat(text: str, rules: Rules, nics: int = 0) -> Reading:
    try:
        return check_ports(ports_in(text), rules, nics)
    except UnreadableError as error:
        return unread(str(error))


def check_sysfs(
    folder: Path | None, rules: Rules, nics: int = 0, *, timeout: float = 20.0, beside: Reading | None = None
) -> Reading:
    """The ports in `folder`, or those of this machine, which need have none.

    They are added to `beside`, in which the kernel's lines about a management adapter become notes.
    """
    sysfs, beside = Sysfs(folder or SYSFS), beside or Reading()
    try:
        ports = sysfs.start().result(timeout)
        if folder is not None and not ports and not (nics and folder.is_dir()):
            raise UnreadableError(f"{folder} has no ports, as {SYSFS} would have in DEVICE/ports/1")
    except (TimeoutError, UnreadableError) as error:
        why = str(sysfs.no_answer(timeout) if isinstance(error, TimeoutError) else error)
        return replace(beside, unknown="; ".join(filter(None, (beside.unknown, why))))
    reading, cards = check_ports(ports, rules, nics), management_cards(ports, for_jobs(ports))
    findings = [excused(finding, cards) for finding in beside.findings]
    return replace(beside, findings=findings + reading.findings, nics=reading.nics)


def check_ports(ports: Sequence[Port], rules: Rules, nics: int = 0) -> Reading:
    """`nics` of those that carry jobs must be up."""
    used = for_jobs(ports)
    up = [port for port in used if port.up and not port.lent]
    findings = [*too_few(ports, used, rules, nics), *_degraded(up, rules)]
    down = [port for port in used if not (port.up or port.lent)]
    for port in () if nics else down:
        if len(down) == len(used):
            findings.append(rules.finding("port-inactive", port.name, f"0 of {len(used)} ports are up"))
        elif port.state.endswith("linkup"):  # so it has a cable
            findings.append(rules.finding("port-inactive", port.name, port.state))
        else:
            findings.append(rules.finding("port-unused", port.name))
    if len(used) < nics and not any(finding.rule in DEFINITE for finding in findings):
        others = [port for port in ports if port.up and port not in used]
        findings += [rules.finding("port-management", port.name) for port in others]
        up += others
    return Reading(findings, nics=len(up))


def too_few(ports: Sequence[Port], used: Sequence[Port], rules: Rules, nics: int) -> Iterator[Finding]:
    down = [port for port in used if not (port.up or port.lent)]
    if (up := len(used) - len(down)) >= nics:
        return
    # `nics` may count those for management too. They must not hide a lost adapter, and a node that has all
    # its adapters has a power of two of them.
    if not down and len(used).bit_count() == 1 and sum(port.up or port.lent for port in ports) >= nics:
        return
    detail = f"{up} of {nics} ports are up"
    yield from (rules.finding("port-down", port.name, detail) for port in down)
    if len(used) < nics:
        if others := [port.name for port in ports if port.up and port not in used]:
            detail += f", not counting {first_few(others)} for management"
        yield rules.finding("port-missing", detail=detail)


def _degraded(up: Sequence[Port], rules: Rules) -> Iterator[Finding]:
    for port in up:
        if 0 < port.width < port.max_width:
            yield rules.finding("port-pcie-narrow", port.name, f"x{port.width} of x{port.max_width}")
        # Several slower ports are likely to be another network, such as that of the storage.
        rates = [other.rate for other in up if other is not port and other.is_like(port)]
        if len(rates) > 1 and 0 < port.rate < min(rates):
            detail = f"{port.rate:g} Gb/s, where the others have {min(rates):g}"
            yield rules.finding("port-slow", port.name, detail)
        elif 0 < port.rate < max(rates, default=0):
            yield rules.finding("port-slower", port.name, f"{port.rate:g} Gb/s beside {max(rates):g}")
