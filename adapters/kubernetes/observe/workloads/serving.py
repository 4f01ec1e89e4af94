"""How many replicas a service has, and how many its owner allows to be missing or added."""

import math

from msgspec import Struct


class Serving(Struct, frozen=True):
    replicas: int
    ready: int
    max_unavailable: int
    max_surge: int
    rolling: bool  # its controller is using that budget

    def spares_one_of(self, replicas: int) -> bool:
        return self.ready > replicas - self.max_unavailable

    @property
    def may_move(self) -> bool:
        surges = self.max_surge > 0 and self.ready >= self.replicas
        return not self.rolling and (surges or self.spares_one_of(self.replicas))


def count_of(amount: int | str, replicas: int, *, round_up: bool) -> int:
    """A number, or a percentage of the replicas. Anything else allows none."""
    if isinstance(amount, int):
        return amount
    digits = amount.removesuffix("%")
    if digits == amount or not digits.isdecimal() or len(digits) > 4:
        return 0
    return (math.ceil if round_up else math.floor)(int(digits) * replicas / 100)
