"""Show or change the policy and mode in force."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from rackward.analysis.misfits import misfits_under
from rackward.analysis.text import plain
from rackward.cli.options import DryRun, Reason, ServerFlags
from rackward.cli.render.screen import announce, say
from rackward.cli.render.table import cut_short
from rackward.events.decisions import RequestDeclined
from rackward.events.errors import InputError, RackwardError
from rackward.events.facts import PolicyRequested
from rackward.events.reasons import Reason as Why
from rackward.events.settings import Settings
from rackward.files.toml import read_toml
from rackward.operations.feedback import note
from rackward.operations.mode_changes import (
    effects_of,
    effects_on_tests,
    pending_settings,
    read_at_start,
    refuse_unasked,
    unknown_racks,
)
from rackward.runtime.config.display import differences, settings_toml
from rackward.runtime.config.file import parse_config
from rackward.runtime.config.table import Table
from rackward.runtime.log.client import changing, following
from rackward.runtime.log.follower import Log
from rackward.runtime.log.requests import ask
from rackward.state.sharing import why_overfilled

_SHOWN_REJECTIONS = 10


async def show(server: ServerFlags) -> None:
    """Print the policy and mode in force, as TOML that `policy apply` takes."""
    async with following(*server.find()) as log:
        if log.cluster.ledger.settings is None:
            raise RackwardError(
                f"cluster {log.stream.cluster} has no policy yet: `rackward run` gives it one."
            )
        typer.echo(settings_toml(log.cluster.settings).encode(), nl=False)  # TOML is UTF-8 in every locale


async def apply(
    server: ServerFlags,
    file: Annotated[Path, Argument(metavar="FILE", help="A config, or the output of `policy show`.")],
    dry_run: DryRun = False,
    reason: Reason = "",
) -> None:
    """Put a file's policy in force, and show the difference.

    A key that the file leaves out goes back to its default, but the mode changes only if the file names one.
    A file that would enforce an observed rack without saying so is refused. It says where writes to the
    backend start or are undone, and names each waiting job that could never fit, and is therefore rejected.
    """
    table = Table(read_toml(file), str(file))
    if not table.values:  # as when the `policy show` that was to fill it failed
        raise InputError(f"{file} is empty. To go back to the defaults, give a file with [policy] alone.")
    found = parse_config(table)
    async with changing(*server.find()) as log:
        if found.names_cluster and found.cluster != log.stream.cluster:
            raise InputError(
                f"{file} is for cluster {found.cluster}, and this is {log.stream.cluster}. "
                f"Pass --config {file}, or change its `cluster`."
            )
        wanted = parse_config(table, (pending_settings(log.cluster) or log.cluster.settings).mode)
        stating = [name for name, pool in table.table("pools").values.items() if "mode" in pool]
        refuse_unasked(log.cluster, wanted.settings, stating)
        note(*wanted.notes)
        await _apply(log, wanted.settings, dry_run, reason)
        say(read_at_start(table.values.keys(), found.validation))


SUBCOMMANDS = show, apply


async def _apply(log: Log, settings: Settings, dry_run: bool, reason: str) -> None:
    note(*unknown_racks(log.cluster.racks, settings))
    changes = differences(log.cluster.settings, settings)
    changes = changes or differences(pending_settings(log.cluster) or settings, settings)
    if not changes:
        announce(log, "this policy is in force already; no change.")
        return
    if why := why_overfilled(log.cluster, settings):
        raise _refused(why)
    effects = [
        *effects_of(log.cluster, settings),
        *effects_on_tests(log.cluster.settings, settings),
        *_rejections(log, settings),
    ]
    if not dry_run:
        [[answer, *_]] = await ask(log, [PolicyRequested(settings, note=reason)], "topology controller")
        if isinstance(answer, RequestDeclined):
            raise _refused(answer.reason)
    announce(log, "without --dry-run, the policy would change:" if dry_run else "the policy has changed:")
    say([*(f"  {plain(line)}" for line in changes), *map(plain, effects)])


def _refused(why: Why) -> InputError:
    return InputError(
        f"the policy is unchanged, since {why.text}.\n"
        "Apply it once those jobs have ended. `rackward node drain` keeps new ones from joining them."
    )


def _rejections(log: Log, settings: Settings) -> list[str]:
    misfits = misfits_under(log.cluster, settings)
    lines = [f"This rejects the waiting job {name}: {why}." for name, why in sorted(misfits.items())]
    return cut_short(lines, _SHOWN_REJECTIONS)
