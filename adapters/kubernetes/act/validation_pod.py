"""The pod that runs the site's test on one node, made from the site's PodTemplate."""

import math
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import field

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.validation import NodeTest
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Meta, Part
from rackward.adapters.kubernetes.observe.cache import ClusterCache

_LONGEST_ID = 45  # a pod's name is its hostname, of at most 63 characters
_DEADLINE_MARGIN = 60


class Template(Part, frozen=True, kw_only=True):
    metadata: Meta = field(default_factory=Meta)
    spec: dict[str, Any]  # the API server has checked it, and it has a container


class _PodTemplate(Part, frozen=True, kw_only=True):
    template: Template


async def read_template(cache: ClusterCache) -> Template:
    options = cache.options
    if not options.test_template:
        raise RefusedError("`test_template` under [backend] names no PodTemplate for the test's pod")
    reply = await cache.api.call("GET", f"{cache.own_path}/podtemplates/{options.test_template}")
    try:
        return msgspec.json.decode(reply, type=_PodTemplate).template
    except msgspec.DecodeError as error:
        raise RefusedError(f"the PodTemplate {options.test_template} cannot be read: {error}") from None


def label_of(test: str) -> str:
    fits = len(test) <= _LONGEST_ID and test == test.strip("-")
    return test if fits else sha256(test.encode()).hexdigest()[:24]


def pod_name(test: NodeTest, rank: int) -> str:
    return f"rackward-test-{label_of(test.id)}-{rank}"


def pod_for(
    template: Template, test: NodeTest, rank: int, hostname: str, first_address: str
) -> dict[str, Any]:
    """kube-scheduler binds it, since only that allocates claims, and waits for GPUs that are still in use."""
    node, given = test.nodes[rank], template.spec
    main, *others = given["containers"]
    own = test.environment | {
        "RACKWARD_NODE": node,
        "RACKWARD_RANK": str(rank),
        "RACKWARD_SIZE": str(len(test.nodes)),
    }
    address = {"value": first_address} if rank else {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    env: list[dict[str, Any]] = [{"name": name, "value": _literal(value)} for name, value in own.items()]
    env.append({"name": "RACKWARD_FIRST_ADDRESS", **address})
    taken = {each["name"] for each in env}
    # The template's come last, so that they can refer to these.
    env += (each for each in main.get("env", ()) if each["name"] not in taken)
    main = main | {"command": [_literal(word) for word in test.command], "args": [], "env": env}
    fences = ({"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in names.TAINTS)
    spec = given | {
        "containers": [main, *others],
        "nodeName": "",
        "nodeSelector": given.get("nodeSelector", {}) | {names.HOSTNAME: hostname},
        "tolerations": [*given.get("tolerations", ()), *fences],
        "schedulingGates": [],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        # The kubelet ends it even if Rackward never comes back.
        "activeDeadlineSeconds": min(
            math.ceil(test.start_timeout + test.timeout) + _DEADLINE_MARGIN, 2**31 - 1
        ),
    }
    meta = {
        "name": pod_name(test, rank),
        "labels": _foreign(template.metadata.labels) | {names.TEST: label_of(test.id)},
        "annotations": _foreign(template.metadata.annotations)
        | {names.POOL: test.pool, names.TESTED_NODE: node},
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}


def _literal(text: str) -> str:
    """The kubelet expands `$(NAME)`, and makes one dollar of two."""
    return text.replace("$", "$$")


def _foreign(marks: Mapping[str, str]) -> dict[str, str]:
    """With Rackward's own label, the pod would be given the gate."""
    return {key: value for key, value in marks.items() if not key.startswith(names.PREFIX)}
