"""How far back an answer reaches, when a long log is not read from its start."""

from msgspec import Struct


class Horizon(Struct, frozen=True):
    """The last commit of the part that is left out."""

    seq: int
    at: str

    @property
    def text(self) -> str:
        return f"{self.at[:19]}Z (sequence {self.seq})"
