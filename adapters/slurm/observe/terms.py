"""What Slurm, and each job's owner, allow Rackward to do with it."""

import re
from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from rackward.adapters.base.opt_in import consent_withdrawn
from rackward.adapters.slurm.api.scontrol import SlurmJob
from rackward.adapters.slurm.marks import reservation_name, reserved_by
from rackward.adapters.slurm.observe.comment import SELF_REQUEUE, may_exit_on_signal, read_comment
from rackward.adapters.slurm.observe.dependents import Dependents
from rackward.adapters.slurm.observe.least_size import stated_least, why_fixed
from rackward.adapters.slurm.observe.observed import Observed
from rackward.adapters.slurm.observe.standbys import Lineup, has_lost_launcher, ranks_in, shape_of
from rackward.adapters.slurm.sizes import asked_for
from rackward.adapters.slurm.start_times import owners_start
from rackward.events.jobs import MAX_PRIORITY, MAX_SECONDS, NO_ROOM_FOR_STANDBYS, SLURM_REASON, Terms
from rackward.state.cluster import Cluster
from rackward.state.records import Job

# Besides Resources, these are how Slurm says that nodes are taken, when some are down or reserved.
_LACKS_NODES = ("Resources", "Nodes required for job are DOWN", "ReqNodeNotAvail, May be reserved")
# Where enough nodes are idle but no block has them, 24.11 says Resources, and 26.05 one of these.
NO_BLOCK = ("No suitable topology unit", "Insufficient resources in topology unit", "Weight-based selection")
# priority/basic counts down from 0xffff0000, by one for each job, and subtracts the job's nice value.
_FIFO = range(0xFFFF0000 - 2**27, 0xFFFF0000 + 1)
_SUSPENDED, _STARTING = "Slurm has it suspended or stopped", "Slurm is still preparing its nodes"

_Allowed = tuple[tuple[str, ...] | None, frozenset[str]]


class JobTerms:
    """Good for one reading of Slurm."""

    def __init__(self, cluster: Cluster, observed: Observed, dependents: Dependents) -> None:
        self._cluster, self._observed, self._dependents = cluster, observed, dependents
        self._allowed: dict[tuple[str, str, tuple[str, ...]], _Allowed] = {}

    def of(self, job: SlurmJob, known: Job | None) -> Terms:
        managed = read_comment(job.comment) is not None or (known is not None and known.spec.managed)
        reserved: tuple[str, ...] = ()
        if known is not None and managed:
            lapse = self._cluster.pool_of(known).policy.fail_open_after
            # The nodes of those in force are draining already.
            reserved = tuple(
                r.name for r in self._observed.in_the_way_of(job, lapse) if r.nodes and not r.active
            )
        key = (job.partition, job.constraint, reserved)
        if key not in self._allowed:
            self._allowed[key] = _allowed(self._observed, *key)
        racks, excluded = self._allowed[key]
        no_requeue, blocked_by = why_not_requeued(job), _blocked_by(job)
        if (job.phase, job.reason) == ("pending", "None") and known and known.terms.blocked_by == "resources":
            blocked_by = "resources"  # any write clears the reason, and that must not void a plan for the job
        no_stop = no_requeue or (self._why_not_stopped(job, known) if managed else "")
        has_end = job.phase == "running" and job.time_limit is not None and not job.suspended
        return Terms(
            racks=racks,
            excluded=tuple(sorted(excluded.union(job.excluded))),
            stoppable=not no_stop,
            repair="none" if no_requeue else "requeue",
            blocked_by=blocked_by,
            # A waiting job's priority keeps growing, and counts only while defrag could act for it.
            priority=self._rank(job) if managed and blocked_by in ("", "resources") else None,
            ends_at=min(job.ended_at, 2 * MAX_SECONDS) if has_end and job.ended_at else None,
            not_running="suspended" if job.suspended else "starting" if job.configuring else "",
            why_not_running=_SUSPENDED if job.suspended else _STARTING if job.configuring else "",
            restriction=_restriction(job, reserved) if racks is not None or excluded or job.excluded else "",
            protection=no_stop,
            fixed_size=why_fixed(job, known, no_requeue),
            requeues=bool(stated_least(job)) and not no_requeue,
        )

    def when_placed(self, terms: Terms, job: SlurmJob) -> Terms:
        """Under hold-and-pin, Slurm's reason is Rackward's own start time. Only the owner can block it."""
        if job.phase != "pending":
            return terms
        if job.held:
            return replace(terms, blocked_by=SLURM_REASON + job.reason[:60])
        if job.dependency or owners_start(job, self._observed.config):
            return replace(terms, blocked_by=SLURM_REASON + ("Dependency" if job.dependency else "BeginTime"))
        return replace(terms, blocked_by="", priority=self._rank(job))

    def _why_not_stopped(self, job: SlurmJob, known: Job | None) -> str:
        """Why a job that can be repaired would be harmed by a stop for the sake of another."""
        if known and known.borrower and (known.stop is not None or self._is_on_spares(job, known)):
            return ""  # whatever has changed since it borrowed them, they can be taken back
        words = opt_in.spec if (opt_in := read_comment(job.comment)) else {}
        if known is not None and (withdrawn := consent_withdrawn(known.as_submitted or known.spec, words)):
            return f"its owner has {withdrawn} its --comment"
        if job.held and job.nodes:
            return "it is held, and would not start again"
        if job.deadline:
            return "it has a --deadline, which a new run could miss"
        if self._stopped.issuperset(job.partition.split(",")):
            return f"its partition {job.partition} starts no jobs"
        if overtaking := self._dependents.overtaking(job):
            return f"job {overtaking[0].name}, a singleton of the same name, would start in its place"
        if self._dependents.of(job) and may_exit_on_signal(job.comment):
            return (
                "other jobs depend on it, and would start if it exited on its signal. Have it requeue "
                f"itself after saving, and add {SELF_REQUEUE} to its comment"
            )
        return ""

    def _is_on_spares(self, job: SlurmJob, known: Job) -> bool:
        names = (reservation_name(known.pool, use) for use in ("spares", "loan"))
        found = filter(None, map(self._observed.reservations.get, names))
        return any(not spares.nodes.isdisjoint(job.nodes) for spares in found)

    @cached_property
    def _stopped(self) -> set[str]:
        return {name for node in self._observed.nodes.values() for name in node.stopped}

    @cached_property
    def _tiers(self) -> dict[str, int]:
        """For each partition, how many of the PriorityTiers in use are lower than its own."""
        nodes = filter(None, map(self._observed.nodes.get, self._observed.rack_of))
        tiers = {name: tier for node in nodes for name, tier in node.tiers.items()}
        ladder = sorted(set(tiers.values()))
        return {name: ladder.index(tier) for name, tier in tiers.items()}

    def _rank(self, job: SlurmJob) -> int:
        """As Slurm orders jobs, less their order of arrival, which is no reason to stop one or spare it."""
        priority = job.priority
        if priority + job.nice in _FIFO:
            priority = _FIFO[-1] - job.nice
        elif priority == 1:  # the least there is, which hides a nice value
            priority -= max(job.nice, 0)
        if not (top := max(self._tiers.values(), default=0)):
            return max(min(priority, MAX_PRIORITY), -MAX_PRIORITY)
        # A partition's tier comes before any priority, so each tier gets a part of the range.
        tier = max(self._tiers.get(name, 0) for name in job.partition.split(","))
        within = max(min(priority, MAX_PRIORITY - 1), 0)
        return 2 * (tier * MAX_PRIORITY + within) // (top + 1) - MAX_PRIORITY


def why_not_requeued(job: SlurmJob) -> str:
    if not job.requeues:
        return "it is not a batch job, or was submitted with --no-requeue"
    if job.suspended:
        return "it is suspended, and a requeue would set it running"
    return _why_bound(job)


def _why_bound(job: SlurmJob) -> str:
    """Why only Slurm can choose its nodes."""
    if job.required:
        return "it asks for particular nodes with --nodelist"
    if job.reservation and not reserved_by(job.reservation):
        return f"it uses the reservation {job.reservation}"
    return "" if _is_plain(job.constraint) else "its --constraint has counts, brackets or mixed operators"


def _blocked_by(job: SlurmJob) -> str:
    if job.phase != "pending":
        return ""
    on_ours = job.reason == "Reservation" and reserved_by(job.reservation)
    if (job.reason.startswith(_LACKS_NODES + NO_BLOCK) or on_ours) and not _why_bound(job):
        return "resources"
    return SLURM_REASON + ("next pass" if job.reason == "None" else job.reason.split(",")[0][:60])


def _restriction(job: SlurmJob, reserved: Sequence[str]) -> str:
    limits = [f"--constraint {job.constraint[:60]}"] if job.constraint else []
    limits += ["--exclude"] if job.excluded else []
    limits += [f"the coming reservation {name}" for name in reserved[:3]]
    return f"its partition {job.partition}" + (f" with {' and '.join(limits)}" if limits else "")


def with_launcher(terms: Terms, job: SlurmJob, lineup: Lineup | None) -> Terms:
    """Holds and defrag count ranks, and would clear too few nodes for a job that has standbys too."""
    shrunk = lineup is not None and len(lineup.ranks) < max(lineup.full, ranks_in(job, asked_for(job).nodes))
    return replace(
        terms,
        # To grow, it is stopped like any other job, so whatever would bar a move bars that.
        fixed_size=terms.fixed_size or (terms.protection if shrunk else ""),
        repair="none",
        stoppable=False,
        protection="it brings its own standbys, which its launcher swaps in",
        standbys=lineup.standbys if lineup else (),
        standbys_a_slice=shape.standby if (shape := shape_of(job)) else 0,
        min_nodes=(lineup.least or None) if lineup else None,
        launcher="lost" if has_lost_launcher(job) else "present",
        requeues=job.requeues and not job.suspended,
        blocked_by=NO_ROOM_FOR_STANDBYS if terms.blocked_by == "resources" else terms.blocked_by,
    )


def after_crash(terms: Terms, released: Sequence[str]) -> Terms:
    """A crashed job is not requeued once the jobs that depend on its end can start."""
    if not released:
        return terms
    why = f"job {released[0]} depended on its end, and can now start"
    return replace(terms, repair="none", stoppable=False, requeues=False, protection=why)


def _is_plain(constraint: str) -> bool:
    """Counts, brackets and mixed operators bind nodes to each other, which only Slurm can judge."""
    return bool(re.fullmatch(r"[\w.&,-]*|[\w.|-]*", constraint))


def _allowed(observed: Observed, partitions: str, constraint: str, reservations: Sequence[str]) -> _Allowed:
    """The racks in which the job may have nodes (None for all), and the nodes there that it may not."""
    wanted = set(re.split(r"[&,|]", constraint)) - {""} if _is_plain(constraint) else set()
    reserved = {node for name in reservations for node in observed.reservations[name].nodes}

    def suits(name: str) -> bool:
        node = observed.nodes.get(name)
        if node is None or name in reserved or node.partitions.isdisjoint(partitions.split(",")):
            return False
        return bool(wanted & node.features) if "|" in constraint and wanted else wanted <= node.features

    unsuited = {rack: [name for name in nodes if not suits(name)] for rack, nodes in observed.racks.items()}
    racks = tuple(rack for rack, nodes in observed.racks.items() if len(unsuited[rack]) < len(nodes))
    excluded = frozenset(name for rack in racks for name in unsuited[rack])
    return (None if len(racks) == len(observed.racks) else racks), excluded
