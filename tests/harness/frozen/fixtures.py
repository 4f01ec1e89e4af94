"""A format's folder: a log, its export, a snapshot and the status that they give."""

import asyncio
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import msgspec

from frozen.story import CLUSTER, told
from rackward.analysis.status import status_of
from rackward.events.commit import Entry, decode
from rackward.events.message import Message
from rackward.files.export import ascii_json
from rackward.runtime.log.snapshots import save_snapshot
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from support.nats import administer, open_stream
from support.recording import exported

HERE = Path(__file__).parent
# Users have such files. If a test of one fails, mend the code or add a migration: never the files or these.
RELEASED = {
    1: "d786b7b8db3bd33a33a3541d522010c73cf04967795ed38a5fa981ce5da7a45f",
    2: "988575a8adbf226dbc687b69692d6564ca8e3735adb8eeeda1d7e09ee2d70a85",
}


@dataclass(frozen=True)
class Fixture:
    folder: Path

    @property
    def export(self) -> Path:
        return self.folder / "export.jsonl"

    @property
    def snapshot(self) -> Path:
        """The object `state`, as any client of the object store gets it."""
        return self.folder / "snapshot.bin"

    @property
    def status(self) -> Path:
        return self.folder / "status.json"

    @property
    def log(self) -> Path:
        """A message a line: sequence, the server's timestamp, subject and bytes, with a space between."""
        return self.folder / "log.txt"

    def messages(self) -> list[Message]:
        rows = (line.split(b" ", 3) for line in self.log.read_bytes().splitlines())
        return [Message(int(seq), float(stamp), subject.decode(), data) for seq, stamp, subject, data in rows]

    def fold_onto(self, cluster: Cluster) -> list[Entry]:
        """Folds the messages that `cluster` lacks."""
        entries = []
        for message in self.messages()[cluster.seq :]:
            entries.append(decode(message, cluster.time, cluster.ledger.offset))
            fold(cluster, entries[-1])
        return entries

    def digest(self) -> str:
        files = (self.log, self.export, self.snapshot, self.status)
        return sha256(b"".join(sha256(file.read_bytes()).digest() for file in files)).hexdigest()

    async def publish(self, nats_url: str, cluster: str) -> None:
        """Stores the log's bytes on their subjects. The server gives them new timestamps."""
        async with open_stream(nats_url, cluster), administer(nats_url) as jetstream:
            for message in self.messages():
                await jetstream.publish(message.subject.replace(CLUSTER, cluster, 1), message.data)


def fixture_of(number: int) -> Fixture:
    return Fixture(HERE / f"format-{number}")


def write_fixture(fixture: Fixture, nats_url: str) -> None:
    story = told()

    async def stored() -> bytes:
        async with open_stream(nats_url, "snapshot") as stream, administer(nats_url) as jetstream:
            await save_snapshot(stream, story.snapshot)
            return (await (await jetstream.object_store(stream.name)).get("state")).data

    snapshot = asyncio.run(stored())
    fixture.folder.mkdir()
    fixture.snapshot.write_bytes(snapshot)
    fixture.log.write_bytes(
        b"".join(b"%d %.6f %s %s\n" % (m.seq, m.stamp, m.subject.encode(), m.data) for m in story.messages)
    )
    exported(fixture.export, story.entries)
    fixture.status.write_text(msgspec.json.format(ascii_json(status_of(story.cluster))) + "\n")
