"""What a process was told to run, set against what the log has already."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rackward.adapters.base.protocol import Backend, Runtime
from rackward.adapters.emulated import backend as emulated
from rackward.adapters.registry import backend_module
from rackward.analysis.text import counted
from rackward.events.errors import InputError
from rackward.events.groups import grouped
from rackward.events.settings import Settings
from rackward.files.topology import Topology, emulated_topology, read_topology
from rackward.operations.feedback import note
from rackward.operations.mode_changes import pending_settings
from rackward.operations.notifications import notifier_of
from rackward.runtime.config.display import differences
from rackward.runtime.config.file import Config, default_config, read_config
from rackward.runtime.config.keys import lacking_command
from rackward.runtime.config.settings import apply_sets, read_sets
from rackward.runtime.notify.notifier import Notifier
from rackward.state.cluster import Cluster

_SHOWN_DIFFERENCES = 3
_FIRST_EVENT = "1.0"


@dataclass(frozen=True)
class Setup:
    config: Config
    path: Path | None  # the config's
    sets: list[str]
    # The emulated fleet, from the flags or else the config.
    racks: int | None
    topology: Topology | None
    notifier: Notifier = field(default_factory=Notifier)

    def settings(self, cluster: Cluster, notes: list[str] | None = None) -> Settings:
        """The log's settings, or for an empty log the config's, with --set on top."""
        return apply_sets(pending_settings(cluster) or self.config.settings, self.sets, notes)

    def disagreement(self, cluster: Cluster) -> str:
        """A warning, if the config's settings are not those that will be in force."""
        if self.path is None or cluster.ledger.settings is None:
            return ""
        lines = differences(self.settings(cluster), apply_sets(self.config.settings, self.sets))
        if not lines:
            return ""
        shown = "; ".join(lines[:_SHOWN_DIFFERENCES]) + ("; ..." if lines[_SHOWN_DIFFERENCES:] else "")
        return (
            f"warning: {self.path} differs from the policy in the log ({shown}). "
            f"Following the log; to change it, run `rackward policy apply {self.path}`."
        )

    def untested(self, cluster: Cluster) -> str:
        """A warning for the process that has the backend, if it and the log disagree on testing nodes."""
        logged, own = self.settings(cluster).validation, self.config.validation
        if logged is None and own is not None:
            return (
                f"warning: {self.path} has [validation] and the log's policy has none, so no node is tested. "
                f"To start testing, run `rackward policy apply {self.path}`."
            )
        if logged is not None and (key := lacking_command(logged, own)):
            return (
                f"warning: the log's policy tests nodes, and this process has no [validation] {key}, so "
                "those tests are inconclusive. Add it to the config, or apply a policy without it."
            )
        return ""

    def fleet(self, cluster: Cluster, elsewhere: str) -> Topology | None:
        """The fleet to emulate, if any. It refuses another than the log's, whose nodes would all be lost.

        `elsewhere` says how to get a new log.
        """
        source, kind = cluster.ledger.source, self.config.kind
        if source is not None and source.name != kind:
            raise InputError(
                f"this log is of the {source.name} backend, not {kind}. Pass its --config, or {elsewhere}."
            )
        if not isinstance(self.config.options, emulated.Options):
            # With no [backend] the mode is enforce, and that must not pass to a real fleet.
            seeded = source is None and cluster.ledger.policy_ref == _FIRST_EVENT
            if seeded and (self.settings(cluster).mode, self.config.settings.mode) == ("enforce", "observe"):
                raise InputError(
                    f"this log was started in enforce mode, and {self.path} would only observe {kind}. "
                    f'No backend has reported to it yet: {elsewhere}, or write mode = "enforce".'
                )
            return None
        logged = _logged_fleet(cluster)
        if not logged.racks:
            size = self.settings(cluster).policy.rack_size
            return self.topology or emulated_topology(self.racks or emulated.DEFAULT_RACKS, size)
        if self.topology is None and self.racks is None:
            return logged
        # The policy's rack_size may have changed since the nodes were named.
        wanted = self.topology or emulated_topology(self.racks or 1, max(map(len, logged.racks.values())))
        has, wants = _members(logged), _members(wanted)
        # A large fleet's first report is several commits, and a kill may have cut it short.
        if has != wants and not (source is None and has <= wants):
            raise InputError(
                f"this log has another fleet ({_size(logged)}) than the one asked for ({_size(wanted)}).\n"
                f"To continue, name no racks or topology; for a new fleet, {elsewhere}."
            )
        return wanted

    def opener(self, fleet: Topology | None) -> Callable[[Runtime], Backend]:
        options = self.config.options
        if fleet is not None and isinstance(options, emulated.Options):
            return lambda around: emulated.emulate(fleet, options, around)
        return lambda around: backend_module(self.config.kind).open_backend(options, around)


def read_setup(
    path: Path | None, sets: list[str] | None, racks: int | None, topology: Path | None, emulating: list[str]
) -> Setup:
    """Reads the config and the topology. `emulating` has the flags that only an emulated fleet takes."""
    config = default_config() if path is None else read_config(path)
    read_sets(sets or [])  # whether they suit each other depends on the log
    source: Path | str | None = topology
    if not isinstance(config.options, emulated.Options):
        if emulating:
            raise InputError(f"{emulating[0]} is for an emulated fleet, and {path} names {config.kind}.")
    elif racks is None and topology is None:
        racks, source = config.options.racks, config.options.topology
    fleet = None if source is None else read_topology(source)
    note(*config.notes, *(fleet.notes if fleet else ()))
    return Setup(config, path, sets or [], racks, fleet, notifier_of(config, path))


def _logged_fleet(cluster: Cluster) -> Topology:
    """As reported, so that it is whole even if the topology controller had not yet racked every node."""
    listed = [node for node in cluster.nodes.values() if node.listed_rack]
    racks = grouped((node.listed_rack, node.name) for node in listed)
    switches = {node.listed_rack: node.seen_switch for node in listed}
    return Topology({rack: tuple(nodes) for rack, nodes in racks.items()}, switches)


def _members(fleet: Topology) -> set[tuple[str, str]]:
    return {(rack, node) for rack, nodes in fleet.racks.items() for node in nodes}


def _size(fleet: Topology) -> str:
    return f"{counted(len(fleet.racks), 'rack')} with {len(fleet.nodes):,} nodes, from {fleet.nodes[0]}"
