"""The emulated host behind the backend protocol."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from rackward.adapters.base.protocol import JobIntent, Notice, Runtime
from rackward.adapters.base.shell_tester import ShellTester
from rackward.adapters.emulated.fleet import Fleet
from rackward.adapters.emulated.from_log import follow_log, restore
from rackward.adapters.emulated.host import Host
from rackward.events.facts import Fact
from rackward.events.jobs import Seconds
from rackward.events.settings import about
from rackward.files.topology import Topology, emulated_topology, read_topology
from rackward.progress.watcher import SUMMARY_EVERY
from rackward.state.cluster import Changes, Cluster
from rackward.state.fences import RackFence

DEFAULT_RACKS = 4


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """With neither `racks` nor `topology`, the fleet is the one in the log, or else four racks."""

    racks: Annotated[
        Annotated[int, Meta(ge=1, le=50_000)] | None,
        about("Racks `r001` and up, each with `rack_size` nodes. By default the log's fleet, else 4."),
    ] = None
    topology: Annotated[str | None, about("A topology file, in place of `racks`.")] = None
    delay: Annotated[Seconds, about("How long the emulated fleet takes to act.")] = 0.0
    refuse: Annotated[float, Meta(ge=0, le=1), about("The share of actions that it refuses.")] = 0.0
    repair: Annotated[
        Literal["rank", "requeue"],
        about("Whether it can replace one rank's node, or only requeue the whole job."),
    ] = "rank"


class Emulated:
    def __init__(self, host: Host, runtime: Runtime) -> None:
        self.host, self._runtime = host, runtime
        self.tester = ShellTester()
        self._wakeup = asyncio.Event()

    async def watch(self) -> AsyncGenerator[Sequence[Fact], None]:
        host, runtime = self.host, self._runtime
        with runtime.listen(self._follow_log):
            self._follow_log(Changes(set(runtime.cluster.jobs), set(runtime.cluster.nodes), everything=True))
            yield host.fleet.full_report(runtime.now())
            # Summaries go by the real clock, so that `--speed` does not multiply them.
            loop = asyncio.get_running_loop()
            summary = loop.call_later(SUMMARY_EVERY, self._wakeup.set)
            while True:
                if facts := host.advance(now := runtime.now()):
                    yield facts
                elif loop.time() >= summary.when():
                    host.fleet.tell_all_steps(now)
                    summary = loop.call_later(SUMMARY_EVERY, self._wakeup.set)
                else:
                    await runtime.wait(self._wakeup, host.next_time())

    async def reconcile(self, intent: JobIntent | RackFence) -> Sequence[Fact]:
        self._wakeup.set()
        self.host.reconcile(intent, self._runtime.now())
        return ()

    async def tell(self, notice: Notice) -> None:
        """Its jobs' owners read `rackward status`."""

    async def release(self, pool: str, return_nodes: bool) -> None:
        self._wakeup.set()
        self.host.release(pool, self._runtime.now(), return_nodes)

    async def resume(self, pool: str) -> None:
        self.host.resume(pool)

    def _follow_log(self, changes: Changes) -> None:
        follow_log(self.host, self._runtime.cluster, changes, self._runtime.now())
        self._wakeup.set()


def fleet_topology(options: Options, cluster: Cluster) -> Topology:
    if options.topology is not None:
        return read_topology(options.topology)
    if options.racks is None and cluster.racks:
        racks = {rack.name: tuple(rack.nodes) for rack in cluster.racks.values()}
        return Topology(racks, {rack.name: rack.switch for rack in cluster.racks.values()})
    return emulated_topology(options.racks or DEFAULT_RACKS, cluster.settings.policy.rack_size)


def open_backend(options: Options, runtime: Runtime) -> Emulated:
    return emulate(fleet_topology(options, runtime.cluster), options, runtime)


def emulate(topology: Topology, options: Options, runtime: Runtime) -> Emulated:
    host = Host(Fleet(topology.racks, topology.switches), options.delay, options.refuse, options.repair)
    restore(host, runtime.cluster, runtime.now())
    return Emulated(host, runtime)
