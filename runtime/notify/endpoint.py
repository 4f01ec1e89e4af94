"""Where messages go. The URL leaves this process only through the pipe to the one that sends."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from subprocess import DEVNULL, PIPE

import msgspec

from rackward.analysis.attention_kinds import KINDS
from rackward.runtime.config.notify import NotifyTable
from rackward.runtime.notify import delivery
from rackward.runtime.notify.delivery import Answer, Message, Order

_TOO_SLOW = Answer(f"it took longer than {delivery.SECONDS} s")


class Endpoint:
    def __init__(self, table: NotifyTable) -> None:
        self.name, self.kinds, self.variable = table.name, table.on or KINDS, table.url_env
        url = os.environ.get(table.url_env, "") if table.url_env else table.url
        self._url, self._file = url.encode(errors="replace").decode(), table.url_file

    async def check(self) -> Answer:
        """It sends nothing."""
        if not (self._url or self._file):
            return Answer("the variable that url_env names is not set")
        return await self._ask(None)

    async def send(self, message: Message) -> Answer:
        return await self._ask(message)

    async def _ask(self, message: Message | None) -> Answer:
        command = (sys.executable, "-P", "-m", delivery.__name__)
        try:
            child = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
            )
        except OSError as error:
            return Answer(f"the process that sends did not start ({error.strerror})")
        try:
            async with asyncio.timeout(2 * delivery.SECONDS):  # it ends itself sooner, once it has started
                answer, _ = await child.communicate(
                    msgspec.msgpack.encode(Order(self._url, self._file, message))
                )
            return msgspec.msgpack.decode(answer, type=Answer)
        except TimeoutError:
            return _TOO_SLOW
        except msgspec.DecodeError:
            failed = Answer(f"Apprise failed, with exit status {child.returncode}")
            return _TOO_SLOW if child.returncode == -signal.SIGALRM else failed
        finally:
            if child.returncode is None:
                with suppress(ProcessLookupError):
                    child.kill()
                await child.wait()
