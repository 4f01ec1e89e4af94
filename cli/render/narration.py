"""What `up` says while it runs: that it is ready, how far it is, the demo's story, and a summary."""

import asyncio
import shlex
import shutil
import sys
from pathlib import Path
from typing import TextIO

from rackward.adapters.emulated.script import Script
from rackward.analysis.pools import modes_of
from rackward.analysis.story import tell
from rackward.analysis.text import called, counted, listed, plain
from rackward.cli.render.rack_map import print_status
from rackward.cli.render.screen import say
from rackward.operations.feedback import progress
from rackward.operations.serving.console_access import Access
from rackward.runtime.log.follower import Log
from rackward.runtime.loops.script import jobs_left, steps_played
from rackward.state.cluster import Cluster
from rackward.state.views import job_state

_NAMED_JOBS = 5
_POLL_SECONDS = 0.25
_TO_TRY = (
    "status",
    "goodput",
    "node hang r004-n02",
    "node fail r002-n05",
    "submit mine --nodes 2 --restart-safe",
    "hosts llm",
    "tail --from-start --job llm",
)


def ready(log: Log, kind: str, url_file: Path) -> str:
    cluster = log.cluster
    fleet = f"{counted(len(cluster.racks), 'rack')}, {counted(cluster.size.total(), 'node')}"
    return (
        f"Cluster {log.stream.cluster} is ready: {fleet}, {kind} backend, {modes_of(cluster)}. "
        f"Its URL is in {url_file}."
    )


def console(access: Access, url_file: Path | None, output: TextIO) -> str:
    """The address holds the token, and what is not a terminal may be a log that others read."""
    if output.isatty():
        return f"The console is at {access.url}"
    return plain(f"The console's address is in {url_file}.")


async def show_progress(log: Log, script: Script) -> None:
    total, unit = (len(script.jobs), "jobs ended") if script.jobs else (len(script), "verdicts")
    with progress("Playing", total, unit) as shown:
        while (done := total - jobs_left(log, script) if script.jobs else steps_played(log, script)) < total:
            shown.reached(done)
            await asyncio.sleep(_POLL_SECONDS)


def summary(cluster: Cluster) -> list[str]:
    """Of the whole log, earlier runs included."""
    totals = cluster.ledger.totals
    ends = [f"{totals[end]:,} {end}" for end in ("failed", "cancelled", "rejected") if totals.get(end)]
    finished = f"{totals.get('finished', 0):,} of {counted(totals.get('submitted', 0), 'job')} finished"
    steps = [
        counted(totals.get(f"{step.replace(' ', '_')}s", 0), step)
        for step in ("swap", "reclaim", "slice move", "defrag move")
    ]
    steps += (counted(totals[f"{step}s"], step) for step in ("shrink", "growth") if totals.get(f"{step}s"))
    lines = [f"{', '.join([finished, *ends])}; {', '.join(steps)}."]
    live = [job for job in cluster.in_order(cluster.jobs) if job.phase != "ended"]
    waiting = [called(job.id) for job in live if job_state(job) == "queued"]
    if running := len(live) - len(waiting):
        lines.append(f"{counted(running, 'job')} still {'has' if running == 1 else 'have'} nodes.")
    if waiting:
        names = listed(waiting, _NAMED_JOBS)
        lines.append(f"{counted(len(waiting), 'job')} cannot start as the fleet is now: {names}.")
    return lines


def open_demo(log: Log, speed: float) -> None:
    def narrate(_: object) -> None:
        assert log.last_entry
        say(tell(log.last_entry, log.cluster, brief=True))

    print(
        "The jobs and faults are made up; every decision is the real controllers'. "
        f"Time runs up to {speed:g} times faster.\n",
        flush=True,
    )
    log.listen(narrate)


def close_demo(log: Log, flag: str | None, where: str) -> None:
    """`flag` is what commands need to find the demo, or None if it is about to stop.

    `where` leads to the console.
    """
    print()
    print_status(log.cluster, log.now())
    if flag is not None:
        print("\nThe demo keeps running until Ctrl-C. In a second terminal, try:\n")
        for command in _TO_TRY:
            print(f"  {_program()} {command}{flag}")
        if where:
            print(f"\n{where}")
    print(flush=True)


def _program() -> str:
    """`make demo` runs the command from a virtual environment that is not on PATH."""
    return "rackward" if shutil.which("rackward") else shlex.quote(sys.argv[0])
