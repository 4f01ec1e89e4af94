"""The `[[notify]]` tables of the config. They stay in the process, and never reach the log."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from msgspec import Struct, structs

from rackward.analysis.attention_kinds import KINDS
from rackward.events.settings import about
from rackward.files.messages import did_you_mean
from rackward.runtime.config.settings import HOMES
from rackward.runtime.config.table import Table

MAX_ENDPOINTS = 16
MAX_CONSOLE_URL = 200  # characters

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_CONSOLE = re.compile(r"https?://[A-Za-z0-9\[][A-Za-z0-9.:_\[\]-]*(/[A-Za-z0-9._~%/:-]*)?")


class NotifyTable(Struct, frozen=True, kw_only=True):
    """It takes one of `url`, `url_file` and `url_env`."""

    url: Annotated[str, about("An Apprise URL, such as `slack://…` or `json://HOST/PATH`.")] = ""
    url_file: Annotated[str, about("A file that holds the URL. It is read again for each message.")] = ""
    url_env: Annotated[str, about("An environment variable that holds the URL.")] = ""
    on: Annotated[
        tuple[str, ...] | None, about(f"What to send, by default all of `{'`, `'.join(KINDS)}`.")
    ] = None
    name: Annotated[str, about("Stands for the URL in logs and metrics. By default, the table's number.")] = (
        ""
    )

    def __post_init__(self) -> None:
        if sum(map(bool, (self.url, self.url_file, self.url_env))) != 1:
            raise ValueError("give one of url, url_file and url_env.")
        if "://" in self.url_file:
            raise ValueError("url_file takes the path of a file: put a URL in url.")
        if self.url_env and not _VARIABLE.fullmatch(self.url_env):
            raise ValueError("url_env takes the name of a variable, with no $.")
        if self.name and not _NAME.fullmatch(self.name):
            raise ValueError("name takes 1 to 63 letters, digits, '-' and '_'.")

    def __rich_repr__(self) -> Iterator[tuple[str, object]]:  # type: ignore[override]
        yield "name", self.name

    def __repr__(self) -> str:
        return f"NotifyTable(name={self.name!r})"


def read_notify(top: Table) -> tuple[NotifyTable, ...]:
    """Each has its name. No URL is read or checked, since most commands have no use for one."""
    tables, found = top.tables("notify"), dict[str, NotifyTable]()
    if len(tables) > MAX_ENDPOINTS:
        raise top.error(f"it has {len(tables):,} [[notify]] tables: keep at most {MAX_ENDPOINTS}.")
    for number, table in enumerate(tables, 1):
        keys = replace(table, secret=True).read(NotifyTable, homes=HOMES)
        if keys.on == ():
            raise table.error("on is empty, so nothing would be sent: leave it out to send everything.")
        for kind in (kind for kind in keys.on or () if kind not in KINDS):
            wrong = f"{kind}{did_you_mean(kind, KINDS)}" if _NAME.fullmatch(kind) else "something else"
            raise table.error(f"on takes {', '.join(KINDS)}; not {wrong}.")
        if (name := keys.name or str(number)) in found:
            raise table.error(f"the name {name} is taken: give this table another.")
        found[name] = structs.replace(keys, name=name)
    return tuple(found.values())


def console_address(top: Table, url: str) -> str:
    """With a slash at its end, so that the page finds its data behind a proxy's prefix."""
    if url and (len(url) > MAX_CONSOLE_URL or not _CONSOLE.fullmatch(url)):  # it may hold the token
        raise top.error(
            f"console_url takes an address of at most {MAX_CONSOLE_URL} characters, such as "
            '"https://rackward.example.org/", with no token, password, ? or #.'
        )
    return url and f"{url.removesuffix('/')}/"
