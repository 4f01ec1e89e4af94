"""What the emulated fleet assumes of jobs. docs/start/simulation.md gives the reasons."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from rackward.events.jobs import Seconds

# What the ranks of a hung job show. hard: a sign that no healthy job has. soft: one rank is behind.
Showing = Literal["hard", "soft", "none"]


class Physics(Struct, frozen=True, kw_only=True):
    restart_time: float = 300.0
    swap_time: Seconds | None = None  # the restart after a swap, or of ranks that carry on, if shorter
    split_penalty: Annotated[float, Meta(ge=0, le=100)] = 0.144
    # Of a hang, each from the last step.
    stall_time: Seconds = 60.0  # until a watcher says that the job has stalled, and has its evidence
    hang_limit: Seconds = 240.0  # until the limit that it has learned passes
    collective_timeout: Annotated[float, Meta(gt=0, le=86_400)] = 600.0  # until the job gives up by itself
    hang_evidence: Showing = "hard"
