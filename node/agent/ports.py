"""Reads the node's network ports again and again, and keeps their history in the agent's state."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from rackward.adapters.signals.findings import Reading, unread
from rackward.adapters.signals.ports.history import Expected, History
from rackward.adapters.signals.ports.port import UnreadableError, is_ignored, management_cards
from rackward.adapters.signals.ports.sysfs import SYSFS, Sysfs
from rackward.adapters.signals.rules import Rules
from rackward.events.errors import InputError
from rackward.node.agent.state_file import STATE, AgentState

_ACCEPT = "accept-ports"

logger = structlog.get_logger()


@dataclass(frozen=True)
class PortDuties:
    sysfs: Path = SYSFS
    expected: Expected = Expected()  # noqa: RUF009 (it is a tuple)
    ignored: tuple[str, ...] = ()


def accept_ports(state_dir: Path) -> None:
    """Leaves word for the agent that uses `state_dir`, whether or not it runs now."""
    try:
        (state_dir / STATE).stat()
        (state_dir / _ACCEPT).touch()
    except OSError as error:
        raise InputError(
            f"cannot reach an agent's state in {state_dir}: {error.strerror}. "
            "Run this as the agent's user, with its --state-dir."
        ) from None


class PortWatch:
    def __init__(self, duties: PortDuties, state: AgentState, state_dir: Path, uptime: float) -> None:
        self._duties, self._state, self._accepted = duties, state, state_dir / _ACCEPT
        self._sysfs = Sysfs(duties.sysfs)
        self._booted_at = time.monotonic() - uptime

    @property
    def expects_ports(self) -> bool:
        return bool(self._state.ports.known or self._duties.expected.nics)

    async def read(self, rules: Rules, timeout: float) -> Reading:
        state, duties = self._state, self._duties
        with suppress(OSError):
            self._accepted.unlink()
            state.ports = History()
            logger.info("the network ports are accepted as they are now")
        known = [port for port in state.ports.known if not is_ignored(port.device, duties.ignored)]
        try:
            async with asyncio.timeout(timeout):
                ports = await asyncio.wrap_future(self._sysfs.start(known))
        except TimeoutError:
            return unread(str(self._sysfs.no_answer(timeout)))
        except UnreadableError as error:
            return unread(str(error))
        watched = [port for port in ports if not is_ignored(port.device, duties.ignored)]
        uptime, state.ports.known = time.monotonic() - self._booted_at, known
        findings = state.ports.take(watched, rules, duties.expected, uptime, uptime)
        state.ports.management |= management_cards(ports, watched)
        return Reading(findings)
