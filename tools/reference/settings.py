"""Every key of the config file, with its default and its description."""

import json
from collections.abc import Iterator

from msgspec import NODEFAULT, Struct, inspect, structs

from rackward.adapters.registry import BACKENDS, SOURCES, backend_module, source_module
from rackward.events.settings import LineFormat, Policy, WorkloadClass
from rackward.events.times import format_duration
from rackward.runtime.config.keys import PoolTable, RemedyTable, RuleTable, TopLevel, ValidationTable
from rackward.runtime.config.notify import NotifyTable
from rackward.runtime.config.table import is_duration
from rackward.runtime.nats.options import NatsOptions
from tools.reference.markdown import bullets, quoted


def _setting(field: structs.FieldInfo) -> str:
    info = inspect.type_info(field.type)
    assert isinstance(info, inspect.Metadata) and info.extra_json_schema, f"{field.name} needs a description"
    description = info.extra_json_schema["description"]
    if isinstance(info.type, inspect.LiteralType):
        description += f" It is {quoted(info.type.values, ' or ')}."
    if field.required:
        return f"`{field.encode_name}` (required): {description}"
    if field.default in (NODEFAULT, None, "", ()):
        return f"`{field.encode_name}`: {description}"
    default = format_duration(field.default) if is_duration(field.type) else field.default
    return f"`{field.encode_name} = {json.dumps(default)}`: {description}"


def _settings(table: type[Struct]) -> dict[str, str]:
    return {field.encode_name: _setting(field) for field in structs.fields(table)}


def _kinds(tables: dict[str, type[Struct]], described: set[str]) -> Iterator[str]:
    """Many keys are common to several kinds, and are described only the first time."""
    for kind, table in tables.items():
        settings = _settings(table)
        settings.pop("name", None)  # a source's, which the introduction describes
        repeated = [key for key, line in settings.items() if line in described]
        own = [line for line in settings.values() if line not in described]
        yield f"### Kind `{kind}`"
        yield bullets([*own, f"As above: {quoted(repeated)}"] if repeated else own)
        described.update(settings.values())


def blocks() -> Iterator[str]:
    tables: dict[str, type[Struct]] = {
        "Top level": TopLevel,
        "`[policy]`": Policy,
        "`[pools.NAME]`": PoolTable,
        "`[[rules]]`": RuleTable,
        "`[[classes]]`": WorkloadClass,
        "`[[progress]]`": LineFormat,
        "`[nats]`": NatsOptions,
        "`[remedy]`": RemedyTable,
        "`[validation]`": ValidationTable,
        "`[[notify]]`": NotifyTable,
    }
    for title, table in tables.items():
        yield f"## {title}"
        yield bullets(_settings(table).values())
    described: set[str] = set()
    yield "## `[backend]`"
    yield from _kinds({kind: backend_module(kind).Options for kind in BACKENDS}, described)
    yield "## `[[sources]]`"
    yield from _kinds({kind: source_module(kind).Options for kind in SOURCES}, described)
