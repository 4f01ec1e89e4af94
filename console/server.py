"""The console's HTTP server. It only reads, and gives no data without the token."""

import asyncio
import hmac
import ipaddress
import logging
import re
import socket
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from aiohttp import web

from rackward.console.feed import Body, Feed
from rackward.console.page import page
from rackward.runtime.telemetry.pages import is_own_fault

MAX_CONNECTIONS = 512
MAX_WAITING = 256  # requests for `changes`, of which each open page has one

_IDLE_SECONDS = 75.0  # above a minute, for which proxies keep a connection
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::[0-9]{1,5})?")
_SEQUENCE = re.compile(r"[0-9]{1,19}")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Server": "Rackward",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def host_name(text: str) -> str | None:
    """The name or address in a Host header, without its port."""
    found = _HOST.fullmatch(text.lower())
    return found and (found[1] or found[2])


@asynccontextmanager
async def serving(
    listener: socket.socket, feed: Feed, token: str, hosts: Collection[str]
) -> AsyncIterator[None]:
    """`hosts` are the names that it answers to, beside localhost and its own addresses."""
    site, loop = _Site(feed, token, hosts), asyncio.get_running_loop()

    def accept() -> web.RequestHandler:
        loop.call_later(0, make_room)  # by then the server counts this connection, and any that came with it
        return server()

    def make_room() -> None:
        """Clients without the token must not crowd out the pages that are open."""
        if (excess := len(server.connections) - MAX_CONNECTIONS) > 0:
            for oldest in [each for each in server.connections if each not in site.waiting][:excess]:
                oldest.force_close()

    # A malformed request is logged with its first line, which may have the token.
    logging.getLogger("aiohttp.server").addFilter(is_own_fault)
    server = web.Server(
        site.answer, access_log=None, keepalive_timeout=_IDLE_SECONDS, handler_cancellation=True
    )
    accepting = await loop.create_server(accept, sock=listener)
    try:
        yield
    finally:
        accepting.close()
        server.pre_shutdown()
        await server.shutdown(timeout=0.1)


class _Site:
    def __init__(self, feed: Feed, token: str, hosts: Collection[str]) -> None:
        self.waiting: set[web.RequestHandler] = set()
        self._feed, self._token, self._hosts = feed, token.encode(), {"localhost", *hosts}
        joined = page(live=True)
        self._page, self._policy = Body(joined.html), f"{joined.policy}; frame-ancestors 'none'"

    async def answer(self, request: web.BaseRequest) -> web.Response:
        if not self._is_for_us(request):
            return _plain(421, "The console does not answer to this host name. See --allow-host.")
        if request.method not in ("GET", "HEAD"):
            return _plain(405, "The console only reads.", {"Allow": "GET, HEAD"})
        path = request.rel_url.raw_path  # an id may have an encoded slash
        if path == "/":
            return _sent(request, self._page, "text/html", {"Content-Security-Policy": self._policy})
        if path == "/healthz":
            return _plain(200, "ok")
        if not path.startswith("/api/"):
            return _plain(404, "The console is at /.")
        if not self._has_token(request):
            return _plain(401, "The token is missing or wrong.", {"WWW-Authenticate": "Bearer"})
        if path == "/api/changes":
            return await self._changes(request)
        if (body := self._feed.get(path.removeprefix("/api/"))) is None:
            return _plain(404, "The log has nothing by this name.")
        return _sent(request, body, "application/json")

    async def _changes(self, request: web.BaseRequest) -> web.Response:
        if not _SEQUENCE.fullmatch(after := request.query.get("after", "")):
            return _plain(400, "Give ?after=SEQ.")
        if len(self.waiting) >= MAX_WAITING:
            return _plain(503, f"{MAX_WAITING} pages are open already.", {"Retry-After": "5"})
        self.waiting.add(request.protocol)
        try:
            return _sent(request, await self._feed.changes(int(after)), "application/json")
        finally:
            self.waiting.discard(request.protocol)

    def _is_for_us(self, request: web.BaseRequest) -> bool:
        """Another site can point a name of its own at this address, and its pages could then call it."""
        name = host_name(request.headers.get("Host", "")) or ""
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return name in self._hosts
        own = (request.get_extra_info("sockname") or ("",))[0].removeprefix("::ffff:")
        return address.is_loopback or str(address) == own or name in self._hosts

    def _has_token(self, request: web.BaseRequest) -> bool:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return hmac.compare_digest(token.encode(errors="replace"), self._token) and scheme.lower() == "bearer"


def _plain(status: int, text: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(status=status, text=f"{text}\n", headers=_HEADERS | (headers or {}))


def _sent(
    request: web.BaseRequest, body: Body, kind: str, headers: dict[str, str] | None = None
) -> web.Response:
    headers = _HEADERS | {"Vary": "Accept-Encoding"} | (headers or {})
    accepted = request.headers.get("Accept-Encoding", "").lower()
    if packs := bool(re.search(r"\bgzip\b(?!\s*;\s*q=0(?:\.0*)?\s*(?:,|$))", accepted)):
        headers["Content-Encoding"] = "gzip"
    sent = body.packed if packs else body.plain
    return web.Response(body=sent, content_type=kind, charset="utf-8", headers=headers)
