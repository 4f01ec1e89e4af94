"""Serve the console, a live page about the cluster.

It only reads the log. It listens on loopback, and gives no data without the token in its address. That
address is printed only to a terminal, and otherwise written to a file that only you can read.
RACKWARD_CONSOLE_TOKEN fixes the token. `up` serves a console of its own.
"""

import asyncio
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from rackward.cli.options import LogFile, ServerFlags, typed
from rackward.cli.render import narration
from rackward.cli.render.screen import say
from rackward.console.aim import Aim
from rackward.console.feed import Feed
from rackward.console.server import host_name, serving
from rackward.events.commit import Entry
from rackward.events.errors import InputError, shown
from rackward.events.subjects import DEFAULT_CLUSTER
from rackward.files.lines import STANDARD_STREAM
from rackward.operations.feedback import note
from rackward.operations.lifetime import Stop, run_until_stopped
from rackward.operations.log.following import Following
from rackward.operations.log.sound_part import read_sound_part
from rackward.operations.log.source import FileSource, log_name
from rackward.operations.serving.console_access import (
    TOKEN_VARIABLE,
    Access,
    fixed_token,
    open_access,
    publish,
    refuse_other_file,
)
from rackward.operations.serving.console_child import inherited_access, lower_priority
from rackward.runtime.config.folders import cache_dir
from rackward.runtime.tasks import tasks
from rackward.runtime.telemetry.pages import parse_address
from rackward.state.cluster import Cluster


def console(
    server: ServerFlags,
    log: LogFile = None,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Where to listen.  [default: a free port on 127.0.0.1]")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Answer to this name too, for a proxy. It may repeat.")
    ] = None,
    url_file: Annotated[
        Path | None, Option(metavar="FILE", help="Keep the address here, and use it again at the next start.")
    ] = None,
) -> None:
    address = None if listen is None else parse_address(listen)
    hosts = [_host(name) for name in allow_host or ()]
    if address and (own := host_name(address.host)):
        hosts.append(own)
    if url_file:
        refuse_other_file(url_file)
    inherited = inherited_access()
    access = inherited or open_access(address, url_file)
    lower_priority()

    async def serve(stop: Stop) -> None:
        feed = Feed(log_name(log), live=log is None)
        async with tasks() as start:
            if log is None:
                following = Following(server, feed)
                start(following.run())
                await following.opened.wait()
                if following.cluster and following.cluster != DEFAULT_CLUSTER:
                    feed.aim = Aim(cluster=following.cluster)
            else:
                feed.aim = Aim(export="FILE" if log == STANDARD_STREAM else typed(str(log.absolute())))
                start(_read_export(log, feed, opened := asyncio.Event()))
                await opened.wait()
            async with serving(access.listener, feed, access.token, hosts):
                start(feed.publish())
                with _announced(None if inherited else access, url_file):
                    await stop.wait()

    with access.listener:
        run_until_stopped(serve)


def _host(name: str) -> str:
    if (host := host_name(name)) is None:
        raise InputError(f"--allow-host {shown(name)}: give a host name, such as rackward.example.org.")
    return host


async def _read_export(path: Path, feed: Feed, opened: asyncio.Event) -> None:
    source = FileSource(path)

    def apply(cluster: Cluster, entry: Entry) -> None:
        feed.take_from_export(cluster, entry, source.share_read)
        opened.set()

    _, damage = await read_sound_part(source, apply, feed.begin)
    feed.end_export(str(damage or ""))
    if damage:
        note(f"The console shows the sound part of the log. {damage}")


@contextmanager
def _announced(access: Access | None, url_file: Path | None) -> Iterator[None]:
    passing = None
    if access:
        if url_file is None and not sys.stdout.isatty() and not fixed_token():
            url_file = passing = cache_dir() / f"console-url-{os.getpid()}"
        if url_file:
            publish(access, url_file)
        if url_file or sys.stdout.isatty():
            say([narration.console(access, url_file, sys.stdout)])
        else:
            say([f"The console is at {access.link}?token=TOKEN, with the token in {TOKEN_VARIABLE}."])
    try:
        yield
    finally:
        if passing:
            passing.unlink(missing_ok=True)
