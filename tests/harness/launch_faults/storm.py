"""Several jobs side by side, each with its own seeded faults, until enough faults have hit."""

import asyncio
import random
import time
from collections import Counter
from contextlib import ExitStack
from urllib.parse import urlsplit

from launch_faults import checker
from launch_faults.faults import KINDS, play_round
from launch_faults.job import MOST_RACKS, FailedError, Job
from support.cli import Cli


class Storm:
    def __init__(self, folder, nats_binary, seed, faults, jobs, lease=2.0, kinds=tuple(KINDS), bug=None):
        self.folder, self.lease, self.bug, self._faults, self._kinds = folder, lease, bug, faults, kinds
        self.cli, self.port, self.login = Cli(folder, nats_binary), None, ""
        self.jobs = [Job(number, self, random.Random(f"{seed} {number}")) for number in range(jobs)]
        self.found, self.failures, self._seconds = checker.Findings(), [], 0.0
        self._starting = asyncio.Semaphore(2)  # a launcher's start takes much of a core

    @property
    def hits(self):
        return sum((job.hits for job in self.jobs), Counter())

    def play(self):
        """What went wrong, if anything."""
        began = time.monotonic()
        with ExitStack() as stack:
            if any(job.has_server for job in self.jobs):
                stack.enter_context(self.cli.up("--racks", MOST_RACKS * len(self.jobs), "--set", "breaker=1"))
                url = urlsplit((self.cli.data_dir / "nats-url").read_text().strip())
                self.port, self.login = url.port, url.netloc.rpartition("@")[0]
            asyncio.run(self._play_all())
        for job in self.jobs:
            before = len(self.found.violations)
            checker.check(job.acts, job.freezes, self.found)
            self.failures += [f"{job.name}: {line}" for line in self.found.violations[before:]]
        self._seconds = time.monotonic() - began
        return self.failures

    async def _play_all(self):
        await asyncio.gather(*map(self._play, self.jobs))

    async def _play(self, job):
        network = asyncio.create_task(job.network.serve())
        try:
            async with self._starting:
                await job.settle()
            while self.hits.total() < self._faults and not (self.folder / "stop").exists():
                await play_round(job, self._kinds)
                await job.settle()
            await job.end()
        except FailedError as error:
            job.note(error)
            self.failures.append(f"{job.name}: {error}")
        finally:
            network.cancel()
            await asyncio.wait([network])
            await job.clear_up()
        if not network.cancelled():
            network.result()

    async def return_nodes(self, job):
        """A node that a launcher has reported stays out of service until an operator returns it."""
        if job.has_server:
            await asyncio.to_thread(self.cli.run, "node", "return", *job.nodes)

    def report(self):
        found, seen = self.found, sum((job.seen for job in self.jobs), Counter())
        yield f"{self.hits.total()} faults in {len(self.jobs)} jobs and {self._seconds:.0f} s"
        yield from (f"{count:6} {kind}" for kind, count in self.hits.most_common())
        yield ", ".join(f"{what}: {count}" for what, count in sorted(seen.items()))
        yield f"{found.acts} acts, and a rank went to another process {found.handovers} times"
        yield (
            f"{found.woken} replaced ranks woke, and ran for at most {found.ran_on:.3f} s; "
            f"{found.finished_late} finished an act whose check came before the freeze"
        )
        yield f"{len(found.violations)} times, two processes acted as one rank"
