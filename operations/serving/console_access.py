"""A console's socket and token, and the file that holds its address."""

import os
import re
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rackward.events.errors import InputError
from rackward.runtime.config.folders import write_private
from rackward.runtime.telemetry.pages import Address, cannot_listen

TOKEN_VARIABLE = "RACKWARD_CONSOLE_TOKEN"
MIN_TOKEN, MAX_TOKEN = 16, 256  # characters

_LOOPBACK = "127.0.0.1"
_TOKEN = f"[A-Za-z0-9._~-]{{{MIN_TOKEN},{MAX_TOKEN}}}"  # what needs no quoting in an address or a header
_URL = re.compile(rf"http://\S+:([0-9]{{1,5}})/\?token=({_TOKEN})")


class Access(NamedTuple):
    listener: socket.socket
    token: str

    def __repr__(self) -> str:
        return f"Access({self.link})"

    @property
    def link(self) -> str:
        """The address without the token."""
        host, port = self.listener.getsockname()[:2]
        host = _LOOPBACK if host in ("0.0.0.0", "::") else host
        return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"

    @property
    def url(self) -> str:
        return f"{self.link}?token={self.token}"


def fixed_token() -> str | None:
    if (token := os.environ.get(TOKEN_VARIABLE)) is None:
        return None
    if not re.fullmatch(_TOKEN, token := token.strip()):
        raise InputError(
            f"{TOKEN_VARIABLE} must have {MIN_TOKEN} to {MAX_TOKEN} letters, digits or any of ._~-: "
            "make one with `openssl rand -hex 24`."
        )
    return token


def open_access(listen: Address | None, url_file: Path | None) -> Access:
    """It keeps the token in `url_file`, and the port if that is free, so that an open page finds it again."""
    port, kept = _read(url_file) if url_file else (0, None)
    token = fixed_token() or kept or secrets.token_hex(24)
    if listen is None and port:
        with suppress(InputError):
            return Access(_bind(Address(_LOOPBACK, port)), token)
    return Access(_bind(listen or Address(_LOOPBACK, 0)), token)


def publish(access: Access, url_file: Path) -> None:
    try:
        url_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(url_file, f"{access.url}\n")
    except OSError as error:
        raise InputError(f"{url_file} cannot be written ({error.strerror}).") from None


def refuse_other_file(url_file: Path) -> None:
    taken = os.path.exists(url_file) and (not url_file.is_file() or url_file.stat().st_size)
    if taken and not _read(url_file)[0]:
        raise InputError(f"{url_file} holds no console's address, and would be overwritten: name a new file.")


def _read(url_file: Path) -> tuple[int, str | None]:
    """A token that others could read, or have chosen, is not used again."""
    with suppress(OSError):
        stat = url_file.stat()
        if url_file.is_file() and stat.st_size < 4096:
            found = _URL.fullmatch(url_file.read_text(errors="replace").strip())
            if found and int(found[1]) < 65536:
                private = stat.st_uid == os.geteuid() and not stat.st_mode & 0o077
                return int(found[1]), found[2] if private else None
    return 0, None


def _bind(address: Address) -> socket.socket:
    try:
        if not address.host and socket.has_dualstack_ipv6():
            return socket.create_server(address, family=socket.AF_INET6, dualstack_ipv6=True)
        found = socket.getaddrinfo(address.host or "0.0.0.0", address.port, type=socket.SOCK_STREAM)
        family, *_, where = min(found, key=lambda each: each[0])  # IPv4 first
        return socket.create_server(where, family=family)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(address, error) from None
