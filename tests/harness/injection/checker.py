"""Judges a run from the log's raw JSON and from what is really on the host.

It imports nothing from Rackward, so a mistake in the fold or a controller cannot hide itself.
"""

import json
from collections import defaultdict
from math import inf

_END_A_HOLD = ("job_placed", "job_adopted", "job_resized", "job_requeued", "job_ended", "job_rejected")


class BrokenError(AssertionError):
    pass


def require(condition, guarantee, detail):
    if not condition:
        raise BrokenError(f"{guarantee}: {detail}")


class Checker:
    def __init__(self, host, proofs=None):
        self.reserve, self.proofs = [], proofs
        self.host, self.fleet = host, host.fleet
        self.policy = {}
        self.mode = ""
        self.paused = self.ever_let_go = self.silent = False
        self.rack, self.unhealthy, self.failed = {}, set(), set()
        self.proving = set()
        self.specs, self.nodes, self.ended = {}, {}, {}
        self.plans, self.hold = {}, None
        self.reported = defaultdict(list)  # job: (sequence, revision)
        self.hit = set()  # jobs that have had a failed verdict since they were placed
        self.hung = set()  # jobs that are to stop for a hang
        self.protected = set()  # jobs of which the host has said that they may not be stopped
        self.taken_from = defaultdict(set)  # by node
        self.requests = {}  # reference: the sequence of its answer, or 0

    # Throughout

    def message(self, message):
        commit = json.loads(message.data)
        given, stopped = [], self.stopped()
        for index, event in enumerate(commit["events"]):
            if "reason" not in event:
                self.fact(event, message.seq, f"{message.seq}.{index}")
                continue
            if event["cause"] in self.requests:
                first = self.requests[event["cause"]] = self.requests[event["cause"]] or message.seq
                require(first == message.seq, "Once", f"a request is answered again: {event}")
            self.decision(event, commit.get("seen", 0), given, stopped)
        users = defaultdict(list)
        for job, nodes in self.nodes.items():
            for node in filter(None, nodes):
                users[node].append(job)
        for node, jobs in users.items():
            require(self.may_share(jobs), "Exclusive", f"{node} is given to {jobs}")
        self.are_local(given)

    def are_local(self, given):
        while given:
            job, rank = given.pop()
            ranks = [self.nodes[job][each] for each in self.slice_with(job, rank)]
            require(len({self.rack[node] for node in ranks if node}) == 1, "Local", f"{job} has {ranks}")

    def may_share(self, jobs):
        """Whether no GPU would serve two of them. A job that names no number takes all."""
        whole = self.policy["gpus_per_node"]
        return sum(min(self.specs.get(job, {}).get("gpus", whole), whole) for job in jobs) <= whole

    def slices(self, job):
        spec, first = self.specs[job], 0
        for role in spec.get("roles", [spec]):
            for _ in range(role["nodes"] // role["slice"]):
                yield range(first, first := first + role["slice"])

    def slice_with(self, job, rank):
        return next(ranks for ranks in self.slices(job) if rank in ranks)

    def sizes(self, job):
        """The numbers of nodes that it may be given."""
        spec = self.specs[job]
        less = range(spec["min_nodes"], spec["nodes"]) if "min_nodes" in spec else ()
        return [*(size for size in less if size % spec["slice"] == 0), spec["nodes"]]

    def fits(self, job, room):
        """At its least size, and by the largest slice first, which is enough to show that it does."""
        least = (ranks for ranks in self.slices(job) if ranks.start < self.sizes(job)[0])
        for size in sorted(map(len, least), reverse=True):
            if (rack := next((at for at, nodes in enumerate(room) if nodes >= size), None)) is None:
                return False
            room = [nodes - size * (at == rack) for at, nodes in enumerate(room)]
        return True

    def fact(self, event, seq, ref):
        if event.get("terms", {}).get("stoppable") is False:
            self.protected.add(event["job"])
        if event["type"] == "job_submitted":
            self.specs.setdefault(event["job"], dict(event["spec"]))
        elif event["type"] in ("allocation_seen", "job_stopped", "job_exited"):
            self.reported[event["job"]].append((seq, event["revision"]))
        elif event["type"].endswith("_requested"):
            self.requests[ref] = 0

    def decision(self, event, seen, given, stopped):
        kind, job, node = event["type"], event.get("job"), event.get("node")
        if self.proofs:
            has_job = any(node in nodes for nodes in self.nodes.values())
            self.proofs.decision(event, self.mode == "enforce" and not (self.ever_let_go or has_job))
        if kind in ("job_placed", "node_swapped", "slice_moved"):
            given += self.grant(event, seen, stopped)
        elif kind == "job_resized" and not event.get("by_host"):
            self.are_local(given)  # before its ranks are numbered afresh
            given += self.resize(event, seen, stopped)
        elif kind == "policy_set":
            self.ever_let_go |= self.mode == "enforce" != event["settings"]["mode"]
            self.policy, self.mode = event["settings"]["policy"], event["settings"]["mode"]
        elif kind in ("paused", "resumed"):
            self.paused = kind == "paused"
            self.ever_let_go |= event.get("release", False)
        elif kind in ("silence_noticed", "silence_ended"):
            self.silent = kind == "silence_noticed"
        elif kind == "node_racked":
            if self.rack.get(node, event["rack"]) != event["rack"]:
                self.lose(node)
            self.rack[node] = event["rack"]
        elif kind in (
            "node_suspected",
            "node_silenced",
            "node_drained",
            "node_failed",
            "proving_started",
            "node_quarantined",
        ):
            self.unhealthy.add(node)
            self.proving = self.proving | {node} if kind == "proving_started" else self.proving - {node}
            self.failed.discard(node)
            if kind == "node_failed":
                self.failed.add(node)
                self.hit |= self.lose(node) | self.taken_from[node]
        elif kind in ("node_returned", "node_proved"):
            self.unhealthy.discard(node)
            self.failed.discard(node)
        elif kind == "rank_lost":
            self.taken_from[node] = self.lose(node, job)
        elif kind == "job_admitted":
            require(job not in self.ended, "Once", f"{job} is admitted after its end")
            self.specs[job] |= {
                key: event[key] for key in ("kind", "slice", "priority", "restart_safe") if key in event
            }
        elif kind in ("job_adopted", "job_resized"):
            self.nodes[job] = [None if name in self.failed else name for name in event["nodes"]]
            if None in self.nodes[job]:
                self.hit.add(job)  # the verdict came before the job was seen
        elif kind in ("job_ended", "job_rejected", "job_requeued", "placement_withdrawn"):
            self.vacate(event)
        elif kind == "job_hung" and not event.get("by_launcher"):
            acts = self.mode == "enforce" and not self.paused and self.specs[job]["kind"] != "foreign"
            require(acts, "Hands off", f"{job} is stopped for a hang")
            self.hung.add(job)
        elif kind == "job_restarted" and job in self.hung:
            self.hung.remove(job)
        elif kind == "job_restarted":
            # A host that repairs by requeueing has the owner's word that the job may start again.
            may = self.specs[job].get("restart_safe") or self.host.repair == "requeue"
            require(may, "Consent", f"{job} is restarted and is not restart-safe")
            require(job in self.hit, "Ordinary failure", f"{job} is brought back with no fault on its nodes")
        elif kind == "plan_started":
            self.plan(event)
        elif kind in ("plan_completed", "plan_abandoned"):
            require(self.plans.pop(event["plan"], None), "Once", f"plan {event['plan']} is not open")
        elif kind == "stop_ordered":
            require(job in self.plans[event["plan"]]["stops"], "Purpose", f"{job} is stopped for no plan")
        elif kind == "reserve_set":
            self.reserve = event["racks"]
        elif kind in ("nodes_held", "hold_released"):
            self.hold = job if kind == "nodes_held" else None
        if kind in _END_A_HOLD and self.hold == job:
            self.hold = None

    def stopped(self):
        return {job for plan in self.plans.values() for job in (plan["job"], *plan["stops"])}

    def lose(self, node, only=None):
        losers = {job for job, nodes in self.nodes.items() if node in nodes and only in (None, job)}
        for job in losers:
            self.nodes[job][self.nodes[job].index(node)] = None
        return losers

    def vacate(self, event):
        job = event["job"]
        self.nodes.pop(job, None)
        self.hit.discard(job)
        self.hung.discard(job)
        if event["type"] in ("job_ended", "job_rejected"):
            require(job not in self.ended, "Once", f"{job} ends twice")
            self.ended[job] = event.get("outcome", "rejected")
        if event["type"] == "job_rejected":
            require(
                self.specs[job].get("kind", "placed") == "placed", "Hosted", f"{job} is the host's to reject"
            )

    def may_have(self, job, names, seen, stopped):
        spec = self.specs[job]
        require(self.mode == "enforce" and spec["kind"] != "foreign", "Hands off", f"{job} is given nodes")
        require(not self.paused or job in stopped, "Pause", f"{job} is given nodes during a pause")
        for name in names:
            require(name not in self.unhealthy and not self.silent, "Healthy", f"{job} is given {name}")
            there = {other.id for other in self.fleet.on_node.get(name, ()) if self.was_known(other, seen)}
            require(self.may_share({job, *there}), "Exclusive", f"{job} is given {name}, which runs {there}")

    def resize(self, event, seen, stopped):
        job, new = event["job"], list(event["nodes"])
        old = self.nodes.get(job, [])
        require(0 < len(old) == event["was"] != len(new), "Size", f"{job} has {old}: {event}")
        require(len(new) in self.sizes(job), "Size", f"{job} is resized to {new}")
        self.may_have(job, new[len(old) :], seen, stopped)
        before, after = (
            [own[r.start : r.stop] for r in self.slices(job) if r.start < len(own)] for own in (old, new)
        )
        if len(new) > len(old):
            require(new[: len(old)] == old and all(new), "Size", f"{job} grows from {old} to {new}")
        else:
            require(all(ranks in before for ranks in after), "Size", f"{job} shrinks from {old} to {new}")
            dropped = [ranks for ranks in before if ranks not in after]
            plans = (plan for plan in self.plans.values() if plan["job"] == job)
            planned = [old[first] for plan in plans for first in plan.get("drops", ())]
            whole = [ranks for ranks in dropped if all(ranks) and ranks[0] not in planned]
            require(not whole, "Minimal repair", f"{job} loses the whole slices {whole}")
        self.nodes[job] = new
        return [(job, rank) for rank in range(len(old), len(new))]

    def grant(self, event, seen, stopped):
        job, first = event["job"], event.get("rank", 0)
        spec, names = self.specs[job], event.get("nodes") or [event["new"]]
        self.may_have(job, names, seen, stopped)
        if event["type"] == "job_placed":
            require(job not in self.nodes and job not in self.ended, "Once", f"{job} is placed again")
            require(len(set(names)) == len(names) in self.sizes(job), "Whole", f"{job} is given {names}")
            self.nodes[job] = list(names)
            small = spec.get("restart_safe") and len(names) <= self.policy["spares"]
            on_reserve = not stopped and any(self.rack[name] in self.reserve for name in names)
            require(small or not on_reserve, "Reserve", f"{job} is no borrower, and is given {names}")
        else:
            whole_slice = range(first, first + len(names)) == self.slice_with(job, first)
            require(event["type"] == "node_swapped" or whole_slice, "Minimal repair", f"{job}: {event}")
            require(job in self.nodes, "Whole", f"{job} is given a part of its nodes")
            ranks = [self.nodes[job][rank] for rank in self.slice_with(job, first)]
            racks = {self.rack[node] for node in ranks if node}
            self.nodes[job][first : first + len(names)] = names
            if job in self.protected and len(names) == 1 and len(racks) > 1 and self.rack[names[0]] in racks:
                return []  # the host has split this slice, and it may not move
        return [(job, rank) for rank in range(first, first + len(names))]

    def was_known(self, other, seen):
        """Whether the writer could know where `other` is: Rackward sent it there, or it had said so."""
        told = max((revision for seq, revision in self.reported[other.id] if seq <= seen), default=0)
        return told >= (other.revision if self.ever_let_go else other.own_start)

    def plan(self, event):
        require(self.mode == "enforce" and not self.paused, "Hands off", "a plan starts where none may")
        self.plans[event["plan"]] = event
        owner = self.specs[event["job"]]
        own = sum(len(move["nodes"]) for move in event["moves"] if move["job"] == event["job"])
        own += len(event.get("drops", ()))
        enough = own > 0 if event["job"] in self.nodes else own in self.sizes(event["job"])
        require(enough, "Purpose", f"the plan does not start or repair {event['job']}")
        if event["purpose"] == "grow" or any(move["how"] == "grow" for move in event["moves"]):
            others = {*event["stops"], *(move["job"] for move in event["moves"])} - {event["job"]}
            require(not others, "Growth", f"{event['job']} grows at the cost of {others}")
        for job in event["stops"]:
            spec = self.specs[job]
            if job != event["job"] or event["purpose"] == "drain":
                safe = spec.get("restart_safe") and not spec.get("interactive") and spec["kind"] != "foreign"
                require(safe, "Consent", f"{job} may not be stopped")
            if event["purpose"] == "defrag":
                require(
                    spec.get("priority", 0) <= owner.get("priority", 0), "Consent", f"{job} outranks the plan"
                )
            if event["purpose"] == "reclaim":
                require(
                    len(self.nodes.get(job, ())) <= self.policy["spares"], "Consent", f"{job} is no borrower"
                )
        for move in event["moves"] if event["purpose"] == "reclaim" else ():
            tenants = {job for job, nodes in self.nodes.items() if move["nodes"][0] in nodes}
            require(tenants <= {*event["stops"]}, "Purpose", f"a reclaim stops only some of {tenants}")

    def intent(self, intent):
        require(self.specs[intent.job].get("kind") != "foreign", "Hands off", f"{intent.job} is foreign")
        work = self.fleet.jobs.get(intent.job)
        if work and "for a hang" in intent.reason and intent.generation > work.generation:
            recovers = work.hang.until < inf if work.hang else work.since is not None
            # The host leaves alone a run that it has begun since.
            require(not recovers or work.own_start > intent.basis, "Harmless", f"{intent.job} is healthy")

    # Once the faults have stopped

    def unrest(self):
        """What is still wrong: a job is broken, held or could start, or the log and the host differ."""
        yield from (f"request {ref} is unanswered" for ref, answer in self.requests.items() if not answer)
        yield from (f"plan {plan} is open" for plan in self.plans)
        awaits_its_test = self.proving & self.fleet.on_node.keys()  # until foreign work has left it
        yield from (f"{node} is still out" for node in sorted(self.unhealthy - awaits_its_test))
        idle = [
            rack
            for rack, nodes in self.fleet.racks.items()
            if rack not in self.host.fences and not any(node in self.fleet.on_node for node in nodes)
        ]
        room = [
            min(len(self.fleet.racks[rack]), self.policy["rack_size"] - self.policy["spares"])
            for rack in idle
        ]
        for job, spec in self.specs.items():
            work = self.fleet.jobs.get(job)
            on = list(work.nodes) if work else []
            if job in self.ended:
                if on or (work and work.state == "pending"):
                    yield f"{job} has ended, and is still on the host"
            elif work and work.state == "exited":
                yield f"{job} has exited, and has not ended"
            elif on:
                if work.since is None:
                    yield f"{job} has nodes and makes no progress"
                if spec.get("kind") != "foreign" and on != self.nodes.get(job):
                    yield f"{job} is on {on}, and meant to be on {self.nodes.get(job)}"
                if len(on) < spec["nodes"] and self.may_grow(work) and spec["slice"] <= max(room, default=0):
                    yield f"{job} has {len(on)} nodes, and does not grow"
            elif job in self.nodes or (work and work.state == "held" and spec.get("kind") == "hosted"):
                yield f"{job} is held"
            elif spec.get("kind", "placed") == "placed" and self.mode == "enforce" and self.fits(job, room):
                yield f"{job} fits and does not run"

    def may_grow(self, work):
        """Whether it can without losing work: it carries on, or it may be stopped and will have saved."""
        spec = self.specs[work.id]
        if "min_nodes" not in spec or self.mode != "enforce" or spec["kind"] == "foreign":
            return False
        return work.terms.carries_on or (work.terms.stoppable and spec.get("restart_safe"))

    def leftovers(self):
        yield from self.unrest()
        yield from (f"{job} has not ended" for job in self.specs if job not in self.ended)
        fences = (fence for rack, fence in self.host.fences.items() if rack not in self.reserve)
        yield from (f"a fence is left: {fence}" for fence in fences)
        yield from (f"test {test} is left" for test in (self.proofs.test.running if self.proofs else ()))
        if self.hold:
            yield f"a hold is left for {self.hold}"
