"""Requests to the Kubernetes API server: calls, paged lists, streams, and commands in pods."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import random
import re
from collections.abc import AsyncIterator, Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Generic, Self, TypeVar

import msgspec
from msgspec import Struct, field

from rackward.adapters.base.http import why_unreachable
from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.waiting import Backoff
from rackward.adapters.kubernetes.api.credentials import Credentials, SignInError
from rackward.adapters.kubernetes.api.kubeconfig import Login, find_login
from rackward.adapters.kubernetes.api.objects import Object

if TYPE_CHECKING:
    import aiohttp

T = TypeVar("T", bound=Object)
_Shape = TypeVar("_Shape")

CONCURRENCY = 32  # calls at once; watches do not count
CONNECT_TIMEOUT = 5.0
CALL_TIMEOUT = 35.0  # an admission webhook may take 30 s
WATCH_SECONDS = 15  # the server ends each watch after this, so a longer silence is a dead connection
WATCH_GRACE = 5.0
PAGE = 500
_THROTTLE_RETRIES = 5
_THROTTLE_SECONDS = 15.0  # in all, for one request
_LIST_ATTEMPTS = 3
_MAX_EVENT_BYTES = 32 << 20
_CHUNK_BYTES = 32 << 10
_EXEC_PROTOCOL, _STDOUT = "v4.channel.k8s.io", b"\x01"  # a message starts with its channel
_FROM_BUDGET = re.compile(rb"DisruptionBudget|disruption budget")  # as a cause, or in the message


class ApiError(RefusedError):
    """`status` is the HTTP status, or 0 if no usable answer came."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class StrategicPatch(dict[str, object]):
    """A patch whose lists are merged by their keys. Only built-in kinds take one."""


class _Status(Struct, frozen=True):
    code: int = 0
    message: str = ""


class _ListMeta(Struct, frozen=True):
    version: str = field(name="resourceVersion")
    next_page: str = field(default="", name="continue")


class _Page(Struct, Generic[T], frozen=True):
    metadata: _ListMeta
    items: list[T] | None


class _Event(Struct, frozen=True):
    type: str
    object: msgspec.Raw


class _Session(Struct, frozen=True):
    """What exists only while the Api has users."""

    login: Login
    credentials: Credentials
    session: aiohttp.ClientSession
    slots: asyncio.Semaphore


class Api:
    """One API server. `async with` keeps its connections open until the last user leaves."""

    def __init__(
        self, kubeconfig: str = "", context: str = "", guard: Callable[[str], None] = lambda path: None
    ) -> None:
        """`guard` is called just before each write is sent, and may raise."""
        self._guard = guard
        self._kubeconfig = kubeconfig
        self._context = context
        self._users = 0
        self._link: _Session | None = None

    async def __aenter__(self) -> Self:
        self._link = self._link or self._connect()
        self._users += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        if self._link and not self._users:
            link, self._link = self._link, None
            await link.session.close()

    async def call(
        self, method: str, path: str, body: object = None, *, params: Mapping[str, str] | None = None
    ) -> bytes:
        """The reply's body. For PATCH, a list is a JSON Patch and a dict is a merge patch."""
        async with self:
            assert self._link
            async with self._link.slots, self._request(method, path, body, params, CALL_TIMEOUT) as reply:
                return await reply.read()

    async def call_unless(
        self, statuses: Container[int], method: str, path: str, body: object = None
    ) -> bytes:
        """Empty if the answer has one of these statuses, which mean that there is nothing left to do."""
        try:
            return await self.call(method, path, body)
        except ApiError as error:
            if error.status not in statuses:
                raise
            return b""

    async def apply(self, path: str, body: Mapping[str, object]) -> bytes:
        """Server-side apply, which creates the object if need be. RBAC can limit that to one name."""
        return await self.call("PATCH", path, body, params={"fieldManager": "rackward", "force": "true"})

    async def list(self, path: str, kind: type[T]) -> tuple[builtins.list[T], str]:
        """All the objects as of one moment, and the resourceVersion of that moment."""
        items: builtins.list[T] = []
        token, attempts = "", 1
        async with self:
            while True:
                # The last attempt is in one piece, which cannot expire.
                limit = str(PAGE) if attempts < _LIST_ATTEMPTS else ""
                params = {"limit": limit, "continue": token}
                try:
                    data = await self.call("GET", path, params={k: v for k, v in params.items() if v})
                except ApiError as error:
                    if error.status != 410 or not token or attempts == _LIST_ATTEMPTS:
                        raise
                    items, token, attempts = [], "", attempts + 1
                    continue
                page = _decode(data, _Page[kind], path)  # type: ignore[valid-type]
                items += page.items or ()
                if not (token := page.metadata.next_page):
                    return items, page.metadata.version

    @contextlib.asynccontextmanager
    async def watch(
        self, path: str, kind: type[T], version: str
    ) -> AsyncIterator[AsyncIterator[tuple[str, T]]]:
        """The events after `version`, for WATCH_SECONDS. An ERROR event is raised, with its code."""
        params = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_SECONDS),
        }
        async with self, self._request("GET", path, None, params, WATCH_SECONDS + WATCH_GRACE) as reply:
            yield _events(reply, path, kind)

    @contextlib.asynccontextmanager
    async def stream(
        self, path: str, params: Mapping[str, str], timeout: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The reply's body, as it comes."""
        async with self, self._request("GET", path, None, params, timeout) as reply:
            yield reply.content.iter_chunked(_CHUNK_BYTES)

    async def execute(
        self, pod: str, container: str, command: Sequence[str], timeout: float, most: int
    ) -> bytes:
        """Up to `most` bytes of what the command prints in the pod of this path. Empty if it cannot start."""
        import aiohttp

        path, output = f"{pod}/exec", bytearray()
        params = [("container", container), ("stdout", "true"), *(("command", word) for word in command)]
        async with self:
            assert self._link
            login, url = self._link.login, self._link.login.server.server
            try:
                identity = await self._link.credentials.current()
                self._guard(path)
                async with (
                    asyncio.timeout(timeout),
                    self._link.session.ws_connect(
                        url + path,
                        params=params,
                        protocols=[_EXEC_PROTOCOL],
                        headers=identity.headers,
                        ssl=identity.tls,
                        server_hostname=(url.startswith("https:") and login.server.tls_server_name) or None,
                        proxy=login.proxy or None,
                    ) as socket,
                ):
                    async for message in socket:
                        if message.type is aiohttp.WSMsgType.BINARY and message.data[:1] == _STDOUT:
                            output += message.data[1:]
                        if len(output) >= most:
                            break
            except SignInError as error:
                raise ApiError(0, f"Cannot sign in to {url}: {error}") from None
            except aiohttp.WSServerHandshakeError as error:
                raise _refusal(error.status, f"GET {path}", "the command was not started") from None
            except (aiohttp.ClientError, OSError) as error:
                raise ApiError(0, f"Cannot reach {url}: {why_unreachable(error)}") from None
        return bytes(output[:most])

    def _connect(self) -> _Session:
        import aiohttp  # late, since every command that reads the config imports this module

        login = find_login(self._kubeconfig, self._context)
        credentials = Credentials(login)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"User-Agent": "rackward", "Accept": "application/json"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return _Session(login, credentials, session, asyncio.Semaphore(CONCURRENCY))

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object, params: Mapping[str, str] | None, timeout: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A 2xx reply. Only what the server surely did not carry out (401, 429) is sent again."""
        import aiohttp

        assert self._link
        login, credentials, session = self._link.login, self._link.credentials, self._link.session
        url = login.server.server
        server_name = login.server.tls_server_name if url.startswith("https:") else ""
        content = () if body is None else (("Content-Type", _content_type(method, body, params)),)
        renewed, retries, waited, backoff = False, 0, 0.0, Backoff(0.25)
        try:
            while True:
                identity = await credentials.current()
                if method != "GET":
                    self._guard(path)
                async with session.request(
                    method,
                    url + path,
                    params=params,
                    data=None if body is None else msgspec.json.encode(body),
                    headers=identity.headers + content,
                    ssl=identity.tls,
                    server_hostname=server_name or None,
                    proxy=login.proxy or None,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(total=timeout, connect=CONNECT_TIMEOUT),
                ) as reply:
                    if 200 <= reply.status < 300:
                        yield reply
                        return
                    answer = await reply.read()
                if reply.status == 401:
                    credentials.reject(identity)
                    if not renewed:
                        renewed = True
                        continue
                elif reply.status == 429 and not (path.endswith("/eviction") and _FROM_BUDGET.search(answer)):
                    asked = reply.headers.get("Retry-After", "")
                    pause = float(asked) if asked.isdecimal() else backoff.pause()
                    retries, waited = retries + 1, waited + pause
                    if retries <= _THROTTLE_RETRIES and waited <= _THROTTLE_SECONDS:
                        await asyncio.sleep(pause * random.uniform(1, 1.2))
                        continue
                raise _refusal(
                    reply.status, f"{method} {path}", _status(answer).message or reply.reason or ""
                )
        except SignInError as error:
            raise ApiError(0, f"Cannot sign in to {url}: {error}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(0, f"Cannot reach {url}: {why_unreachable(error)}") from None


async def _events(reply: aiohttp.ClientResponse, path: str, kind: type[T]) -> AsyncIterator[tuple[str, T]]:
    rest = b""
    # Not readline: aiohttp limits a line to less than the size of a large object.
    async for chunk in reply.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in filter(bytes.strip, lines):
            event = _decode(line, _Event, path)
            if event.type == "ERROR":
                status = _status(bytes(event.object))
                raise _refusal(status.code, f"Watching {path}", status.message)
            if event.type == "BOOKMARK":  # only its version is set, and a pod's has null for its containers
                yield event.type, kind(metadata=_decode(event.object, Object, path).metadata)
            else:
                yield event.type, _decode(event.object, kind, path)
        if len(rest) > _MAX_EVENT_BYTES:
            raise ApiError(0, f"Watching {path}: an event is over {_MAX_EVENT_BYTES >> 20} MiB")


def _content_type(method: str, body: object, params: Mapping[str, str] | None) -> str:
    if method != "PATCH":
        return "application/json"
    if isinstance(body, StrategicPatch):
        return "application/strategic-merge-patch+json"
    if params and "force" in params:
        return "application/apply-patch+yaml"
    return f"application/{'json' if isinstance(body, list | tuple) else 'merge'}-patch+json"


def _decode(data: bytes | msgspec.Raw, shape: type[_Shape], path: str) -> _Shape:
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ApiError(0, f"The answer for {path} is not what Kubernetes sends: {error}") from None


def _status(data: bytes) -> _Status:
    try:
        return msgspec.json.decode(data, type=_Status)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return _Status()  # a proxy's page


def _refusal(status: int, what: str, message: str) -> ApiError:
    return ApiError(status, f"{what}: {' '.join(message.split())[:400]} ({status})")
