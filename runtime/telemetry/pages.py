"""The HTTP server of `--listen`. It answers from the event loop, so a loop that hangs fails the probes."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import NamedTuple

from rackward.events.errors import InputError, shown

MAX_SECONDS = 5.0  # that a client may take over a request
MAX_CLIENTS = 64


class Address(NamedTuple):
    host: str  # "" is every interface
    port: int


class Page(NamedTuple):
    status: HTTPStatus
    text: str
    content_type: str = "text/plain; charset=utf-8"


STARTING = Page(HTTPStatus.SERVICE_UNAVAILABLE, "starting\n")


def parse_address(text: str) -> Address:
    host, colon, port = text.rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise InputError(
            f"--listen {shown(text)}: give HOST:PORT, such as 127.0.0.1:8080, or :8080 for every interface."
        )
    return Address(host.removeprefix("[").removesuffix("]"), int(port))


@asynccontextmanager
async def listening(address: Address, pages: Mapping[str, Callable[[], Page]]) -> AsyncIterator[None]:
    """Serves `pages`, by path, for as long as the block lasts."""
    from aiohttp import web

    async def answer(request: web.BaseRequest) -> web.Response:
        if request.method not in ("GET", "HEAD"):
            raise web.HTTPMethodNotAllowed(request.method, ("GET", "HEAD"))
        if request.path not in pages:
            raise web.HTTPNotFound(text=f"Try {', '.join(pages)}.\n")
        page = pages[request.path]()
        return web.Response(status=page.status, text=page.text, headers={"Content-Type": page.content_type})

    def accept() -> web.RequestHandler:
        for oldest in server.connections[: 1 - MAX_CLIENTS]:  # or idle ones could use up the descriptors
            oldest.force_close()
        return server()

    logging.getLogger("aiohttp.server").addFilter(is_own_fault)
    server = web.Server(answer, access_log=None, keepalive_timeout=MAX_SECONDS)
    try:
        socket = await asyncio.get_running_loop().create_server(accept, address.host, address.port)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(address, error) from None
    try:
        yield
    finally:
        socket.close()
        server.pre_shutdown()
        await server.shutdown(timeout=0.5)


def cannot_listen(address: Address, error: Exception) -> InputError:
    number = getattr(error, "errno", None) or 0
    why = os.strerror(number) if number > 0 else "the host is unknown"
    where = shown(f"{address.host}:{address.port}")
    return InputError(f"cannot listen on {where}: {why}. Give --listen another address.")


def is_own_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each malformed request, as of a port scanner."""
    from aiohttp.http import HttpProcessingError

    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
