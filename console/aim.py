"""Points the commands that the page offers at the log that it shows, and at no other."""

import re
import shlex
from typing import NamedTuple

from msgspec.structs import replace

from rackward.console.documents import Command, Need

_VERB = re.compile(r"rackward ((?:node |rack |policy )?[a-z]+)")
_IN_TEXT = re.compile(rf"`({_VERB.pattern}[^`]*)`")
_READS_EXPORTS = ("explain", "goodput", "incidents", "node history")


class Aim(NamedTuple):
    export: str = ""  # its file, if the log is one
    cluster: str = ""  # of a live log, unless it has the default name

    def line(self, line: str) -> str:
        """Empty if the log is an export, and the command would go to a live cluster."""
        verb = _VERB.match(line)
        if verb is None or not (self.export or self.cluster):
            return line
        if self.export and verb[1] not in _READS_EXPORTS:
            return ""
        flag = ["--log", self.export] if self.export else ["--cluster", self.cluster]
        return f"{verb[0]} {shlex.join(flag)}{line[verb.end() :]}"

    def text(self, text: str) -> str:
        """For a sentence with commands in backticks. One that is not offered is only named."""

        def aimed(found: re.Match[str]) -> str:
            line = self.line(found[1])
            return f"`{line}`" if line else f"`{found[2]}` on the live cluster"

        return _IN_TEXT.sub(aimed, text)

    def commands(self, commands: list[Command]) -> list[Command]:
        return [Command(each.why, line) for each in commands if (line := self.line(each.line))]

    def need(self, need: Need) -> Need:
        return replace(need, command=self.line(need.command), todo=self.text(need.todo))
