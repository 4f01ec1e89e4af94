"""Fences as taints. An annotation beside each says whose it is, and when the watchdog may lift it."""

import math
from collections.abc import Collection
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.kubernetes import names, writing
from rackward.adapters.kubernetes.client import ApiError
from rackward.adapters.kubernetes.objects import Node, Taint
from rackward.adapters.kubernetes.survey import Survey
from rackward.adapters.kubernetes.view import View
from rackward.adapters.protocol import RackFence
from rackward.events.jobs import job_name
from rackward.events.times import format_time

_TRIES = 5
_FRESH = 0.75  # a mark with this share of its life left is not written again


class Mark(Struct, frozen=True, omit_defaults=True):
    pool: str = ""
    rack: str = ""
    until: int = 0  # 0: it does not lapse
    why: str = ""
    closes_at: float | None = None  # when the maintenance window of its rack opens


def mark_on(node: Node) -> Mark | None:
    """A taint of Rackward's with no readable mark belongs to no pool, and has lapsed."""
    with suppress(KeyError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(node.metadata.annotations[names.FENCE], type=Mark)
    return Mark(until=1) if _own_taints(node) or names.FENCE in node.metadata.annotations else None


def _own_taints(node: Node) -> list[str]:
    return [taint.key for taint in node.spec.taints if taint.key in names.TAINTS]


async def apply_fence(view: View, survey: Survey, fence: RackFence, now: float) -> None:
    wanted = {
        **dict.fromkeys(fence.spares, (names.SPARE, "a spare of its rack")),
        **{name: (names.HELD, f"held for {job_name(job)}") for name, job in fence.held.items()},
        **{name: (names.BARRED, why[:300]) for name, why in fence.barred.items()},
    }
    until = math.ceil(now + fence.lapse_after) if fence.lapse_after else 0
    if fence.closes_at is not None:
        # Until the window opens, the pods that Rackward pins must still get in.
        key, until = names.HELD if now < fence.closes_at else names.BARRED, 0
        closed = (key, f"maintenance from {format_time(fence.closes_at)[:19]}Z")
        rack = (name for name in survey.nodes if survey.rack_of.get(name) == fence.rack)
        wanted |= {name: closed for name in (*rack, *wanted) if name not in fence.barred}
    changes: list[tuple[Node, str, Mark | None]] = []
    for name, node in survey.nodes.items():
        mark = mark_on(node) if name in wanted or names.FENCE in node.metadata.annotations else None
        if name in wanted:
            key, why = wanted[name]
            new = Mark(fence.pool, fence.rack, until, why, fence.closes_at)
            same = mark is not None and replace(mark, until=until) == new
            fresh = (
                mark is not None and (now + _FRESH * fence.lapse_after if until else 0) <= mark.until <= until
            )
            if not (same and fresh and _own_taints(node) == [key]):
                changes.append((node, key, new))
        elif mark is not None and mark.rack == fence.rack:
            changes.append((node, "", None))
    await writing.for_each(changes, lambda change: set_taint(view, *change))


def due_to_close(survey: Survey, pools: Collection[str], now: float) -> list[Node]:
    """The nodes that pinned pods may still enter, though their rack's window has opened."""
    return [
        node
        for node in survey.nodes.values()
        if names.HELD in _own_taints(node)
        and (mark := mark_on(node))
        and mark.pool in pools
        and mark.closes_at is not None
        and mark.closes_at <= now
    ]


async def set_taint(view: View, node: Node, key: str, mark: Mark | None) -> None:
    """With no `key`, it lifts the taint. That, or a new key for the same mark, yields to a newer mark."""
    path, before = f"/api/v1/nodes/{node.metadata.name}", mark_on(node)
    for tries_left in reversed(range(_TRIES)):
        taints = [taint for taint in node.spec.taints if taint.key not in names.TAINTS]
        taints += [Taint(key=key, value="true", effect="NoSchedule")] if key else []
        text = None if mark is None else msgspec.json.encode(mark).decode()
        # The patch replaces the list of taints, so it must not pass over another's change.
        meta = {"resourceVersion": node.metadata.resource_version, "annotations": {names.FENCE: text}}
        try:
            reply = await view.api.call("PATCH", path, {"metadata": meta, "spec": {"taints": taints}})
        except ApiError as error:
            if error.status == 404:
                return
            if error.status != 409 or not tries_left:
                raise
            name = node.metadata.name
            await view.newer_than(view.nodes, node)
            node = view.nodes.items.get(("", name), node)
            if (not key or mark == before) and mark_on(node) != before:
                return
        else:
            view.wrote(view.nodes, msgspec.json.decode(reply, type=Node))
            return
