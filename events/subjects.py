"""Where a cluster's log lives in NATS."""

import re

from rackward.events.errors import InputError

_CLUSTER = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")

STREAM_PREFIX = "rackward-"
DEFAULT_CLUSTER = "default"


def check_cluster(cluster: str) -> str:
    """`cluster`, if it can be part of a subject and of a stream's name."""
    if not _CLUSTER.fullmatch(cluster):
        raise InputError(f"cluster name {cluster[:80]!r}: use 1 to 63 letters, digits, '-' and '_'.")
    return cluster


def escape(text: str) -> str:
    """`text` as one subject token, so that a dot or wildcard in a name stays text."""
    return _UNSAFE.sub(lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), text)


def stream_name(cluster: str) -> str:
    return STREAM_PREFIX + cluster


def decision_subject(cluster: str) -> str:
    return f"rackward.{cluster}.decision"


def fact_subject(cluster: str, source: str, node: str = "") -> str:
    subject = f"rackward.{cluster}.fact.{escape(source)}"
    return f"{subject}.{escape(node)}" if node else subject


def heartbeat_subject(cluster: str, node: str = "") -> str:
    """It is outside the stream. With no node, it matches them all."""
    return f"rackward.{cluster}.heartbeat.{escape(node) or '*'}"


def node_token(subject: str) -> str:
    """The escaped node that a fact's subject is for, if it is for one."""
    return "".join(subject.split(".", 4)[4:])


def stream_subjects(cluster: str) -> list[str]:
    return [decision_subject(cluster), f"rackward.{cluster}.fact.>"]


def restore_subject(cluster: str) -> str:
    return fact_subject(cluster, "restore")


def restoring_subjects(cluster: str) -> list[str]:
    """A stream has only these until its restore is finished, so that it takes no other facts."""
    return [decision_subject(cluster), restore_subject(cluster)]


def is_restored_fact(subject: str) -> bool:
    return subject.count(".") == 3 and subject.endswith(".fact.restore")


def is_decision(subject: str) -> bool:
    return subject.count(".") == 2 and subject.endswith(".decision")
