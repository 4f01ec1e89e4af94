"""The life of a process that serves a log, which `up` and `run` share."""

import asyncio
import gc
import math
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

from rackward.events.errors import InputError, RackwardError
from rackward.events.facts import PolicyRequested
from rackward.files.topology import Topology
from rackward.operations.feedback import note, progress
from rackward.operations.lifetime import Stop
from rackward.operations.mode_changes import pending_settings
from rackward.operations.serving.setup import Setup
from rackward.runtime.config.display import differences
from rackward.runtime.log.audit import warn_of_damage
from rackward.runtime.log.follower import Log
from rackward.runtime.log.high_water import guarded, lost_mark
from rackward.runtime.log.requests import SOURCE, who
from rackward.runtime.log.tracing import Tracing
from rackward.runtime.loops.remedies import remedy_of
from rackward.runtime.nats.options import NatsOptions, redact
from rackward.runtime.nats.stream import Stream
from rackward.runtime.service import serving
from rackward.runtime.tasks import tasks
from rackward.runtime.telemetry.pages import Address
from rackward.runtime.telemetry.session import monitored

_SAVE_SECONDS = 10.0


async def run_on_server(
    setup: Setup, options: NatsOptions, cluster: str, parts: list[str], stop: Stop, listen: Address | None
) -> None:
    async with (
        monitored(listen) as telemetry,
        loaded(options, cluster, telemetry.tracing) as log,
        telemetry.measuring(log, parts, setup.config.names_in_metrics),
    ):
        fleet = None
        if "backend" in parts:
            fleet = await fleet_of(
                log, setup, "`racks` or `topology` in [backend]", "use another cluster name"
            )
        async with served(log, setup, fleet, parts, alone=False), tasks() as start:
            start(warn_of_damage(log.stream, log.snapshot_seq))
            telemetry.serves = log
            note(f"Running {', '.join(parts)} for cluster {cluster} on {redact(options.url)}.")
            await stop.wait()


async def fleet_of(log: Log, setup: Setup, naming: str, elsewhere: str) -> Topology | None:
    """The fleet to emulate, if any. One that was lost with the log is not made up anew.

    It refuses before anything is written, so that the next start still finds the loss, and pauses.
    """
    fleet, named = setup.fleet(log.cluster, elsewhere), setup.racks or setup.topology
    if fleet and not named and log.cluster.ledger.source is None and (lost := await lost_mark(log.stream)):
        raise InputError(
            f"the log had reached sequence {lost.seq}, and has lost the commits that describe the fleet.\n"
            f"Name the fleet with {naming}, or {elsewhere} and restore a backup there."
        )
    return fleet


@asynccontextmanager
async def loaded(
    options: NatsOptions, cluster: str | None, tracing: Tracing | None = None
) -> AsyncIterator[Log]:
    stream = await Stream.open(options, cluster, create=True, patience=math.inf)
    try:
        log = Log(stream, tracing)
        with progress("Reading the log", await stream.last_seq()) as shown:
            await log.load(shown.reached)
        gc.freeze()  # so that no later collection holds up a repair to go through the modules and the state
        yield log
    finally:
        await stream.close()


@asynccontextmanager
async def served(
    log: Log, setup: Setup, fleet: Topology | None, parts: Collection[str], *, alone: bool
) -> AsyncIterator[asyncio.Event]:
    """Runs `parts`, and gives an event that is set once the backend has reported or failed to."""
    notes: list[str] = []
    settings = setup.settings(log.cluster, notes)
    notes += setup.disagreement(log.cluster), setup.untested(log.cluster) if "backend" in parts else ""
    note(*filter(None, notes))
    config, opener = setup.config, setup.opener(fleet)
    async with (
        guarded(log, settings),
        setup.notifier.running(log, alone=alone),
        serving(
            log,
            settings,
            parts,
            config.kind,
            opener,
            alone=alone,
            sources=config.sources,
            remedy=remedy_of(config, log),
            validation=config.validation,
        ) as heard,
    ):
        # Looked at again, since another process may have seeded the log first.
        settings = setup.settings(log.cluster)
        if changes := differences(pending_settings(log.cluster) or settings, settings):
            note(f"--set changes the policy of cluster {log.stream.cluster}: {'; '.join(changes)}.")
            await log.report(SOURCE, [PolicyRequested(settings, note="--set")], who())
        yield heard
    if "topology" in parts and log.cluster.seq > log.snapshot_seq:
        await _save_on_the_way_out(log)


async def _save_on_the_way_out(log: Log) -> None:
    if log.stream.jetstream.connection.is_up:  # a stop must not wait for a server that is down
        with suppress(RackwardError, TimeoutError):
            async with asyncio.timeout(_SAVE_SECONDS):
                await log.save()
            return
    note("Could not save a snapshot. The log is whole, and only the next start is slower.")
