"""`replay`: the state as of one moment, and whether the guarantees held up to it."""

from contextlib import aclosing
from dataclasses import dataclass, field

from rackward.analysis.text import counted, plain
from rackward.cli.fences import status_with_fences
from rackward.cli.log_source import LogSource, Moment, folding
from rackward.cli.rack_map import print_status
from rackward.cli.screen import Progress, note, say, say_json
from rackward.events.commit import Entry
from rackward.events.errors import BrokenLogError, InputError, RackwardError
from rackward.events.times import format_time
from rackward.state.cluster import Cluster
from rackward.state.fold import fold
from rackward.state.guarantees import fold_checked

_MOST_VIOLATIONS = 100


@dataclass
class Replay:
    source: LogSource
    until: Moment | None
    verify: bool
    cluster: Cluster = field(default_factory=Cluster)
    violations: list[str] = field(default_factory=list)

    async def run(self) -> None:
        until = self.until
        with Progress("checking" if self.verify else "replaying", self.source.last) as progress:
            async with aclosing(self.source.batches()) as batches:
                async for batch in batches:
                    for entry in batch:
                        if until and until.precedes(entry):
                            self._refuse_time_before(entry)
                            return
                        self._apply(entry)
                        if until and until.seq == entry.seq:
                            return  # the log may be damaged right after it
                    progress.reached(self.cluster.seq)
        if until and until.seq:
            raise InputError(
                f"--at {until.seq}: the log ends at sequence {self.cluster.seq}. Give one up to that."
            )

    def show(self, as_json: bool, everything: bool) -> None:
        if as_json:
            say_json(status_with_fences(self.cluster))
        else:
            now = self.until.at if self.until and self.until.seq is None else self.cluster.time
            print_status(self.cluster, now, everything)
        if not self.verify:
            return
        commits = counted(self.cluster.seq, "commit")
        lines = self._listed(everything) or [f"The guarantees hold: {commits} checked."]
        if as_json:
            for line in lines:
                note(line)
        else:
            say(["", *map(plain, lines)])
        if self.violations:
            raise RackwardError(
                f"the log breaks the guarantees {counted(len(self.violations), 'time')} in {commits}."
            )

    def _listed(self, everything: bool) -> list[str]:
        rest = len(self.violations) - _MOST_VIOLATIONS
        if everything or rest <= 0:
            return self.violations
        return [*self.violations[:_MOST_VIOLATIONS], f"... and {rest:,} more; --all lists them"]

    def _refuse_time_before(self, entry: Entry) -> None:
        if self.cluster.seq == 0 and self.until and self.until.seq is None:
            raise InputError(
                f"--at {format_time(self.until.at)} is before the log starts, at {format_time(entry.at)}: "
                "give a later time."
            )

    def _apply(self, entry: Entry) -> None:
        try:
            with folding(entry):
                if self.verify:
                    self.violations += map(self.source.locate, fold_checked(self.cluster, entry)[1])
                else:
                    fold(self.cluster, entry)
        except BrokenLogError as error:
            # What broke a guarantee earlier is often why a later decision does not fit.
            for line in self._listed(everything=False):
                note(line)
            raise BrokenLogError(self.source.locate(error)) from None
