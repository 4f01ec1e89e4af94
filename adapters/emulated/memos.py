"""What the emulated fleet keeps in the log for itself. The core stores it, and never reads it."""

from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rackward.events.facts import MemoKept
from rackward.events.jobs import JobSpec
from rackward.state.cluster import Cluster

_SCRIPT = "script "
_HANG = "hang "


def duration_of(spec: JobSpec) -> float | None:
    """The progress after which the job ends. A real cluster does not know it."""
    return spec.emulated.get("duration")


def with_duration(spec: JobSpec, seconds: float) -> JobSpec:
    return replace(spec, emulated=spec.emulated | {"duration": seconds})


def overruns(spec: JobSpec) -> bool:
    """Whether it does all its work even past its time limit, which then only informs the scheduler."""
    return bool(spec.emulated.get("overruns"))


def checkpoint_interval_of(spec: JobSpec) -> float:
    return spec.emulated.get("checkpoint_interval", 3600.0)


def keeps_state(spec: JobSpec) -> bool:
    """Whether its other ranks carry on through a swap or a resize."""
    return bool(spec.emulated.get("keeps_state"))


def saves_on_stop(spec: JobSpec) -> bool:
    """One that is watched, and asks for no signal, has only its regular checkpoints."""
    return not spec.progress or bool(spec.signal) or spec.confirms


def hang_memo(node: str, at: float, seconds: float | None = None) -> MemoKept:
    """Freezes the ranks on `node`, for `seconds` at most. `at` only tells one hang from the last."""
    return MemoKept(_HANG + node, {"at": at} if seconds is None else {"at": at, "seconds": seconds})


def hung_node(key: str) -> str:
    """The node that a memo with this key freezes, if it does."""
    return key.removeprefix(_HANG) if key.startswith(_HANG) else ""


class Played(Struct, frozen=True, omit_defaults=True):
    """`up` has played this many steps of its jobs and faults files, whose time zero is `origin`."""

    steps: int
    origin: float
    # For a later `up` to know these rows again in edited files.
    times: tuple[float, ...] = ()  # the files' time for each job and verdict since the last memo
    epoch: float | None = None  # the timestamp that the files count from, if they have timestamps

    def memo(self, script: str) -> MemoKept:
        return MemoKept(_SCRIPT + script, msgspec.to_builtins(self))

    @classmethod
    def read(cls, figures: object) -> Self | None:
        try:
            return msgspec.convert(figures, cls, strict=False)  # the log has every figure as a float
        except msgspec.ValidationError:
            return None


def played(cluster: Cluster, script: str) -> Played | None:
    return Played.read(cluster.ledger.memos.get(_SCRIPT + script))


def has_played_others(cluster: Cluster, script: str) -> bool:
    return any(key.startswith(_SCRIPT) and key != _SCRIPT + script for key in cluster.ledger.memos)
