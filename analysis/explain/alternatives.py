"""The alternatives that a decision has recorded, as sentences."""

from collections import defaultdict
from collections.abc import Mapping

from rackward.analysis.text import called, listed
from rackward.events.alternatives import Alternative, Code

_CAUSES = {
    # Of a rack
    "no_spares": "which had no spares to lend",
    "emptier": "and the fullest rack wins",
    "less_healthy": "which was as full, with fewer healthy nodes",
    "riskier": "which was as full, and whose idle nodes had more risk",
    "safer": "which was as full, and is left for large jobs since its idle nodes had less risk",
    "name": "which was as good, and is later by name",
    "other_switch": "which was as full, but under another switch than the job's other slices",
    "restricted": ", among those that the job may use",
    "rack_incident": "it had an incident",
    "maintenance": "it was in maintenance",
    "split_slice": "the slice lay in several racks",
    # Of a job
    "foreign": "not managed by Rackward",
    "not_restart_safe": "not restart-safe",
    "interactive": "interactive",
    "protected": "protected by {host}{detail}",
    "stop_failed": "left alone for a while, after a stop that failed",
    "busy": "being started, repaired or moved",
    "not_borrower": "not a borrower, under the pool's policy",
    "shares_node": "on a node with a job that may not be stopped",
    "nodes_unusable": "on nodes that this repair could not have",
    "higher_priority": "of higher priority",
    "higher_host_priority": "of higher priority in {host}",
    "ends_soon": "too near the time limit for a move to pay",
    "move_cooldown": "moved within move_cooldown",
    "service_budget": "a replica that its service could not spare",
    "daily_moves": "at max_moves_per_day",
    "other_is_stopping": "another borrower was stopping already",
    "costs_more": "costlier to stop",
    "on_riskier_nodes": "as costly to stop, and on a riskier node",
    "older": "as costly to stop, and submitted earlier",
    "not_needed": "a larger borrower's nodes were enough",
}
_USES = {
    "own": "its own",
    "in_doubt": "awaiting a health verdict",
    "in_use": "in use",
    "planned": "held for another job",
    "restricted": "not allowed",
    "taken": "given to another repair",
}


def sentence_for(lost: Alternative, host: str) -> str:
    """A code from a later version still reads, as its name and figures."""
    data = lost.data
    if lost.code not in Code.__members__:
        return " ".join(
            filter(None, [lost.code, *lost.names, lost.why, *(f"{k}={v}" for k, v in data.items())])
        )
    has, needs = data.get("has", 0), data.get("needs")
    uses = {use: n for use, n in data.items() if isinstance(n, int) and use not in ("has", "needs")}
    words = {
        "host": host,
        "names": _some(lost.names, lost.count),
        "jobs": jobs_in_words(lost),
        "why": cause_in_words(lost.why, str(data.get("detail", "")), host),
        "detail": f": {data['detail']}" if "detail" in data else "",
        "slice_nodes": "an idle node" if data.get("slice") == 1 else f"{data.get('slice')} idle nodes",
        "closest": f"; {lost.names[0]} came closest, with {has} that it may use" if lost.names else "",
        "idle": f"only {has} of the {needs} idle nodes needed" if has else "no idle node",
        "uses": uses_in_words(uses),
    }
    return Code[lost.code].value.format_map(defaultdict(str, {**data, **words}))


def jobs_in_words(lost: Alternative) -> str:
    return _some(tuple(map(called, lost.names)), lost.count)


def cause_in_words(why: str, detail: str, host: str) -> str:
    return _CAUSES[why].format(host=host, detail=detail and f": {detail}") if why in _CAUSES else why


def uses_in_words(counts: Mapping[str, int]) -> str:
    """What a rack's nodes are doing, the commonest use first."""
    return listed(
        [f"{counts[use]} {_USES.get(use, use)}" for use in sorted(counts, key=lambda use: -counts[use])], 12
    )


def _some(names: tuple[str, ...], count: int) -> str:
    return listed([*names, f"{count - len(names):,} more"] if count > len(names) else names, len(names) + 1)
