"""What `rackward doctor` checks of Kubernetes. It changes nothing."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import msgspec

from rackward.adapters.base.checkup import Check, enforces
from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.validation import NodeTest
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act.validation_pod import pod_for, read_template
from rackward.adapters.kubernetes.api.client import Api, ApiError
from rackward.adapters.kubernetes.api.objects import Part, Taint
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.fleet import RACK_LABELS, gpus_on, rack_in
from rackward.adapters.kubernetes.observe.pod_fit import tolerates
from rackward.adapters.kubernetes.observe.tas_gangs import own_taint_value
from rackward.adapters.kubernetes.observe.terms import spec_of
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.options import Options
from rackward.adapters.kubernetes.queue_checks import check_queues
from rackward.adapters.kubernetes.rights import Right, needed_rights
from rackward.adapters.kubernetes.watch.ranks import why_not_read
from rackward.events.settings import DEFAULT_POOL, Settings
from rackward.files.messages import first_few

_OLDEST = (1, 30)  # scheduling gates are stable
_some = partial(first_few, most=20)
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class _Version(Part, frozen=True, kw_only=True):
    git_version: str = ""


class _Verdict(Part, frozen=True, kw_only=True):
    allowed: bool = False


class _Review(Part, frozen=True, kw_only=True):
    status: _Verdict


async def check_setup(options: Options, settings: Settings) -> Sequence[Check]:
    checks: list[Check] = []
    try:
        async with Api(options.kubeconfig, options.context) as api:
            checks.append(await _version_check(api))
            checks.append(await _rights_check(api, options, enforces(settings)))
        async with ClusterCache(options) as cache:
            observed = await cache.observe()
            checks.append(await _namespace_check(cache, enforces(settings)))
            if settings.validation is not None and enforces(settings):
                checks.append(await _test_check(cache))
            checks += await check_queues(cache, observed.checks)
    except (ApiError, msgspec.DecodeError) as error:
        remedy = "Check that `kubectl get nodes` works with the same kubeconfig and context."
        return [*checks, Check("kubernetes", "failed", str(error), remedy)]
    return [
        *checks,
        _racks_check(observed, options, settings),
        *_coverage_checks(observed, options),
        *_gate_checks(observed, settings),
        *_gang_checks(observed, settings),
        *_progress_checks(observed, options),
        _daemons_check(observed),
        *_release_checks(observed, settings),
    ]


def _is_enforced(pool: str, settings: Settings) -> bool:
    return settings.pools.get(pool, settings).mode == "enforce"


async def _version_check(api: Api) -> Check:
    version = msgspec.json.decode(await api.call("GET", "/version"), type=_Version).git_version
    if tuple(map(int, re.findall(r"\d{1,9}", version)[:2])) >= _OLDEST:
        return Check("kubernetes version", "ok", f"{version} is supported.")
    found = f"{version or 'this server'} has no stable scheduling gates."
    return Check("kubernetes version", "failed", found, f"Upgrade to {_OLDEST[0]}.{_OLDEST[1]} or later.")


async def _is_allowed(api: Api, right: Right) -> bool:
    resource, _, part = right.resource.partition("/")
    asked = right._asdict() | {"resource": resource, "subresource": part}
    reply = await api.call("POST", _REVIEWS, {"spec": {"resourceAttributes": asked}})
    return msgspec.json.decode(reply, type=_Review).status.allowed


async def _rights_check(api: Api, options: Options, enforcing: bool) -> Check:
    rights, mode = needed_rights(options, enforcing), "enforce" if enforcing else "observe"
    missing: dict[str, list[str]] = {}
    answers = await asyncio.gather(*(_is_allowed(api, right) for right in rights), return_exceptions=True)
    for right, allowed in zip(rights, answers, strict=True):
        if isinstance(allowed, BaseException):
            raise allowed
        if not allowed:
            what = f"{right.resource}.{right.group}".removesuffix(".")
            missing.setdefault(f"{what} in {right.namespace}" if right.namespace else what, []).append(
                right.verb
            )
    if not missing:
        return Check("kubernetes rights", "ok", f"this user has every right that {mode} mode needs.")
    lacking = "; ".join(f"{', '.join(verbs)} {what}" for what, verbs in missing.items())
    restart = ",restartFailedJobs=true" if enforcing and options.restart_failed else ""
    remedy = f"Grant these, or use the Helm chart's service account with `--set mode={mode}{restart}`."
    if options.test_template and any(what.startswith("podtemplates") for what in missing):
        remedy += " The rights to run tests come with `validation.enabled`."
    if any(what.startswith("admissionchecks/status") for what in missing):
        remedy += " The rights to answer Kueue come with `admissionCheck.enabled`."
    if options.progress_namespaces and any(what.startswith(("pods/log", "pods/exec")) for what in missing):
        remedy += " It takes namespaces in `progress.namespaces` and `progress.evidenceNamespaces`."
    return Check("kubernetes rights", "failed", f"{mode} mode needs these too: {lacking}.", remedy)


async def _namespace_check(cache: ClusterCache, enforcing: bool) -> Check:
    """The chart gives no right to read namespaces, but Kubernetes puts a ConfigMap in every one."""
    name, own = "kubernetes namespace", cache.options.namespace
    exists = bool(cache.config_maps.items)
    if not exists:
        with suppress(ApiError):
            exists = bool(await cache.api.call("GET", cache.own_path))
    if exists:
        return Check(name, "ok", f"Rackward keeps its records in {own}.")
    found = f"{own}, where enforce mode keeps its records, was not found."
    remedy = f"Run `kubectl create namespace {own}`, or correct `namespace` under [backend]."
    return Check(name, "failed" if enforcing else "warning", found, remedy)


async def _test_check(cache: ClusterCache) -> Check:
    """A dry run meets the namespace's admission rules and quota, as each test will."""
    name, options = "kubernetes test", cache.options
    test = NodeTest(id="doctor", pool="", rack="", nodes=("",), command=("true",), timeout=1, start_timeout=1)
    try:
        pod = pod_for(await read_template(cache), test, 0, "any", "")
        await cache.api.call("POST", f"{cache.own_path}/pods", pod, params={"dryRun": "All"})
    except RefusedError as error:
        remedy = (
            f"Name a PodTemplate of {options.namespace} in `test_template`, whose pods are admitted there. "
            "The Helm chart makes one with `validation.enabled`."
        )
        return Check(name, "failed", f"no test can run: {error}.", remedy)
    return Check(name, "ok", f"{options.namespace} admits a pod of the PodTemplate {options.test_template}.")


def _racks_check(observed: KubeView, options: Options, settings: Settings) -> Check:
    name, sizes = "kubernetes racks", Counter(observed.rack_of.values())
    if not sizes:
        found = f"no node has a rack label. Tried {options.rack_label or ', '.join(RACK_LABELS)}."
        return Check(name, "failed", found, "Name the NVLink domain's label in `rack_label` under [backend].")
    whole = {rack: pool.policy.rack_size for pool in settings.pools.values() for rack in pool.racks}
    odd = [
        f"{rack} ({size} of {wanted})"
        for rack, size in sorted(sizes.items())
        if size != (wanted := whole.get(rack, settings.policy.rack_size))
    ]
    found = f"{observed.rack_label} puts {sizes.total():,} nodes in {len(sizes):,} racks."
    if not odd:
        return Check(name, "ok", found)
    remedy = "Look for nodes that lack the label, or correct `rack_label` or `rack_size`."
    return Check(name, "warning", f"{found} These differ from rack_size: {_some(odd)}.", remedy)


def _coverage_checks(observed: KubeView, options: Options) -> Iterator[Check]:
    name, label = "kubernetes racks", observed.rack_label
    nodes = {name: node for name, node in observed.nodes.items() if gpus_on(node, options)}
    if observed.rack_of and (outside := sorted(nodes.keys() - observed.rack_of.keys())):
        found = f"these GPU nodes are in no rack, so no gang is placed on them: {_some(outside)}."
        yield Check(name, "warning", found, f"If they are in an NVLink domain, give them the label {label}.")
    # This command has no log, so it cannot tell which label a running Rackward has kept.
    for other in () if options.rack_label else RACK_LABELS:
        racks = {name: rack for name, node in nodes.items() if (rack := rack_in(node, other))}
        fewer = 0 < len(racks) < len(nodes.keys() & observed.rack_of.keys())
        if fewer and not racks.items() <= observed.rack_of.items():
            found = (
                f"{other} is on only {len(racks):,} of {len(nodes):,} GPU nodes. "
                "A Rackward that already knows its racks by that label keeps it."
            )
            yield Check(name, "warning", found, f'Set `rack_label = "{label}"` under [backend].')


def _gate_checks(observed: KubeView, settings: Settings) -> Iterator[Check]:
    name, waiting, stranded = "kubernetes gate", list[str](), list[str]()
    for gang in sorted(observed.gated, key=lambda gang: gang.name):
        own = pool if (pool := observed.pool_of(gang)) in settings.pools else DEFAULT_POOL
        # A gang that names no pool goes to the first that it fits.
        pools = [own] if own != DEFAULT_POOL else list(settings.all_pools)
        served = any(_is_enforced(each, settings) and each not in observed.released for each in pools)
        (waiting if served else stranded).append(gang.name)
    if stranded:
        found = f"these stay gated, since their pool is in observe mode or released: {_some(stranded)}."
        yield Check(name, "warning", found, f"Enforce or resume the pool, or remove the gate {names.GATE}.")
    if waiting:
        yield Check(name, "ok", f"these are gated until Rackward places them: {_some(waiting)}.")
    if not stranded and not waiting:
        yield Check(name, "ok", "no workload waits at the scheduling gate.")


def _gang_checks(observed: KubeView, settings: Settings) -> Iterator[Check]:
    gangs = [gang for _, gang in sorted(observed.gangs.items()) if not gang.ending]
    under_tas = (gang for gang in gangs if gang.placer == "kueue" and gang.managed)
    if kueue := [gang.name for gang in under_tas if not own_taint_value(gang)]:
        found = f"Kueue places these, and may give their spares to other Workloads: {_some(kueue)}."
        remedy = f"Give each a toleration for {names.HELD}, as in deploy/kubernetes/kueue-tas-job.yaml."
        yield Check("kubernetes kueue", "warning", found, remedy)
    # With gate injection, a template has no gate, and so only pods can tell.
    ungated = [
        gang.name
        for gang in gangs
        if gang.managed
        and gang.placer == "kube-scheduler"
        and any(gang.live)
        and _is_enforced(observed.pool_of(gang), settings)
    ]
    if ungated:
        found = f"these are managed but have no gate, so kube-scheduler may split them: {_some(ungated)}."
        remedy = f"Add the scheduling gate {names.GATE} to their pods, or turn on the chart's gateInjection."
        yield Check("kubernetes gangs", "warning", found, remedy)
    if unfit := [f"{gang.name} ({gang.problem})" for gang in gangs if gang.problem]:
        found = f"these cannot be placed, for the reasons in brackets: {_some(unfit)}."
        yield Check("kubernetes gangs", "warning", found, "Correct that, and create them again.")


def _progress_checks(observed: KubeView, options: Options) -> Iterator[Check]:
    for name, gang in sorted(observed.gangs.items()):
        asks = not gang.ending and any(gang.live) and spec_of(gang)[0].progress
        if asks and (why := why_not_read(gang, options)):
            reason, _, remedy = why.partition(". ")
            yield Check("kubernetes progress", "warning", f"{name} is not watched: {reason}.", f"{remedy}.")


def _daemons_check(observed: KubeView) -> Check:
    name, taints = "kubernetes daemons", [Taint(key=key, effect="NoSchedule") for key in names.TAINTS]
    kept_off = {
        f"{pod.metadata.namespace}/{owner.name}"
        for pod in observed.pods.background
        if (owner := pod.metadata.controller)
        and owner.kind == "DaemonSet"
        and pod.spec.node_name in observed.rack_of
        and not all(tolerates(pod.spec.tolerations, taint) for taint in taints)
    }
    if not kept_off:
        return Check(name, "ok", "every DaemonSet on the racks tolerates Rackward's taints.")
    found = (
        f"these DaemonSets could not start a new pod on a spare or fenced node: {_some(sorted(kept_off))}."
    )
    return Check(name, "warning", found, f"Have them tolerate {', '.join(names.TAINTS)} with `Exists`.")


def _release_checks(observed: KubeView, settings: Settings) -> Iterator[Check]:
    for pool in sorted(observed.released & settings.all_pools.keys()):
        if _is_enforced(pool, settings):  # turning a pool to observe leaves the marker too
            found = f"{names.RELEASED} marks pool {pool} as released, so Rackward writes nothing for it."
            yield Check(
                "kubernetes release", "warning", found, f"To act, run `rackward resume --pool {pool}`."
            )
