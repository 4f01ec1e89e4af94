"""The racks and nodes that a gang's pods could be bound to. Ungating cannot be undone, so this goes first."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, starmap

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Node, PodSpec, Taint
from rackward.adapters.kubernetes.observe.devices.compute_domain import LABEL
from rackward.adapters.kubernetes.observe.devices.fit import DeviceFit, claim_problem
from rackward.adapters.kubernetes.observe.fleet import lasting_taints
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.pod_fit import Amounts, amounts, mismatch, requests_of
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.options import Options
from rackward.events.jobs import RoleSpec

_KEPT_SHAPES = 1000
_MAX_CAUSES = 3

_Request = frozenset[tuple[str, int]]


class Allowed(Struct, frozen=True):
    racks: tuple[str, ...] | None
    excluded: tuple[str, ...]
    blocker: str  # a passing reason why it cannot start, such as what other pods take of its nodes
    restriction: str = ""  # what keeps it off the other nodes
    roles: tuple[tuple[range, "Allowed"], ...] = ()  # each role's ranks and own nodes, where those differ


class _Offer(Struct, frozen=True):
    node: Node
    taints: tuple[Taint, ...]
    total: Amounts


class AllowedNodes:
    """Remembers its answers until a node's labels, taints or resources change, or what fits on it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._observed: KubeView | None = None
        self._offers: dict[str, _Offer] = {}
        self._devices = DeviceFit()
        self.revision = 0  # rises when an answer may have changed
        self._rooms: dict[str, Amounts] = {}  # by node: its total, less what other pods take
        self._suiting: dict[bytes, frozenset[str]] = {}  # by shape
        self._short: dict[_Request, dict[str, str]] = {}  # the nodes with too little left, and of what
        self._answers: dict[tuple[frozenset[bytes], int], Allowed] = {}  # by the pods' shapes and number

    def of(self, gang: Gang, roles: Sequence[RoleSpec], observed: KubeView) -> Allowed:
        """`roles` are those of its job."""
        self.refresh(observed)
        if problem := claim_problem(gang, observed):
            return replace(self._of(gang.shapes, gang.size, observed), blocker=problem)
        if not roles:
            return self._of(gang.shapes, gang.size, observed)
        spans = starmap(range, pairwise(accumulate((role.nodes for role in roles), initial=0)))
        own = {ranks: self._of(gang.shapes_of(ranks), len(ranks), observed) for ranks in spans}
        if len({(each.racks, each.excluded) for each in own.values()}) > 1:
            return Allowed(None, (), max(each.blocker for each in own.values()), roles=tuple(own.items()))
        return self._of(gang.shapes, gang.size, observed)

    def rooms_for(self, spec: PodSpec, observed: KubeView) -> list[Amounts]:
        """What each node that suits the pod offers to GPU pods."""
        self.refresh(observed)
        return [self._room(name) for name in self._suited(msgspec.json.encode(spec), spec)]

    def _room(self, name: str) -> Amounts:
        if name not in self._rooms:
            assert self._observed
            pods = self._observed.pods.background_on.get(name, {}).values()
            self._rooms[name] = self._offers[name].total - sum((requests_of(p.spec) for p in pods), Amounts())
        return self._rooms[name]

    def _suited(self, shape: bytes, spec: PodSpec) -> frozenset[str]:
        if shape not in self._suiting:
            asked = requests_of(spec)
            self._suiting[shape] = frozenset(
                name
                for name, offer in self._offers.items()
                if names.HOSTNAME in offer.node.metadata.labels
                and asked <= offer.total
                and not mismatch(offer.node, offer.taints, spec)
            )
        return self._suiting[shape]

    def _short_of(self, spec: PodSpec) -> dict[str, str]:
        asked = frozenset(requests_of(spec).items())
        if asked not in self._short:
            self._short[asked] = {name: what for name in self._offers if (what := self._lack(asked, name))}
        return self._short[asked]

    def _lack(self, asked: _Request, name: str) -> str:
        room = self._room(name)
        return min((resource for resource, amount in asked if amount > room[resource]), default="")

    def _of(self, shapes: dict[bytes, PodSpec], size: int, observed: KubeView) -> Allowed:
        key = (frozenset(shapes), size)
        if key not in self._answers:
            self._answers[key] = self._answer(shapes, size, observed)
        return self._answers[key]

    def _answer(self, shapes: dict[bytes, PodSpec], size: int, observed: KubeView) -> Allowed:
        suits = roomy = frozenset(observed.rack_of)
        claims = {key: self._devices.obstacles(spec, observed) for key, spec in shapes.items()}
        for key, spec in shapes.items():
            own = self._suited(key, spec).difference(
                name for name, (_, lasts) in claims[key].items() if lasts
            )
            suits, roomy = suits & own, (roomy & own).difference(self._short_of(spec), claims[key])
        # A job that can never fit is rejected, which a passing shortage must not bring about.
        crowded = len(roomy) < size <= len(suits)
        nodes, blocker = suits if crowded else roomy, ""
        if crowded:
            unmet = (why for own in claims.values() for name, (why, _) in own.items() if name in suits)
            claim = min(unmet, default="")
            blocker = (
                f"too few nodes that can meet {claim}"[:300] if claim else "other pods' requests on its nodes"
            )
        if len(nodes) == len(observed.rack_of):
            return Allowed(None, (), blocker)
        racks = {observed.rack_of[name] for name in nodes}
        excluded = sorted(
            name for name, rack in observed.rack_of.items() if rack in racks and name not in nodes
        )
        every = len(racks) == len({*observed.rack_of.values()})
        shut = [name for name in observed.rack_of if name not in nodes]
        causes = {
            cause for key, spec in shapes.items() for cause in self._obstacles(spec, shut, claims[key])
        } - {""}
        restriction = " and ".join(sorted(causes)[:_MAX_CAUSES])[:300]
        return Allowed(None if every else tuple(sorted(racks)), tuple(excluded), blocker, restriction)

    def _obstacles(
        self, spec: PodSpec, shut: list[str], claims: dict[str, tuple[str, bool]]
    ) -> Iterator[str]:
        short = self._short_of(spec)
        for name in shut:
            offer = self._offers[name]
            lack = f"its request for {short[name]}" if name in short else ""
            yield mismatch(offer.node, offer.taints, spec) or lack or claims.get(name, ("",))[0]

    def refresh(self, observed: KubeView) -> None:
        if observed is self._observed:
            return
        changed, self._observed = observed.changes_since(self._observed), observed
        if changed.everything:
            self._offers = {name: self._offer(observed.nodes[name]) for name in observed.rack_of}
        altered = [
            name for name in changed.nodes if name in self._offers and self._renew_offer(name, observed)
        ]
        if changed.everything or altered or len(self._answers) > _KEPT_SHAPES + len(observed.gangs):
            self._suiting, self._short, self._answers, self._rooms = {}, {}, {}, {}
            self.revision += 1
        if self._devices.refresh(observed, changed):
            self._answers = {}
            self.revision += 1
        for name in changed.loads:
            if self._rooms.pop(name, None) is not None:
                self._recount(name)

    def _renew_offer(self, name: str, observed: KubeView) -> bool:
        """Whether it differs."""
        old = self._offers[name]
        new = self._offers[name] = self._offer(observed.nodes[name])
        # NVIDIA's driver changes one label whenever a pod with an IMEX channel starts or ends.
        same_labels = old.node.metadata.labels | {LABEL: ""} == new.node.metadata.labels | {LABEL: ""}
        return not (same_labels and (old.taints, old.total) == (new.taints, new.total))

    def _recount(self, name: str) -> None:
        for asked, short in self._short.items():
            if (lack := self._lack(asked, name)) != short.pop(name, ""):
                self._answers = {}
                self.revision += 1
            if lack:
                short[name] = lack

    def _offer(self, node: Node) -> _Offer:
        total = amounts(node.status.allocatable)
        for name, amount in amounts(node.status.capacity).items():
            if name.startswith(self._options.gpu_resources):  # those that are not allocatable are a signal
                total[name] = amount
        return _Offer(node, lasting_taints(node, self._options), total)
