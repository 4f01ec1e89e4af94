"""When a node that a launch has lost is tried again, and when it is trusted again. It is pure."""

from msgspec import Struct
from msgspec.structs import replace

_STEADY = 3  # answers in a row
_LONGEST_STAY = 6 * 3600.0
_LONGEST_PAUSE = 10  # in leases
_DOUBTED_STAY = 600.0
_FORGOTTEN_AFTER = 86_400.0


class Absence(Struct, frozen=True):
    losses: int
    since: float
    try_at: float
    answers: int = 0
    judged: bool = False  # the server has had it out of service meanwhile

    @property
    def is_over(self) -> bool:
        return self.answers >= _STEADY

    def tried(self, answered: bool, now: float, lease: float) -> "Absence":
        """The longer it has been out, the less often one that does not answer is tried."""
        pause = 0.0 if answered else min((now - self.since) / 4, _LONGEST_PAUSE * lease)
        answers = self.answers + 1 if answered else 0
        return replace(self, answers=answers, try_at=now + max(pause, lease / _STEADY))

    def returned(self, now: float) -> "Absence":
        """The server has put it back in service, so it only has to answer once."""
        return replace(self, judged=False, answers=_STEADY - 1, try_at=now)


def absence(before: Absence | None, now: float, lease: float, doubted: bool) -> Absence:
    """Each loss doubles the stay. One that is `doubted` hung or was slow, so its answers say little."""
    losses = before.losses + 1 if before and now < before.since + _FORGOTTEN_AFTER else 1
    first = max(lease, _DOUBTED_STAY) if doubted else lease
    return Absence(losses, now, now + min(first * 2 ** min(losses - 1, 20), _LONGEST_STAY))
