"""The part of a config that goes into the log: mode, policy, pools, classes, rules and line formats."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from rackward.events.errors import InputError, shown
from rackward.events.settings import (
    DEFAULT_POOL,
    LineFormat,
    Mode,
    Policy,
    PoolSettings,
    Rule,
    Settings,
    ValidationSettings,
    WorkloadClass,
)
from rackward.files import hostlist
from rackward.progress.formats import known_formats
from rackward.runtime.config.keys import PoolTable, RuleTable, Texts, TopLevel, ValidationTable
from rackward.runtime.config.table import Table
from rackward.state.borrowing import largest_slice

POLICY_KEYS = Policy.__struct_fields__
MATCH_KEYS = ("partition", "account", "qos", "namespace")
HOMES = {
    **dict.fromkeys(TopLevel.__struct_fields__, "at the top of the config, above every table"),
    **dict.fromkeys(POLICY_KEYS, "under [policy]"),
}

_MAX_POOLS = 1000
_MAX_POOL_RACKS = 20_000  # settings are one event, which must fit a commit
_POOL_NAME = re.compile(r"\w[\w.-]{0,62}")


def read_settings(
    top: Table, mode: Mode, validation: ValidationSettings | None, notes: list[str]
) -> Settings:
    table = top.table("policy")
    inherited = table.read(Policy, homes=HOMES)
    return Settings(
        mode=mode,
        policy=_changed(Policy(), table.stated(Policy), table, notes),
        pools=_pools(top.table("pools"), mode, inherited, notes),
        classes=_classes(top.tables("classes")),
        rules=tuple(map(_rule, top.tables("rules"))),
        progress=_line_formats(top),
        validation=validation,
    )


def split_sets(sets: Iterable[str]) -> dict[str, Any]:
    values = {}
    for item in sets:
        key, equals, value = item.partition("=")
        if not equals:
            raise InputError(f"--set {shown(item)}: write KEY=VALUE, such as hold_after=5m.")
        values[key.strip()] = value.strip().strip("\"'")
    return values


def read_sets(sets: Iterable[str]) -> dict[str, Any]:
    """The policy's values that these KEY=VALUE give, each checked by itself."""
    table = Table(split_sets(sets), "--set")
    in_a_file = "in a file for --config or `policy apply`"
    tests = (prefix + key for key in ValidationTable.__struct_fields__ for prefix in ("", "validation."))
    table.refuse_unknown(
        POLICY_KEYS, {"mode": in_a_file} | dict.fromkeys(tests, f"under [validation], {in_a_file}")
    )
    return table.stated(Policy)


def apply_sets(settings: Settings, sets: Iterable[str], notes: list[str] | None = None) -> Settings:
    """`settings` with each KEY=VALUE in the policy of every pool. Adjustments are appended to `notes`."""
    if not (stated := read_sets(sets)):
        return settings
    notes, table = [] if notes is None else notes, Table({}, "--set")
    pools = {
        name: replace(pool, policy=_changed(pool.policy, stated, Table({}, "--set", f"pool {name}"), notes))
        for name, pool in settings.pools.items()
    }
    return replace(settings, policy=_changed(settings.policy, stated, table, notes), pools=pools)


def _changed(base: Policy, stated: dict[str, Any], table: Table, notes: list[str]) -> Policy:
    policy = replace(base, **stated)
    size, spares = policy.rack_size, policy.spares
    if spares >= size:
        raise table.error(
            f"spares = {spares} leaves nothing of rack_size = {size} for jobs: set spares below {size}."
        )
    for key in ("start_timeout", "fail_open_after"):
        if not getattr(policy, key):
            raise table.error(f'{key} = 0 leaves no time to act: give a longer one, such as "5m".')
    largest = largest_slice(policy)
    if policy.max_slice <= largest:
        return policy
    why = f"the largest slice that fits with rack_size = {size} and spares = {spares}"
    # A file that starts from `policy show` states the default without meaning it.
    if stated.get("max_slice", Policy().max_slice) != Policy().max_slice:
        raise table.error(
            f"max_slice = {policy.max_slice} is above {largest}, {why}: lower it, or change those two."
        )
    notes.append(str(table.error(f"max_slice falls from {policy.max_slice} to {largest}, {why}.")))
    return replace(policy, max_slice=largest)


def _pools(tables: Table, mode: Mode, inherited: Policy, notes: list[str]) -> dict[str, PoolSettings]:
    pools: dict[str, PoolSettings] = {}
    pool_of: dict[str, str] = {}
    if len(tables.values) > _MAX_POOLS:
        raise tables.error(f"there are more than {_MAX_POOLS:,} pools: join those with one policy.")
    for name in tables.values:
        if name == DEFAULT_POOL:
            raise tables.error("pool default has all the other racks: set its policy under [policy].")
        if not _POOL_NAME.fullmatch(name):
            raise tables.error(f"pool name {shown(name)}: use 1 to 63 letters, digits, '-', '.', '_'.")
        if not isinstance(tables.values[name], dict):
            raise tables.error("a pool needs a name: write [pools.NAME], with its keys below.")
        table = tables.table(name)
        keys, nested = table.read(PoolTable, ("policy", *POLICY_KEYS), HOMES), table.table("policy")
        nested.refuse_unknown(
            POLICY_KEYS, HOMES | dict.fromkeys(PoolTable.__struct_fields__, f"under {table.title}")
        )
        if twice := nested.values.keys() & table.values.keys():
            raise nested.error(f"{min(twice)} is also set under {table.title}: keep one of them.")
        racks = _racks(table, ",".join(_texts(keys.racks)), _MAX_POOL_RACKS - len(pool_of))
        for rack in racks:
            if (first := pool_of.setdefault(rack, name)) != name:
                raise table.error(f"rack {rack} is in pools {first} and {name}: keep it in one.")
        policy = _changed(inherited, table.stated(Policy) | nested.stated(Policy), table, notes)
        pools[name] = PoolSettings(racks=racks, mode=keys.mode or mode, policy=policy)
    return pools


def _racks(table: Table, text: str, most: int) -> tuple[str, ...]:
    try:
        count = hostlist.count(text)
    except InputError as error:
        raise table.error(f"racks: {error}") from None
    if not count:
        raise table.error('racks is empty: name them, as in racks = "r[001-002]".')
    if count > most:
        raise table.error(f"pools name more than {_MAX_POOL_RACKS:,} racks: check the ranges.")
    return tuple(dict.fromkeys(hostlist.expand(text)))


def _classes(tables: list[Table]) -> tuple[WorkloadClass, ...]:
    classes: dict[str, WorkloadClass] = {}
    for table in tables:
        one = table.read(WorkloadClass, homes=HOMES)
        if classes.setdefault(one.name.casefold(), one) is not one:
            raise table.error(f"two classes are named {shown(one.name)}: rename one.")
    return tuple(classes.values())


def _line_formats(top: Table) -> tuple[LineFormat, ...]:
    def listed(table: Table) -> Table:
        lists = {key: [one] for key, one in table.values.items() if key != "name" and isinstance(one, str)}
        return Table({**table.values, **lists}, table.origin, table.title)

    formats = tuple(listed(table).read(LineFormat, homes=HOMES) for table in top.tables("progress"))
    try:
        if formats:
            known_formats(formats)
    except InputError as error:
        raise top.error(f"[[progress]] {error}") from None
    return formats


def _rule(table: Table) -> Rule:
    keys = table.read(RuleTable, homes=HOMES)
    named = {key: value for key in MATCH_KEYS if (value := getattr(keys, key)) is not None}
    if twice := named.keys() & keys.labels.keys():
        raise table.error(f"the rule matches on {min(twice)} twice: keep one of them.")
    match = {key: _texts(value) for key, value in (named | keys.labels).items()}
    return Rule(match=match, slice=keys.slice, priority=keys.priority, restart_safe=keys.restart_safe)


def _texts(value: Texts) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value]
    return tuple(str(item).lower() if isinstance(item, bool) else str(item) for item in items)
