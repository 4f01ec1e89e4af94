"""The page with its documents inside, as one file.

Before the page's script stand these elements, which a live page lacks:

    <script type="text/plain" id="shard-0">BASE64</script>
    <script type="application/json" id="saved">{"firsts": ["incident/1", "job/7"], "left_out": ""}</script>

A shard is a gzipped JSON object from paths to documents. Ids are encoded as `encodeURIComponent` does it.
`firsts` has the least path of each shard, in ascending order, so a path can only be in the last shard whose
first is not greater. `left_out` is a sentence for the reader, where some documents found no room.
"""

import gzip
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from rackward.analysis.text import listed
from rackward.console.library import Library
from rackward.console.page import page

MAX_BYTES = 64 * 2**20

_SHARD_BYTES = 256 * 2**10  # before packing. A browser unpacks a whole shard to get one document.
_WORDS = {
    "job": "jobs",
    "tape": "stretches of the rack map",
    "times": "stretches of its times",
    "node": "nodes",
    "incident": "incidents",
}


class Saved(NamedTuple):
    html: bytes
    left_out: str


class _Shard(NamedTuple):
    sizes: dict[str, int]  # of its documents, by path and in order
    text: bytes


def save(library: Library, now: float, made: Callable[[int], None] = lambda done: None) -> Saved:
    """`made` is told how many documents are done. The lists that lead to the others are never left out."""
    paths = list(library.paths())
    kept, spare = set(paths), _least_wanted_first(paths)
    while True:
        shards = list(_shards(library, sorted(kept), now, made))
        left_out = _left_out(paths, kept)
        html = _html(shards, left_out)
        if len(html) <= MAX_BYTES or not (spare := [path for path in spare if path in kept]):
            return Saved(html, left_out)
        excess = len(html) - 0.98 * MAX_BYTES
        costs = {path: cost for shard in shards for path, cost in _costs(shard)}
        for path in spare:
            kept.remove(path)
            if (excess := excess - costs.get(path, 0)) <= 0:
                break


def _least_wanted_first(paths: list[str]) -> list[str]:
    """The oldest jobs and stretches of the map, down to a tenth; then nodes; then the oldest of the rest."""
    kinds = defaultdict[str, list[str]](list)
    for path in paths:
        kinds[path.partition("/")[0]] += [path] * ("/" in path)
    del kinds["tape"][-1:], kinds["times"][-1:]  # they give the present
    worth = {}
    for kind, own in kinds.items():
        for place, path in enumerate(own):
            recency = place / len(own)
            late = 0.9 + recency / 10
            worth[path] = {"node": 0.9, "incident": late, "times": late}.get(kind, recency)
    return sorted(worth, key=worth.__getitem__)


def _shards(library: Library, paths: list[str], now: float, made: Callable[[int], None]) -> Iterator[_Shard]:
    documents, size = dict[str, bytes](), 0
    for done, path in enumerate(paths):
        if (document := library.get(path, now)) is None:
            continue
        if documents and size + len(document) > _SHARD_BYTES:
            yield _packed(documents)
            documents, size = {}, 0
            made(done)
        documents[path] = document
        size += len(document)
    if documents:
        yield _packed(documents)


def _packed(documents: dict[str, bytes]) -> _Shard:
    joined = msgspec.json.encode({path: msgspec.Raw(document) for path, document in documents.items()})
    sizes = {path: len(document) for path, document in documents.items()}
    return _Shard(sizes, b64encode(gzip.compress(joined, 6, mtime=0)))


def _costs(shard: _Shard) -> Iterator[tuple[str, float]]:
    ratio = len(shard.text) / sum(shard.sizes.values())
    return ((path, size * ratio) for path, size in shard.sizes.items())


def _left_out(paths: list[str], kept: set[str]) -> str:
    every = Counter(path.partition("/")[0] for path in paths if "/" in path)
    gone = Counter(path.partition("/")[0] for path in paths if path not in kept)
    parts = [f"{gone[kind]:,} of {every[kind]:,} {words}" for kind, words in _WORDS.items() if gone[kind]]
    if not parts:
        return ""
    return (
        f"To stay within {MAX_BYTES / 2**20:g} MiB, this file leaves out the details of "
        f"{listed(parts, len(parts))}, the oldest first. The totals are of the whole log, "
        "and `rackward console` shows all of it."
    )


def _html(shards: list[_Shard], left_out: str) -> bytes:
    joined = page(live=False)
    # Paths are percent-encoded and the sentence is ours, so nothing here can end the element.
    index = msgspec.json.encode({"firsts": [next(iter(each.sizes)) for each in shards], "left_out": left_out})
    parts = [joined.start]
    for number, shard in enumerate(shards):
        parts.append(b'<script type="text/plain" id="shard-%d">%b</script>\n' % (number, shard.text))
    parts += (b'<script type="application/json" id="saved">%b</script>\n' % index, joined.end)
    return b"".join(parts)
