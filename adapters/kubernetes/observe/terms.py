"""What a gang asks for, and what Kubernetes allows Rackward to do with it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.base.opt_in import OptIn, consent_withdrawn, read_words
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe.allowed_nodes import Allowed
from rackward.adapters.kubernetes.observe.exclusive import why_not_placed, with_kin
from rackward.adapters.kubernetes.observe.gangs import Gang, is_bound, is_pinned
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.kueue_flavors import naming_flavors
from rackward.adapters.kubernetes.observe.kueue_topology import KUEUE_GATES
from rackward.adapters.kubernetes.observe.partners import STARTS_WITH, partners_of
from rackward.adapters.kubernetes.observe.records import Record
from rackward.adapters.kubernetes.observe.services import service_of
from rackward.adapters.kubernetes.observe.sizes import why_fixed
from rackward.adapters.kubernetes.observe.tas_gangs import is_under_tas
from rackward.adapters.kubernetes.observe.tas_terms import tas_terms
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.observe.workloads.blueprint import Role
from rackward.adapters.kubernetes.options import Options
from rackward.events.jobs import (
    MAX_PRIORITY,
    MAX_ROLE_NAME,
    MAX_ROLES,
    MAX_SECONDS,
    JobSpec,
    Kind,
    Limits,
    RoleSpec,
    Terms,
)
from rackward.files.messages import did_you_mean

_NOT_WORDS = (
    names.NODES,
    names.RANK,
    names.INDEX,
    names.SIZE,
    names.POOL,
    names.EXCLUSIVE,
    names.PINNED,
    names.OWN_HOSTNAME,
    names.CONTINUES,
    names.INJECTED,
    STARTS_WITH,
)
_TAKES = {
    "slice": "a number of nodes",
    "min-nodes": "a number of nodes, no more than the workload has",
    "class": "the name of a workload class",
    "checkpoint": "a duration, such as 5m",
    "hang-after": "a duration, such as 10m",
    **dict.fromkeys(("restart-safe", "interactive", "spread", "progress"), "true or false"),
}
_UNBOUND = "kube-scheduler, which has not bound all its pods to nodes"
_USUAL_WAITS = {"", "ContainerCreating", "PodInitializing"}
_USUAL_GRACE = 30
_MAX_LABELS = 64
_REST = "-rest"  # ends the name of the role that is a smaller last slice


def _read(annotations: dict[str, str]) -> OptIn:
    return read_words(
        f"{key.removeprefix(names.PREFIX)}={value.strip()[:200]}"
        for key, value in annotations.items()
        if key.startswith(names.PREFIX) and key not in _NOT_WORDS
    )


def asks_to_be_watched(gang: Gang, pod: Pod) -> bool:
    return "progress" in _read(gang.annotations_of([pod])).spec


def _words(gang: Gang) -> tuple[dict[str, Any], list[str]]:
    """The fields of a spec that its annotations set, and the words that were not understood."""
    opt_in = _read(gang.annotations)
    # A pod gets its own stop signal, an eviction cannot be called off, and spares serve as standbys.
    fields = {key: value for key, value in opt_in.spec.items() if key not in ("signal", "confirms")}
    ignored = {*opt_in.ignored, *(opt_in.spec.keys() - fields.keys()), *["standby"] * bool(opt_in.standbys)}
    ignored.update(*(_read(pod.metadata.annotations).ignored for pod in gang.templates[1:]))
    if len(parts := gang.by_slice()) > 1 and not gang.problem:
        roles, consents = zip(*(_role_of(gang, part) for part in parts.values()), strict=True)
        cut = tuple(each for role in roles for each in role)
        # With too many roles to cut, the core rejects it and names the slice that does not divide.
        cut = cut if len(cut) <= MAX_ROLES else tuple(map(_uncut, roles))
        fields |= {"roles": cut, "slice": None, "restart_safe": all(consents)}  # they stop together
    elif gang.is_stray:  # it would be rejected for its slice, with no word of what is really missing
        fields.pop("slice", None)
    elif dictated := _dictated(gang, gang.roles):
        fields["slice"] = dictated
    elif "slice" in fields:
        cut = _fitted(gang, RoleSpec("pods", gang.asked, fields["slice"]))
        fields |= {"roles": cut, "slice": None} if len(cut) > 1 else {"slice": cut[0].slice}
    if fields.get("min_nodes", 0) > gang.asked:
        ignored.add(f"min-nodes={fields.pop('min_nodes')}")
    if "roles" in fields:  # a spec cannot have both
        fields.pop("min_nodes", None)
    return fields, sorted(ignored)[:8]


def _role_of(gang: Gang, part: list[Role]) -> tuple[tuple[RoleSpec, ...], bool]:
    """The workload's roles that share slices are one role of the job. Also whether that is restart-safe."""
    own = _read(gang.annotations_of([role.template for role in part])).spec
    name, nodes = part[0].name[:MAX_ROLE_NAME] or "unnamed", sum(role.count for role in part)
    dictated = _dictated(gang, part)
    role = RoleSpec(name, nodes, dictated or own.get("slice"))
    return (role,) if dictated else _fitted(gang, role), "restart_safe" in own


def _dictated(gang: Gang, part: Sequence[Role]) -> int | None:
    """The slice that their controller gives these roles, whatever their annotations say."""
    if not part or part[0].domain is None or gang.other_domain:
        return None
    return min(part[0].domain.pods or sum(role.count for role in part), gang.size)


def _fitted(gang: Gang, role: RoleSpec) -> tuple[RoleSpec, ...]:
    """The role as it asks, or after a resize its whole slices and a smaller last one."""
    if not role.slice or not (rest := role.nodes % role.slice):
        return (role,)
    # Rejecting one that was resized while it ran would only end its repairs. A group that restarts below a
    # rollout's partition has today's size, and the old size's slice.
    if not any(is_pinned(pod) or gang.kind.made_for_other_size(pod, gang.size) for pod in gang.examples):
        return (role,)
    if rest == role.nodes:
        return (replace(role, slice=rest),)
    last = RoleSpec(role.name[: MAX_ROLE_NAME - len(_REST)] + _REST, rest, rest)
    return replace(role, nodes=role.nodes - rest), last


def _uncut(cut: Sequence[RoleSpec]) -> RoleSpec:
    return replace(cut[0], nodes=sum(role.nodes for role in cut))


def uneven_slices(spec: JobSpec) -> str:
    """What to tell the owner of a gang that has a smaller last slice."""
    return "; ".join(
        f"{whole.nodes + last.nodes} pods do not divide into slices of {whole.slice}, so the whole slices "
        f"stay as they are, and a last slice has the other {last.nodes}"
        for whole, last in pairwise(spec.roles)
        if last.name == whole.name[: MAX_ROLE_NAME - len(_REST)] + _REST and last.nodes < (whole.slice or 0)
    )


def ignored_annotations(gang: Gang) -> list[str]:
    """Each with a hint."""
    found = []
    for word in _words(gang)[1]:
        key = word.partition("=")[0]
        hint = (
            f" (it takes {_TAKES[key]})"
            if key in _TAKES
            else did_you_mean(key, [*_TAKES, "pool", "exclusive", "starts-with"])
        )
        found.append(f"{names.PREFIX}{word}{hint}")
    if STARTS_WITH in gang.annotations and not partners_of(gang):
        found.append(f"{STARTS_WITH} (it takes the names of other LeaderWorkerSets, and is only for those)")
    return found


def priority_of(gang: Gang, quota: Quota | None) -> int:
    if quota is not None and quota.spec.priority is not None:
        return max(min(quota.spec.priority, MAX_PRIORITY), -MAX_PRIORITY)
    return min(pod.spec.priority for pod in gang.examples or gang.followers)


def spec_of(gang: Gang, quota: Quota | None = None) -> tuple[JobSpec, str]:
    """With a note on what was not understood."""
    placer, examples = gang.placer, gang.examples or gang.followers
    kind: Kind = "placed" if placer == "rackward" else "hosted" if gang.managed else "foreign"
    fields, ignored = _words(gang) if kind != "foreign" else ({}, [])
    grace = max(pod.spec.termination_grace_period_seconds for pod in examples)
    if grace > _USUAL_GRACE:
        fields.setdefault("checkpoint_time", min(grace, MAX_SECONDS))
    labels = {**(gang.templates or examples)[0].metadata.labels, **gang.meta.labels}
    spec = JobSpec(
        name=gang.name,
        nodes=gang.asked,
        kind=kind,
        pool=", ".join(gang.pools)[:200],  # the core rejects a list
        priority=priority_of(gang, quota),
        partial=gang.partial,
        time_limit=gang.time_limit,
        labels={**dict(sorted(labels.items())[:_MAX_LABELS]), "namespace": gang.namespace},
        **fields,
    )
    notes = [f"ignored: {', '.join(ignored)}"] * bool(ignored)
    notes += ["Kueue's topology-aware scheduling places it"] * (placer == "kueue")
    return spec, "; ".join(notes)


def can_restart(gang: Gang, options: Options) -> bool:
    return options.restart_failed and gang.kind.restartable


class TermsInput(Struct, frozen=True):
    """What a gang's terms depend on, besides the gang and the disruption budgets."""

    record: Record
    allowed: Allowed | None
    quota: Quota | None
    advised: bool  # nothing will be done, so they are the terms that the gang would have with a gate
    unplaced: bool  # some of its pods run where this job was never placed, as after a resize
    submitted: JobSpec | None = None  # what it asked for at first


def terms_of(gang: Gang, observed: KubeView, given: TermsInput, options: Options) -> Terms:
    terms = with_kin(_terms_alone(gang, observed, given, options), gang)
    return tas_terms(terms, gang, given.quota) if is_under_tas(gang, given.quota) else terms


def _terms_alone(gang: Gang, observed: KubeView, given: TermsInput, options: Options) -> Terms:
    placer, record, allowed, quota = gang.placer, given.record, given.allowed, given.quota
    why_not = _why_not_running(gang, bool(record.nodes))
    seen = Terms(
        priority=priority_of(gang, quota),
        ends_at=gang.ends_at,
        service=service_of(gang),
        starts_with=partners_of(gang),
        not_running="starting" if why_not else "",
        why_not_running=why_not,
        fixed_size=why_fixed(observed, gang, given.submitted),
    )
    if allowed is None:
        return replace(seen, stoppable=False, repair="none", protection="it shares its nodes")
    live = [pod for _, pod in gang.live]
    steered = placer == "rackward" or is_under_tas(gang, quota) or (given.advised and not gang.other_domain)
    # With no controller to replace a pod, a rank can be repaired only once its owner has.
    replaced = gang.replaced or not record.nodes or bool(gang.gated)
    lasts = gang.ending != "failed" or can_restart(gang, options)
    blocked_by = ""
    if given.unplaced:
        bound = all(pod.spec.node_name for _, pod in gang.live)
        blocked_by = "pods that do not exist yet" if bound and gang.missing else _UNBOUND
    elif placer == "rackward":
        blocked_by = _not_ready(gang, allowed) if not record.nodes or gang.suspended else ""
    elif not all(pod.spec.node_name for pod in live):
        blocked_by = "resources" if given.advised else _UNBOUND
    budget = observed.budget_against([*live, *live[-1:] * gang.missing])
    withdrawn = consent_withdrawn(given.submitted, _words(gang)[0])
    protections = (
        gang.other_domain and why_not_placed(gang),
        "" if steered else f"its pods lack the scheduling gate {names.GATE}",
        gang.fragile,
        "" if lasts else "it has failed",
        budget and f"the disruption budget {budget} does not let all its pods be evicted",
        withdrawn and f"its owner has {withdrawn} its annotations",
    )
    limits = _limits(allowed, record.nodes, observed, quota)
    return replace(
        seen,
        racks=limits.racks,
        excluded=limits.excluded,
        restriction=limits.restriction,
        roles=tuple(
            _limits(own, record.nodes[r.start : r.stop], observed, quota) for r, own in allowed.roles
        ),
        stoppable=steered and gang.replaced and not (budget or withdrawn),
        repair="rank" if steered and replaced and lasts else "none",
        protection=next(filter(None, protections), ""),
        blocked_by=blocked_by,
        awaits_nodes=quota is None,
    )


def _limits(allowed: Allowed, nodes: Sequence[str | None], observed: KubeView, quota: Quota | None) -> Limits:
    """The core looks for a rank's own node among the excluded, also where none of its rack is left."""
    racks = allowed.racks
    lost = (n for n in nodes if n and racks is not None and observed.rack_of.get(n) not in racks)
    why = allowed.restriction
    why = naming_flavors(why, quota, observed.checks) if why and quota else why
    return Limits(racks, (*allowed.excluded, *lost), why)


def _other_gates(gang: Gang) -> set[str]:
    return {gate.name for _, pod in gang.live for gate in pod.spec.scheduling_gates} - {names.GATE}


def _why_not_running(gang: Gang, placed: bool) -> str:
    """Why ranks do not run, where other nodes would not help. It names no pod, so it seldom changes."""
    held = {rank for rank, pod in gang.pods if is_bound(pod)}
    if gang.ending or not (held or (placed and not gang.suspended)):
        return ""
    live = list(gang.live)
    if others := _other_gates(gang):
        return f"its pods wait at the gate {min(others)}"
    if held - {rank for rank, pod in live if pod.spec.node_name} - gang.succeeded:
        return "some of its pods are terminating"
    if any(not pod.spec.node_name for _, pod in live):
        return ""  # a node does not take its pod, and the deadline for that must run
    states = (each.state.waiting for _, pod in live for each in pod.status.container_statuses)
    if reasons := {each.reason for each in states if each} - _USUAL_WAITS:
        return f"some of its containers are in {min(reasons)[:80]}"
    if any(pod.status.phase != "Running" for _, pod in live):
        return "some of its pods are on their nodes, and still Pending"
    if gang.missing and gang.replaced:
        return "its controller has yet to create some of its pods"
    return ""


def _not_ready(gang: Gang, allowed: Allowed) -> str:
    """What keeps the gang from starting even if it had nodes."""
    if gang.problem or gang.suspended:
        return gang.problem or "its suspension"
    if gates := _other_gates(gang) - set(KUEUE_GATES if gang.at_check else ()):
        return f"the gate {min(gates)}"
    if gang.missing and not (gang.staged or gang.at_check):
        return "pods that do not exist yet"
    return allowed.blocker
