"""The CEL selectors that device classes and common claims use. This is no interpreter.

A selector is read as comparisons that `&&` and `||` join. Any other part counts as true, so a device is
ruled out only where kube-scheduler would rule it out too.
"""

import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from rackward.adapters.kubernetes.observe.devices.objects import Device
from rackward.adapters.kubernetes.observe.pod_fit import thousandths

Test = Callable[[str, Device], bool]  # of a driver's device

_TEXT = r"""(?:'[^'\\]*'|"[^"\\]*")"""
_LITERAL = rf"(?:{_TEXT}|-?(?:0|[1-9]\d{{0,17}})|true|false)"
_FIELD = rf"\[(?P<domain>{_TEXT})\](?:\.(?P<name>\w+)|\[(?P<key>{_TEXT})\])"
_SUBJECT = rf"device\.(?:driver|attributes{_FIELD})(?P<lower>\.lowerAscii\(\))?"
_SIGN = r"(?P<sign>[=!<>]=|[<>])"
_COMPARISON = re.compile(rf"{_SUBJECT}{_SIGN}(?P<value>{_LITERAL})")
_ONE_OF = re.compile(rf"{_SUBJECT}\s?in\s?\[(?P<value>{_LITERAL}(?:,{_LITERAL})*)\]")
_PART_OF = re.compile(rf"{_SUBJECT}\.(?P<sign>contains|startsWith|endsWith)\((?P<value>{_TEXT})\)")
_MATCHES = re.compile(rf"""{_SUBJECT}\.matches\(['"](?:\^?\.\*)?(?P<value>[\w -]+)(?:\.\*\$?)?['"]\)""")
_CAPACITY = re.compile(
    rf"device\.capacity{_FIELD}\.(?P<method>compareTo|isGreaterThan|isLessThan)"
    rf"\(quantity\((?P<value>{_TEXT})\)\)(?:{_SIGN}0)?"
)
_TOKEN = re.compile(rf"{_TEXT}|&&|\|\||//|(?<=\w)\s(?=in\b)|\S")
_SIGNS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    **dict.fromkeys(("<", "isLessThan"), operator.lt),
    **dict.fromkeys((">", "isGreaterThan"), operator.gt),
    "contains": operator.contains,
    "startsWith": str.startswith,
    "endsWith": str.endswith,
}
_MAX_DEPTH = 8


class Selection(NamedTuple):
    test: Test
    exact: bool = True  # or else it may pass devices that the selector does not
    driver: str = ""  # the only one whose devices pass, where it says so


_UNKNOWN = Selection(lambda *_: True, exact=False)


@lru_cache(maxsize=1024)
def read_selector(expression: str) -> Selection:
    tokens = _TOKEN.findall(expression)
    # With a comment, an escape or a conditional, an `&&` may not be what it seems.
    odd = {"//", "?", "'", '"'}.intersection(tokens) or "'''" in expression or '"""' in expression
    return _UNKNOWN if odd else _read(tokens, _MAX_DEPTH)


def all_of(parts: list[Selection]) -> Selection:
    return Selection(
        lambda driver, device: all(part.test(driver, device) for part in parts),
        all(part.exact for part in parts),
        next((part.driver for part in parts if part.driver), ""),
    )


def _read(tokens: list[str], depth: int) -> Selection:
    if not depth:
        return _UNKNOWN
    if len(pieces := _split(tokens, "||")) > 1:
        parts = [_read(piece, depth - 1) for piece in pieces]
        return Selection(
            lambda driver, device: any(part.test(driver, device) for part in parts),
            all(part.exact for part in parts),
        )
    if len(pieces := _split(tokens, "&&")) > 1:
        return all_of([_read(piece, depth - 1) for piece in pieces])
    if tokens[:1] == ["("] and _split(tokens, ")")[1:] == [[]]:
        return _read(tokens[1:-1], depth - 1)
    return _comparison("".join(tokens))


def _split(tokens: list[str], at: str) -> list[list[str]]:
    """At each such token that is inside no brackets."""
    pieces: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == at and not depth:
            pieces.append([])
        else:
            pieces[-1].append(token)
    return pieces


def _comparison(text: str) -> Selection:
    if found := _COMPARISON.fullmatch(text) or _PART_OF.fullmatch(text):
        value, compare = _literal(found["value"]), _SIGNS[found["sign"]]
        names_driver = found["sign"] == "==" and not found["domain"]
        test = _of_subject(found, lambda own: type(own) is type(value) and compare(own, value))
        return Selection(test, driver=str(value) if names_driver else "")
    if found := _ONE_OF.fullmatch(text):
        values = [_literal(each) for each in re.findall(_LITERAL, found["value"])]
        return Selection(_of_subject(found, values.__contains__))
    if found := _MATCHES.fullmatch(text):
        part = found["value"]
        return Selection(_of_subject(found, lambda own: isinstance(own, str) and part in own))
    if (found := _CAPACITY.fullmatch(text)) and bool(found["sign"]) == (found["method"] == "compareTo"):
        return Selection(_of_capacity(found))
    return _UNKNOWN


def _literal(text: str) -> str | int | bool:
    return text[1:-1] if text[0] in "'\"" else text == "true" if text.isalpha() else int(text)


def _look_up(values: dict[str, dict[str, Any]], driver: str, found: re.Match[str]) -> dict[str, Any]:
    """A name with no domain is in that of its driver."""
    domain, name = found["domain"][1:-1], found["name"] or found["key"][1:-1]
    return values.get(f"{domain}/{name}") or (values.get(name, {}) if domain == driver else {})


def _of_subject(found: re.Match[str], holds: Callable[[Any], bool]) -> Test:
    def test(driver: str, device: Device) -> bool:
        typed = _look_up(device.attributes, driver, found) if found["domain"] else {"string": driver}
        return any(
            holds(own.lower() if found["lower"] and kind == "string" else own) for kind, own in typed.items()
        )

    return test


def _of_capacity(found: re.Match[str]) -> Test:
    bound, compare = thousandths(found["value"][1:-1]), _SIGNS[found["sign"] or found["method"]]

    def test(driver: str, device: Device) -> bool:
        own = _look_up(device.capacity, driver, found).get("value")
        return own is not None and compare(thousandths(str(own)), bound)

    return test
