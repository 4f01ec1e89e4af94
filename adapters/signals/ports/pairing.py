"""Finds each port that a node has had in a new reading, which may be partial or have other names."""

from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from rackward.adapters.signals.ports.port import MAX_PORTS, Port

Pair = tuple[Port, Port | None]  # a port that has been up, at its best, and what it is now


def paired(
    known: Sequence[Port], ports: Sequence[Port], idle: Collection[str], *, keep_gone: bool
) -> tuple[list[Pair], list[Port]]:
    """The pairs, and the ports that are in none. `idle` has the keys of those from earlier readings.

    A port may be back under another name, or its cable may be in another port, so a like one stands for it.
    """
    tests: tuple[Callable[[Port, Port], bool], ...] = (
        lambda old, new: _is_same(old, new) and (new.lent or (new.up and new.rate in (0, old.rate))),
        lambda old, new: old.is_like(new) and new.up and new.rate == old.rate,
        _is_same,
        lambda old, new: keep_gone and new.key not in idle and _may_be_renamed(old, new),
    )
    left, found = list(ports), dict[int, Port]()
    for fits in tests:
        for index, old in enumerate(known):
            if index not in found and (new := next((each for each in left if fits(old, each)), None)):
                found[index] = _completed(new, old)
                left.remove(new)
    added = [port for port in left if port.up and not port.lent and not _is_partial(port, known)]
    pairs = [(_best(old, found.get(index)), found.get(index)) for index, old in enumerate(known)]
    pairs += [(replace(port, counters={}), port) for port in added]
    kept = [(best, port) for best, port in pairs if port or keep_gone][:MAX_PORTS]
    return kept, [port for port in left if port not in added]


def _identities(old: Port, new: Port) -> tuple[str, str] | None:
    return next(filter(all, ((old.address, new.address), (old.guid, new.guid))), None)


def _is_same(old: Port, new: Port) -> bool:
    if both := _identities(old, new):
        return both[0] == both[1] and old.number == new.number
    return old.name == new.name and _may_be_like(old, new)


def _may_be_renamed(old: Port, new: Port) -> bool:
    return _may_be_like(old, new) and old.number == new.number and (new.up or not _identities(old, new))


def _may_be_like(old: Port, new: Port) -> bool:
    """What could not be read is no difference."""
    return all(
        not all(both) or both[0] == both[1] for both in ((old.layer, new.layer), (old.model, new.model))
    )


def _completed(new: Port, old: Port) -> Port:
    kind = ("layer", "model") if _may_be_like(old, new) else ()
    identity = ("address", "guid") if _is_same(old, new) else ()
    return replace(new, **{name: getattr(new, name) or getattr(old, name) for name in (*kind, *identity)})


def _is_partial(port: Port, known: Sequence[Port]) -> bool:
    """Without its `device` link, for one, a virtual function looks like an adapter."""
    lacks = [name for name in ("address", "layer", "rate") if not getattr(port, name)]
    return any(getattr(old, name) for old in known for name in lacks)


def _best(old: Port, new: Port | None) -> Port:
    if new is None or new.lent or not new.up:
        return old
    if not _may_be_like(old, new):  # another adapter in its slot
        return replace(new, counters={})
    width = max(old.width, new.width) if old.key == new.key else new.width
    return replace(new, counters={}, rate=max(old.rate, new.rate), width=width)
