"""Waits for gloo that can be given up. In torch 2.13, one whose connection closes at a bad moment goes on."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch.distributed as dist

_wait = dist.Work.wait
_LOOK_EVERY = 0.25


def check_in_waits(check: Callable[[], None], groups: list[dist.ProcessGroup]) -> None:
    """From now on, `Work.wait` raises what `check` raises. The wait itself goes on in another thread."""

    def finish(result: futures.Future[Any], call: Callable[[], object], _held: object) -> None:
        """It holds the groups, since freeing one would block until its collectives have timed out."""
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    def wait(work: dist.Work, *arguments: Any, **options: Any) -> Any:
        if work.is_completed():
            return _wait(work, *arguments, **options)
        result = futures.Future[Any]()
        task = result, lambda: _wait(work, *arguments, **options), groups
        threading.Thread(target=finish, args=task, name="rackward-wait", daemon=True).start()
        while not futures.wait([result], _LOOK_EVERY).done:
            check()
        return result.result()

    dist.Work.wait = wait


def restore_waits() -> None:
    dist.Work.wait = _wait
