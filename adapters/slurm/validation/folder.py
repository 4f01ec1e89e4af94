"""The folder that the nodes write the output of tests to, and that Rackward reads."""

import asyncio
import errno
import os
import stat
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar
from urllib.parse import quote

from rackward.adapters.base.validation import MAX_OUTPUT, NodeTest
from rackward.adapters.slurm.watch.jobs import own_name
from rackward.adapters.slurm.watch.paths import open_owned

ANSWERS_WITHIN = 10.0
_Result = TypeVar("_Result")


def output_file(folder: str, test: NodeTest) -> str:
    subject = test.nodes[0] if len(test.nodes) == 1 else test.rack
    return os.path.join(folder, f"{quote(subject, safe='').replace('%', '_')}-{test.id}.out")


async def obstacle_in(folder: str) -> str:
    """Why tests cannot write there safely. Whoever else could write could plant a result, or a link."""
    try:
        found = await _off_the_loop(lambda: os.stat(folder))
    except OSError as error:
        return f"test_output {folder}: {error.strerror}"
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        return f"test_output {folder} must be a folder of {own_name()} that nobody else can write to"
    return ""


async def read_output(path: str) -> str:
    """Its end, up to `MAX_OUTPUT`. Raises OSError."""

    def read() -> str:
        folder, name = os.path.split(path)  # the site's own path may have anyone's links in it
        with open(open_owned(os.path.join(os.path.realpath(folder), name), os.geteuid()), "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - MAX_OUTPUT, 0))
            return file.read(MAX_OUTPUT).decode(errors="replace")

    return await _off_the_loop(read)


async def _off_the_loop(call: Callable[[], _Result]) -> _Result:
    """A hung file system keeps the thread for good, so it is no pool's, and Rackward can exit without it."""
    result: Future[_Result] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(call())
        except OSError as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        async with asyncio.timeout(ANSWERS_WITHIN):
            return await asyncio.wrap_future(result)
    except TimeoutError:
        raise OSError(errno.ETIMEDOUT, "its file system does not answer") from None
