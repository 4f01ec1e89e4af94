"""A log in which faults overlap, share jobs, form rack incidents and outlast each other."""

from random import Random

from rackward.events import facts as f
from rackward.events.settings import Settings, ValidationSettings
from support.recording import Recording


def stormy(seed: int, steps: int = 60) -> Recording:
    random = Random(seed)
    fleet = Recording("a b c d", delay=5.0, incident_size=3, breaker=1.0, start_timeout=30.0)
    fleet.submit("early", 1)
    fleet.cancel("early")
    fleet.submit("llm", 32, restart_safe=True)
    fleet.foreign("theirs", 2)
    nodes = sorted(fleet.cluster.nodes)
    for step in range(steps):
        node, roll = random.choice(nodes), random.random()
        failed = [name for name in nodes if fleet.cluster.nodes[name].health == "failed"]
        if roll < 0.25:
            fleet.fail(node)
        elif roll < 0.4:
            fleet.tell(f.SignalRaised(node, "link", "flaky", "it flaps"))
        elif roll < 0.47:
            for name in random.sample([name for name in nodes if name[0] == node[0]], 4):
                fleet.fail(name)
                fleet.wait(10)
        elif roll < 0.8:
            for name in random.sample(failed, min(len(failed), 3)):
                fleet.tell(f.VerdictRequested(name, "return"))
        else:
            fleet.submit(f"job{step}", random.choice((1, 2, 8)), restart_safe=True, duration=900.0)
        fleet.wait(random.choice((1, 10, 100, 400)))
    return fleet


def switchy(seed: int, steps: int = 40) -> Recording:
    """The same with switches that fail, and a test that passes, fails and breaks."""
    random, settings = Random(seed), Settings(validation=ValidationSettings(spares_every=0))
    fleet = Recording(
        "a b c d", delay=5.0, settings=settings, incident_size=3, breaker=1.0, start_timeout=30.0
    )
    fleet.submit("llm", 32, restart_safe=True)
    nodes = fleet.cluster.nodes
    for _ in range(steps):
        roll, fabric = random.random(), random.choice(("nvlink", "network"))
        if roll < 0.2:
            severity = random.choice(("fatal", "flaky", "drain", "watch"))
            for name in random.sample(sorted(nodes)[: 18 if fabric == "nvlink" else None], 4):
                fleet.tell(f.SignalRaised(name, "link", severity, fabric=fabric))
                fleet.wait(10)
        elif roll < 0.3:
            fleet.fail(random.choice(sorted(nodes)))
        elif roll < 0.45:
            fleet.tell(*map(f.ValidationRequested, random.sample(sorted(nodes), 3)))
        else:
            for name in [name for name in nodes if nodes[name].health not in ("healthy", "proving")]:
                fleet.tell(f.SignalCleared(name, "link"), f.VerdictRequested(name, "return"))
        result = random.choice(("passed", "passed", "failed"))
        for test in [*fleet.cluster.ledger.tests]:
            fleet.tell(f.ValidationFinished(test, result))
        fleet.wait(random.choice((1, 100, 400)))
    return fleet
