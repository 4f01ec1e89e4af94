"""What a pod's claims need of a node, and whether some devices meet that."""

from collections.abc import Iterable, Set

from msgspec import Struct

from rackward.adapters.kubernetes.api.objects import NodeTerms, PodSpec, Toleration
from rackward.adapters.kubernetes.observe.devices.objects import Device, DeviceId
from rackward.adapters.kubernetes.observe.devices.selectors import Selection, all_of, read_selector
from rackward.adapters.kubernetes.observe.devices.supply import Stock
from rackward.adapters.kubernetes.observe.pod_fit import tolerates


class Choice(Struct, frozen=True):
    device_class: str
    selectors: tuple[str, ...]  # the class's and its own
    count: int | None  # None is all that match
    tolerations: tuple[Toleration, ...] = ()

    @property
    def selection(self) -> Selection:
        return all_of([read_selector(each) for each in self.selectors])


class Want(Struct, frozen=True):
    """One request of a claim, which any of its choices meets."""

    claim: str  # its template's name, or its own
    choices: tuple[Choice, ...]
    named: bool = False  # all pods that name the claim share its devices

    def __str__(self) -> str:
        asked = (f"{each.count or 'all'} of {each.device_class}" for each in self.choices)
        return f"its claim {self.claim} for {' or '.join(asked)}"


class Need(Struct, frozen=True):
    wants: tuple[Want, ...] = ()
    allocated: tuple[tuple[str, NodeTerms], ...] = ()  # claims that have their devices, and where those are
    domain: str = ""  # the uid of its ComputeDomain
    problem: str = ""  # why no node would do

    @property
    def requests(self) -> tuple[tuple[Choice, ...], ...]:
        return tuple(want.choices for want in self.wants)


NO_NEED = Need()


class ClaimingSpec(PodSpec, frozen=True, kw_only=True):
    """The spec of a pod whose claims have been read. A view's pods and templates have these."""

    need: Need
    gpus: int

    @property
    def claimed_gpus(self) -> int:
        return self.gpus


def need_of(spec: PodSpec) -> Need:
    return spec.need if isinstance(spec, ClaimingSpec) else NO_NEED


def is_usable(device: Device, tolerations: Iterable[Toleration] = ()) -> bool:
    barring = (taint for taint in device.taints if taint.effect in ("NoSchedule", "NoExecute"))
    return all(tolerates(tolerations, taint) for taint in barring)


def allot(
    requests: Iterable[tuple[Choice, ...]], stock: Stock, busy: Set[DeviceId] | None, shared: Stock
) -> set[DeviceId] | int:
    """The devices of a node that the pod could get, or the number of a request that is not met.

    With None for `busy` it asks only whether the node has such devices, in whatever state. What may be met
    from the `shared` devices, which belong to no one node, is left to kube-scheduler.
    """
    slots: list[list[DeviceId]] = []
    slot_of: dict[DeviceId, int] = {}

    def fill(slot: int, tried: set[DeviceId]) -> bool:
        """An earlier request gives its device up if another serves it too."""
        for key in sorted(slots[slot], key=slot_of.__contains__):
            if key not in tried:
                tried.add(key)
                if key not in slot_of or fill(slot_of[key], tried):
                    slot_of[key] = slot
                    return True
        return False

    for number, choices in enumerate(requests):
        if is_shared(choices, shared):
            continue
        offers = [offer for choice in choices if (offer := _offer(choice, stock, busy))]
        if not offers:
            return number
        for _ in range(min(count for count, _ in offers)):
            slots.append([key for _, keys in offers for key in keys])
            if not fill(len(slots) - 1, set()):
                return number
    return set(slot_of)


def is_shared(choices: Iterable[Choice], shared: Stock) -> bool:
    tests = (choice.selection.test for choice in choices) if shared else ()
    return any(test(key[0], device) for test in tests for key, device in shared.items())


def _offer(choice: Choice, stock: Stock, busy: Set[DeviceId] | None) -> tuple[int, list[DeviceId]] | None:
    """How many devices it takes for itself, and which it may take. None if they are too few."""
    selection = choice.selection
    matching = [key for key, device in stock.items() if selection.test(key[0], device)]
    usable = [key for key in matching if busy is None or is_usable(stock[key], choice.tolerations)]
    if any(stock[key].allow_multiple_allocations for key in usable):
        return 0, []  # kube-scheduler shares out its capacity
    free = [key for key in usable if not busy or key not in busy]
    count = choice.count or (len(matching) if selection.exact else 1)
    return (count, free) if 0 < count <= len(free) else None
