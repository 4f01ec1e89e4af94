"""One Rackward process: some or all of the controllers and the backend, on one log."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager

import structlog

from rackward.adapters.base.protocol import Backend
from rackward.adapters.registry import SourceSetup
from rackward.controllers.roster import CONTROLLERS
from rackward.events.errors import RackwardError
from rackward.events.settings import Settings
from rackward.runtime.config.keys import ValidationTable
from rackward.runtime.log.follower import Log, seed, until
from rackward.runtime.loops.backend_calls import Reconciler
from rackward.runtime.loops.controllers import decide_forever
from rackward.runtime.loops.freshness import Freshness
from rackward.runtime.loops.heartbeats import watch_heartbeats
from rackward.runtime.loops.notices import tell_owners_forever
from rackward.runtime.loops.remedies import Remedies, Remedy
from rackward.runtime.loops.source_reports import watch_backend, watch_source
from rackward.runtime.loops.validations import Validations
from rackward.runtime.nats.lease import LeaseTerm, hold_lease
from rackward.runtime.tasks import tasks

PARTS = (*CONTROLLERS, "backend")
SNAPSHOT_EVERY = 5000  # events; on a large fleet more, since a snapshot holds up its process for longer

logger = structlog.get_logger()


@asynccontextmanager
async def serving(
    log: Log,
    settings: Settings,
    parts: Collection[str],
    kind: str,
    open_backend: Callable[[Log], Backend],
    *,
    alone: bool,
    sources: Sequence[SourceSetup] = (),
    remedy: Remedy | None = None,
    validation: ValidationTable | None = None,
) -> AsyncIterator[asyncio.Event]:
    """Runs `parts` on a loaded log for as long as the block lasts.

    `settings` seed an empty log. Unless this process is `alone` on the log, the backend waits for a lease.
    The event is set once the backend has reported or failed to: a log that is continued looks ready before.
    """
    remedies, term, stopping, heard = Remedies(log, remedy), LeaseTerm(), asyncio.Event(), asyncio.Event()
    log.in_charge = lambda: not stopping.is_set() and (alone or term.holds)

    async def drive() -> None:
        while True:
            await log.catch_up()
            backend = open_backend(log)
            async with tasks() as start:
                start(watch_heartbeats(log))
                start(remedies.take_orders())
                start(Validations(log, backend, validation).run(heard))
                for source in sources:
                    start(watch_source(log, source))
                start(_drive_forever(log, kind, backend, heard))
                # The last holder may wake and write what it saw long ago. Reopening corrects that.
                await (asyncio.Event().wait() if alone else log.wait_for_other_writer(kind))

    async with tasks() as start:
        start(log.follow())
        await seed(log, settings)
        if "backend" in parts:
            start(remedies.work())
            start(drive() if alone else hold_lease(log.stream, "backend", drive, term))
        if controllers := [name for name in parts if name in CONTROLLERS]:
            start(decide_forever(log, controllers))
        if "topology" in parts:
            start(_snapshot_forever(log))
        try:
            yield heard
        finally:
            stopping.set()


async def _drive_forever(log: Log, name: str, backend: Backend, heard: asyncio.Event) -> None:
    """Watches the backend and acts on it, and after each outage reads all of it before acting again."""
    slack = 1
    while True:
        freshness = Freshness(log, slack)
        async with tasks() as start:
            start(watch_backend(log, name, backend, freshness, heard))
            start(Reconciler(log, name, backend, freshness).run())
            start(tell_owners_forever(log, name, backend, freshness))
            await freshness.until_lost()
        logger.warning("this process stalled or lost NATS; reading the backend again", backend=name)
        # The reading itself may be what holds this process up, and it must end some time.
        slack = 2 * freshness.slack
        with log.clock.working():
            await log.catch_up()


async def _snapshot_forever(log: Log) -> None:
    while True:
        await until(log, lambda: log.unsaved >= max(SNAPSHOT_EVERY, len(log.cluster.nodes) // 5))
        try:
            await log.save()
        except RackwardError as error:  # only the next start is slower for it
            logger.warning("could not save a snapshot", why=str(error))
