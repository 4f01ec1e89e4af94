"""Start everything in one process, with an embedded NATS server.

The fleet is emulated, with four racks, unless a flag, the config or the log says otherwise. Started again on
its data folder, it continues: pass the same --jobs and --faults to play on from where they stopped. The
server's URL is new at each start, and is written to nats-url in that folder. It serves the console
on loopback, and writes that address to console-url.

Without --data-dir, the demo has a folder of its own, and erases its log at each start.
"""

import asyncio
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rackward.adapters.emulated.demo import DEMO_RACKS, DEMO_SPEED
from rackward.adapters.emulated.memos import Played, played
from rackward.adapters.emulated.script import PLAYER, Script
from rackward.cli.options import ClusterName, Listen, Sets
from rackward.cli.render import narration
from rackward.cli.render.screen import announce
from rackward.events.errors import InputError
from rackward.files.jobs import read_jobs
from rackward.operations.feedback import note
from rackward.operations.lifetime import Stop, run_until_stopped
from rackward.operations.server import demo_data_dir, local_url
from rackward.operations.serving.console_access import Access
from rackward.operations.serving.embedded import Playback, running
from rackward.operations.serving.setup import Setup, read_setup
from rackward.runtime.config.folders import CONSOLE_FILE, URL_FILE, default_data_dir
from rackward.runtime.log.follower import Log
from rackward.runtime.loops.script import SOURCE, is_done, play
from rackward.runtime.notify.notifier import Notifier
from rackward.runtime.tasks import tasks
from rackward.runtime.telemetry.pages import Address, parse_address

_MAX_RACKS = 50_000
_MAX_SPEED = 1e9
_POLL_SECONDS = 0.1


def up(
    racks: Annotated[
        int | None, Option(metavar="N", min=1, max=_MAX_RACKS, help="Emulate this many racks.")
    ] = None,
    topology: Annotated[
        Path | None, Option(metavar="FILE", help="Emulate the racks of a topology.conf or .yaml.")
    ] = None,
    jobs: Annotated[Path | None, Option(metavar="FILE", help="Jobs to submit at their times.")] = None,
    faults: Annotated[Path | None, Option(metavar="FILE", help="Faults to play at their times.")] = None,
    speed: Annotated[
        float | None, Option(metavar="X", help="Let files and timers run up to X times faster.")
    ] = None,
    demo: Annotated[bool, Option("--demo", help="Play made-up jobs and faults, and narrate.")] = False,
    exit_when_done: Annotated[
        bool, Option("--exit-when-done", help="Stop once the jobs have ended or none can go on.")
    ] = False,
    data_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Where the log is kept.  [default: ~/.local/share/rackward]")
    ] = None,
    cluster: ClusterName = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="The backend, and the policy for an empty log.")
    ] = None,
    sets: Sets = None,
    listen: Listen = None,
) -> None:
    inputs = {"--racks": racks, "--topology": topology, "--jobs": jobs, "--faults": faults}
    given = [flag for flag, value in inputs.items() if value is not None]
    if racks is not None and topology is not None:
        raise InputError("--racks and --topology each describe the fleet: give one of them.")
    if demo and given:
        raise InputError(f"--demo has its own fleet, jobs and faults: leave out {given[0]} or --demo.")
    if speed is not None and not 1 <= speed <= _MAX_SPEED:
        raise InputError(f"--speed {speed:g}: give a number from 1 (real time) to {_MAX_SPEED:,.0f}.")
    given += ["--demo"] * demo + ["--speed"] * (speed not in (None, 1))
    setup = read_setup(config, sets, DEMO_RACKS if demo else racks, topology, given)
    jobs_file = None if jobs is None else read_jobs(jobs, setup.config.settings.policy.gpus_per_node)
    note(*jobs_file.notes if jobs_file else ())
    plan = Playback(
        data_dir=data_dir or (demo_data_dir() if demo else default_data_dir()),
        cluster=cluster,
        fresh=demo and data_dir is None,
        demo=demo,
        jobs=jobs_file,
        faults=faults,
        speed=speed or (DEMO_SPEED if demo else 1.0),
        exit_when_done=exit_when_done,
    )
    address = None if listen is None else parse_address(listen)
    signalled = run_until_stopped(lambda stop: _serve(setup, plan, stop, address))
    if signalled and exit_when_done:
        raise typer.Exit(128 + signalled)  # a script must not take this for done


async def _serve(setup: Setup, plan: Playback, stop: Stop, listen: Address | None) -> None:
    async with running(setup, plan, listen) as (log, script, url, console):
        note(narration.ready(log, setup.config.kind, plan.data_dir / URL_FILE))
        if console:
            note(narration.console(console, plan.data_dir / CONSOLE_FILE, sys.stderr))
        found = local_url() == url and not os.environ.get("NATS_URL")
        flag = "" if found else f" --data-dir {shlex.quote(str(plan.data_dir))}"
        flag += f" --cluster {plan.cluster}" if plan.cluster else ""
        await _play(log, script, plan, flag, stop, console, setup.notifier)
    if plan.exit_when_done and not stop.signalled:
        announce(log, *narration.summary(log.cluster))


async def _play(
    log: Log,
    script: Script,
    plan: Playback,
    flag: str,
    stop: Stop,
    console: Access | None,
    notifier: Notifier,
) -> None:
    """`flag` is what another command needs to find this `up`."""

    async def finish(pacing: asyncio.Task[None] | None) -> None:
        while not is_done(log, script):  # noqa: ASYNC110 (coming to rest writes no commit to wait for)
            await asyncio.sleep(_POLL_SECONDS)
        if plan.demo:
            # A command's request is stamped with the last offset in the log, and would seem to have waited
            # for every jump since. So from here time passes as it is, with the offset on record.
            if pacing:
                pacing.cancel()
            if so_far := played(log.cluster, script.name):
                await log.report(SOURCE, [Played(so_far.steps, so_far.origin).memo(script.name)], PLAYER)
            where = narration.console(console, plan.data_dir / CONSOLE_FILE, sys.stdout) if console else ""
            narration.close_demo(log, None if plan.exit_when_done else flag, where)
        if plan.exit_when_done:
            if pacing:
                pacing.cancel()
            await notifier.flush()
            stop.ask()
        elif not plan.demo:
            announce(log, *narration.summary(log.cluster))
            note("The files have played. Still running; Ctrl-C stops.")

    async with tasks() as start:
        if plan.demo:
            narration.open_demo(log, plan.speed)
        elif len(script):
            start(narration.show_progress(log, script))
        elif not plan.exit_when_done:
            note(f"In another terminal, try `rackward status{flag}`. Ctrl-C stops.")
        start(play(log, script))
        await asyncio.sleep(0)  # time must not jump before the script has taken its origin
        pacing = start(log.clock.pace(plan.speed)) if plan.speed > 1 else None
        if len(script) or plan.exit_when_done:
            start(finish(pacing))
        await stop.wait()
