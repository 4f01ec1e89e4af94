"""The newest snapshot of a cluster's state, in the JetStream object store.

A snapshot only saves time, so one that cannot be read counts as none. The bucket has the standard layout,
but is not accessed through nats-py 2.17, whose `get` waits for ever on missing chunks and whose `put`
cannot replace an object with damaged metadata.
"""

import asyncio
import base64
import hashlib
import secrets
import zlib

import msgspec
import structlog

from rackward.runtime.jetstream import NO_STREAM, RefusedError
from rackward.runtime.stream import Stream

_NAME = "state"
_CHUNK_BYTES = 256 << 10

logger = structlog.get_logger()


class Snapshot(msgspec.Struct, frozen=True):
    seq: int
    commit_id: str  # of the message at `seq`, since a store that lost its tail reuses sequences
    fold_version: int
    data: bytes


class _ObjectInfo(msgspec.Struct):
    name: str
    bucket: str
    nuid: str
    size: int
    chunks: int
    digest: str


async def save_snapshot(stream: Stream, snapshot: Snapshot) -> None:
    """Replaces the stored snapshot. The old one stays readable until the new one is whole."""
    body = await asyncio.to_thread(zlib.compress, msgspec.msgpack.encode(snapshot), 1)
    await stream.jetstream.patiently(lambda: _put(stream, body))


async def load_snapshot(stream: Stream) -> Snapshot | None:
    try:
        body = await stream.jetstream.patiently(lambda: _get(stream))
        return msgspec.msgpack.decode(zlib.decompress(body), type=Snapshot) if body else None
    except (ValueError, RecursionError, msgspec.DecodeError, zlib.error, RefusedError) as error:
        if not isinstance(error, RefusedError) or error.code != NO_STREAM:
            why = str(error).partition("\n")[0][:200]
            logger.warning("the snapshot is damaged, so the state is rebuilt from the log", why=why)
        return None


async def _put(stream: Stream, body: bytes) -> None:
    jetstream, store = stream.jetstream, f"OBJ_{stream.name}"
    await jetstream.ensure(
        {
            "name": store,
            "description": "Rackward's snapshots. Safe to delete.",
            "subjects": [f"$O.{stream.name}.C.>", f"$O.{stream.name}.M.>"],
            "storage": "file",
            "discard": "new",
            "num_replicas": stream.replicas,
            "allow_rollup_hdrs": True,
            "allow_direct": True,
        }
    )
    previous = await jetstream.message(store, last_by_subj=_info_subject(stream))
    starts = range(0, len(body), _CHUNK_BYTES)
    info = _ObjectInfo(_NAME, stream.name, secrets.token_hex(11), len(body), len(starts), _digest(body))
    for start in starts:
        await jetstream.append(_chunk_subject(stream, info), body[start : start + _CHUNK_BYTES])
    await jetstream.append(_info_subject(stream), msgspec.json.encode(info), headers={"Nats-Rollup": "sub"})
    if previous:
        # By sequence, which also sweeps up the chunks of writers that were killed or overtaken.
        await jetstream.api(f"STREAM.PURGE.{store}", {"seq": previous.seq + 1})


async def _get(stream: Stream) -> bytes | None:
    jetstream, store = stream.jetstream, f"OBJ_{stream.name}"
    stored = await jetstream.message(store, last_by_subj=_info_subject(stream))
    if stored is None:
        return None
    info = msgspec.json.decode(stored.data, type=_ObjectInfo)
    if not info.nuid.isalnum():
        raise ValueError("its chunks have no valid name")
    body, seq = bytearray(), 0
    for _ in range(info.chunks):
        chunk = await jetstream.message(store, seq=seq + 1, next_by_subj=_chunk_subject(stream, info))
        if chunk is None:
            if await jetstream.message(store, last_by_subj=_info_subject(stream)) != stored:
                return await _get(stream)  # it was replaced meanwhile
            raise ValueError("a chunk is missing")
        body += chunk.data
        seq = chunk.seq
    if _digest(body) != info.digest:
        raise ValueError("its checksum is wrong")
    return bytes(body)


def _info_subject(stream: Stream) -> str:
    return f"$O.{stream.name}.M.{base64.urlsafe_b64encode(_NAME.encode()).decode()}"


def _chunk_subject(stream: Stream, info: _ObjectInfo) -> str:
    return f"$O.{stream.name}.C.{info.nuid}"


def _digest(body: bytes | bytearray) -> str:
    return "SHA-256=" + base64.urlsafe_b64encode(hashlib.sha256(body).digest()).decode()
