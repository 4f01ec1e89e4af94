"""The endpoints of a config: checked at the start of `up` and `run`, and by `doctor`."""

import asyncio
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from rackward.adapters.base.checkup import Check
from rackward.analysis.attention_kinds import KINDS
from rackward.analysis.text import listed
from rackward.events.errors import InputError
from rackward.runtime.config.file import Config
from rackward.runtime.notify.delivery import Message
from rackward.runtime.notify.endpoint import Endpoint
from rackward.runtime.notify.notifier import Notifier

_URL_HELP = "Correct it; docs/operate/notifications.md has examples."


def notifier_of(config: Config, path: Path | None) -> Notifier:
    """Refuses a bad URL. It takes the URLs out of the environment, which remedies and tests inherit."""
    endpoints = [Endpoint(table) for table in config.notify]
    for check in asyncio.run(_checks(endpoints, None)) if endpoints else ():
        if check.result == "failed":
            raise InputError(
                f"{path}, [[notify]] {check.name.removeprefix('notify ')}: {check.found}\n{_URL_HELP}"
            )
    for endpoint in endpoints:
        if endpoint.variable:
            os.environ.pop(endpoint.variable, None)
    return Notifier(endpoints, config.console_url)


async def notify_checks(config: Config | None, trial: bool) -> list[Check]:
    if config is None or not config.notify:
        missing = Check("notify", "failed", "there is no [[notify]] to try.", "Pass a --config that has one.")
        return [missing] if trial else []
    lines = ["`rackward doctor --notify` has sent this. Nothing needs to be done."]
    link = config.console_url and f"{config.console_url}#/"
    message = Message(secrets.token_hex(8), "trial", config.cluster, "A trial of Rackward", lines, link)
    checks = await _checks([Endpoint(table) for table in config.notify], message if trial else None)
    if not config.console_url:
        found = "there is no console_url, so messages of `run` have no link, and those of `up` a local one."
        checks.append(Check("notify links", "warning", found, "Set it to the console's address."))
    return checks


async def _checks(endpoints: Sequence[Endpoint], trial: Message | None) -> list[Check]:
    return list(await asyncio.gather(*(_check(endpoint, trial) for endpoint in endpoints)))


async def _check(endpoint: Endpoint, trial: Message | None) -> Check:
    name, answer = f"notify {endpoint.name}", await endpoint.check()
    if answer.problem:
        return Check(name, "failed", f"{answer.problem}.", _URL_HELP)
    if trial is None:
        kinds = listed(endpoint.kinds, 10) if endpoint.kinds != KINDS else "all that needs a person"
        return Check(name, "ok", f"{answer.service} gets {kinds}. Nothing was sent; --notify sends a trial.")
    if problem := (await endpoint.send(trial)).problem:
        remedy = "Check the URL, and that this machine can reach the service."
        return Check(name, "failed", f"the trial to {answer.service} failed: {problem}.", remedy)
    return Check(name, "ok", f"{answer.service} has taken the trial, with id {trial.id}.")
