"""What a new policy means for the backend: where writes start, and where they are undone."""

from collections.abc import Collection, Container, Iterator

from rackward.analysis.text import host_list, listed
from rackward.events.errors import InputError
from rackward.events.facts import PolicyRequested
from rackward.events.groups import grouped
from rackward.events.settings import DEFAULT_POOL, Mode, Settings
from rackward.events.times import rough_duration
from rackward.files.hostlist import compress
from rackward.runtime.config.keys import ValidationTable
from rackward.state.cluster import Cluster
from rackward.state.views import host_name


def pending_settings(cluster: Cluster) -> Settings | None:
    """The settings once every waiting request is answered. A change to any older ones would undo those."""
    requests = (asked.request for asked in reversed(cluster.inbox.values()))
    return next(
        (one.settings for one in requests if isinstance(one, PolicyRequested)), cluster.ledger.settings
    )


def _modes(settings: Settings) -> dict[str, Mode]:
    return {name: pool.mode for name, pool in settings.all_pools.items()}


def _pools(cluster: Cluster, settings: Settings) -> dict[str, str]:
    """The pool of each rack that is in the fleet or named. One that a clique split off follows its origin."""
    named = settings.pool_of_rack
    origins = {name: cluster.nodes[rack.nodes[0]].listed_rack for name, rack in cluster.racks.items()}
    return {rack: named.get(origin, DEFAULT_POOL) for rack, origin in origins.items()} | named


def refuse_unasked(cluster: Cluster, settings: Settings, stating: Collection[str]) -> None:
    """No rack starts to be enforced as a side effect. `stating` has the pools with a `mode` of their own."""
    before = pending_settings(cluster) or cluster.settings
    was, modes, pools = _modes(before), _modes(settings), _pools(cluster, settings)
    unasked: dict[tuple[str, str], list[str]] = {}
    for rack, old in sorted(_pools(cluster, before).items()):
        new = pools.get(rack, DEFAULT_POOL)
        follows_top = before.mode == "observe" and (new != DEFAULT_POOL or old == DEFAULT_POOL)
        mistyped = cluster.ready and rack not in cluster.racks and modes.get(old) == "observe"
        if (was[old], modes[new]) == ("observe", "enforce") and not (
            new in stating or follows_top or mistyped
        ):
            unasked.setdefault((old, new), []).append(rack)
    if unasked:
        lines = [_unasked(old, new, racks) for (old, new), racks in unasked.items()]
        raise InputError("\n".join(["nothing is changed, since the file does not ask for this:", *lines]))


def _unasked(old: str, new: str, racks: list[str]) -> str:
    start = f"{host_list(racks)}, observed in pool {old}, would be enforced in pool {new}."
    if new != DEFAULT_POOL:
        return f'{start} Write mode = "observe" or "enforce" under [pools.{new}].'
    return (
        f'{start} Name them in a pool with mode = "observe", or with mode = "enforce" to start. '
        "Once they are enforced, that pool can go."
    )


def effects_of(cluster: Cluster, settings: Settings) -> Iterator[str]:
    """It goes by rack, since a rack also changes its mode by changing its pool."""
    modes, pool_of = _modes(settings), _pools(cluster, settings)
    host = host_name(cluster)
    moves = grouped(((cluster.racks[rack].pool, pool_of[rack]), rack) for rack in sorted(cluster.racks))
    for (before, after), racks in moves.items():
        old, where = cluster.pools[before], f"{host_list(racks)} (pool {after})"
        if (old.mode, modes[after]) == ("observe", "enforce"):
            paused = old.paused or (after in cluster.pools and cluster.pools[after].paused)
            when = ", once it is resumed" if paused else ""
            yield f"This starts writes to {host} for {where}{when}: fences, repairs and moves."
        elif old.writes and modes[after] == "observe":
            if modes.get(before) == "observe":
                yield f"This undoes all that is set in {host} for {where}. Rackward then only advises."
            elif before in modes:
                yield f"This drops the fences of {where}. Rackward then only advises."
            else:
                yield (
                    f"This stops writes to {host} for {where}, but what pool {before} set there "
                    f"stays for up to {rough_duration(old.policy.fail_open_after)}. "
                    f"To undo it at once, first run `rackward release --pool {before}`."
                )


def effects_on_tests(old: Settings, new: Settings) -> Iterator[str]:
    before, after = old.validation, new.validation
    if before and not after:
        yield "This ends the testing of nodes, since the file has no [validation]. They then return untested."
    elif after and (not before or after.tests_racks > before.tests_racks):
        yield (
            "The test's commands are not in the log. If the process that has the backend was started "
            "without them, restart it with them in its config: until then those tests are inconclusive."
        )


def read_at_start(keys: Container[str], validation: ValidationTable | None) -> Iterator[str]:
    """The log does not have these parts of a file, so nothing shows whether they have changed."""
    tables = ("[nats]", "[backend]", "[[sources]]", "[remedy]")
    parts = [table for table in tables if table.strip("[]") in keys]
    if validation and (validation.command or validation.rack_command):
        parts.append("the commands and bandwidth floors of [validation]")
    if parts:
        yield f"A change to {listed(parts, 5, last='or')} takes effect only when Rackward is restarted."


def unknown_racks(racks: Container[str], settings: Settings) -> Iterator[str]:
    for name, pool in settings.pools.items():
        if missing := [rack for rack in pool.racks if rack not in racks]:
            yield f"warning: pool {name} names racks that the fleet does not have: {compress(missing)}."
