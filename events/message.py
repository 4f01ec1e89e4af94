"""A commit as the log stores it."""

from msgspec import Struct


class Message(Struct, frozen=True):
    seq: int
    stamp: float  # the server's timestamp, in seconds since 1970
    subject: str
    data: bytes
