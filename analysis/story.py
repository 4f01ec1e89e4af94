"""Events as sentences, so that the log reads as a story."""

from collections.abc import Iterable, Sequence

from msgspec.structs import asdict

from rackward.analysis.advice import would
from rackward.analysis.explain.stalls import findings_of, silence_of
from rackward.analysis.text import called, counted, host_list, listed, plain, ranks_listed, to_the_second
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Entry, Event, type_name
from rackward.events.jobs import JobSpec, Limits, Terms
from rackward.events.progress import Blamed
from rackward.events.reasons import job_called
from rackward.events.roles import slice_sizes
from rackward.events.settings import DEFAULT_POOL, Settings
from rackward.events.times import rough_duration
from rackward.events.validation import Result
from rackward.files.export import placeholder_type
from rackward.state.cluster import Cluster
from rackward.state.views import host_name

_TYPE_WIDTH = 18

_ROUTINE = (
    f.NodeSeen,
    f.NodeChecked,
    f.CliqueSeen,
    f.PlaceSeen,
    f.RanksLaunched,
    f.ProgressSeen,
    f.SourceSynced,
    f.JobSubmitted,
    f.JobChanged,
    f.JobReport,
    f.MemoKept,
    f.ValidationFinished,
    f.Request,
    d.NodeRacked,
    d.PolicySet,
)
# Every placement has the same reason, and so has every node that is racked.
_GOES_WITHOUT_SAYING = ("fullest_racks", "reported", "window_due")
_REPORTED = ("test_passed", "test_failed", "test_inconclusive")
_BLAMES: dict[Blamed, str] = {
    "": "",
    "rank": " (the hang follows the rank, so no node is blamed)",
    "node": "",
    "node_again": " (that node is the culprit again)",
}
RESULTS: dict[Result | None, str] = {
    "passed": "has passed",
    "failed": "has failed",
    "inconclusive": "proves nothing",
    None: "is called off",
}
# The sentences that only fill in the event's fields, who asked (`by`), and Slurm or Kubernetes (`host`).
_SENTENCES: dict[type[Event], str] = {
    f.NodeGone: "{node} is no longer reported",
    f.SignalCleared: "{node} no longer signals {signal}",
    f.RanksLaunched: "the launcher of {job} says that it is {state}",
    f.NodeChecked: "{source} finds no fault on {node}",
    f.CliqueSeen: "{node} is in the NVLink domain {clique}",
    f.RemedyStarted: "a process offers to run the remedy for {node}",
    f.RackResumeRequested: "{by} asks to resume {rack}",
    f.SourceSynced: "{source} has reported all its nodes and jobs",
    f.JobStopped: "{job} is on no node",
    f.JobExited: "{job} has exited: {outcome}",
    f.BackendReleased: "all that was set in {host} for pool {pool} is undone",
    f.BackendResumed: "the release of pool {pool} is lifted in {host}",
    f.MemoKept: "{by} notes how far it has got, under {key}",
    f.CancelRequested: "{by} asks to cancel {job}",
    f.VerdictRequested: "{by} asks to {verdict} {node}",
    f.ValidationRequested: "{by} asks to test {node}",
    d.RequestDeclined: "request {cause} changes nothing",
    d.NodeRemoved: "{node} has left the fleet",
    d.SignalDropped: "{signal} on {node} is over",
    d.RemedyOrdered: "{node} is to be remedied",
    d.RemedyAbandoned: "the remedy for {node} is abandoned",
    d.MaintenanceEnded: "the maintenance window of {rack} is over",
    d.NodeSuspected: "{node} is suspect",
    d.NodeSilenced: "the health of {node} is unknown",
    d.NodeDrained: "{node} is draining",
    d.NodeFailed: "{node} has failed",
    d.NodeReturned: "{node} is healthy again",
    d.NodeQuarantined: "{node} is quarantined",
    d.ProvingStarted: "{node} is proving",
    d.NodeProved: "{node} has passed its test, and is healthy",
    d.ValidationQueued: "{node} waits for its test",
    d.ValidationBreakerReset: "the test works again in pool {pool}, so nodes are proved before they return",
    d.SilenceNoticed: "the health of every node is unknown",
    d.SilenceEnded: "the health of the nodes is known again",
    d.IncidentOpened: "{rack} has an incident, so the slices that it hit move out",
    d.IncidentClosed: "{rack} takes work again",
    d.BreakerTripped: "the breaker doubts the latest verdicts in pool {pool}",
    d.BreakerReset: "the breaker doubts no more verdicts in pool {pool}",
    d.JobRejected: "{job} is rejected",
    d.JobEnded: "{job} ends as {outcome}",
    d.HoldReleased: "the hold for {job} is over",
    d.JobRestarted: "{job} is to run again",
    d.PlanCompleted: "the {purpose} for {job} is complete",
    d.PlanAbandoned: "the {purpose} for {job} is abandoned",
}


def tell(entry: Entry, cluster: Cluster | None = None, brief: bool = False) -> list[str]:
    """One line for each event of `entry`. `cluster`, from before or after the entry, names the racks.

    `brief` leaves out routine events, dates, repeated reasons, and the nodes of a job whose racks are known.
    """
    when = to_the_second(entry.at)
    head = f"{when[11:19] if brief else when} {entry.seq:>6}"
    if entry.problem:
        kind = "decision" if entry.decision else "fact"
        what = f"a {kind} cannot be read" if entry.unread or entry.decision else "a malformed fact is skipped"
        told = [(placeholder_type(entry), f"{what}: {entry.problem}")]
    else:
        teller = _Teller(entry, cluster, brief)
        events = (event for event in entry.commit.events if not (brief and is_routine(event)))
        told = [(type_name(event), teller.sentence(event)) for event in events]
    return [f"{head}  {name:<{_TYPE_WIDTH}} {plain(sentence)}" for name, sentence in told]


def sentence_of(entry: Entry, index: int, cluster: Cluster) -> str:
    """One event by itself. Users' text is in it as they gave it."""
    return _Teller(entry, cluster, False).sentence(entry.commit.events[index])


def is_routine(event: Event) -> bool:
    """Whether a decision tells all that the event does."""
    return isinstance(event, _ROUTINE) and not (isinstance(event, f.RanksLaunched) and event.takes_over)


class _Teller:
    def __init__(self, entry: Entry, cluster: Cluster | None, brief: bool) -> None:
        self._at, self._by = entry.at, entry.commit.by or "someone"
        self._cluster, self._nodes = cluster, cluster.nodes if cluster else {}
        self._brief, self._host = brief, host_name(cluster) if cluster else "the backend"
        self._last_why = ""

    def sentence(self, event: Event) -> str:
        if not isinstance(event, d.BaseDecision):
            note = event.note if isinstance(event, f.Request | f.JobSubmitted) else ""
            return self._fact(event) + _after_colon(note)
        why = "" if event.reason.code in _GOES_WITHOUT_SAYING else event.reason.text
        if isinstance(event, d.JobEnded) and event.reason.code == "exited":
            why = "" if event.reason.data.get("outcome") == event.outcome else why
        if isinstance(event, d.ValidationEnded | d.NodeProved) and event.reason.code in _REPORTED:
            why = str(event.reason.data.get("detail", ""))
        if isinstance(event, d.JobAdmitted) and self._has_one_node(event.job):
            why = "" if event.reason.code.startswith("slice") else why
        # The steps of a plan share its reason. A full line repeats it, since a filter may show it alone.
        repeated, self._last_why = why == self._last_why and not isinstance(event, d.Verdict), why
        if self._brief and (repeated or event.reason.code == "slice_by_size"):
            why = ""
        return self._decision(event) + _after_colon(why)

    def _has_one_node(self, name: str) -> bool:
        """Such a job has no slices to speak of."""
        job = self._cluster.jobs.get(name) if self._cluster else None
        return job is not None and job.spec.nodes == 1

    def _fact(self, fact: f.Fact) -> str:
        match fact:
            case f.NodeSeen():
                return f"{fact.node} is reported in {fact.rack}{_under(fact.switch)}"
            case f.SignalRaised():
                return f"{fact.node} signals {fact.signal} ({fact.severity}){_after_colon(fact.detail)}"
            case f.PlaceSeen():
                above = _under(" and ".join(fact.switches))
                return f"its provider has {fact.node} in {fact.rack or 'no rack'}{above}"
            case f.NodeBooted():
                return f"{fact.node} has been up for {rough_duration(fact.uptime)}"
            case f.RemedyFinished():
                result = "succeeded" if fact.succeeded else "failed"
                return f"the remedy for {fact.node} has {result}{_after_colon(fact.detail)}"
            case f.ValidationFinished():
                return f"test {fact.test} {RESULTS[fact.result]}{_after_colon(fact.detail)}"
            case f.VerdictRequested(verdict="return") if fact.untested:
                return f"{self._by} asks to return {fact.node} untested"
            case f.MaintenanceRequested():
                when = "now" if fact.opens is None else f"from {to_the_second(fact.opens)}"
                return f"{self._by} asks to have {fact.rack} empty {when}"
            case f.SourceLost():
                return f"{fact.source} has stopped answering{_after_colon(fact.why)}"
            case f.JobSubmitted():
                return f"{job_called(fact.spec.name)} asks for {_request(fact.spec)}"
            case f.JobChanged():
                return f"the constraints on {called(fact.job)} are now: {_terms(fact.terms)}"
            case f.AllocationSeen():
                missing = [rank for rank, name in enumerate(fact.nodes) if name is None]
                without = f", without {ranks_listed(missing)}" if missing else ""
                return f"{called(fact.job)} is on {self._place(fact.nodes)}{without}"
            case f.RanksLaunched(takes_over=True):
                return f"a launcher of {self._by} takes {called(fact.job)} over, in epoch {fact.epoch}"
            case f.ProgressSeen():
                saved = f", and has saved step {fact.saved.step}" if fact.saved else ""
                return f"{called(fact.job)} is at step {fact.last.step}{saved}"
            case f.JobStalled():
                return f"{called(fact.job)} has stalled: {'; '.join([silence_of(fact), *findings_of(fact)])}"
            case f.WatchEnded():
                return f"the progress of {called(fact.job)} cannot be seen{_after_colon(fact.why)}"
            case f.ActionRefused():
                what = f"the change to {called(fact.job)}" if fact.job else f"the fence of {fact.rack}"
                what += f" on {host_list(fact.nodes)}" if fact.nodes else ""
                return f"{self._host} {'refuses' if fact.why else 'now takes'} {what}{_after_colon(fact.why)}"
            case f.PauseRequested():
                verb = "release" if fact.release else "pause"
                return f"{self._by} asks to {verb} {_pool(fact.pool)}{_release(fact)}"
            case f.ResumeRequested():
                return f"{self._by} asks to resume {_pool(fact.pool)}"
            case f.PolicyRequested():
                return f"{self._by} asks for a new policy, {_modes(fact.settings)}"
            case _:
                return self._filled_in(fact)

    def _decision(self, event: d.Decision) -> str:
        match event:
            case d.NodeFailed() if event.confirmed:
                return f"{event.node} has failed, and the breaker does not doubt it"
            case d.ValidationOrdered():
                together = " together" if len(event.nodes) > 1 else ""
                return f"test {event.test} is to run on {host_list(event.nodes)}{together}"
            case d.ValidationEnded():
                return f"test {event.test} of {host_list(event.nodes)} {RESULTS[event.result]}"
            case d.RackTested():
                nodes = host_list(event.nodes)
                result = f"over for {nodes}" if event.passed else f"stuck, and keeps {nodes} out"
                result = f"taken for broken, and skipped for {nodes}" if event.broken else result
                return f"the test of {event.rack} is {result}"
            case d.ValidationBreakerTripped():
                excused = f", and it counts against none of {host_list(event.nodes)}" if event.nodes else ""
                return f"the test is taken for broken in pool {event.pool}, so nodes return untested{excused}"
            case d.SwitchBlamed():
                switch = "an NVLink switch tray" if event.fabric == "nvlink" else "a network switch"
                also = "also " if event.incident else ""
                return f"{switch} is {also}blamed for the links of {host_list(event.nodes)}"
            case d.PolicySet():
                return f"a policy is in force, {_modes(event.settings)}"
            case d.Paused():
                undone = f", and what is set in {self._host} is undone" if event.release else ""
                return f"nothing new starts in {_pools(event.pools)}{undone}{_release(event)}"
            case d.Resumed():
                return f"action resumes in {_pools(event.pools)}"
            case d.NodeRacked():
                return f"{event.node} is in rack {event.rack}{_under(event.switch)}"
            case d.NodeFlagged():
                if event.rack:
                    return f"{event.node} takes no new work, since it is really in {event.rack}"
                return f"{event.node} is in its configured rack again"
            case d.MaintenanceSet():
                return f"{event.rack} is to be empty from {to_the_second(event.opens)}"
            case d.MaintenanceOpened():
                left = f"still has {listed(_names(event.remaining))}" if event.remaining else "is empty"
                return f"{event.rack} is in maintenance, and {left}"
            case d.JobAdmitted():
                how = "queues in" if event.kind == "placed" else f"is a {event.kind} job of"
                if self._has_one_node(event.job):
                    return f"{called(event.job)} {how} pool {event.pool}"
                slices = f"slices of {slice_sizes(event.roles)}" if event.roles else f"slice {event.slice}"
                return f"{called(event.job)} {how} pool {event.pool}, with {slices}"
            case d.JobPlaced():
                return f"{called(event.job)} gets {self._place(event.nodes)}"
            case d.JobAdopted():
                return f"{called(event.job)} keeps {self._place(event.nodes)}"
            case d.PlacementWithdrawn():
                wait = event.until - self._at
                when = f"in {rough_duration(wait)}" if wait >= 1 else "at once"
                without = f", without {host_list(event.avoid)}" if event.avoid else ""
                return f"{called(event.job)} gives up its nodes, and tries again {when}{without}"
            case d.JobRequeued() if event.keeps:
                kept = f"keeps {counted(len(event.keeps), 'node')}"
                then = (
                    f"to start with {counted(event.size, 'rank')}"
                    if event.size
                    else "while it waits for more"
                )
                return f"{called(event.job)} is in the queue, and {kept} {then}"
            case d.JobRequeued() if event.reason.code in ("host_requeued", "retry"):
                return f"{called(event.job)} waits for nodes again"
            case d.JobRequeued():
                place = "ahead of the others" if event.front else "in its old place"
                return f"{called(event.job)} gives up its nodes and waits {place}"
            case d.NodesHeld():
                nodes = counted(sum(event.racks.values()), "node")
                more = sum((event.for_moves or {}).values())
                beside = f", and {more} elsewhere for a defrag to move jobs to" if more else ""
                return f"a hold keeps {nodes} of {host_list(event.racks)} for {called(event.job)}{beside}"
            case d.ReserveSet():
                return f"the reserve of pool {event.pool} is {host_list(event.racks) or 'given up'}"
            case d.SparesOpened() if event.nodes:
                return f"spares give way, and {called(event.job)} may start on {self._place(event.nodes)}"
            case d.SparesOpened():
                return f"the spares that were open to {called(event.job)} are kept again"
            case d.RankLost():
                avoids = ", and is kept off it" if event.avoid else ""
                return f"{called(event.job)} gives up {event.node} at rank {event.rank}{avoids}"
            case d.NodeSwapped():
                same = event.old == event.new
                swap = f"takes {event.new} back" if same else f"swaps {event.old} for {event.new}"
                return f"{called(event.job)} {swap} at rank {event.rank}{self._by_requeue(event)}"
            case d.SliceMoved():
                ranks = ranks_listed(range(event.rank, event.rank + len(event.nodes)))
                nodes = "" if self._brief else f" ({host_list(event.nodes)})"
                move = f"moves {ranks} from {event.old_rack} to {event.rack}{nodes}"
                return f"{called(event.job)} {move}{self._by_requeue(event)}"
            case d.JobResized():
                way = "shrinks" if len(event.nodes) < event.was else "grows"
                return f"{called(event.job)} {way} from {event.was} to {len(event.nodes)} nodes"
            case d.PlanStarted(purpose="grow"):
                nodes = "nodes are" if self._brief else f"{host_list(event.moves[0].nodes)} are"
                return f"{nodes} kept for {called(event.job)}, which is to grow"
            case d.PlanCompleted(purpose="grow"):
                return f"{called(event.job)} has the nodes that were kept for it"
            case d.PlanAbandoned(purpose="grow"):
                return f"{called(event.job)} does not grow now"
            case d.PlanStarted() if event.drops:
                first = "save, stop and " if event.stops else ""
                return f"{called(event.job)} is to {first}go on without {counted(len(event.drops), 'slice')}"
            case d.PlanCompleted() if event.reason.code == "still_on":
                return f"the drain for {called(event.job)} is only partly done"
            case d.JobDegraded():
                return f"{called(event.job)} is degraded, with no node for {ranks_listed(event.ranks)}"
            case d.JobHung():
                who = "its launcher has restarted it" if event.by_launcher else "is to stop at once"
                return f"{called(event.job)} has hung, and {who}{_BLAMES[event.blame]}"
            case d.PlanStarted():
                return f"a {event.purpose} for {called(event.job)} {_steps(event.stops, event.requeues)}"
            case d.StopOrdered():
                within = f"save and stop within {rough_duration(event.due - self._at)}"
                return f"{called(event.job)} is to {'stop at once' if event.force else within}"
            case d.ActionAdvised():
                return would(event, self._cluster)
            case _:
                return self._filled_in(event)

    def _filled_in(self, event: Event) -> str:
        words = asdict(event) | {"by": self._by, "host": self._host}
        if "job" in words:
            words["job"] = called(words["job"])
        return _SENTENCES[type(event)].format_map(words)

    def _by_requeue(self, event: d.NodeSwapped | d.SliceMoved) -> str:
        job = self._cluster.jobs.get(event.job) if self._cluster else None
        by_launcher = isinstance(event, d.NodeSwapped) and event.by_launcher
        whole = job is not None and job.terms.repair == "requeue" and not by_launcher
        return ", by a requeue" if whole else ""

    def _place(self, names: Sequence[str | None]) -> str:
        present = [name for name in names if name]
        nodes = counted(len(present), "node")
        racks = {self._nodes[name].rack if name in self._nodes else "" for name in present}
        if "" in racks or not racks:
            return f"{nodes} ({host_list(names)})"
        where = sorted(racks) if self._brief and len(racks) > 1 else names
        return f"{nodes} on {counted(len(racks), 'rack')} ({host_list(where)})"


def _after_colon(text: str) -> str:
    return f": {text}" if text else ""


def _under(switch: str) -> str:
    return f", under switch {switch}" if switch else ""


def _pool(name: str) -> str:
    return f"pool {name}" if name else "every pool"


def _pools(names: Sequence[str]) -> str:
    return f"{'pool' if len(names) == 1 else 'pools'} {listed(names)}"


def _names(jobs: Iterable[str]) -> list[str]:
    return [called(job) for job in jobs]


def _modes(settings: Settings) -> str:
    if not settings.pools:
        return f"in {settings.mode} mode"
    own = [
        f"pool {name} in {pool.mode} mode" for name, pool in settings.pools.items() if name != DEFAULT_POOL
    ]
    return f"with {listed([*own, f'any other rack in {settings.mode} mode'], 9)}"


def _release(event: f.PauseRequested | d.Paused) -> str:
    if not event.release:
        return ""
    return f"; faulty nodes {'go back in service' if event.return_nodes else 'stay out'}"


def _steps(stops: Sequence[str], requeues: Sequence[str]) -> str:
    stopping = f"stops {listed(_names(stops))}" if stops else "starts"
    return stopping + (f", and has {listed(_names(requeues))} wait for other nodes" if requeues else "")


def _request(spec: JobSpec) -> str:
    details = (
        counted(spec.nodes, "node"),
        spec.min_nodes and f"at least {spec.min_nodes}",
        spec.gpus and counted(spec.gpus, "GPU"),
        spec.roles and "roles " + " ".join(map(str, spec.roles)),
        spec.slice and f"slice {spec.slice}",
        spec.workload_class and f"class {spec.workload_class}",
        spec.pool and f"pool {spec.pool}",
        spec.priority and f"priority {spec.priority}",
        spec.spread and "spread",
        spec.restart_safe and "restart-safe",
        spec.interactive and "interactive",
        not spec.placed_by_rackward and spec.kind,
    )
    return ", ".join(str(detail) for detail in details if detail)


def _limits(own: Limits) -> str:
    racks = "in any rack" if own.racks is None else f"in {host_list(own.racks) or 'no rack'}"
    return racks + (f" but not on {host_list(own.excluded)}" if own.excluded else "")


def _terms(terms: Terms) -> str:
    details = (
        f"repair {terms.repair}",
        terms.racks is not None and f"racks {host_list(terms.racks) or 'none'}",
        terms.excluded and f"not on {host_list(terms.excluded)}",
        *(f"role {number} {_limits(own)}" for number, own in enumerate(terms.roles, 1)),
        terms.kin and terms.kin.rule and f"kept apart by {terms.kin.rule}",
        terms.starts_with and f"starts with {listed(terms.starts_with)}",
        terms.standbys and f"standbys {host_list(terms.standbys)}",
        not terms.stoppable and "not stoppable",
        terms.protection and f"protected ({terms.protection})",
        terms.restriction and f"limited by {terms.restriction}",
        terms.blocked_by and f"blocked by {terms.blocked_by}",
        terms.not_running + (terms.why_not_running and f" ({terms.why_not_running})"),
        terms.priority is not None and f"priority {terms.priority}",
        terms.ends_at is not None and f"ends by {to_the_second(terms.ends_at)}",
        terms.awaits_nodes and "nodes may join for it",
    )
    return ", ".join(str(detail) for detail in details if detail)
