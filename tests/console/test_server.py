"""Its bounds. tests/cli/commands/test_console.py has the rest, through the command."""

import asyncio
import socket

from rackward.console import feed, server
from support.console import Console

WAIT = b"GET /api/changes?after=0 HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer secret\r\n\r\n"


async def test_idle_connections_crowd_out_no_page_and_pages_are_bounded(monkeypatch):
    monkeypatch.setattr(server, "MAX_WAITING", 2)
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 4)
    monkeypatch.setattr(feed, "MAX_WAIT", 3600)
    quiet, listener = feed.Feed("live log", live=True), socket.create_server(("127.0.0.1", 0))
    quiet.reached(0, 0.0)
    address, writers = listener.getsockname(), []
    console = Console(f"http://127.0.0.1:{address[1]}/?token=secret")

    async def connect(request=b""):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(request)
        writers.append(writer)
        return reader

    async def another_page():
        return (await asyncio.to_thread(console.ask, "/api/changes?after=1"))[0].status

    async with server.serving(listener, quiet, "secret", ()):
        for _ in range(2):
            await connect(WAIT)
        while await another_page() != 503:
            pass
        idle = [await connect() for _ in range(5)]
        assert [await each.read() for each in idle[:3]] == [b""] * 3
        assert await another_page() == 503
        for writer in writers:
            writer.close()
        while await another_page() != 200:  # a page that is closed gives up its place
            pass
