"""What users, hardware and the host do during the storm. Each is one method, and `WEIGHTS` says how often."""

import asyncio
from math import inf

from msgspec.structs import astuple, replace

from rackward.events import facts as f
from rackward.events.jobs import RoleSpec, job_id
from rackward.events.roles import Role
from support.scenario import job_spec

SHAPES = [(1, 1), (1, 1), (1, 1), (2, 2), (2, 1), (3, 3), (4, 4), (4, 4), (4, 4), (4, 2), (8, 4)]
ROLES = [((1, 1), (4, 4)), ((2, 2), (4, 4)), ((3, 3), (2, 1)), ((4, 4), (2, 2), (1, 1))]
LEAST_SIZES = {(8, 4): 4, (12, 4): 4, (16, 4): 5, (6, 3): 3, (6, 2): 2, (8, 2): 5, (4, 1): 2}
WEIGHTS = {
    "submit": 30,
    "submit_parts_of_a_node": 10,
    "node_breaks": 14,
    "node_is_mended": 9,
    "operator_judges": 5,
    "cancel": 3,
    "job_fails_by_itself": 2,
    "rank_hangs": 5,
    "healthy_job_falls_silent": 4,
    "storage_stalls": 1,
    "host_preempts": 2,
    "rank_is_evicted": 3,
    "foreign_work_takes_a_promised_node": 3,
    "budget_forbids_a_stop": 1,
    "node_returns_in_another_rack": 1,
    "rack_fails": 1,
    "host_goes_silent": 1,
    "log_goes_down": 1,
    "process_dies": 4,
    "operator_pauses": 2,
    "operator_changes_mode": 0.5,
}
WEIGHTS_WITH_A_TEST = {
    "node_fails_its_test": 4,
    "test_breaks": 1,
    "operator_tests": 3,
    "rack_is_maintained": 2,
}
WEIGHTS_WITH_LEAST_SIZES = {"submit": 15, "submit_with_a_least_size": 12, "slice_is_lost": 16}


class Mishaps:
    def __init__(self, run):
        self.run, self.weather, self.random = run, run.weather, run.weather.random
        self.host, self.fleet = run.machine.host, run.machine.fleet
        self.nodes = sorted(self.fleet.rack_of)
        self.jobs = []
        self.kinds = self.random.choice([["placed"], ["hosted"], ["hosted", "placed", "hosted", "foreign"]])
        self.weights = {name: weight * self.random.choice([0, 1, 1, 2]) for name, weight in WEIGHTS.items()}
        self.weights["submit"] = WEIGHTS["submit"]
        self.weights |= WEIGHTS_WITH_A_TEST if run.table else {}
        self.weights |= WEIGHTS_WITH_LEAST_SIZES if run.has_least_sizes else {}
        if run.has_least_sizes:
            self.submit_with_a_least_size()  # while it can still start at its full size

    def happen(self):
        self.run.machine.flush()
        getattr(self, self.random.choices(list(self.weights), list(self.weights.values()))[0])()
        self.run.machine.stirred.set()

    def running(self, *kinds):
        jobs = [job for job in self.fleet.jobs.values() if job.nodes and job.spec.kind in kinds]
        return self.random.sample(jobs, min(len(jobs), 1))

    def submit_parts_of_a_node(self):
        for _ in range(self.random.randint(1, 4)):
            self.submit(shape=(1, 1), gpus=self.random.choice([1, 1, 1, 2, 3]))

    def submit_with_a_least_size(self):
        shape, least = self.random.choice(list(LEAST_SIZES.items()))
        figures = {"checkpoint_interval": 60.0, "keeps_state": self.random.choice([0.0, 1.0])}
        figures |= self.random.choice([{"duration": 900.0}, {}])
        self.submit(shape=shape, min_nodes=least, emulated=figures)

    def slice_is_lost(self):
        """More of a rack than its spares can mend, and often too little for an incident."""
        jobs = [job for job in self.fleet.jobs.values() if job.spec.min_nodes and any(job.nodes)]
        for job in self.random.sample(jobs, min(len(jobs), 1)):
            own = self.random.choice([node for node in job.nodes if node])
            spares = [node for node in self.fleet.racks[self.fleet.rack_of[own]] if node not in job.nodes]
            for node in [*spares[: self.random.choice([1, 2])], own]:
                self.node_breaks(node)

    def submit(self, kind=None, shape=None, gpus=None, **more):
        random, kind = self.random, kind or self.random.choice(self.kinds)
        parts = [shape] if shape else random.choice([*([each] for each in SHAPES), *ROLES])
        roles = tuple(Role(f"r{number}", *part) for number, part in enumerate(parts))
        name = f"{kind[0]}{random.randrange(4 if kind != 'placed' else 40)}"  # so names are reused
        spec = job_spec(
            name=name,
            kind=kind,
            nodes=sum(role.nodes for role in roles),
            gpus=gpus,
            slice=roles[0].slice,
            roles=tuple(RoleSpec(*astuple(role)) for role in roles) if len(roles) > 1 else (),
            priority=random.choice([0, 0, 1, 2]),
            restart_safe=random.random() < 0.8,
            interactive=random.random() < 0.05,
            confirms=random.random() < 0.1,
            duration=random.choice([60, 300, 900, 900, None]),
            checkpoint_interval=60,
            progress=random.random() < 0.5,
        )
        spec = replace(spec, **more)
        self.jobs.append(job_id(name, str(len(self.jobs))))
        if kind == "placed":
            self.run.ask(f.JobSubmitted(self.jobs[-1], spec))
            return None
        self.fleet.outbox.append(f.JobSubmitted(self.jobs[-1], spec))
        return self.host.submit(self.jobs[-1], spec, roles, "default")

    def node_breaks(self, node=None):
        busy = sorted(self.fleet.on_node)
        node = node or self.random.choice(busy if busy and self.random.random() < 0.7 else self.nodes)
        for job in self.fleet.on_node.get(node, ()):
            job.crashes_with_peer = self.random.random() < 0.4
        for other in self.running("placed", "hosted"):
            other.ignores_stop = self.random.random() < 0.3
        self.fleet.break_node(node, self.weather.now())
        delay, severity = self.random.choice([0, 0, 20, 100]), self.random.choice(["fatal", "fatal", "flaky"])
        asyncio.get_running_loop().call_later(delay, self.notice, node, severity)

    def notice(self, node, severity):
        if node in self.fleet.down:
            self.fleet.break_node(node, self.weather.now(), severity)
            self.run.machine.stirred.set()

    def rack_fails(self):
        for node in self.fleet.racks[self.random.choice(sorted(self.fleet.racks))][:4]:
            self.node_breaks(node)

    def node_is_mended(self):
        for node in self.random.sample(sorted(self.fleet.down), min(len(self.fleet.down), 2)):
            self.fleet.mend_node(node, self.weather.now())

    def node_returns_in_another_rack(self):
        idle = sorted(self.fleet.down - self.fleet.on_node.keys())
        if idle and len(self.fleet.racks[self.fleet.rack_of[idle[0]]]) > 5:
            self.fleet.move_node(idle[0], self.random.choice(sorted(self.fleet.racks)))
            self.fleet.mend_node(idle[0], self.weather.now())

    def operator_judges(self):
        verdict = self.random.choice(["fail", "drain", "drain", "return"])
        self.run.ask(f.VerdictRequested(self.random.choice(self.nodes), verdict))

    def node_fails_its_test(self):
        self.run.test.bad ^= {self.random.choice(sorted(self.fleet.down) or self.nodes)}

    def test_breaks(self):
        self.run.test.broken = not self.run.test.broken

    def operator_tests(self):
        self.run.ask(*map(f.ValidationRequested, self.random.sample(self.nodes, 3)))

    def rack_is_maintained(self):
        rack = self.random.choice(sorted(self.fleet.racks))
        self.run.ask(f.MaintenanceRequested(rack))
        asyncio.get_running_loop().call_later(
            self.random.choice([5, 200]), self.run.ask, f.RackResumeRequested(rack)
        )

    def cancel(self, job=None):
        job = job or self.random.choice(self.jobs or ["none"])
        work = self.fleet.jobs.get(job)
        by_owner = work is not None and (work.spec.kind == "foreign" or not self.weather.stormy)
        if by_owner and work.state != "exited":
            self.fleet.exit(work, "cancelled", self.weather.now())
        else:
            self.run.ask(f.CancelRequested(job))

    def job_fails_by_itself(self):
        for job in self.running("placed", "hosted", "foreign"):
            self.fleet.exit(job, "failed", self.weather.now())

    def rank_hangs(self):
        for job in self.running("placed", "hosted"):
            self.freeze(job, inf, self.random.choice(["hard", "soft", "none"]))

    def healthy_job_falls_silent(self):
        """As in a first evaluation: for long enough to stall, and with a rank that looks to be behind."""
        for job in self.running("placed", "hosted"):
            self.freeze(job, self.fleet.physics.hang_limit - 1, "soft")

    def storage_stalls(self):
        for job in list(self.fleet.jobs.values()):
            self.freeze(job, self.fleet.physics.hang_limit - 1, "none")

    def freeze(self, job, seconds, shows):
        if job.nodes and (node := self.random.choice(job.nodes)):
            self.fleet.freeze(job, node, self.weather.now(), seconds, shows)

    def host_preempts(self):
        for job in self.running("hosted"):
            self.host.requeue(job, self.weather.now())

    def rank_is_evicted(self):
        """Of a job that Rackward placed, so only Rackward starts it again."""
        if self.host.repair != "rank" or self.run.settings.mode != "enforce":
            return
        for job in self.running("placed"):
            node = self.random.choice(job.nodes)
            if node and sum(map(bool, job.nodes)) > 1:
                if self.random.random() < 0.5:
                    self.run.ask(f.VerdictRequested(node, "drain"))
                self.fleet.put_on(job, [None if n == node else n for n in job.nodes], self.weather.now())
                self.fleet.tell(job, self.weather.now())

    def foreign_work_takes_a_promised_node(self):
        promised = {node for fence in self.host.fences.values() for node in (*fence.held, *fence.spares)}
        if idle := sorted(promised - self.fleet.on_node.keys() - self.fleet.down):
            job = self.submit("foreign", (1, 1), self.random.choice([None, None, 2]))
            self.host.start(job, [self.random.choice(idle)], self.weather.now())

    def budget_forbids_a_stop(self):
        for job in self.running("placed", "hosted"):
            self.fleet.set_terms(job, replace(job.terms, stoppable=not job.terms.stoppable))

    def host_goes_silent(self):
        self.run.machine.silent_until = self.weather.now() + self.random.choice([10, 200, 1000])

    def log_goes_down(self):
        self.run.store.down_until = self.weather.now() + self.random.choice([10, 200, 1000])

    def process_dies(self):
        self.random.choice(self.run.processes).kill()

    def operator_pauses(self):
        pause = f.PauseRequested(release=self.random.random() < 0.4)
        self.run.ask(f.ResumeRequested() if self.run.checker.paused else pause)

    def operator_changes_mode(self):
        if self.run.settings.mode == "enforce":
            mode = "observe" if self.run.checker.mode == "enforce" else "enforce"
            self.run.ask(f.PolicyRequested(replace(self.run.settings, mode=mode)))
