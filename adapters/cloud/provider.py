"""What Rackward needs of a cloud. Each provider's calls block, so they are made from threads."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Protocol

from msgspec import Struct

from rackward.adapters.base.checkup import Check
from rackward.events.facts import Severity
from rackward.events.jobs import Seconds
from rackward.events.settings import about
from rackward.files.messages import first_few

TAG_PREFIX = "rackward-"  # of every tag or label that Rackward sets

RemedyCall = Literal["reboot", "report"]


class Trouble(Struct, frozen=True):
    name: str  # such as "status", "stopped" or "maintenance"; one of each on an instance
    severity: Severity
    detail: str = ""
    due: float | None = None  # when announced maintenance starts; its severity is then "drain"


class Instance(Struct, frozen=True, kw_only=True):
    name: str  # the node's, where the provider is the backend
    aliases: tuple[str, ...] = ()  # what Slurm or Kubernetes may call it: host names, tags and addresses
    rack: str = ""  # empty where the provider does not say
    switches: tuple[str, ...] = ()  # above the rack, the nearest first
    started: float | None = None  # when it was last started, if it is running
    troubles: tuple[Trouble, ...] = ()
    tags: Mapping[str, str] = {}  # those with TAG_PREFIX


def racks_check(cloud: str, fleet: Sequence[Instance], rack_word: str, remedy: str) -> Check:
    """What `doctor` says of a fleet's racks. `rack_word` is the cloud's name for one."""
    sizes = Counter(instance.rack for instance in fleet if instance.rack)
    named = first_few([f"{rack} ({size})" for rack, size in sorted(sizes.items())]) or "none"
    found = f"instances: {len(fleet):,}; racks: {named}"
    if lost := [instance.name for instance in fleet if not instance.rack]:
        found += f"; with no {rack_word}: {len(lost)}, such as {lost[0]}"
    return Check(f"{cloud} racks", "warning" if lost else "ok", f"{found}.", remedy if lost else "")


class Provider(Protocol):
    """Every failure is a `RefusedError` whose text holds no secret, or for bad settings an `InputError`."""

    def instances(self) -> list[Instance]:
        """The whole fleet, or an error: never a part of it. It only reads."""

    def tag(self, name: str, changes: Mapping[str, str | None]) -> None:
        """Sets these tags and removes those that are None. Keys and values suit every provider already."""

    def mend(self, name: str, how: RemedyCall, why: str) -> None:
        """Makes the one call, with no retry after a try that may have taken effect."""


class CloudOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What every provider's `Options` extends."""

    poll: Annotated[Seconds, about("The pause between listings. A fault is seen no sooner.")] = 30.0
    launcher_timeout: Annotated[
        Seconds, about("A job is `suspended` once its launcher is silent this long. Keep it above 85 s.")
    ] = 90.0
    via: Annotated[str, about("Reaches a node to run the `[validation]` test, like `launch --via`.")] = (
        "ssh {node}"
    )

    def __post_init__(self) -> None:
        if not any("{node}" in word for word in self.via_words[1:]):
            raise ValueError('via must be a command that reaches {node}, such as "ssh {node}".')

    @property
    def via_words(self) -> list[str]:
        try:
            return shlex.split(self.via)
        except ValueError as error:
            raise ValueError(f"via: {str(error).lower()}.") from None
