"""Slurm's nodes, racks, reservations and jobs, from the text forms, which are quick and stable."""

import json
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Annotated, Any, Literal, get_args, get_origin

from msgspec import Struct, structs

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.slurm.api.commands import listing, run
from rackward.adapters.slurm.marks import JobMark, read_mark, reserved_by
from rackward.events.errors import InputError
from rackward.events.jobs import MAX_SECONDS
from rackward.files import hostlist
from rackward.files.stand_ins import Members, is_catch_all, real_racks
from rackward.files.topology import Topology

Phase = Literal["pending", "running", "completing", "finished", "failed", "cancelled"]

_PHASES: dict[str, Phase] = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_FED", "EXPEDITING"), "pending"),
    **dict.fromkeys(("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"), "pending"),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), "completing"),
    # A job that has used up its time is over, whatever happened to its nodes just before.
    **dict.fromkeys(("COMPLETED", "TIMEOUT", "DEADLINE"), "finished"),
    **dict.fromkeys(("FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "LAUNCH_FAILED"), "failed"),
    **dict.fromkeys(("CANCELLED", "PREEMPTED", "REVOKED"), "cancelled"),
}
_NODE_FIELDS = (
    *("NodeList", "Partition", "StateComplete", "CPUs", "Gres", "Features", "Reason", "Comment"),
    *("Available", "PriorityTier", "GresUsed", "CPUsState"),
)

_GPUS = re.compile(r"(?:^|,|gres[/:])gpu(?::[^:,(=]+)??(?:[:=]([0-9]{1,18}))?(?=$|[,(])")


class SlurmNode(Struct):
    name: str
    partitions: set[str]
    states: frozenset[str]
    cpus: int
    gpus: int
    features: frozenset[str]
    reason: str
    comment: str
    tiers: dict[str, int] = {}  # the PriorityTier of each of its partitions
    stopped: set[str] = set()  # those of them that start no job
    gpus_used: int = 0
    cpus_used: int = 0


class Reservation(Struct, frozen=True):
    name: str
    nodes: frozenset[str]
    active: bool
    users: tuple[str, ...]
    starts_at: int = 0  # in Unix time

    @property
    def pool(self) -> str:
        return reserved_by(self.name)


class SlurmJob(Struct, frozen=True, kw_only=True):
    """A field that names a column of `squeue` is that cell. `_job` works out the others."""

    name: str  # its id; for an array's task, ARRAY_TASK, since the bare id would address the whole array
    phase: Phase
    suspended: bool
    reason: str
    restarts: Annotated[int, "RestartCnt"]
    nodes: tuple[str, ...]
    size: int
    cpus: Annotated[int, "NumCPUs"]
    exclusive: bool
    gpus_a_node: int
    heterogeneous: bool
    requeues: bool
    reservation: Annotated[str, "Reservation"]
    required: str
    excluded: tuple[str, ...]
    constraint: Annotated[str, "Feature"]
    user: Annotated[str, "UserName"]
    partition: Annotated[str, "Partition"]
    account: Annotated[str, "Account"]
    qos: Annotated[str, "QOS"]
    comment: Annotated[str, "Comment"]
    admin_comment: Annotated[str, "admin_comment"]
    segment: int
    time_limit: int | None
    mark: JobMark
    batch_host: str  # where its script runs
    record: Annotated[str, "JobID"] = ""  # the tasks of an array share it until each is split off
    crashed_on: tuple[str, ...] = ()  # its last nodes, if it has failed
    completing_on: tuple[str, ...] = ()  # the nodes that it has yet to leave
    uid: Annotated[int, "UserID"] = 0
    title: Annotated[str, "Name"] = ""
    configuring: bool = False
    max_size: Annotated[int, "MaxNodes"] = 0
    gpus_in_all: int = 0  # from --gpus or --gpus-per-task
    gpus_a_job: int = 0  # from --gpus alone
    tasks: Annotated[int, "NumTasks"] = 0
    priority: int = 1
    nice: int = 0
    dependency: Annotated[str, "Dependency"] = ""  # what is left of it
    # Patterns, as the job was given them.
    stdout: Annotated[str, "StdOut"] = ""
    stderr: Annotated[str, "StdErr"] = ""
    work_dir: Annotated[str, "WorkDir"] = ""
    # In Unix time, or 0.
    submitted_at: Annotated[int, "SubmitTime"] = 0  # or requeued
    begins_at: Annotated[int, "EligibleTime"] = 0  # the earliest that it may start
    started_at: Annotated[int, "StartTime"] = 0
    ended_at: Annotated[int, "EndTime"] = 0  # or while it runs, when its time limit ends it
    deadline: Annotated[int, "Deadline"] = 0

    @property
    def exited(self) -> bool:
        return self.phase in ("finished", "failed", "cancelled")

    @property
    def gpus_on_one_node(self) -> int:
        """Its GPUs, if it has or asks for a single node."""
        return max(self.gpus_a_node, self.gpus_in_all) if max(self.size, self.max_size) == 1 else 0

    @property
    def held(self) -> bool:
        """By its owner or an administrator. One that is held while it runs stays so after a requeue."""
        return not self.exited and (self.priority == 0 or "held" in self.reason.lower())

    @property
    def unsplit(self) -> bool:
        """Whether it stands for all the tasks of an array that wait. Any write to it splits it off."""
        return self.phase == "pending" and not self.restarts and self.name.startswith(f"{self.record}_")

    @property
    def step(self) -> str:
        """What Rackward has under way for this run of the job."""
        return self.mark.step if self.mark.step_restarts == self.restarts else ""

    @property
    def generation(self) -> int:
        """The last intent carried out. One to run is that as soon as the job has started, with no write."""
        mark = self.mark
        started = self.phase != "pending" or self.restarts > mark.step_restarts
        return mark.step_generation if mark.step == "sent" and started else mark.generation


_CELLS = {
    each.name: get_args(each.type) for each in structs.fields(SlurmJob) if get_origin(each.type) is Annotated
}
_JOB_FIELDS = (
    *("JobArrayID", "State", "Reason", "NodeList", "NumNodes", "OverSubscribe", "tres-per-node", "HetJobID"),
    *("Requeue", "BatchFlag", "ReqNodes", "ExcNodes", "TimeLimit", "BatchHost", "PriorityLong", "Nice"),
    *("tres-per-job", "tres-per-task"),
    *(column for _, column in _CELLS.values()),
)
_JOB_FIELDS_SINCE = {"SegmentSize": (25, 5), "Exclusive": (26, 5)}


@lru_cache(maxsize=4096)
def expand(nodes: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(hostlist.expand(nodes))) if nodes and nodes != "(null)" else ()


def _pairs(line: str) -> dict[str, str]:
    """Free text comes late in a line, so the first value of a key is Slurm's own."""
    return dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line)))


def _gpus(gres: str) -> int:
    """`gpu` or `gpu:TYPE` with no count is one."""
    return sum(int(count or 1) for count in _GPUS.findall(gres.replace(":(null)", "")))


def phase_of(state: str) -> Phase:
    return _PHASES.get(state, "running")


async def _read_partitions() -> list[dict[str, str]]:
    return list(map(_pairs, (await run("scontrol", "--all", "--oneliner", "show", "partition")).splitlines()))


async def read_max_times() -> dict[str, int | None]:
    """In seconds, by partition."""
    return {
        row.get("PartitionName", ""): _seconds(row.get("MaxTime", "")) for row in await _read_partitions()
    }


async def read_topologies() -> list[dict[str, str]]:
    """The blocks and switches of the default topology, and from 25.05 of those that partitions name."""
    named = dict.fromkeys(filter(None, (row.get("Topology") for row in await _read_partitions())))
    rows = []
    for name in ("", *named):
        shown = await run("scontrol", "show", "topology", *([name] if name else []))
        rows += [_pairs(line) | {"Topology": name} for line in shown.splitlines()]
    return rows


async def read_racks() -> Topology:
    """Blocks are racks; where there are none, leaf switches."""
    rows = await read_topologies()
    switches = [row for row in rows if "SwitchName" in row]
    blocks: Members = {}
    for row in (row for row in rows if "BlockName" in row):
        name, nodes = row["BlockName"], tuple(expand(row.get("Nodes", "")))
        if is_catch_all(name):
            blocks[name] = tuple(dict.fromkeys((*blocks.get(name, ()), *nodes)))
        else:  # a name is unique only within its topology
            blocks[f"{row['Topology']}-{name}" if name in blocks else name] = nodes
    lowest = (row for row in switches if row.get("Level") == "0" and not blocks)
    leaves = {row["SwitchName"]: tuple(expand(row.get("Nodes", ""))) for row in lowest}
    above = (row for row in switches if row.get("Level") == "1" and not blocks)
    parents = {leaf: row["SwitchName"] for row in above for leaf in expand(row.get("Switches", ""))}
    real, left_out = real_racks({name: nodes for name, nodes in (blocks or leaves).items() if nodes}, parents)
    racks, taken = {}, set[str]()
    for rack, nodes in real.items():
        if own := tuple(node for node in nodes if node not in taken):
            racks[rack] = own
            taken.update(own)
    if not racks:
        why = "; ".join(left_out) or "set TopologyPlugin=topology/block"
        raise RefusedError(f"`scontrol show topology` lists no racks: {why}")
    return Topology(racks, parents, left_out)


async def read_nodes() -> dict[str, SlurmNode]:
    nodes: dict[str, SlurmNode] = {}
    rows = await listing(("sinfo", "--all", "--Node"), _NODE_FIELDS)
    for name, partition, state, cpus, gres, features, reason, comment, available, tier, *used in rows:
        if name not in nodes:
            states = frozenset(re.findall(r"[a-z_]+", state.lower()))
            has = frozenset(filter(None, features.split(",")))
            why = "" if reason == "none" else reason
            nodes[name] = SlurmNode(name, set(), states, _number(cpus), _gpus(gres), has, why, comment)
            nodes[name].gpus_used, nodes[name].cpus_used = _gpus(used[0]), _number(used[1])
        node, partition = nodes[name], partition.rstrip("*")
        node.partitions.add(partition)
        node.tiers[partition] = _number(tier)
        if available.startswith(("down", "inact")):
            node.stopped.add(partition)
    if not nodes:
        raise RefusedError("sinfo lists no nodes")
    return nodes


async def read_boots(names: Collection[str]) -> dict[str, int]:
    """When each of these nodes last booted, in Unix time. `sinfo` does not tell."""
    shown = await run("scontrol", "--all", "--oneliner", "show", "node", hostlist.compress(sorted(names)))
    rows = map(_pairs, shown.splitlines())
    return {row["NodeName"]: _number(row.get("BootTime", "")) for row in rows if row.get("NodeName") in names}


async def read_reservations() -> dict[str, Reservation]:
    rows = map(_pairs, (await run("scontrol", "--oneliner", "show", "reservation")).splitlines())
    return {
        row["ReservationName"]: Reservation(
            row["ReservationName"],
            frozenset(expand(row.get("Nodes", ""))),
            row.get("State") == "ACTIVE",
            tuple(row.get("Users", "").split(",")),
            _number(row.get("StartTime", "")),
        )
        for row in rows
        if "ReservationName" in row
    }


async def read_jobs(version: tuple[int, int], only: str = "") -> dict[str, SlurmJob]:
    fields = (*_JOB_FIELDS, *(field for field, since in _JOB_FIELDS_SINCE.items() if version >= since))
    # Without --array, a requeued task is folded into the row of its waiting siblings, and seems to be gone.
    command = ("squeue", "--all", "--array", "--states=all", *([f"--jobs={only}"] if only else []))
    try:
        rows = [dict(zip(fields, row, strict=True)) for row in await listing(command, fields)]
    except RefusedError as error:
        if only and "Invalid job id" in str(error):
            return {}
        raise
    # An array's tasks that have yet to be split off are one record. The next to start stands for them.
    records: dict[str, dict[str, str]] = {}
    for row in rows:
        first = records.setdefault(row["JobID"], row)
        if (len(row["JobArrayID"]), row["JobArrayID"]) < (len(first["JobArrayID"]), first["JobArrayID"]):
            records[row["JobID"]] = row
    jobs = map(_job, records.values())
    return {job.name: job for job in jobs if re.fullmatch(r"\d+([_+]\d+)?", job.name)}


def _number(text: str) -> int:
    """Of a range, the least."""
    found = re.match(r"([0-9]{1,15}(?:\.[0-9]{1,15})?)([KM]?)", text)
    return round(float(found[1]) * {"": 1, "K": 1024, "M": 1024**2}[found[2]]) if found else 0


def _seconds(text: str) -> int | None:
    """From `[[days-]hours:]minutes:seconds`. UNLIMITED, NOT_SET and the like are no limit."""
    found = re.fullmatch(r"(?:(?:([0-9]{1,18})-)?([0-9]{1,18}):)?([0-9]{1,18}):([0-9]{1,18})", text)
    if found is None or text == "365-00:00:00":  # backfill gives a year to a job that has no limit
        return None
    days, hours, minutes, seconds = map(int, found.groups("0"))
    return min(((days * 24 + hours) * 60 + minutes) * 60 + seconds, MAX_SECONDS)


def _job(row: dict[str, str]) -> SlurmJob:
    phase = phase_of(row["State"])
    nodes = expand(row["NodeList"]) if phase == "running" else ()
    required, excluded = row["ReqNodes"], tuple[str, ...]()
    try:
        excluded = expand(row["ExcNodes"])
    except InputError:  # it is the owner's text, and must cost only this job its moves
        required = required or "some"
    # From 26.05, OverSubscribe is NO for an ordinary job too.
    exclusive = row["Exclusive"] in ("NODE", "TOPO") if "Exclusive" in row else row["OverSubscribe"] == "NO"
    # Behind other jobs, a task keeps this reason after its turn has come. Only its eligibility shows that.
    unthrottled = row["Reason"] == "JobArrayTaskLimit" and _number(row["EligibleTime"])
    tasks = max(_number(row["NumTasks"]), 1)
    cells: dict[str, Any] = {
        name: _number(row[column]) if kind is int else row[column] for name, (kind, column) in _CELLS.items()
    }
    return SlurmJob(
        **cells,
        name=re.sub(r"\[(\d+)(%\d+)?\]", r"\1", row["JobArrayID"]),
        phase=phase,
        suspended=row["State"] in ("SUSPENDED", "STOPPED"),
        reason="Priority" if unthrottled else row["Reason"],
        nodes=nodes,
        completing_on=expand(row["NodeList"]) if phase == "completing" else (),
        size=len(nodes) or _number(row["NumNodes"]),
        exclusive=exclusive,
        gpus_a_node=_gpus(row["tres-per-node"]),
        gpus_in_all=max(_gpus(row["tres-per-job"]), _gpus(row["tres-per-task"]) * tasks),
        gpus_a_job=_gpus(row["tres-per-job"]),
        heterogeneous=bool(_number(row["HetJobID"])),
        requeues=row["Requeue"] == "1" and row["BatchFlag"] != "0",
        required=required,
        excluded=excluded,
        segment=_number(row.get("SegmentSize", "")),
        time_limit=_seconds(row["TimeLimit"]),
        mark=read_mark(row["admin_comment"]),
        batch_host=row["BatchHost"] if nodes and row["BatchFlag"] != "0" else "",
        crashed_on=expand(row["NodeList"]) if phase == "failed" else (),
        configuring=row["State"] == "CONFIGURING",
        priority=_number(row["PriorityLong"] or "1"),
        nice=-_number(row["Nice"][1:]) if row["Nice"].startswith("-") else _number(row["Nice"]),
    )


async def phase_behind(job: SlurmJob) -> Phase:
    """What a completing job will be once its nodes are clear. Only the JSON form tells."""
    try:
        found = json.loads(await run("scontrol", "--json", "show", "job", job.name))["jobs"][0]["job_state"]
        return _PHASES.get(found[0], "completing")
    except (RefusedError, LookupError, ValueError, TypeError, RecursionError):
        return "completing"
