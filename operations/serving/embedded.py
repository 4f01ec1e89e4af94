"""The life of `up`: the embedded server, the controllers, and the files that it plays."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.emulated.demo import demo_script
from rackward.adapters.emulated.script import Script
from rackward.adapters.registry import backend_module
from rackward.events.facts import PolicyRequested
from rackward.files.faults import read_faults
from rackward.files.jobs import JobsFile
from rackward.files.topology import Topology
from rackward.operations.feedback import note
from rackward.operations.mode_changes import unknown_racks
from rackward.operations.serving.console_access import Access
from rackward.operations.serving.console_child import console_access, keep_console
from rackward.operations.serving.process import fleet_of, loaded, served
from rackward.operations.serving.setup import Setup
from rackward.runtime.embedded.server import embedded_server, has_store, publish_url
from rackward.runtime.log.follower import Log, until
from rackward.runtime.loops.script import carry_over
from rackward.runtime.loops.source_reports import describe
from rackward.runtime.nats.options import NatsOptions
from rackward.runtime.service import PARTS
from rackward.runtime.tasks import tasks
from rackward.runtime.telemetry.pages import Address
from rackward.runtime.telemetry.session import monitored
from rackward.state.cluster import Cluster

_LIFT_SECONDS = 20.0
_ELSEWHERE = "use another --data-dir"


@dataclass(frozen=True)
class Playback:
    """Where `up` keeps its log, and what it plays."""

    data_dir: Path
    cluster: str | None
    fresh: bool  # whether the log there is erased first
    demo: bool
    jobs: JobsFile | None
    faults: Path | None
    speed: float
    exit_when_done: bool


@asynccontextmanager
async def running(
    setup: Setup, plan: Playback, listen: Address | None
) -> AsyncIterator[tuple[Log, Script, str, Access | None]]:
    """Once the cluster is ready, gives its log, what is left to play, the server's URL and the console's."""
    # Faults are checked against the fleet. Where an earlier log may have a say in that, they must wait.
    script = None
    if plan.fresh or not has_store(plan.data_dir):
        script = _script(plan, setup.fleet(Cluster(), _ELSEWHERE))
    name = setup.config.cluster if setup.config.names_cluster else "demo" if plan.fresh else None
    async with (
        monitored(listen) as telemetry,
        embedded_server(plan.data_dir, fresh=plan.fresh) as url,
        console_access(plan.data_dir) as console,
        loaded(NatsOptions(url=url), plan.cluster or name, telemetry.tracing) as log,
        telemetry.measuring(log, PARTS, setup.config.names_in_metrics),
    ):
        setup.notifier.console = setup.config.console_url or (console.link if console else "")
        fleet = await fleet_of(log, setup, "--racks, --topology or --config", _ELSEWHERE)
        script = _script(plan, fleet) if script is None else script
        async with served(log, setup, fleet, PARTS, alone=True) as heard:
            await heard.wait()
            await until(log, lambda: _is_ready(log.cluster))
            publish_url(plan.data_dir, url)
            telemetry.serves = log
            note(*unknown_racks(log.cluster.racks, log.cluster.settings))
            if played := await carry_over(log, script):
                note(
                    f"This log has played {played:,} of the files' {len(script):,} submissions and verdicts, "
                    f"so only the rest play. To play them all, {_ELSEWHERE}."
                )
            async with tasks() as start:
                if console:
                    start(keep_console(console, plan.data_dir, log.stream.cluster))
                yield log, script, url, console
        if any(pool.writes for pool in log.cluster.pools.values()):
            await _lift_lapsing(setup)


async def _lift_lapsing(setup: Setup) -> None:
    """`up` has no watchdog, so on a backend whose fences do not lapse it lifts them as it ends."""
    config = setup.config
    if (lift := getattr(backend_module(config.kind), "lift_lapsing", None)) is None:
        return
    try:
        async with asyncio.timeout(_LIFT_SECONDS):
            await lift(config.options)
    except (RefusedError, TimeoutError) as error:
        note(f"Spares are still fenced ({describe(error)}). `rackward release --config FILE` lifts them.")


def _script(plan: Playback, fleet: Topology | None) -> Script:
    if plan.demo:
        return demo_script()
    faults = []
    if plan.faults is not None and fleet is not None:
        notes: list[str] = []
        origin = plan.jobs.origin if plan.jobs else None
        faults = read_faults(plan.faults, fleet.nodes, origin, notes, fleet.left_out)
        note(*notes)
    return Script(plan.jobs.submissions, faults, plan.jobs.origin) if plan.jobs else Script([], faults)


def _is_ready(cluster: Cluster) -> bool:
    """A backend that is down counts too, so that `status` can say so."""
    source = cluster.ledger.source
    setting = any(isinstance(asked.request, PolicyRequested) for asked in cluster.inbox.values())
    return (cluster.ready or (source is not None and source.lost)) and not cluster.unracked and not setting
