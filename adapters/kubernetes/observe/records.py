"""What the adapter keeps on Kubernetes, as ConfigMaps in its own namespace. Users cannot write there."""

from contextlib import suppress
from hashlib import sha256

import msgspec
from msgspec import Struct

from rackward.adapters.kubernetes.api.objects import ConfigMap


class Record(Struct, frozen=True, omit_defaults=True):
    """How far a job's intents have been carried out."""

    job: str
    pool: str = ""
    generation: int = 0
    begun: int = 0  # above `generation` while that intent is under way
    nodes: tuple[str | None, ...] = ()  # where it was last told to run; none once told to stop
    restarted: int = 0
    replacing: str = ""  # the uid of the failed Job, until its successor exists
    slice: int = 0  # of a job with a least size
    restoring: bool = False  # a release is starting it again on `nodes`, at its full size


def record_name(job: str) -> str:
    return f"rackward-job-{sha256(job.encode()).hexdigest()[:24]}"


def read_record(config_map: ConfigMap) -> Record | None:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(config_map.data.get("record", ""), type=Record)
    return None
