"""Points the commands that the page offers at the log that it shows, and at no other."""

from typing import NamedTuple

from msgspec.structs import replace

from rackward.analysis.command_lines import in_text, name_of, with_flags
from rackward.console.documents import Command, Need

_READS_EXPORTS = ("explain", "goodput", "incidents", "node history")


class Aim(NamedTuple):
    export: str = ""  # its file, if the log is one
    cluster: str = ""  # of a live log, unless it has the default name

    def line(self, line: str) -> str:
        """Empty if the log is an export, and the command would go to a live cluster."""
        if self.export:
            return with_flags(line, "--log", self.export) if name_of(line) in _READS_EXPORTS else ""
        return with_flags(line, "--cluster", self.cluster) if self.cluster else line

    def text(self, text: str) -> str:
        """For a sentence with commands in backticks. One that is not offered is only named."""

        def aimed(line: str) -> str:
            return f"`{own}`" if (own := self.line(line)) else f"`{name_of(line)}` on the live cluster"

        return in_text(text, aimed)

    def commands(self, commands: list[Command]) -> list[Command]:
        return [Command(each.why, line) for each in commands if (line := self.line(each.line))]

    def need(self, need: Need) -> Need:
        return replace(need, command=self.line(need.command), todo=self.text(need.todo))
