"""Keep a Kubernetes cluster working while Rackward is down.

It pins a gang's replaced pods to their old nodes, and after fail_open_after lifts the taints of all but
faulty nodes. It needs no NATS. A single pass fails if a gang waits at Rackward's scheduling gate meanwhile.
"""

import asyncio
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.kubernetes.act.watchdog import Patrol, patrol
from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.options import Options
from rackward.analysis.text import listed, plain
from rackward.cli.options import seconds_of
from rackward.cli.render.screen import say
from rackward.events.errors import InputError, RackwardError, UnreachableError
from rackward.operations.feedback import note
from rackward.operations.lifetime import run_until_stopped
from rackward.runtime.config.file import read_config

_PASS_SECONDS = 300.0
_LEAST_PAUSE = 1.0  # each pass lists all pods


def watchdog(
    config: Annotated[Path, Option(metavar="FILE", help="The config that `run` has.")],
    ungate: Annotated[
        bool, Option("--ungate", help="Also hand waiting gangs that can run whole to kube-scheduler.")
    ] = False,
    every: Annotated[
        str | None, Option(metavar="D", help="Keep running, with this pause between passes.")
    ] = None,
) -> None:
    pause = seconds_of("--every", every, least=_LEAST_PAUSE)
    found = read_config(config)
    options = found.options
    if not isinstance(options, Options):
        raise InputError(f"{config} is for the {found.kind} backend. Only kubernetes needs a watchdog.")
    if pause is not None:
        run_until_stopped(lambda _: _keep_watch(options, ungate, pause))
        return
    done = asyncio.run(_one_pass(options, ungate))
    print("\n".join(_lines(done)) or "Nothing to do.")
    if done.stranded:
        raise typer.Exit(1)


async def _one_pass(options: Options, ungate: bool) -> Patrol:
    try:
        async with asyncio.timeout(_PASS_SECONDS):
            return await patrol(options, ungate)
    except TimeoutError:
        raise UnreachableError(f"a pass took over {_PASS_SECONDS:.0f} s: check the API server.") from None
    except (ApiError, RefusedError) as error:
        raise UnreachableError(f"{error}\nCheck the API server, and the watchdog's rights.") from None


async def _keep_watch(options: Options, ungate: bool, pause: float) -> None:
    note(f"Watching the heartbeat in namespace {options.namespace}, every {pause:g} s.")
    while True:
        try:
            say(_lines(await _one_pass(options, ungate)))
        except InputError:
            raise  # bad settings do not fix themselves
        except RackwardError as error:
            note(f"warning: this pass failed: {str(error).splitlines()[0]}")
        await asyncio.sleep(pause)


def _lines(done: Patrol) -> list[str]:
    sentences = (
        (done.lifted, "Lifted Rackward's taints from {}."),
        (done.untested, "Ended the tests on {}."),
        (done.pinned, "Pinned new pods to their ranks' old nodes: {}."),
        (done.ungated, "Handed to kube-scheduler, which may split them over racks: {}."),
        (
            done.stranded,
            "Rackward is down, and its gate holds {}. Start it, or see `rackward release --dry-run`.",
        ),
    )
    return [plain(sentence.format(listed(names))) for names, sentence in sentences if names]
