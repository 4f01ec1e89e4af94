"""Runs controllers against the log: decide, compare-and-append, and look again."""

import asyncio
from collections.abc import Iterable

from rackward.controllers.roster import Roster
from rackward.events.decisions import PolicySet
from rackward.events.reasons import because
from rackward.events.settings import Settings
from rackward.runtime.log import Log
from rackward.runtime.tracing import decision_span
from rackward.state.cluster import Changes


async def seed(log: Log, settings: Settings) -> None:
    """Gives an empty log its settings. Of several processes that start at once, one wins."""
    while log.cluster.ledger.settings is None:
        await log.decide("topology", [PolicySet(settings, cause="", reason=because("seeded"))])


async def decide_forever(log: Log, names: Iterable[str]) -> None:
    roster, bell = Roster(names), asyncio.Event()

    def notice(changes: Changes) -> None:
        roster.notice(changes)
        bell.set()

    stop_listening = log.listen(notice)
    try:
        with log.clock.working():
            await log.catch_up()
            while True:
                bell.clear()
                proposal = roster.propose(log.cluster, log.now())
                if proposal is None:
                    await log.wait(bell, roster.wake)
                else:
                    name, events = proposal
                    with decision_span(name, events) as trace:
                        await log.decide(name, events, trace)
    finally:
        stop_listening()
