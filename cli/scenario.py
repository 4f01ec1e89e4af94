"""The flags that describe a simulated fleet and its history, and the reading of their files."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from rackward.adapters.emulated.memos import duration_of
from rackward.adapters.emulated.physics import Physics
from rackward.cli.options import seconds_of
from rackward.controllers.scheduler.admission import under_rules
from rackward.events.errors import InputError, RackwardError
from rackward.events.facts import JobSubmitted
from rackward.events.times import rough_duration
from rackward.files.faults import draw_faults, read_faults
from rackward.files.jobs import Submission, read_jobs
from rackward.files.topology import emulated_topology, read_topology
from rackward.operations.feedback import note
from rackward.operations.log.reader import read_log
from rackward.operations.log.source import FileSource
from rackward.operations.mode_changes import unknown_racks
from rackward.runtime.config.file import default_config, read_config
from rackward.runtime.config.settings import POLICY_KEYS, apply_sets, split_sets
from rackward.runtime.config.table import Table
from rackward.sim.history import History, HistoryReader
from rackward.sim.idle_rules import idle_rules
from rackward.sim.simulation import Scenario

_SLACK = 3  # a fleet is never fully packed, and faults lose work

JOBS_FILE = Option(metavar="FILE", help="A jobs CSV, or `sacct --parsable2` output.")


@dataclass(frozen=True)
class ScenarioFlags:
    racks: Annotated[int | None, Option(metavar="N", min=1, max=50_000, help="This many racks.")] = None
    topology: Annotated[Path | None, Option(metavar="FILE", help="Or the racks of a topology file.")] = None
    faults: Annotated[
        Path | None, Option(metavar="FILE", help="A faults CSV, or `sacctmgr show event` output.")
    ] = None
    fail_every: Annotated[
        str | None, Option(metavar="D", help="Or draw faults, at this mean time between a node's: 490d.")
    ] = None
    repair_time: Annotated[str, Option(metavar="D", help="How long a drawn fault lasts.")] = "10d"
    hang_share: Annotated[
        float, Option(metavar="SHARE", help="This share of the drawn faults are hangs: 0.1.")
    ] = 0.0
    seed: Annotated[int, Option(metavar="N", help="The seed of the drawn faults.")] = 0
    config: Annotated[
        Path | None, Option(metavar="FILE", help="The policy, pools, classes and rules. All are enforced.")
    ] = None
    sets: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="A key of [policy], or an assumption such as swap_time. It may repeat.",
        ),
    ] = None
    until: Annotated[
        str | None, Option(metavar="D", help="Stop at this time. By default, when no job can progress.")
    ] = None


def read_scenario(flags: ScenarioFlags, jobs: Path) -> Scenario:
    racks, topology, faults, config = flags.racks, flags.topology, flags.faults, flags.config
    if (racks is None) == (topology is None):
        raise InputError("describe the fleet with --racks N or with --topology FILE, one of the two.")
    if faults is not None and flags.fail_every is not None:
        raise InputError("--faults reads faults and --fail-every draws them: give one of the two.")
    if flags.hang_share and flags.fail_every is None:
        raise InputError("--hang-share is for drawn faults: give --fail-every, or a kind column in --faults.")
    end = seconds_of("--until", flags.until, above_zero=True)
    found = default_config() if config is None else read_config(config)
    physics, sets = _physics(flags.sets or [])
    notes = list(found.notes)
    settings = apply_sets(found.settings, sets, notes)
    fleet = read_topology(topology) if topology else emulated_topology(racks or 1, settings.policy.rack_size)
    history = read_jobs(jobs, settings.policy.gpus_per_node)
    notes += [*fleet.notes, *history.notes, *unknown_racks(fleet.racks, settings)]
    known = [] if faults is None else read_faults(faults, fleet.nodes, history.origin, notes, fleet.left_out)
    drawn_until = None
    if flags.fail_every is not None:
        drawn_until = end or _latest_likely_end(history.submissions, len(fleet.nodes))
        rate = 86_400 / seconds_of("--fail-every", flags.fail_every, above_zero=True)
        repair = seconds_of("--repair-time", flags.repair_time, above_zero=True)
        known = draw_faults(fleet.nodes, rate, repair, drawn_until, flags.seed, flags.hang_share)
    notes += idle_rules(settings, [item.spec for item in history.submissions])
    safe = (under_rules(settings, item.spec).restart_safe for item in history.submissions)
    if history.submissions and not any(safe):
        notes.append(
            "warning: no job is restart-safe, so lending and defrag have nothing to move. "
            "Say which are with [[rules]] in --config, or with a restart_safe column."
        )
    note(*notes)
    scenario = Scenario(fleet, history.submissions, known, settings, physics, end)
    return replace(scenario, faults_drawn_until=drawn_until, past=history.past)


def read_history(flags: ScenarioFlags, log: Path) -> tuple[History, RackwardError | None]:
    """What is sound of the log, and what is wrong with the rest."""
    physics, sets = _physics(flags.sets or [])
    reader = HistoryReader(physics, seconds_of("--until", flags.until, above_zero=True))
    found = None if flags.config is None else read_config(flags.config)
    cluster, damage = asyncio.run(read_log(FileSource(log), reader.apply))
    history = reader.finish(cluster)
    if history is None:
        raise damage or InputError(f"{log} has no fleet: export the log once the backend has reported.")
    notes = list(found.notes) if found else []
    settings = apply_sets(found.settings if found else history.scenario.settings, sets, notes)
    if found and (replay := history.scenario.replay):
        notes += idle_rules(
            settings, [fact.spec for _, fact in replay.steps if isinstance(fact, JobSubmitted)]
        )
    note(*notes, *unknown_racks(cluster.racks, settings))
    policy = settings.policy
    history.assumed["features_off"] = [policy.lend_spares, policy.hot_swap, policy.defrag].count(False)
    history.assumed["validation"] = int(settings.validation is not None)
    return replace(history, scenario=replace(history.scenario, settings=settings)), damage


def outlasts_faults(scenario: Scenario, seconds: float) -> str:
    """A warning, if a run of this length went on after the last moment for which faults were drawn."""
    drawn = scenario.faults_drawn_until
    if drawn is None or seconds <= drawn:
        return ""
    return (
        f"faults were drawn for {rough_duration(drawn)} and the run took {rough_duration(seconds)}: "
        "give --until to draw them for all of it."
    )


def _latest_likely_end(submissions: Sequence[Submission], nodes: int) -> float:
    """A run's end is not known beforehand, and a backlog puts it long after any job's submission."""
    drained = latest = 0.0
    for item in submissions:
        duration = duration_of(item.spec) or 0.0
        drained = max(drained, item.at) + duration * min(item.spec.nodes / nodes, 1)
        latest = max(latest, drained + duration)
    return _SLACK * latest


def _physics(sets: list[str]) -> tuple[Physics, list[str]]:
    """The simulator's own keys, and the others."""
    own, values = [key for key in Physics.__struct_fields__ if key not in POLICY_KEYS], split_sets(sets)
    Table(values, "--set").refuse_unknown((*POLICY_KEYS, *own))
    physics = Table({key: values.pop(key) for key in own if key in values}, "--set").read(Physics)
    return physics, [f"{key}={value}" for key, value in values.items()]
