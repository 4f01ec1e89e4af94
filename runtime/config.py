"""Reads a config file. docs/settings.md describes every key."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import Struct

from rackward.adapters.registry import BACKENDS, backend_module
from rackward.events.errors import InputError
from rackward.events.settings import Mode, Settings
from rackward.events.subjects import check_cluster
from rackward.files.messages import did_you_mean, shown
from rackward.runtime.config_display import settings_toml
from rackward.runtime.config_settings import AT_THE_TOP, POLICY_KEYS, apply_sets, read_settings
from rackward.runtime.config_table import Table, read_table
from rackward.runtime.nats_options import NatsOptions

__all__ = [
    "EMULATED",
    "Config",
    "apply_sets",
    "default_config",
    "parse_config",
    "read_config",
    "settings_toml",
]

EMULATED = "emulated"

_TOP_KEYS = ("cluster", "mode", "nats", "backend", "policy", "pools", "classes", "rules")
_HOMES = {
    **dict.fromkeys(POLICY_KEYS, "under [policy]"),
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
    notes: list[str] = field(default_factory=list, compare=False)  # what was adjusted, to show to the user


def read_config(path: Path | str) -> Config:
    return parse_config(read_table(Path(path)))


def default_config() -> Config:
    """What an empty file gives."""
    return parse_config(Table({}, "the defaults"))


def parse_config(top: Table, default_mode: Mode | None = None) -> Config:
    """With no `mode` in the file, it is `default_mode`, or else enforce on the emulated backend alone."""
    if "sources" in top.values:
        raise top.error("sources", "this version has no further sources of signals: remove [[sources]].")
    top.only(_TOP_KEYS, _HOMES)
    cluster: str = top.get("cluster", str, "default")
    try:
        check_cluster(cluster)
    except InputError as error:
        raise top.error("cluster", str(error)) from None
    nats = replace(top.table("nats"), secret=True)
    nats.only(NatsOptions.__struct_fields__, AT_THE_TOP)
    kind, options = _backend(top.table("backend"))
    notes: list[str] = []
    return Config(
        cluster=cluster,
        names_cluster="cluster" in top.values,
        nats=nats.build(NatsOptions),
        names_server="url" in nats.values,
        kind=kind,
        options=options,
        settings=read_settings(top, default_mode or ("enforce" if kind == EMULATED else "observe"), notes),
        notes=notes,
    )


def _backend(table: Table) -> tuple[str, Struct]:
    kind: str = table.get("kind", str, EMULATED)
    if kind not in BACKENDS:
        hint = did_you_mean(kind, BACKENDS)
        raise table.error("kind", f"no backend is named {shown(kind)}{hint}; use {', '.join(BACKENDS)}.")
    options = backend_module(kind).Options
    table.only(("kind", *options.__struct_encode_fields__), AT_THE_TOP)
    if kind == EMULATED and "racks" in table.values and "topology" in table.values:
        raise table.error("topology", "racks and topology each describe the fleet: keep one of them.")
    return kind, table.without("kind").build(options)
