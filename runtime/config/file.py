"""Reads a config file."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import Struct

from rackward.adapters.registry import BACKENDS, CLOUDS, SOURCES, SourceSetup, backend_module, source_module
from rackward.events.errors import InputError, shown
from rackward.events.settings import Mode, Settings
from rackward.events.subjects import check_cluster
from rackward.files.messages import did_you_mean
from rackward.files.toml import read_toml
from rackward.runtime.config.clouds import CloudSetup
from rackward.runtime.config.keys import RemedyTable, TopLevel, ValidationTable
from rackward.runtime.config.notify import NotifyTable, console_address, read_notify
from rackward.runtime.config.settings import HOMES, read_settings
from rackward.runtime.config.table import Table
from rackward.runtime.nats.options import NatsOptions

EMULATED = "emulated"
TABLES = (
    "nats",
    "backend",
    "policy",
    "pools",
    "classes",
    "rules",
    "progress",
    "sources",
    "remedy",
    "validation",
    "notify",
)

_SOURCE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
# These write facts or signals already.
_WRITERS = ("agent", "cli", "launch", "remedy", "report", "restore", "validation")
_TAKEN_NAMES = (*(BACKENDS.keys() - SOURCES.keys()), *_WRITERS)
_TOP_HOMES = {
    **HOMES,
    **dict.fromkeys(NatsOptions.__struct_fields__, "under [nats]"),
    **dict.fromkeys(("kind", "racks", "topology"), "under [backend]"),
}


@dataclass(frozen=True)
class Config:
    cluster: str
    names_cluster: bool  # whether the file has the key
    nats: NatsOptions
    names_server: bool  # whether the file has a URL
    kind: str
    options: Struct  # the backend's own `Options`
    settings: Settings
    sources: tuple[SourceSetup, ...] = ()
    remedy: RemedyTable | None = None
    validation: ValidationTable | None = None
    names_in_metrics: bool = False
    notify: tuple[NotifyTable, ...] = ()
    console_url: str = ""
    notes: list[str] = field(default_factory=list, compare=False)  # what was adjusted, to show to the user

    @property
    def clouds(self) -> list[CloudSetup]:
        """The backend comes first."""
        parts = [CloudSetup(self.kind, self.options, True), *(CloudSetup(*s, False) for s in self.sources)]
        return [part for part in parts if part.kind in CLOUDS]


def read_config(path: Path | str) -> Config:
    return parse_config(Table(read_toml(Path(path)), str(path)))


def default_config() -> Config:
    """What an empty file gives."""
    return parse_config(Table({}, "the defaults"))


def parse_config(top: Table, default_mode: Mode | None = None) -> Config:
    """With no `mode` in the file, it is `default_mode`, or else enforce on the emulated backend alone."""
    keys = top.read(TopLevel, TABLES, _TOP_HOMES)
    try:
        check_cluster(keys.cluster)
    except InputError as error:
        raise top.error(error) from None
    nats, backend = replace(top.table("nats"), secret=True), top.table("backend")
    kind = _kind(backend, BACKENDS, EMULATED)
    if kind == EMULATED and "racks" in backend.values and "topology" in backend.values:
        raise backend.error("racks and topology each describe the fleet: keep one of them.")
    mode = keys.mode or default_mode or ("enforce" if kind == EMULATED else "observe")
    notes: list[str] = []
    validation = (
        _validation(replace(top.table("validation"), secret=True)) if "validation" in top.values else None
    )
    config = Config(
        cluster=keys.cluster,
        names_cluster="cluster" in top.values,
        nats=nats.read(NatsOptions, homes=HOMES),
        names_server="url" in nats.values,
        kind=kind,
        options=backend.read(backend_module(kind).Options, ["kind"], HOMES),
        settings=read_settings(top, mode, validation.settings if validation else None, notes),
        sources=_sources(top.tables("sources"), kind),
        validation=validation,
        names_in_metrics=keys.names_in_metrics,
        notify=read_notify(top),
        console_url=console_address(top, keys.console_url),
        notes=notes,
    )
    if "remedy" not in top.values:
        return config
    return replace(config, remedy=_remedy(replace(top.table("remedy"), secret=True), config.clouds))


def _kind(table: Table, kinds: Collection[str], default: str = "") -> str:
    kind = table.values.get("kind", default)
    if isinstance(kind, str) and kind in kinds:
        return kind
    wrong = f"{shown(kind)} is unknown{did_you_mean(kind, kinds)}" if isinstance(kind, str) else "is no text"
    raise table.error(f"kind {wrong if kind else 'is missing'}: use {', '.join(kinds)}.")


def _sources(tables: list[Table], backend: str) -> tuple[SourceSetup, ...]:
    sources: dict[str, SourceSetup] = {}
    for table in tables:
        kind = _kind(table, SOURCES)
        named = replace(table, values={"name": kind, **table.values})
        options = named.read(source_module(kind).Options, ["kind"], HOMES)
        if not _SOURCE_NAME.fullmatch(name := options.name):
            raise table.error(f"source name {shown(name)}: use 1 to 63 letters, digits, '-' and '_'.")
        if name in sources or name in (*_TAKEN_NAMES, backend):
            raise table.error(f"the name {shown(name)} is taken: give this source another `name`.")
        sources[name] = SourceSetup(kind, options)
    return tuple(sources.values())


def _refuse_shell_lines(table: Table, *keys: str) -> None:
    for key in keys:
        if isinstance(table.values.get(key), str):
            raise table.error(f'no shell runs {key}, so give a list: ["/path/to/program", "{{node}}"].')


def _validation(table: Table) -> ValidationTable:
    _refuse_shell_lines(table, "command", "rack_command")
    keys = table.read(ValidationTable, homes=HOMES)
    from_the_log = "tests_racks" in table.values
    if from_the_log and (keys.command or keys.rack_command):
        raise table.error("tests_racks stands for the commands in the output of `policy show`: remove it.")
    if not from_the_log and not keys.command:
        raise table.error('command is missing: add one, such as ["dcgmi", "diag", "--run", "2", "--json"].')
    return keys


def _remedy(table: Table, clouds: list[CloudSetup]) -> RemedyTable:
    _refuse_shell_lines(table, "command")
    remedy = table.read(RemedyTable, homes=HOMES)
    if remedy.provider and not clouds:
        raise table.error("provider needs an aws or gcp backend or source: add one, or use command.")
    if remedy.provider and len(clouds) > 1 and not clouds[0].is_backend:
        raise table.error("several sources are clouds, and provider takes one: use command.")
    return remedy
