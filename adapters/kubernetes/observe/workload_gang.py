"""The gang that a workload's roles make, and the rank of each of its pods."""

from collections.abc import Callable, Mapping

from msgspec.structs import asdict, replace

from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe.gangs import Gang, is_live
from rackward.adapters.kubernetes.observe.given_ranks import give_indexes
from rackward.adapters.kubernetes.observe.workloads.blueprint import Blueprint
from rackward.events.jobs import MAX_JOB_NODES, MAX_ROLES


def of_workload(
    blueprint: Blueprint,
    group: str,
    pods: list[Pod],
    uses_gpus: Callable[[Pod], bool],
    before: Mapping[str, int],
) -> tuple[Gang, list[Pod], list[Pod]]:
    """The gang, the pods for which it has no rank any more, and those with GPUs of a role that has none."""
    ranked = tuple(role for role in blueprint.roles if uses_gpus(role.template))
    gang, firsts = _without_pods(replace(blueprint, roles=ranked), group)
    kind, roles = blueprint.kind, {role.name: role for role in blueprint.roles}
    size, outdated, others = sum(role.count for role in blueprint.roles), list[Pod](), list[Pod]()
    members: dict[str, list[tuple[int | None, Pod]]] = {name: [] for name in firsts}
    for pod in pods:
        name, index = kind.locate(pod, roles)
        # A leader can have another size than its group, and still be its leader.
        resized = name != blueprint.roles[0].name and kind.made_for_other_size(pod, size)
        if resized or (name in roles and (index or 0) >= roles[name].count):
            outdated.append(pod)
        elif name in firsts:
            members[name].append((index, pod))
        else:
            (others if uses_gpus(pod) else gang.followers).append(pod)
    for name, own in members.items():
        if unindexed := [pod for index, pod in own if index is None]:
            taken = {index for index, pod in own if index is not None and is_live(pod)}
            gang.given.update(give_indexes(unindexed, roles[name].count, before, taken))
        for index, pod in own:
            index = gang.given.get(pod.metadata.uid, index)
            if index is not None and firsts[name] + index < gang.size:
                gang.pods.append((firsts[name] + index, pod))
            else:
                outdated.append(pod)
    return gang, outdated, others


def _without_pods(blueprint: Blueprint, group: str) -> tuple[Gang, dict[str, int]]:
    """A workload's gang, and the first rank of each role. Roles that share slices have adjacent ranks."""
    parts, firsts, size, problem = blueprint.by_slice(), {}, 0, ""
    roles = tuple(role for part in parts.values() for role in part)
    for role in roles:
        firsts[role.name], size = size, size + role.count
    if size > MAX_JOB_NODES:
        size, problem = MAX_JOB_NODES, f"its size, which is above {MAX_JOB_NODES:,}"
    elif len(parts) > MAX_ROLES:
        problem = f"its roles, which ask for more than {MAX_ROLES} sizes of slice"
    name = f"{blueprint.meta.namespace}/{blueprint.meta.name}{group and '-'}{group}"
    gang = Gang(**asdict(blueprint), name=name, size=size, recurs=bool(group), problem=problem)
    return replace(gang, roles=roles), firsts
