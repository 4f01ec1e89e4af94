"""Runs the site's test as a pod on each of its nodes. The pods are all that is kept of a test."""

import asyncio
from collections.abc import Collection, Iterable, Sequence

from rackward.adapters.base.protocol import RefusedError, Runtime
from rackward.adapters.base.validation import MAX_OUTPUT, NodeTest, Ran
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.validation_pod import label_of, pod_for, pod_name, read_template
from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe import validation as seen
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.fleet import is_silent
from rackward.adapters.kubernetes.observe.view import KubeView

_LOOK_EVERY = 1.0
_READ_WITHIN = 15.0
_READ_TRIES = 3


async def end_tests(cache: ClusterCache, observed: KubeView, pods: Iterable[Pod]) -> None:
    """A pod stays until its kubelet has seen it go, so that no other is bound to GPUs that it still has."""

    async def end(pod: Pod) -> None:
        grace = 0 if is_silent(observed.nodes.get(pod.spec.node_name)) else 1
        before = pod.metadata.deletion_grace_period_seconds
        if before is None or before > grace:
            await writes.delete_pod(cache, pod, grace)

    await writes.for_each(pods, end)


class PodTester:
    def __init__(self, cache: ClusterCache, runtime: Runtime) -> None:
        self._cache, self._runtime = cache, runtime
        self._creating: dict[asyncio.Task[None], str] = {}  # the test of each

    async def run(self, test: NodeTest) -> Ran:
        async with self._cache as cache:
            made: set[int] | None = None
            while True:
                observed = await cache.observe()
                if test.pool in observed.released:
                    raise RefusedError(f"pool {test.pool} is released")
                by_name = {pod.metadata.name: pod for pod in observed.tests}
                ranks = range(len(test.nodes))
                pods = {rank: pod for rank in ranks if (pod := by_name.get(pod_name(test, rank)))}
                if made is None:
                    # A pod that is missing now may have been deleted, and have made the others fail.
                    complete = pods and (0 not in pods or any(map(seen.exit_status, pods.values())))
                    made = set(ranks) if complete else set()
                made |= pods.keys()
                for rank in sorted(made):
                    if why := seen.mishap(pods[rank]) if rank in pods else "was deleted":
                        raise RefusedError(f"the pod on {test.nodes[rank]} {why}")
                if ran := await self._result(test, [pods[rank] for rank in sorted(pods)]):
                    return ran
                # The others are told the first one's address, which it has once its sandbox is up.
                address = pods[0].status.pod_ip if pods else ""
                if due := [rank for rank in ranks if rank not in made and (address or not rank)]:
                    await self._start(observed, test, due, address)
                    made.update(due)
                else:
                    await cache.change_from(observed, _LOOK_EVERY)

    async def end_all_but(self, wanted: Collection[str]) -> None:
        async with self._cache as cache:
            if late := [task for task, test in self._creating.items() if test not in wanted]:
                await asyncio.wait(late)
            observed, kept = await cache.observe(), set(map(label_of, wanted))
            others = (pod for pod in observed.tests if pod.metadata.labels[names.TEST] not in kept)
            await end_tests(cache, observed, others)

    async def _start(self, observed: KubeView, test: NodeTest, ranks: Sequence[int], address: str) -> None:
        cache, template = self._cache, await read_template(self._cache)

        async def create(rank: int) -> None:
            name = test.nodes[rank]
            labels = observed.nodes[name].metadata.labels if name in observed.nodes else {}
            pod = pod_for(template, test, rank, labels.get(names.HOSTNAME, name), address)
            try:
                cache.wrote(cache.pods, await cache.api.call("POST", f"{cache.own_path}/pods", pod))
            except ApiError as error:
                raise ApiError(error.status, f"its pod was refused: {_without(test, str(error))}") from None

        await writes.evict_preemptible(cache, observed, {test.nodes[rank] for rank in ranks})
        # A request that was cut short could still create its pod, after `end_all_but` has looked.
        task = asyncio.create_task(writes.for_each(ranks, create))
        self._creating[task] = test.id
        task.add_done_callback(self._creating.pop)
        await asyncio.shield(task)

    async def _result(self, test: NodeTest, pods: list[Pod]) -> Ran | None:
        """None while it goes on. No pod's failure counts until all have started."""
        now, starts = self._runtime.now(), [at for at in map(seen.started_at, pods) if at is not None]
        if len(starts) < len(test.nodes):
            created = min((seen.seconds(pod.metadata.creation_timestamp) for pod in pods), default=now)
            if now > created + 1 + test.start_timeout:  # Kubernetes' times are cut to the second
                late = next((pod for pod in pods if seen.started_at(pod) is None), None)
                why = seen.why_waiting(late) if late else "it has no address for the others"
                raise RefusedError(f"the pod on {seen.node_of(late or pods[0])} did not start in time: {why}")
            return None
        due = max(starts) + 1 + test.timeout
        ends = sorted((at, n) for n, at in enumerate(map(seen.ended_at, pods)) if at is not None)
        in_time = [pods[n] for at, n in ends if at <= due and not seen.is_past_deadline(pods[n])]
        if failed := next(filter(seen.exit_status, in_time), None):
            return await self._with_output(seen.exit_status(failed), failed, pods)
        if len(in_time) == len(pods):
            return await self._with_output(0, pods[0], pods)
        return await self._with_output(None, pods[0], pods) if now > due else None

    async def _with_output(self, status: int | None, main: Pod, pods: list[Pod]) -> Ran:
        """The log of `main` comes last, and has at least half of the room."""
        others = [pod for pod in pods if pod is not main]
        share = MAX_OUTPUT // (2 * len(pods))
        reads = [self._log(pod, share) for pod in others]
        logs = await asyncio.gather(*reads, self._log(main, MAX_OUTPUT - share * len(others)))
        unread = next((why for _, why in logs if why), "")
        return Ran(status, "\n".join(text for text, _ in logs if text), unread)

    async def _log(self, pod: Pod, most: int) -> tuple[str, str]:
        """Its end, or else why it cannot be read."""
        path, why = f"{self._cache.own_path}/pods/{pod.metadata.name}/log", ""
        for tries in range(_READ_TRIES):
            await asyncio.sleep(tries * _LOOK_EVERY)
            end, params = bytearray(), {"container": pod.spec.containers[0].name}
            try:
                async with self._cache.api.stream(path, params, _READ_WITHIN) as chunks:
                    async for chunk in chunks:
                        end += chunk
                        del end[:-most]
                return end.decode(errors="replace"), ""
            except ApiError as error:
                why = str(error)
        return "", why


def _without(test: NodeTest, message: str) -> str:
    """An admission webhook may quote the command, which may hold a secret."""
    words = {word for argument in test.command[1:] for word in argument.replace("$", " ").split()}
    return "its message quotes the command" if any(len(w) > 7 and w in message for w in words) else message
