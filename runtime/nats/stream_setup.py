"""Finds or creates a cluster's stream, and refuses one that could forget."""

from typing import Any

import structlog

from rackward.events.errors import InputError
from rackward.events.subjects import (
    DEFAULT_CLUSTER,
    STREAM_PREFIX,
    decision_subject,
    restoring_subjects,
    stream_name,
    stream_subjects,
)
from rackward.runtime.nats.jetstream import NANOSECONDS, JetStream

DUPLICATE_WINDOW = 600  # seconds for which the server remembers a fact's id

_LIMITS = ("max_age", "max_bytes", "max_msgs", "max_msgs_per_subject")

log = structlog.get_logger()


class NoClusterError(InputError):
    """The server answers, but has no log for the cluster."""


async def prepare_stream(jetstream: JetStream, cluster: str | None, create: bool, replicas: int) -> str:
    """The name of the cluster whose stream is now ready."""
    where = f"NATS at {jetstream.connection.address}"
    cluster = cluster or await only_cluster(jetstream)
    if cluster is None:
        if not create:
            raise NoClusterError(f"{where} has no Rackward cluster yet. Start one with `rackward run`.")
        cluster = DEFAULT_CLUSTER
    if create:
        config = (await jetstream.ensure(log_config(cluster, replicas)))["config"]
        if config["num_replicas"] != replicas:
            log.warning(
                "the stream keeps its number of replicas; change it with `nats stream edit --replicas`",
                stream=config["name"],
                has=config["num_replicas"],
                configured=replicas,
            )
    elif info := await jetstream.info(stream_name(cluster)):
        config = info["config"]
    else:
        others = ", ".join(await _clusters(jetstream))
        remedy = f"Choose with --cluster from: {others}." if others else "Start it with `rackward run`."
        raise NoClusterError(f"{where} has no cluster named {cluster}. {remedy}")
    if is_restoring(cluster, config):
        raise InputError(
            f"the log of cluster {cluster} is only partly restored. "
            "Wait for `rackward restore` to finish, or run it again to continue."
        )
    _check(cluster, config)
    return cluster


async def only_cluster(jetstream: JetStream) -> str | None:
    """The server's one cluster, if it has any."""
    clusters = await _clusters(jetstream)
    if len(clusters) > 1:
        raise InputError(
            f"NATS at {jetstream.connection.address} has several clusters: {', '.join(clusters)}. "
            "Choose one with --cluster."
        )
    return clusters[0] if clusters else None


def is_restoring(cluster: str, config: dict[str, Any]) -> bool:
    return sorted(config.get("subjects", [])) == sorted(restoring_subjects(cluster))


async def set_restoring(jetstream: JetStream, cluster: str, replicas: int, restoring: bool) -> None:
    """Closes the stream to all but a restore, creating it if need be, or opens it again."""
    subjects = {"subjects": restoring_subjects(cluster) if restoring else stream_subjects(cluster)}
    config = (await jetstream.ensure(log_config(cluster, replicas) | subjects))["config"]
    if restoring:
        _check(cluster, config | {"subjects": stream_subjects(cluster)})
    if is_restoring(cluster, config) != restoring:
        await jetstream.api(f"STREAM.UPDATE.{config['name']}", config | subjects)


async def _clusters(jetstream: JetStream) -> list[str]:
    reply = await jetstream.api("STREAM.NAMES", {"subject": decision_subject("*")})
    names: list[str] = reply.get("streams") or []
    return sorted(name.removeprefix(STREAM_PREFIX) for name in names if name.startswith(STREAM_PREFIX))


def log_config(cluster: str, replicas: int) -> dict[str, Any]:
    return {
        "name": stream_name(cluster),
        "description": "Rackward's log. All state is folded from it, so it must keep every message.",
        "subjects": stream_subjects(cluster),
        "storage": "file",
        "retention": "limits",
        "discard": "new",  # should someone add a size limit, writes fail and history stays
        "num_replicas": replicas,
        "duplicate_window": DUPLICATE_WINDOW * NANOSECONDS,
        "deny_delete": True,
        "deny_purge": True,
    }


def _check(cluster: str, config: dict[str, Any]) -> None:
    name = config["name"]
    if limits := [limit for limit in _LIMITS if config.get(limit, 0) > 0]:
        raise InputError(
            f"stream {name} has {' and '.join(limits)} set, but the log must keep all its history. "
            f"Lift the limit with `nats stream edit {name}`."
        )
    if (config["storage"], config["retention"]) != ("file", "limits"):
        raise InputError(
            f"stream {name} has {config['storage']} storage and {config['retention']} retention, so it can "
            "lose history. Use another cluster name, and Rackward creates a stream that keeps it."
        )
    subjects = stream_subjects(cluster)
    if sorted(config.get("subjects", [])) != sorted(subjects):
        raise InputError(
            f"stream {name} must have exactly the subjects {' and '.join(subjects)}. "
            f"Set them with `nats stream edit {name}`."
        )
