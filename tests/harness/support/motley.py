"""A random log with every kind of job, and everything that can change how a rack is drawn."""

from random import Random

from rackward.events import facts as f
from rackward.events.settings import Settings, ValidationSettings
from support.recording import Recording


def motley(seed: int, steps: int = 150) -> Recording:
    random = Random(seed)
    fleet = Recording(
        "a b c d",
        delay=random.choice((0.0, 5.0)),
        repair=random.choice(("rank", "requeue")),
        settings=Settings(validation=ValidationSettings(spares_every=0) if seed % 2 else None),
        incident_size=3,
    )
    cluster, names = fleet.cluster, sorted(fleet.cluster.nodes)

    def submit(name):
        nodes, safe = random.choice((1, 1, 2, 4, 8, 16, 16, 32)), random.random() < 0.8
        part = {"gpus": random.choice((1, 2))} if nodes == 1 and random.random() < 0.5 else {}
        lasts, priority = random.uniform(30, 5000), random.choice((0, 0, 5))
        fleet.submit(name, nodes, restart_safe=safe, duration=lasts, priority=priority, **part)

    def of_a_job(act):
        if live := [job for job in cluster.jobs.values() if job.phase != "ended" and job.observed.nodes]:
            act(random.choice(live))

    def mend():
        for name in [name for name in names if cluster.nodes[name].health not in ("healthy", "proving")]:
            fleet.tell(f.SignalCleared(name, "link"), f.VerdictRequested(name, "return"))
        for test in list(cluster.ledger.tests):
            fleet.tell(f.ValidationFinished(test, random.choice(("passed", "failed", "inconclusive"))))

    def for_a_while(begin, end):
        begin()
        fleet.signal(random.choice(names), "fatal")
        fleet.wait(random.choice((10, 1000)))
        end()

    for step in range(steps):
        node, name = random.choice(names), f"j{step}"
        moves = [
            *[(submit, name)] * 6,
            *[(fleet.wait, random.uniform(1, 900))] * 5,
            *[(mend,)] * 3,
            (fleet.hosted, name, random.choice((2, 16))),
            (fleet.foreign, name, 2),
            (fleet.fail, node),
            (fleet.drain, node),
            (fleet.signal, node, random.choice(("fatal", "flaky", "watch"))),
            (of_a_job, lambda job: fleet.cancel(job.id)),
            (of_a_job, lambda job: fleet.crash(job.id)),
            (of_a_job, lambda job: fleet.host_says(job.id, standbys=job.observed.nodes[1:][-1:])),
            (fleet.tell, f.MaintenanceRequested(node[0], fleet.world.now + random.choice((0, 600)))),
            (fleet.tell, *map(f.RackResumeRequested, "abcd")),
            (fleet.tell, f.NodeGone(node)),
            (fleet.tell, f.NodeSeen(node, random.choice((node[0], "e")))),
            (for_a_while, fleet.lose_source, fleet.sync),
            (for_a_while, fleet.pause, fleet.resume),
            (for_a_while, lambda: fleet.set_mode("observe"), lambda: fleet.set_mode("enforce")),
        ]
        move, *arguments = random.choice(moves)
        move(*arguments)
    return fleet
