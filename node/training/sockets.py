"""This process's TCP sockets. gloo cannot abort a collective, but one fails once its sockets are shut."""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple


class Socket(NamedTuple):
    descriptor: int
    inode: int  # since a descriptor's number is used again
    port: int
    peer_port: int | None  # None if it listens


def open_sockets() -> set[Socket]:
    found = set()
    for descriptor, inode, one in _borrow(map(int, os.listdir("/proc/self/fd"))):
        if one.family in (socket.AF_INET, socket.AF_INET6) and one.type == socket.SOCK_STREAM:
            with suppress(OSError):
                listens = one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                peer_port = None if listens else one.getpeername()[1]
                found.add(Socket(descriptor, inode, one.getsockname()[1], peer_port))
    return found


def shut(sockets: Iterable[Socket]) -> None:
    """Both ends see the connection close. The descriptors stay open, for their owner to close."""
    inodes = {one.descriptor: one.inode for one in sockets}
    for descriptor, inode, one in _borrow(inodes):
        if inodes[descriptor] == inode:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)


def _borrow(descriptors: Iterable[int]) -> Iterator[tuple[int, int, socket.socket]]:
    """Each socket among them, through a duplicate that no other thread can close."""
    for descriptor in descriptors:
        with suppress(OSError):
            # Closing a duplicate of a file would release the process's locks on it.
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            duplicate = os.dup(descriptor)
            try:
                blocking = os.get_blocking(duplicate)
                one = socket.socket(fileno=duplicate)
                os.set_blocking(duplicate, blocking)  # `socket.setdefaulttimeout` would have changed it
                try:
                    yield descriptor, os.fstat(duplicate).st_ino, one
                finally:
                    one.detach()
            finally:
                os.close(duplicate)
