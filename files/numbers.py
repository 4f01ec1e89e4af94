"""Numbers as spreadsheets write them: 1234.5, 1234,5, 1,234.5, 1.234,5 or 1 234,5."""

import re

_MAX_LENGTH = 40
_WRITTEN_WITH = {
    mark: re.compile(
        rf"[+-]?(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{group}'\u2019\s_][0-9]{{3}})+|[1-9][0-9]?(?:[{group}][0-9]{{2}})+"
        rf"[{group}][0-9]{{3}})(?:[{mark}][0-9]*)?(?<![+-])(?:[eE][+-]?[0-9]{{1,3}})?"
    )
    for mark, group in ((".", ","), (",", "."))
}


def readings(text: str) -> dict[str, float]:
    """What `text` means under each decimal mark that it allows: `1,234` has two meanings, `1,5` one."""
    found: dict[str, float] = {}
    text = text.replace("\N{MINUS SIGN}", "-")
    for mark, pattern in _WRITTEN_WITH.items():
        if len(text) <= _MAX_LENGTH and pattern.fullmatch(text):
            try:
                found[mark] = float(re.sub(rf"[^0-9eE+{mark}-]", "", text).replace(mark, "."))
            except ValueError:
                continue  # a mark or an exponent with no digit before it
    return found
