"""The site's test as it runs on the host: it outlives Rackward, and in a storm it fails or does not start."""

import asyncio
from random import Random

from injection.checker import require
from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.validation import Ran
from rackward.runtime.config.keys import ValidationTable

TABLE = ValidationTable(command=("one",), rack_command=("all",), timeout=200, max_at_once=2, spares_every=900)


class HostileTest:
    def __init__(self, seed, weather, fleet):
        self.random, self.weather, self.fleet = Random(seed), weather, fleet
        self.bad = set()  # nodes that fail it until the storm is over
        self.broken = False
        self.running = {}  # id: when it ends, and how
        self.passed, self.failed = {}, set()  # by node, when the last test that passed was started

    async def run(self, test):
        stormy, now = self.weather.stormy, self.weather.now()
        if test.id not in self.running:
            if stormy and self.random.random() < 0.15:
                raise RefusedError("it did not start")
            fails = stormy and (self.broken or not self.bad.isdisjoint(test.nodes))
            self.running[test.id] = (now, now + self.random.choice([1, 10, 60]), fails)
        began, ends, fails = self.running[test.id]
        await asyncio.sleep(max(ends - now, 0))
        if test.id not in self.running:  # as a careless backend would tell of a test that was killed
            return Ran(-9)
        if fails:
            self.failed.update(test.nodes)
        elif len(test.nodes) == 1:
            self.passed[test.nodes[0]] = began
        return Ran(int(fails))

    async def end_all_but(self, wanted):
        self.running = {name: run for name, run in self.running.items() if name in wanted}


class ProofChecker:
    """Holds verdicts against what the test really did."""

    def __init__(self, test):
        self.test, self.out_at, self.ordered = test, {}, set()
        self.required = False

    def decision(self, event, may_be_tested):
        kind, node = event["type"], event.get("node")
        if kind in ("node_failed", "node_drained"):
            self.out_at[node] = self.test.weather.now()
            require(
                not event.get("by_test") or node in self.test.failed, "Blameless", f"{node} failed no test"
            )
        elif kind == "policy_set":
            self.required = bool(event["settings"].get("validation"))
        elif kind.endswith("breaker_tripped"):
            self.required = False
        elif kind == "node_returned" and not (self.required and may_be_tested):
            self.out_at.pop(node, None)
        elif kind == "node_proved" or (kind == "node_returned" and node in self.out_at):
            passed = self.test.passed.get(node, -1)
            require(
                passed >= self.out_at.get(node, 0), "Proved", f"{node} has passed no test since it was out"
            )
        elif kind == "validation_ordered":
            self.ordered.add(event["test"])
            require(len(self.ordered) <= TABLE.max_at_once, "Few tests", f"{self.ordered} run at once")
        elif kind == "validation_ended":
            require(event["test"] in self.ordered, "Once", f"test {event['test']} ends twice")
            self.ordered.remove(event["test"])
