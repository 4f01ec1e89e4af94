"""The rule table: what each signal means, and what to do about it."""

import re
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.signals.findings import Finding
from rackward.adapters.signals.patterns import Pattern, patterns_of
from rackward.events.errors import InputError, shown
from rackward.files.messages import did_you_mean
from rackward.files.toml import read_toml

_SEVERITIES = ("fatal", "flaky", "drain", "cordon", "watch", "none")
_KEYS = ("severity", "what", "action", "match")
_MAX_TEXT = 120
_BY_CODE = re.compile(r"s?xid-[1-9][0-9]{0,5}")
_NAME = re.compile(r"[a-z][a-z0-9-]{0,39}")
_LINK_STATES = ("fabric-", "nvlink-down", "imex-", "port-")
_NVLINK_XIDS = range(144, 151)
_RECOVERY_XID = 154
_REGISTERS_XID = 74
# Its seven registers, where only the first has bits set.
_FIRST_REGISTER = re.compile(r"\blink \d{1,3} ?\(0x([0-9a-fA-F]{1,8})(?:, ?0x0{1,8}){6}\)")
_HARMLESS_BITS = 1 << 0 | 1 << 23 | 1 << 30
# By nvmlDeviceGpuRecoveryAction_t. The last two are a reset of the bus and a reboot of the system.
_RECOVERIES = ("none", "reset", "reboot", "drain-p2p", "drain-and-reset", "imex", "reset", "reboot")
# A user chooses the 15 characters of a process name, commas included.
_PROCESS = re.compile(r"\bname=.{0,15}, ")
_FATALITY = re.compile(r"\b(?:Fatal|Non-?fatal)\b", re.IGNORECASE)
_NEW_RECOVERY = re.compile(r"\bto 0x([0-9a-f]{1,8})\b")


def recovery_rule(action: int) -> str:
    return f"recovery-{_RECOVERIES[action] if 0 <= action < len(_RECOVERIES) else 'other'}"


class Rules(Struct, frozen=True):
    entries: dict[str, Finding]
    patterns: tuple[Pattern, ...]  # the first that matches decides
    decided: frozenset[str]  # the rules whose severity the site has set

    def finding(self, rule: str, gpu: str = "", detail: str = "", *, latched: bool = False) -> Finding:
        entry = self.entries[rule]
        return replace(entry, gpu=gpu, latched=latched, what=entry.what + (f" ({detail})" if detail else ""))

    def for_xid(self, code: int, text: str = "", gpu: str = "") -> Finding:
        """`text` is what follows the code in the kernel's line, where there is one."""
        rule = entry = f"xid-{code}"
        # A milder line gets another name, so that it cannot replace the signal of a worse one.
        if code == _REGISTERS_XID and rule not in self.decided and _is_harmless(text):
            rule, entry = f"{rule}-harmless", "nvlink-harmless"
        elif rule in self.entries:
            pass
        elif code in _NVLINK_XIDS:
            words = _FATALITY.findall(_PROCESS.sub("", text, count=1))
            fatal = bool(words) and words[-1].lower() == "fatal"
            entry = "nvlink-fatal" if fatal else "nvlink-nonfatal" if words else "nvlink-unmarked"
            rule += "" if fatal else "-nonfatal"
        elif code == _RECOVERY_XID:
            actions = _NEW_RECOVERY.findall(_PROCESS.sub("", text, count=1))
            if actions:
                entry = recovery_rule(int(actions[-1], 16))
                rule += entry.removeprefix("recovery")
            else:
                rule = entry = "recovery-unread"
        else:
            entry = "xid-other"
        found = self.entries[entry]
        if code in _NVLINK_XIDS:  # also where the site has a rule for the code
            found = replace(found, fabric="nvlink")
        return replace(found, rule=rule, what=f"Xid {code}: {found.what}", gpu=gpu, xid=code, latched=True)

    def for_sxid(self, code: int, fatal: bool, switch: str) -> Finding:
        rule = f"sxid-{code}"
        found = self.entries.get(rule)
        if found is None:
            found = self.entries["sxid-fatal" if fatal else "sxid-nonfatal"]
            rule += "" if fatal else "-nonfatal"
        what = f"SXid {code}: {found.what}"
        return replace(found, rule=rule, what=what, gpu=switch, latched=True, fabric="nvlink")

    def matching(self, message: str) -> str | None:
        """The rule for a kernel message that is no Xid."""
        return next((pattern.rule for pattern in self.patterns if pattern.regex.match(message)), None)


def _is_harmless(text: str) -> bool:
    found = _FIRST_REGISTER.search(text)
    bits = int(found[1], 16) if found else 0
    return bits != 0 and not bits & ~_HARMLESS_BITS


def load_rules(path: Path | None = None) -> Rules:
    """The built-in table, with what the operator's file changes or adds."""
    built_in = tomllib.loads(files("rackward.adapters.signals").joinpath("rules.toml").read_text("utf-8"))
    table: dict[str, dict[str, Any]] = dict(built_in)
    site = {} if path is None else read_toml(path)
    for rule, changes in site.items():
        table[rule] = _overridden(table, rule, changes, str(path))
    # The site's patterns come first, so that one can make an exception to a built-in one.
    order = sorted(table, key=lambda rule: "match" not in site.get(rule, ()))
    patterns = patterns_of({rule: table[rule].get("match", []) for rule in order}, str(path))
    entries = {}
    for rule, entry in table.items():
        severity = None if entry["severity"] == "none" else entry["severity"]
        link = rule.startswith(_LINK_STATES) and rule in built_in
        entries[rule] = Finding(
            rule, severity, entry["what"], action=entry["action"], link=link, fabric=entry.get("fabric")
        )
    return Rules(entries, patterns, frozenset(rule for rule in site if "severity" in site[rule]))


def _overridden(table: dict[str, dict[str, Any]], rule: str, changes: object, path: str) -> dict[str, Any]:
    by_pattern = isinstance(changes, dict) and "match" in changes
    if by_pattern and (rule.startswith(("xid-", "sxid-")) or not _NAME.fullmatch(rule)):
        raise InputError(
            f"{path}: {shown(rule)} cannot have `match`: name such a rule with up to 40 small letters, "
            "digits and hyphens, and not after an Xid."
        )
    if rule not in table and not by_pattern and not _BY_CODE.fullmatch(rule):
        raise InputError(
            f"{path}: there is no rule {shown(rule)}{did_you_mean(rule, table)}: "
            "name a built-in one or a code, as in [xid-79] or [sxid-20034], or give it a `match`."
        )
    if not isinstance(changes, dict):
        raise InputError(f'{path}: {rule} must be a table, as in {rule} = {{ severity = "watch" }}.')
    for key, value in changes.items():
        if key not in _KEYS:
            raise InputError(
                f"{path}: [{rule}] has the unknown key {shown(key)}{did_you_mean(key, _KEYS)}: "
                f"the keys are {', '.join(_KEYS)}."
            )
        if key == "match":
            continue
        if not isinstance(value, str) or len(value) > _MAX_TEXT or not value.isprintable():
            raise InputError(
                f"{path}: {rule}.{key} must be one line of at most {_MAX_TEXT} visible characters."
            )
    entry: dict[str, Any] = table.get(rule, {"what": "named in the site's rules", "action": ""}) | changes
    if entry.get("severity") not in _SEVERITIES:
        given = f"is {entry['severity']!r}" if "severity" in entry else "is missing"
        raise InputError(f"{path}: {rule}.severity {given}: give one of {', '.join(_SEVERITIES)}.")
    return entry
