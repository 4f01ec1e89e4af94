"""Keep a Kubernetes cluster working while Rackward is down.

It pins a gang's replaced pods to their old nodes, and after fail_open_after lifts the taints of all but
faulty nodes. It needs no NATS. A single pass fails if a gang waits at Rackward's scheduling gate meanwhile.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from typer import Option

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.kubernetes.act.check_fallback import leave_queues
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

T = TypeVar("T")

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
    only_kueue: Annotated[
        bool,
        Option("--only-kueue", help="For observe mode: only answer Ready for Rackward's AdmissionCheck."),
    ] = False,
    leave: Annotated[
        bool, Option("--leave-queues", help="Only take that check out of Kueue's ClusterQueues, and end.")
    ] = False,
) -> None:
    pause = seconds_of("--every", every, least=_LEAST_PAUSE)
    found = read_config(config)
    options = found.options
    if not isinstance(options, Options):
        raise InputError(f"{config} is for the {found.kind} backend. Only kubernetes needs a watchdog.")
    if leave:
        left = asyncio.run(_one_pass(partial(leave_queues, options)))
        print(f"Took Rackward's AdmissionCheck out of {listed(left)}." if left else "Nothing to do.")
        return
    look = partial(patrol, options, ungate, only_kueue)
    if pause is not None:
        run_until_stopped(lambda _: _keep_watch(options, look, pause))
        return
    done = asyncio.run(_one_pass(look))
    print("\n".join(_lines(done)) or "Nothing to do.")
    if done.stranded:
        raise typer.Exit(1)


async def _one_pass(work: Callable[[], Awaitable[T]]) -> T:
    try:
        async with asyncio.timeout(_PASS_SECONDS):
            return await work()
    except TimeoutError:
        raise UnreachableError(f"a pass took over {_PASS_SECONDS:.0f} s: check the API server.") from None
    except (ApiError, RefusedError) as error:
        raise UnreachableError(f"{error}\nCheck the API server, and the watchdog's rights.") from None


async def _keep_watch(options: Options, look: Callable[[], Awaitable[Patrol]], pause: float) -> None:
    note(f"Watching the heartbeat in namespace {options.namespace}, every {pause:g} s.")
    while True:
        try:
            say(_lines(await _one_pass(look)))
        except InputError:
            raise  # bad settings do not fix themselves
        except RackwardError as error:
            note(f"warning: this pass failed: {str(error).splitlines()[0]}")
        await asyncio.sleep(pause)


def _lines(done: Patrol) -> list[str]:
    sentences = (
        (done.lifted, "Lifted Rackward's taints from {}."),
        (done.untested, "Ended the tests on {}."),
        (done.answered, "Answered Kueue for {}."),
        (done.pinned, "Pinned new pods to their ranks' old nodes: {}."),
        (done.ungated, "Handed to kube-scheduler, which may split them over racks: {}."),
        (
            done.stranded,
            "Rackward is down, and its gate holds {}. Start it, or see `rackward release --dry-run`.",
        ),
    )
    return [plain(sentence.format(listed(names))) for names, sentence in sentences if names]
