"""Settings as people read them: as a config file, and as the difference between two."""

from typing import Any

import msgspec
import tomli_w

from rackward.events.settings import Policy, Rule, Settings, ValidationSettings, WorkloadClass
from rackward.events.times import format_duration
from rackward.files.hostlist import compress
from rackward.runtime.config.settings import MATCH_KEYS
from rackward.runtime.config.table import is_duration


def settings_toml(settings: Settings) -> str:
    """A config that reads back as `settings`. A pool lists only the policy that it does not inherit."""
    policy = _keys(settings.policy)
    parts = [_pairs({"mode": settings.mode}), "[policy]\n" + _pairs(policy)]
    for name, pool in settings.pools.items():
        own = {key: value for key, value in _keys(pool.policy).items() if value != policy[key]}
        parts.append(
            f"[pools.{_key(name)}]\n" + _pairs({"racks": compress(pool.racks), "mode": pool.mode} | own)
        )
    parts += ("[[classes]]\n" + _pairs(_class(one)) for one in settings.classes)
    parts += ("[[rules]]\n" + _pairs(_rule(rule)) for rule in settings.rules)
    parts += ("[[progress]]\n" + _pairs(msgspec.to_builtins(one)) for one in settings.progress)
    if settings.validation:
        parts.append("[validation]  # its commands are not in the log\n" + _pairs(_keys(settings.validation)))
    return "\n".join(parts)


def differences(old: Settings, new: Settings) -> list[str]:
    """A line for each value that differs."""
    before, after = _flat(old), _flat(new)
    lines = []
    for key in before | after:
        was, now = before.get(key), after.get(key)
        # A pool that comes or goes is shown by its racks, its mode and the policy that is its own.
        top = f"policy.{key.rpartition('.')[2]}" if key.startswith("pools.") else ""
        if was != now and (was, now) not in ((None, after.get(top)), (before.get(top), None)):
            lines.append(f"{key}: {was or 'unset'} -> {now or 'unset'}")
    return lines


def _flat(settings: Settings) -> dict[str, str]:
    flat: dict[str, Any] = {"mode": settings.mode}
    flat |= {f"policy.{key}": value for key, value in _keys(settings.policy).items()}
    for name, pool in settings.pools.items():
        own = {"racks": compress(pool.racks), "mode": pool.mode} | _keys(pool.policy)
        flat |= {f"pools.{name}.{key}": value for key, value in own.items()}
    flat |= {f"class {number}": _class(one) for number, one in enumerate(settings.classes, 1)}
    flat |= {f"rule {number}": _rule(rule) for number, rule in enumerate(settings.rules, 1)}
    flat |= {f"progress {n}": msgspec.to_builtins(one) for n, one in enumerate(settings.progress, 1)}
    if settings.validation:
        flat |= {f"validation.{key}": value for key, value in _keys(settings.validation).items()}
    return {key: _value(value) for key, value in flat.items()}


def _keys(table: Policy | ValidationSettings) -> dict[str, Any]:
    values = msgspec.structs.asdict(table)
    for field in msgspec.structs.fields(table):
        if is_duration(field.type):
            values[field.name] = format_duration(values[field.name])
    return values


def _class(one: WorkloadClass) -> dict[str, Any]:
    return {key: value for key, value in msgspec.structs.asdict(one).items() if value is not None}


def _rule(rule: Rule) -> dict[str, Any]:
    labels = {key: values[0] if len(values) == 1 else values for key, values in sorted(rule.match.items())}
    table: dict[str, Any] = {key: labels.pop(key) for key in MATCH_KEYS if key in labels}
    if labels:
        table["labels"] = labels
    return table | {key: value for key, value in msgspec.to_builtins(rule).items() if key != "match"}


def _pairs(table: dict[str, Any]) -> str:
    return "".join(f"{_key(key)} = {_value(value)}\n" for key, value in table.items())


def _key(key: str) -> str:
    return tomli_w.dumps({key: 0}).removesuffix(" = 0\n")


def _value(value: object) -> str:
    """On one line, which tomli-w does not offer for lists and tables."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        return "[" + ", ".join(map(_value, value)) + "]"
    return tomli_w.dumps({"k": value}).removeprefix("k = ").removesuffix("\n")
