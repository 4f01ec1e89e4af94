"""Keeps gangs running, and lets Kubernetes schedule as it did before, while Rackward is down."""

import time
from datetime import datetime

from msgspec import Struct

from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.admission_policy import guard_until, lift_guard
from rackward.adapters.kubernetes.act.check_fallback import pass_unanswered
from rackward.adapters.kubernetes.act.fences import mark_on, set_taint
from rackward.adapters.kubernetes.act.gates import ungate_whole
from rackward.adapters.kubernetes.act.pins import closed_nodes
from rackward.adapters.kubernetes.act.surplus import complete, pin_restored
from rackward.adapters.kubernetes.act.tas_pause import paused_in, resume
from rackward.adapters.kubernetes.act.tell.pod_condition import DOWN, withdraw
from rackward.adapters.kubernetes.act.tell.wording import Said
from rackward.adapters.kubernetes.act.validation import end_tests
from rackward.adapters.kubernetes.api.objects import Node, Pod
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.capacity import Capacity
from rackward.adapters.kubernetes.observe.fleet import signals_of
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, is_live
from rackward.adapters.kubernetes.observe.kueue import awaits_admission
from rackward.adapters.kubernetes.observe.sizes import outsized, record_of
from rackward.adapters.kubernetes.observe.validation import node_of, pool_of
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.options import Options

_PIN_WITHIN = 10.0  # alive, it pins a replacement well within this


class Patrol(Struct):
    lifted: list[str] = []  # nodes
    pinned: list[str] = []  # gangs
    stranded: list[str] = []  # gangs that are gated while Rackward is down
    ungated: list[str] = []
    untested: list[str] = []  # nodes whose test was ended
    answered: list[str] = []  # Kueue's Workloads


async def patrol(options: Options, ungate: bool, only_kueue: bool = False) -> Patrol:
    """Ungating scatters a gang for good, so without `ungate` it is only reported."""
    async with ClusterCache(options) as cache:
        observed, now = await cache.observe(), time.time()
        down = observed.alive_until is not None and now >= observed.alive_until
        if only_kueue:  # in observe mode, where Rackward would let them all pass too
            return Patrol(answered=await pass_unanswered(cache, observed, True, now))

        def lapsed(node: Node) -> bool:
            return (mark := mark_on(node)) is not None and 0 < mark.until <= now

        found = Patrol([name for name, node in observed.nodes.items() if lapsed(node)])
        await writes.for_each(found.lifted, lambda name: set_taint(cache, observed.nodes[name], "", None))
        if down or now >= guard_until(observed):
            await lift_guard(cache, observed)
        for gang in observed.gangs.values():
            if gang.restoring:
                await pin_restored(cache, observed, gang)
            elif gang.lacks:
                await complete(cache, gang)
        released = {gang.name for gang in observed.gated if observed.pool_of(gang) in observed.released}
        waiting, room = list[Gang](), Capacity(observed, lambda _: True)
        for gang in observed.gated:
            homes = [] if gang.name in released else _old_nodes(cache, observed, room, gang, down, now)
            for pod, node in homes:
                await writes.ungate(cache, pod, gang.name if node else "", node, gang.marks(pod))
            if homes:
                found.pinned.append(gang.name)
            elif gang.is_wanted and (down or gang.name in released):
                waiting.append(gang)
        chosen = [gang for gang in waiting if ungate or gang.name in released or gang.placer == "kueue"]
        went = await ungate_whole(cache, observed, chosen, lapsed, {*found.pinned})
        found.ungated = [gang.name for gang in went]
        said: dict[str, Said] = {}
        for gang in (gang for gang in waiting if gang.name not in released):
            result = "kube-scheduler places its pods"
            if gang.name not in found.ungated:
                found.stranded.append(gang.name)
                result = "its pods stay gated until it is back" + " or there is room for them all" * ungate
            message = f"Rackward is down, so {result}"
            once_for = f"{gang.name} {observed.alive_until} {result}"
            await writes.emit_event(cache, gang, DOWN, message, once_for, warn=True)
            said[gang.name] = Said(DOWN, message)
        if down:
            await withdraw(cache, observed.gangs.values(), {name: said[name] for name in found.stranded})
        for gang, quota in paused_in(observed):
            if down or observed.pool_of(gang) in observed.released:
                await resume(cache, [quota])
                message = "Rackward is down or released, so the Workload that it deactivated is active again"
                once_for = f"{gang.name} {quota.metadata.resource_version}"
                await writes.emit_event(cache, gang, "RackwardDown", message, once_for, warn=True)
        tests = [
            pod
            for pod in observed.tests
            if down or node_of(pod) in found.lifted or pool_of(pod) in observed.released
        ]
        await end_tests(cache, observed, tests)
        found.untested = [node_of(pod) for pod in tests if not pod.metadata.deletion_timestamp]
        found.answered = await pass_unanswered(cache, observed, down, now)
        return found


def _old_nodes(
    cache: ClusterCache, observed: KubeView, room: Capacity, gang: Gang, down: bool, now: float
) -> list[tuple[Pod, Node | None]]:
    """The replacements of a placed gang whose nodes still take them. A pod with no rank gets no node."""
    if gang.unclaimed or gang.suspended or gang.ending or gang.placer != "rackward":
        return []
    if awaits_admission(gang):
        return []  # a pin is for good, and Kueue may never admit it
    record = record_of(observed, gang)
    if record is None or len(record.nodes) != gang.size or outsized(observed, gang):
        return []
    if record.begun > record.generation and not (down and gang.started):
        return []  # Rackward is in the midst of a change
    closed, homes = closed_nodes(observed, gang, record.nodes), list[tuple[Pod, Node | None]]()
    ranks = [(rank, pod) for rank, pod in gang.live if has_gate(pod)]
    for rank, pod in ranks:
        name = record.nodes[rank] or ""
        if (node := observed.nodes.get(name)) is None or name in closed or not room.fits(pod, node):
            continue
        if all(signal.severity != "fatal" for signal in signals_of(node, cache.options, True)):
            homes.append((pod, node))
    if len(homes) < len(ranks) and not gang.started:
        return []
    homes += [(pod, None) for pod in gang.followers if has_gate(pod) and is_live(pod)]
    made = (pod.metadata.creation_timestamp for pod, _ in homes)
    oldest = min((datetime.fromisoformat(each).timestamp() for each in made if each), default=now)
    return homes if down or now - oldest >= _PIN_WITHIN else []


async def lift_lapsing(options: Options) -> None:
    """For a Rackward that stops with no watchdog or other copy to follow it."""
    async with ClusterCache(options) as cache:
        observed = await cache.observe()
        lapsing = [node for node in observed.nodes.values() if (mark := mark_on(node)) and mark.until]
        await writes.for_each(lapsing, lambda node: set_taint(cache, node, "", None))
        await lift_guard(cache, observed)
        await resume(cache, (quota for _, quota in paused_in(observed)))
        await end_tests(cache, observed, observed.tests)
        await withdraw(cache, observed.gangs.values())
