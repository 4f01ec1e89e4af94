"""Builds a launch from the command's flags and from the Slurm allocation or the list of hosts."""

import asyncio
import resource
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rackward.adapters.base.opt_in import OptIn
from rackward.adapters.base.rank_layout import Layout, arrange, by_rack
from rackward.adapters.registry import CLOUDS
from rackward.adapters.slurm.observe.comment import read_comment
from rackward.events.errors import InputError, RackwardError, shown
from rackward.events.jobs import JobSpec
from rackward.events.settings import Policy, Settings
from rackward.events.sizes import whole_slices
from rackward.files.hostlist import compress
from rackward.node.launch.launcher import ENDING, NO_STANDBY, PASSING, Launch, NoStandbyError, Rules
from rackward.node.launch.output import tell
from rackward.node.launch.racks import racks_in
from rackward.node.launch.rank_table import RankTable
from rackward.node.launch.shape import Shape
from rackward.node.launch.slurm import Allocation, find_allocation
from rackward.node.launch.step import Work
from rackward.node.launch.step_group import StepGroup
from rackward.node.launch.succession import Turn
from rackward.node.launch.tenure import Tenure
from rackward.node.launch.watch import Watching
from rackward.progress.formats import Formats, known_formats
from rackward.runtime.tasks import tasks

if TYPE_CHECKING:
    from rackward.node.launch.backup import Backup
    from rackward.node.launch.server import Link
    from rackward.runtime.log.client import FindServer


@dataclass(frozen=True)
class WatchFlags:
    formats: Formats | None  # None: the known ones
    hang_after: float | None
    max_restarts: int


@dataclass(frozen=True)
class Request:
    work: Work
    name: str
    hosts: Sequence[str] | None
    rack_of: Mapping[str, str]
    slice: int | None
    standby: int | None
    min_slices: int | None
    rules: Rules
    watch: WatchFlags | None
    named: bool = False  # by its owner, so that a second launcher can ask for the same job


async def launch(request: Request, find: "FindServer | None") -> int:
    """The exit status."""
    _allow_many_files()
    if find is None:
        return await _launch(request, None, None)
    from rackward.node.launch.backup import Backup  # NATS takes a while to import
    from rackward.node.launch.server import Link, beat_for

    if not request.named or request.hosts is None:
        return await _launch(request, Link(find), None)
    backup = Backup(request.name, request.hosts, beat_for(request.work.lease))
    return await backup.take_turns(lambda: _launch(request, Link(find), backup))


def _tenure_of(request: Request, job: str) -> Tenure:
    from rackward.node.launch.run_key import key_of

    work, layout = request.work, (request.slice, request.standby, request.min_slices)
    return Tenure(key_of(job, work, request.hosts, layout), work.lease, work.reach)


async def _launch(request: Request, link: "Link | None", backup: "Backup | None") -> int:
    allocation = await find_allocation() if request.hosts is None else None
    hosts = request.hosts or (allocation.nodes if allocation else ())
    if not hosts:
        raise InputError("this is not a Slurm allocation: give --hosts LIST and --via 'ssh {node}'.")
    opt_in = read_comment(allocation.comment) if allocation else None
    request = _with_words(request, opt_in) if opt_in else request
    async with tasks() as start:
        known: list[Mapping[str, str]] = [request.rack_of, allocation.rack_of if allocation else {}]
        settings = None
        if link is not None:
            start(link.run())
            if cluster := await link.first_contact():
                settings = cluster.settings
                known.append({node.name: node.rack for node in cluster.nodes.values() if node.rack})
        table = _make_table(request, hosts, known, opt_in.spec.get("min_nodes") if opt_in else None)
        # Outside a scheduler nothing else says so, and `launch` is there to start ranks again.
        words = opt_in.spec if opt_in else {"restart_safe": allocation is None}
        owners = JobSpec(
            name=allocation.name if allocation else request.name, nodes=len(table.ranks), **words
        )
        request, turn = _watched(request, owners, settings), None
        if link is not None and backup is not None:
            tenure = _tenure_of(request, request.name)
            tenure.log = lambda: link.log
            turn = await _wait_for_turn(backup, tenure, request.rules)
            request = replace(request, work=replace(request.work, tenure=tenure))
        if link is not None:
            from rackward.node.launch.rivals import refuse_neighbours
            from rackward.runtime.log.requests import who

            watching = request.rules.watching
            spec = JobSpec(
                name=request.name,
                nodes=len(table.ranks),
                min_nodes=table.shape.least,
                slice=table.shape.slice,
                kind="hosted",
                external=True,
                labels={"user": who().partition("@")[0]},
                progress=watching is not None,
                hang_after=watching.hang_after if watching else None,
            )
            if turn and turn.note:
                table.restore(turn.note.ranks, turn.note.standbys)
                table.readiness = link.readiness_of(turn.tenure.job)
            elif link.log and not allocation:
                own = turn.tenure.job if turn else ""
                await refuse_neighbours(link.log, own, table.nodes, request.work.reach)
            link.serve(table, allocation.name if allocation else spec, request.work.tenure)
        if allocation is not None:
            await allocation.refresh(table)
            start(allocation.poll(table))
            start(allocation.report(table))
        status = await _run(request, table, allocation, bool(opt_in and opt_in.standbys), turn)
        if link is not None:
            await link.finish(status)
    return status


def _watched(request: Request, spec: JobSpec, settings: Settings | None) -> Request:
    """`spec` is what the job's owner has told its scheduler."""
    if (flags := request.watch) is None:
        return request
    formats = flags.formats or known_formats(settings.progress if settings else ())
    safe = spec.restart_safe and not spec.interactive
    watching = Watching(spec.name, formats, flags.hang_after or spec.hang_after, flags.max_restarts, safe)
    return replace(request, rules=replace(request.rules, watching=watching))


def _with_words(request: Request, opt_in: OptIn) -> Request:
    """The job's comment says the same as flags, and Rackward reads the job by it."""
    words, rules = opt_in.spec, request.rules
    stated = {"slice": words.get("slice"), "standby": opt_in.standbys or None}
    for key, value in stated.items():
        if opt_in.standbys and value is not None and getattr(request, key) not in (None, value):
            raise InputError(
                f"--{key} {getattr(request, key)} and the job's comment, {key}={value}, must agree."
            )
    if rules.checkpoint_signal is None and "signal" in words:
        rules = replace(rules, checkpoint_signal=signal.Signals[f"SIG{words['signal']}"])
    if rules.checkpoint_time is None and words.get("restart_safe") and not words.get("interactive"):
        rules = replace(rules, checkpoint_time=words.get("checkpoint_time", Policy().checkpoint_time))
    standby = stated["standby"] if request.standby is None else request.standby
    return replace(request, slice=request.slice or stated["slice"], standby=standby, rules=rules)


def _make_table(
    request: Request, hosts: Sequence[str], known: Sequence[Mapping[str, str]], min_nodes: int | None
) -> RankTable:
    """`min_nodes` is that of the job's comment."""
    layout, rack_of, size = _lay_out(request, hosts, known)
    stated = None if min_nodes is None else whole_slices(min_nodes, size)
    least, full = request.min_slices * size if request.min_slices else stated, len(layout.ranks)
    if stated not in (None, least):
        raise InputError(
            f"--min-slices {request.min_slices} is {least} nodes, and the job's comment has "
            f"min-nodes={min_nodes}: they must agree."
        )
    if least is not None and least > full:
        word = f"--min-slices {request.min_slices}" if request.min_slices else f"min-nodes={min_nodes}"
        raise InputError(f"{word} is more than the job has: its nodes make {full // size} of {size} ranks.")
    return RankTable(layout, rack_of, Shape(size, full, least, request.standby or 0))


def _lay_out(
    request: Request, hosts: Sequence[str], known: Sequence[Mapping[str, str]]
) -> tuple[Layout, Mapping[str, str], int]:
    """With each node's rack, and the slice."""
    standby = request.standby or 0
    rack_of = next((each for each in known if all(host in each for host in hosts)), None)
    if request.rack_of and rack_of is not request.rack_of:
        missing = [host for host in hosts if host not in request.rack_of]
        raise InputError(f"--topology has no rack for {compress(missing)[:200]}.")
    if rack_of is None:
        row = request.slice + standby if request.slice else len(hosts)
        if (rack_of := racks_in(hosts, request.slice or 1, row)) is None:
            raise InputError(
                f"{len(hosts)} hosts are not whole racks of {request.slice} ranks and {standby} standbys: "
                f"give a multiple of {row}, or --topology."
            )
    racks = by_rack(hosts, rack_of)
    least, most = min(map(len, racks.values())), max(map(len, racks.values()))
    # A dead node costs its rack a standby, and not every slice a rank. Slurm's adapter goes by the least.
    usual = most if request.hosts and least >= most - standby else least
    size = request.slice or max(usual - standby, 0)
    if not request.slice and not standby:
        return Layout(tuple(node for nodes in racks.values() for node in nodes), ()), rack_of, 1
    if not size or not (layout := arrange(racks, size, standby)).ranks:
        raise InputError(
            f"no rack has a slice of {size or 1} and {standby} standbys; the fullest has {most} nodes. "
            f"On Slurm, ask for --segment={(size or 1) + standby}."
        )
    used = {rack_of[node] for node in layout.ranks}
    for rack, nodes in racks.items():
        if rack not in used:
            tell(f"{compress(nodes)} stay idle: their rack has fewer than {size} of the job's nodes")
        elif (left := len({*nodes} & {*layout.standbys})) < standby:
            tell(f"rack {rack} has {left} of the {standby} standbys asked for")
    return layout, rack_of, size


async def _run(
    request: Request, table: RankTable, allocation: Allocation | None, watched: bool, turn: Turn | None
) -> int:
    running = Launch(
        StepGroup(request.work, table.ranks, table.shape.slice), table, request.rules, allocation
    )
    try:
        status = await _with_signals(running, request.rules, turn)
    except NoStandbyError as error:
        tell(f"{error}; {'the job goes back to the queue' if allocation else 'the job has stopped'}")
        if allocation is not None:
            await allocation.requeue(watched)
        return NO_STANDBY
    # If it ended now, its dependents would start, and only a Rackward that is up would bring it back.
    if running.leaving and allocation is not None and await allocation.is_being_moved():
        tell("the job has saved for a move, and goes back to the queue")
        await allocation.requeue(watched=False)
    return status


async def follow(request: Request, find: "FindServer") -> int:
    """Runs the job of the request's name, on the nodes that Rackward gives it."""
    from rackward.node.launch.assignment import Assignment
    from rackward.node.launch.backup import Backup
    from rackward.node.launch.placed_job import PlacedLaunch
    from rackward.node.launch.server import beat_for
    from rackward.runtime.log.client import following

    async with following(*find()) as log:
        job, source = log.cluster.find(request.name), log.cluster.ledger.source
    if job is None or job.phase == "ended":
        raise RackwardError(
            f"no job named {shown(request.name)} is queued or running: `rackward submit` it first."
        )
    if source is None or source.name not in CLOUDS or job.spec.external:
        raise InputError(f"--job is for a job that was submitted to a fleet on {' or '.join(CLOUDS)}.")
    request = _watched(request, job.spec, log.cluster.settings)
    beat = beat_for(request.work.lease)
    backup = Backup(request.name, None, beat)

    async def take_turn() -> int:
        tenure = _tenure_of(request, job.id)
        tenure.job = job.id
        assignment = Assignment(find, log, tenure, beat)
        async with tasks() as start:
            start(assignment.run())
            turn = await _wait_for_turn(backup, tenure, request.rules)
            work = replace(request.work, fleet=log.stream.cluster, tenure=tenure)
            return await _with_signals(PlacedLaunch(work, request.rules, assignment), request.rules, turn)

    _allow_many_files()
    return await backup.take_turns(take_turn)


async def _wait_for_turn(backup: "Backup", tenure: Tenure, rules: Rules) -> Turn:
    """A signal that is meant for the ranks must not end their backup."""
    for number in {*PASSING, *filter(None, [rules.checkpoint_signal])} - {*ENDING}:
        asyncio.get_running_loop().add_signal_handler(number, lambda: None)
    return await backup.wait(tenure)


def _allow_many_files() -> None:
    with suppress(ValueError, OSError):  # three pipes for each node
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


async def _with_signals(running: Launch, rules: Rules, turn: Turn | None) -> int:
    loop, numbers = asyncio.get_running_loop(), {*ENDING, *PASSING, *filter(None, [rules.checkpoint_signal])}
    # As under nohup, a signal that was ignored stays so.
    caught = [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    for number in caught:
        loop.add_signal_handler(number, running.on_signal, number)
    try:
        return await (running.run_turn(turn) if turn else running.run())
    finally:
        for number in caught:
            loop.remove_signal_handler(number)
