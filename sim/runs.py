"""Simulates several scenarios at once, each in a process."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

from rackward.events.commit import Entry
from rackward.events.decisions import JobEnded, JobRejected
from rackward.events.errors import InputError
from rackward.events.jobs import job_name
from rackward.sim.simulation import Scenario, Summary, simulate

_TICK_SECONDS = 0.5


@dataclass(frozen=True)
class Run:
    summary: Summary
    finished: frozenset[str]
    rejected: frozenset[str]


def run_all(scenarios: Sequence[Scenario], workers: int, progress: Callable[[int], None]) -> list[Run]:
    """The runs in the order of `scenarios`. `progress` is told now and then how many are done."""
    workers = min(workers, len(scenarios))
    if workers <= 1:
        return [_run(scenario, progress, done) for done, scenario in enumerate(scenarios)]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _end_with_parent) as pool:
        try:
            futures = [pool.submit(_run, scenario) for scenario in scenarios]
            while left := wait(futures, _TICK_SECONDS).not_done:
                progress(len(futures) - len(left))
            return [future.result() for future in futures]
        except BrokenProcessPool:
            raise InputError("a simulation was killed, perhaps for memory: try --workers 1.") from None
        except KeyboardInterrupt:
            # A signal to this process alone would otherwise wait for the runs under way.
            for worker in multiprocessing.active_children():
                worker.terminate()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def _run(scenario: Scenario, progress: Callable[[int], None] | None = None, done: int = 0) -> Run:
    finished, rejected = set[str](), set[str]()

    def on_entry(entry: Entry) -> None:
        if progress is not None:
            progress(done)
        for event in entry.commit.events:
            if isinstance(event, JobRejected):
                rejected.add(job_name(event.job))
            elif isinstance(event, JobEnded) and event.outcome == "finished":
                finished.add(job_name(event.job))

    return Run(simulate(scenario, on_entry=on_entry).summary, frozenset(finished), frozenset(rejected))


def _end_with_parent() -> None:
    """By default a worker answers Ctrl-C with a traceback, and waits for ever if its parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
