"""What a backend implements, and what it is given. docs/develop/backends.md shows how to write one."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct

from rackward.adapters.base.validation import Tester
from rackward.events.facts import Fact
from rackward.events.jobs import JobSpec
from rackward.events.roles import Roles
from rackward.state.cluster import Changes, Cluster
from rackward.state.fences import RackFence


class JobIntent(Struct, frozen=True, kw_only=True):
    """How one job should be. Reports echo `generation` once the backend has made it so.

    run: on `nodes`, in rank order. Where a rank is None, the job waits and keeps the others. For a job with
    `spec.min_nodes`, they may be fewer or more than before, by whole slices.
    stop: saved and off its nodes by `due`, or with `force` at once, and held until the next intent.
    queue: off its nodes; a hosted job goes back to the host's queue with nothing of Rackward's on it.
    With `Terms.requeues`, it waits there at the size of `spec`, and any `nodes` are kept for it.
    end: cancelled.

    Leave the job as it is, and report it, if this generation or a later one is carried out, if it has exited
    (but see `restarted`), or if the host has started it since `basis`. In the last two cases, echo this
    generation. Keep the generation on the host, so that a new adapter can read it.
    """

    job: str
    pool: str
    generation: int
    want: Literal["run", "stop", "queue", "end"]
    spec: JobSpec
    roles: Roles
    nodes: tuple[str | None, ...] = ()
    due: float = 0.0
    force: bool = False
    # An exited job is started again only if this is above the generation that it exited at.
    restarted: int = 0
    # The revision that this was decided on. If the host has started the job by itself since, that stands.
    basis: int = 0
    reason: str = ""


class Notice(Struct, frozen=True):
    """What a job's owner is to be told. It replaces the job's last notice, and no topic takes that back.

    waiting: Rackward has no nodes for it yet. rejected: it never will. degraded: a rank is lost or missing.
    stuck: the backend does not carry out its intent. protected: Rackward will not stop or repair it.
    stalled: it makes no step. hung: it was restarted for that. unwatched: its progress cannot be seen.
    """

    job: str
    pool: str
    topic: Literal[
        "", "waiting", "rejected", "degraded", "stuck", "protected", "stalled", "hung", "unwatched"
    ]
    text: str = ""
    cause: str = ""  # of a wait, in a word: what `explain --json` calls blocked_by
    options: tuple[str, ...] = ()  # opt-in words, any of which would shorten the wait, such as slice=8


class Mark(Struct, frozen=True):
    """Something on the host that Rackward has set, or that waits for it: a line of `release --dry-run`."""

    pool: str
    text: str
    stays: bool = False  # a release leaves it so: a faulty node, or a gang that could not run whole
    is_job: bool = False  # `return_nodes` does not undo it


class RefusedError(Exception):
    """The backend will not do it now. The runtime records why, and tries again later.

    `nodes` are those of a job's intent that do not take it, so that Rackward can choose others.
    """

    def __init__(self, why: str, nodes: Iterable[str] = ()) -> None:
        super().__init__(why)
        self.nodes = tuple(nodes)


class ReleasedError(Exception):
    """The backend has the marker of a release for this pool, so nothing was written."""


class Source(Protocol):
    """The read half of an adapter: all that observe mode uses."""

    def watch(self) -> AsyncGenerator[Sequence[Fact], None]:
        """Batches of facts, for ever. Those that the log has already are dropped.

        A batch that ends with `SourceSynced` is complete: any node, job or signal of this source that it
        leaves out is gone. The first batch must be one. If this raises, the source counts as silent.

        A job's id is never reused, `JobSubmitted` comes before its other facts, and its revisions go on
        rising across a restart. A rank that is not running has None for its node. Signals are named
        SOURCE:NAME, or a complete batch cannot clear them. Facts of a job's progress have no revision, so
        they come once and in order, and a `JobStalled` whose limit has passed comes every two minutes.
        """


class Backend(Source, Protocol):
    async def reconcile(self, intent: JobIntent | RackFence) -> Sequence[Fact]:
        """Takes the next steps toward `intent`. It is called until a report echoes the generation."""

    async def tell(self, notice: Notice) -> None:
        """Shows it where the job's owner looks. It may come again, or for a job that is gone."""

    async def release(self, pool: str, return_nodes: bool) -> None:
        """Undoes all that was set for `pool`, and leaves a marker that makes `reconcile` refuse.

        Faulty nodes stay out, by the host's ordinary means, unless `return_nodes`.
        """

    async def resume(self, pool: str) -> None:
        """Removes that marker."""


@runtime_checkable
class RunsTests(Protocol):
    """A backend that can run the site's test on its nodes."""

    @property
    def tester(self) -> Tester: ...


class Runtime(Protocol):
    """The runtime, as a backend sees it."""

    @property
    def cluster(self) -> Cluster:
        """The state, to read only."""

    def now(self) -> float: ...

    def in_charge(self) -> bool:
        """False in a process that is stopping, or whose lease has run out. Ask just before stopping a job."""

    async def wait(self, wakeup: asyncio.Event, until: float | None) -> None:
        """Returns once `wakeup` is set, and clears it, or at the time `until`."""

    def listen(self, listener: Callable[[Changes], None]) -> ExitStack:
        """Calls `listener` after each commit is folded, until the end of any `with` on the result."""
