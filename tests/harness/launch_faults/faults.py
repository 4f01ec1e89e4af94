"""The faults. Each lasts for `seconds`, mends itself, and says whether it has hit anything."""

import asyncio
import signal
import time
from contextlib import contextmanager, suppress
from functools import partial

from launch_faults import processes
from launch_faults.checker import Freeze
from launch_faults.network import BOTH, FROM_NODE, TO_NODE
from support.launching import send

# In leases: a hiccup, about when the lease runs out, about when the successor starts, and well after that.
_LENGTHS = [(0.1, 0.8), (0.8, 1.3), (1.3, 1.8), (1.8, 2.4), (1.8, 2.4)]
_SECOND_FAULTS = 0.5  # of the rounds


async def kill_rank(job, node, seconds):
    """With no fault of a node behind it, this is a crash, which may end the job."""
    job.excused.add(128 + signal.SIGKILL)
    send(pids := job.rank_processes(node), signal.SIGKILL)
    return bool(pids)


async def kill_supervisor(job, node, seconds):
    on_node = processes.find(job.home, node)
    send(
        pids := [p for p in map(processes.parent_of, job.rank_processes(node)) if p in on_node],
        signal.SIGKILL,
    )
    return bool(pids)


async def kill_node(job, node, seconds, silently=False):
    """It loses power, and comes back empty. Its peers learn of it at once, or only when it is back."""
    connections = job.network.of(node)
    with job.network.cut(node) if silently else job.network.refusing(node):
        processes.kill(job.home, node)
        if silently:
            await asyncio.sleep(seconds)
        for connection in connections:
            connection.reset(tell_node=True)
        if not silently:
            await asyncio.sleep(seconds)
    return bool(connections)


async def break_connection(job, node, seconds, tell_node=True):
    for connection in (connections := job.network.of(node)):
        connection.reset(tell_node)
    return bool(connections)


async def reject_node(job, node, seconds):
    """A firewall resets the launcher's end and refuses new connections, while the node runs on unaware."""
    with job.network.refusing(node):
        hit = await break_connection(job, node, seconds, tell_node=False)
        await asyncio.sleep(seconds)
    return hit


async def partition(job, end, seconds, directions=BOTH):
    hit = bool(job.network.of(end))
    with job.network.cut(end, directions):
        await asyncio.sleep(seconds)
    return hit


async def freeze_node(job, node, seconds):
    """Its rank wakes first, which is the worst order."""
    if node in job.frozen:
        return False
    with job.network.cut(node):
        job.frozen.add(node)
        stopped, since = processes.stop(job.home, node), time.monotonic()
        ranks = job.rank_processes(node)
        await asyncio.sleep(seconds)
        still = [pid for pid in processes.find(job.home, node) if pid in stopped]
        job.freezes.append(Freeze(node, since, time.monotonic()))
        send(sorted(still, key=lambda pid: pid not in ranks), signal.SIGCONT)
        job.frozen.remove(node)
    return bool(stopped)


async def kill_launcher(job, launcher, seconds):
    launcher.killed = True
    launcher.process.kill()
    return True


async def kill_launchers_node(job, launcher, seconds):
    """No connection is closed, so the nodes only hear nothing more."""
    await break_connection(job, launcher.name, seconds, tell_node=False)
    return await kill_launcher(job, launcher, seconds)


async def freeze_launcher(job, launcher, seconds):
    launcher.process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(seconds)
    launcher.process.send_signal(signal.SIGCONT)
    return True


@contextmanager
def _without_nats(launcher, directions=("up", "down")):
    if launcher.relay:
        launcher.relay.stall(*directions) if directions else launcher.relay.reset()
    yield
    if launcher.relay:
        launcher.relay.mend()


async def cut_nats(job, launcher, seconds, directions):
    with _without_nats(launcher, directions):
        await asyncio.sleep(seconds)
    return True


async def cut_launcher_from_nodes(job, launcher, seconds):
    return await partition(job, launcher.name, seconds)


async def isolate_launcher(job, launcher, seconds):
    with _without_nats(launcher):
        return await partition(job, launcher.name, seconds)


OF_NODES = {
    "killed rank": kill_rank,
    "killed supervisor": kill_supervisor,
    "killed node": kill_node,
    "silently killed node": partial(kill_node, silently=True),
    "broken connection": break_connection,
    "half-open connection": partial(break_connection, tell_node=False),
    "rejected node": reject_node,
    "partition": partition,
    "partition to a node": partial(partition, directions=[TO_NODE]),
    "partition from a node": partial(partition, directions=[FROM_NODE]),
    "frozen node": freeze_node,
}
OF_LAUNCHERS = {
    "killed launcher": kill_launcher,
    "killed node of a launcher": kill_launchers_node,
    "frozen launcher": freeze_launcher,
    "launcher cut from its nodes": cut_launcher_from_nodes,
}
OF_SERVERS = {
    "isolated launcher": isolate_launcher,
    "partition from NATS": partial(cut_nats, directions=["up", "down"]),
    "one-way partition to NATS": partial(cut_nats, directions=["up"]),
    "one-way partition from NATS": partial(cut_nats, directions=["down"]),
    "rejected by NATS": partial(cut_nats, directions=[]),
}
KINDS = OF_NODES | OF_LAUNCHERS | OF_SERVERS
_WEIGHTS = {"frozen node": 4, "partition": 2, "frozen launcher": 2}  # the others have 1


def _draw(job, kinds):
    """All that is random in a fault, so that its timing does not change the faults that follow."""
    rng, kinds = job.rng, [kind for kind in kinds if job.has_server or kind not in OF_SERVERS]
    [kind] = rng.choices(kinds, [_WEIGHTS.get(kind, 1) for kind in kinds])
    return kind, rng.random(), rng.uniform(*rng.choice(_LENGTHS)) * job.lease


async def _inject(job, kind, choice, seconds, nodes):
    target = nodes[int(choice * len(nodes))] if kind in OF_NODES else job.launcher
    if target is None:
        return False
    job.note(f"{kind}: {getattr(target, 'name', target)}, {seconds:.2f} s")
    job.struck_at = time.monotonic()
    hit = await KINDS[kind](job, target, seconds)
    job.hits[kind] += hit
    return hit


async def play_round(job, kinds):
    """One fault, and often a second, when a launcher opens a connection to mend the first."""
    first, second, rng = _draw(job, kinds), _draw(job, kinds), job.rng
    twice, delay, at_newcomer = rng.random() < _SECOND_FAULTS, rng.uniform(0, 0.3), rng.random() < 0.5
    ranks, dialled = job.ranks, job.network.dialled

    async def follow():
        with suppress(TimeoutError):
            await asyncio.wait_for(dialled.wait(), min(first[2] + 0.3, 1.3 * job.lease))
        await asyncio.sleep(delay)
        mending = dialled.is_set()
        hit = await _inject(job, *second, [job.network.last_dialled] if mending and at_newcomer else ranks)
        job.seen["second faults"] += hit
        job.seen["second faults in a repair"] += hit and mending

    dialled.clear()
    await asyncio.gather(_inject(job, *first, ranks), *([follow()] if twice else []))
