"""What a replay of a recorded log or history has to assume, as sentences with counts."""

from collections.abc import Mapping

from msgspec import Struct

from rackward.analysis.text import counted

# What is counted, and what is assumed of it.
_ASSUMED = {
    "work_as_run": ("job", "from sacct: the time run is the work, and counts as useful, however it ended."),
    "gpus_not_known": (
        "job",
        "of one node with no count of GPUs: it takes the whole node. AllocTRES has them.",
    ),
    "parts_of_several": (
        "job",
        "with a part of each of several nodes: simulated on whole nodes, so the fleet is fuller than it was. "
        "Recorded useful node-hours and nodes in use count only the GPUs.",
    ),
    "time_limits": ("job", "with a time limit: the scheduler plans by it, and the job always does its work."),
    "faults_added": ("fault", "played: on top of those whose cost is already in the recorded run times."),
    "work_stated": ("job", "with a duration in the log: that is the work."),
    "work_inferred": (
        "job",
        "that ended: the work is the time run, less stalls, restarts, split_penalty, and what faults undid "
        "since the last checkpoint (hourly, unless stated).",
    ),
    "cut_short": (
        "job",
        "cancelled, failed or timed out: the work done counts as a finished job, on both sides.",
    ),
    "never_ran": ("job", "that ended without a start: left out, on both sides."),
    "running_at_start": ("job", "running at the start: begun then, on the same nodes."),
    "running_at_end": (
        "job",
        "unfinished at the end: the work is the time since the start plus the median job's, "
        "within the time limit.",
    ),
    "never_started": ("job", "rejected, or still queued at the end: the work is the median job's."),
    "hosted": (
        "hosted job",
        "placed by an emulated scheduler with no fair share, which takes the recorded nodes if it may, "
        "or else the first that fit. `--policy block` shows what that scheduler alone changes.",
    ),
    "foreign": (
        "foreign job",
        "placed by an emulated scheduler, run as long as recorded, and stopped only if a rule opts them in.",
    ),
    "partial": (
        "partial job",
        "that may share nodes: each node in such use is taken for as long and never cleared. "
        "They count in node-hours, and not in jobs or waits.",
    ),
    "held_by_host": ("job", "pending for another reason than a lack of nodes: pending as long."),
    "constrained": ("job", "with limits on racks, nodes, stops or repair: the limits hold throughout."),
    "launched": ("job", "under `launch`: repaired as any other, with no standbys."),
    "faults": ("fault", "of a node: the same node is down from verdict to return, whatever runs on it."),
    "hangs": (
        "hang",
        "of a job: the same rank freezes at the same time, if the job runs then, with the same evidence. "
        "Under `block` and `naive` it lasts for collective_timeout.",
    ),
    "drains": ("drain", "of a node: at the same times, and toward no risk."),
    "quarantines": ("quarantine", "of a node: not replayed, since each policy decides on its own."),
    "cordons": ("period", "of a node cordoned, suspect, proving or silent: it takes no new work meanwhile."),
    "windows": ("maintenance window", "of a rack: announced, opened and ended at the same times."),
    "nodes_came": ("arrival", "of a node, new or in another rack: at the same times."),
    "nodes_went": ("removal", "of a node: played as a fault."),
    "policy_changes": ("change", "of policy: one policy holds throughout, by default the last."),
    "pauses": ("pause", "by an operator, or a scheduler that did not answer: Rackward acts throughout."),
    "validation": ("test", "in [validation]: it is never run, so a repaired node takes work at once."),
    "features_off": (
        "feature",
        "of lend_spares, hot_swap and defrag off in the policy: off under `rackward` too, "
        "unless --set or --config turns it on.",
    ),
}


class Assumption(Struct, frozen=True):
    code: str
    count: int
    text: str


def assumptions(counts: Mapping[str, int]) -> list[Assumption]:
    return [
        Assumption(code, count, f"{counted(count, noun)} {rest}")
        for code, (noun, rest) in _ASSUMED.items()
        if (count := counts.get(code, 0))
    ]
