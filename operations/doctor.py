"""The checks of `doctor` that every backend shares. One that fails does not keep the others from running."""

import asyncio
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from rackward.adapters.base.checkup import Check, CheckSetup, enforces
from rackward.adapters.registry import backend_module, source_module
from rackward.adapters.signals.sources.rounds import PollOptions
from rackward.analysis.text import host_list, plain
from rackward.events.errors import BrokenLogError, RackwardError, UnreachableError
from rackward.events.groups import grouped
from rackward.events.settings import Settings
from rackward.files.hostlist import is_plain_host
from rackward.operations.feedback import progress
from rackward.operations.notifications import notify_checks
from rackward.operations.server import Server
from rackward.operations.validation_checks import stuck_test_checks, validation_checks
from rackward.runtime.config.display import differences
from rackward.runtime.config.file import EMULATED, Config, read_config
from rackward.runtime.embedded.server import is_embedded
from rackward.runtime.log.client import following
from rackward.runtime.log.follower import TOLERATED_SKEW, Log
from rackward.runtime.log.high_water import lost_mark
from rackward.runtime.nats.connection import OLDEST_CLUSTER
from rackward.runtime.nats.jetstream import REPLY_TIMEOUT
from rackward.runtime.nats.lease import is_held
from rackward.runtime.nats.link import Link
from rackward.runtime.nats.options import is_supported, redact
from rackward.runtime.nats.stream_setup import NoClusterError
from rackward.state.cluster import Cluster
from rackward.state.views import host_name

BACKEND_SECONDS = 60.0


async def examine(server: Server, trial: bool = False) -> list[Check]:
    """With `trial`, each endpoint for notifications is sent a message."""
    path = server.config
    try:
        config = None if path is None else read_config(path)
    except RackwardError as error:
        # The server and the backend are named in it, so nothing else can be checked.
        return [_failure("config", error, "Fix that, and run this again.")]
    checks = list(_config_checks(path, config))
    cluster = await _check_server(server, config, checks)
    if cluster is not None:
        checks += _log_checks(cluster, config)
    if config is not None:
        # The log's mode is the one in force, and the file's may be the one about to be.
        in_force = cluster is not None and enforces(cluster.settings) and not enforces(config.settings)
        settings = cluster.settings if cluster and in_force else config.settings
        checks += await _own_checks(config.kind, backend_module(config.kind), config.options, settings)
        checks += await _source_checks(config, cluster)
        checks += _remedy_checks(config, cluster)
        checks += await validation_checks(config, cluster)
    return checks + await notify_checks(config, trial)


def _failure(name: str, error: RackwardError, remedy: str) -> Check:
    found, _, own_remedy = str(error).partition("\n")
    return Check(name, "failed", found, own_remedy or remedy)


def _config_checks(path: Path | None, config: Config | None) -> Iterator[Check]:
    if config is None:
        yield Check(
            "config", "warning", "no config is given.", "Pass --config FILE to check the backend too."
        )
        return
    mode = "enforces" if enforces(config.settings) else "only observes"
    yield Check("config", "ok", f"{path} is for the {config.kind} backend, and {mode}.")
    for note in config.notes:
        yield Check("config", "warning", note, "Write the value that you mean in the file.")


async def _check_server(server: Server, config: Config | None, checks: list[Check]) -> Cluster | None:
    """Adds to `checks`, and returns the log's state if there is one."""
    try:
        target = server.find()
        async with following(*target) as log:
            where = f"cluster {log.stream.cluster} at {redact(target.options.url)}"
            checks.append(await _history_check(log, where))
            checks += _cluster_checks(
                await log.stream.jetstream.connection.link(REPLY_TIMEOUT), log.clock.lead
            )
            # An `up` takes no lease, and has no server without its process.
            if config is not None and config.kind != EMULATED and not is_embedded(target.options.url):
                checks.append(_process_check(await is_held(log.stream, "backend")))
            return log.cluster
    except NoClusterError as error:
        checks.append(Check("nats", "warning", str(error), "That is normal before the first start."))
    except UnreachableError as error:
        checks.append(_failure("nats", error, "Start the server, or correct `url` under [nats]."))
    except RackwardError as error:
        checks.append(_failure("nats", error, "See docs/install/nats.md."))
    return None


async def _history_check(log: Log, where: str) -> Check:
    """A snapshot hides damage to what came before it, so this folds the log from its start."""
    try:
        if log.snapshot_seq:
            with progress("Checking the log", log.cluster.seq) as shown:
                await Log(log.stream).load(shown.reached, from_snapshot=False)
    except BrokenLogError as error:
        return _failure("nats", error, "See docs/operate/recovery.md.")
    if lost := await lost_mark(log.stream):
        found = f"the log of {where} had reached sequence {lost.seq}, and has lost commits since."
        return Check("nats", "failed", found, "Restore a backup, or start Rackward, which pauses every pool.")
    return Check("nats", "ok", f"the log of {where} is readable.")


def _process_check(held: bool | None) -> Check:
    if held is None:
        found = "this NATS user cannot see whether a process drives the backend."
        return Check("process", "warning", found, "Use the NATS credentials of `rackward run`.")
    if held:
        return Check("process", "ok", "a Rackward process drives the backend.")
    found = "no Rackward process drives the backend, so nothing is repaired and the log is out of date."
    return Check("process", "failed", found, "Start `rackward run`, or read why it stopped in its output.")


def _cluster_checks(link: Link, lead: float) -> Iterator[Check]:
    if link.clustered and not is_supported(link.server_version, OLDEST_CLUSTER):
        found = f"in a cluster of nats-server {link.server_version}, a server's crash can corrupt the log."
        yield Check("nats", "warning", found, f"Upgrade to {OLDEST_CLUSTER} or later.")
    if lead > TOLERATED_SKEW:
        found = f"the log's time is {lead:,.0f} s ahead of the server's clock, and timers wait for that."
        yield Check("nats", "warning", found, "Keep the NATS servers' clocks on NTP.")


def _log_checks(cluster: Cluster, config: Config | None) -> Iterator[Check]:
    source = cluster.ledger.source
    if source is None:
        yield Check(
            "backend", "warning", "the backend has not reported yet.", "Read the output of `rackward run`."
        )
    elif config is not None and source.name != config.kind:
        found = f"the log is of the {source.name} backend, but the config is for {config.kind}."
        yield Check("backend", "failed", found, "Give the config a `cluster` name of its own.")
    elif source.lost:
        found = f"{host_name(cluster)} is silent, so nothing is placed or repaired: {plain(source.why)}"
        yield Check("backend", "failed", found, "Fix that cause; Rackward keeps trying by itself.")
    else:
        found = f"{source.name} has reported {len(cluster.nodes):,} nodes in {len(cluster.racks):,} racks."
        yield Check("backend", "ok", found)
    if config is not None and (changes := differences(cluster.settings, config.settings)):
        found = f"the log's settings are in force, and the file differs: {'; '.join(changes)}."
        yield Check(
            "policy", "warning", found, "To put the file's in force, run `rackward policy apply FILE`."
        )
    yield from _clique_checks(cluster)
    yield from stuck_test_checks(cluster)
    for pool in cluster.pools.values():
        name, resume = f"pool {pool.name}", f"`rackward resume --pool {pool.name}`"
        if pool.breaker:
            found = "too many nodes failed at once, so the breaker doubts those verdicts."
            yield Check(name, "failed", found, f"Find the common cause, then run {resume}.")
        elif pool.release == "asked":
            found = (
                f"its release has not finished, so what Rackward set may still be in {host_name(cluster)}."
            )
            yield Check(name, "warning", found, "If this lasts, read the output of `rackward run`.")
        elif pool.release and pool.mode == "enforce":  # turning a pool to observe releases it too
            yield Check(
                name, "warning", "it is released: no spares, no repairs.", f"To end that, run {resume}."
            )
        elif pool.paused:
            yield Check(name, "warning", "it is paused: no repair starts.", f"To end that, run {resume}.")
        else:
            yield Check(name, "ok", f"it is in {pool.mode} mode.")


def _clique_checks(cluster: Cluster) -> Iterator[Check]:
    flagged = (node for node in cluster.nodes.values() if node.flagged and node.rack)
    alike = grouped(((node.rack, node.flagged), node.name) for node in flagged)
    for (rack, other), names in sorted(alike.items()):
        found = f"{host_list(sorted(names))}: configured in {rack}, but in the NVLink clique of {other}."
        remedy = "Correct the backend's topology, or the cabling. Until then no work is placed there."
        yield Check("cliques", "warning", plain(found), remedy)


async def _source_checks(config: Config, cluster: Cluster | None) -> list[Check]:
    checks: list[Check] = []
    nodes = cluster.nodes.values() if cluster else ()
    healthy = (node.name for node in nodes if node.listed_rack and node.health == "healthy")
    sample = min(filter(is_plain_host, healthy), default="")
    for kind, options in config.sources:
        if isinstance(options, PollOptions) and not options.nodes:
            options = replace(options, nodes=sample)  # one that asks each node needs a node to try
        checks += await _own_checks(f"source {options.name}", source_module(kind), options, config.settings)
    return checks


def _remedy_checks(config: Config, cluster: Cluster | None) -> Iterator[Check]:
    settings = [config.settings, *([cluster.settings] if cluster else [])]
    wanted = any(pool.policy.remediation == "rackward" for one in settings for pool in one.all_pools.values())
    if config.remedy is None:
        if wanted:
            found = (
                'remediation is "rackward", but there is no [remedy] command or provider, so remedies fail.'
            )
            yield Check("remedy", "failed", found, 'Add one, or set remediation = "site".')
    elif not wanted:
        found = "the [remedy] never runs, since every pool leaves remediation to the site."
        yield Check("remedy", "warning", found, 'Set remediation = "rackward", or remove [remedy].')
    elif config.remedy.provider:
        yield from _provider_remedy_checks(config.clouds[0].kind, config.remedy.provider, cluster)
    elif shutil.which(config.remedy.command[0]) is None:
        found = "the first word of the [remedy] command is no program that this user can run."
        yield Check("remedy", "failed", found, "Give its full path, and each argument as a word of its own.")
    else:
        yield Check("remedy", "ok", "the [remedy] command can be run; it was not tried.")


def _provider_remedy_checks(cloud: str, how: str, cluster: Cluster | None) -> Iterator[Check]:
    yield Check("remedy", "ok", f"{cloud} is asked to {how} a failed node; it was not tried.")
    nodes = cluster.nodes.values() if cluster else ()
    if unseen := sorted(node.name for node in nodes if node.rack and node.booted_at is None):
        found = (
            f"nothing reports the boots of {host_list(unseen)}, so a remedy there lasts for remedy_timeout."
        )
        yield Check("remedy boots", "warning", plain(found), "Run `rackward agent` on each node.")


async def _own_checks(name: str, module: object, options: object, settings: Settings) -> Sequence[Check]:
    check_setup: CheckSetup | None = getattr(module, "check_setup", None)
    if check_setup is None:
        return ()
    remedy = "Check that it is up, and can be reached from this machine."
    try:
        async with asyncio.timeout(BACKEND_SECONDS):
            return await check_setup(options, settings)
    except TimeoutError:
        return [Check(name, "failed", f"no answer within {BACKEND_SECONDS:.0f} s.", remedy)]
    except RackwardError as error:
        return [_failure(name, error, remedy)]
