"""The rights that the adapter uses. A test keeps the Helm chart's roles equal to them."""

from typing import NamedTuple

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.observe.admission_check import CHECK, CLUSTER_QUEUE, FLAVOR
from rackward.adapters.kubernetes.observe.devices import objects as dra
from rackward.adapters.kubernetes.observe.kueue import QUOTA_KINDS
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS
from rackward.adapters.kubernetes.options import Options

_ADMISSION = "admissionregistration.k8s.io"


class Right(NamedTuple):
    verb: str
    group: str
    resource: str  # or RESOURCE/SUBRESOURCE
    namespace: str = ""  # "" is all of them
    name: str = ""  # "" is any


def needed_rights(options: Options, enforcing: bool) -> list[Right]:
    own = options.namespace
    rows: list[tuple[str, ...]] = [  # those of a Right, with several verbs
        ("list watch", "", "nodes"),
        ("list watch", "", "pods"),
        ("list watch", "", "configmaps", own),
        ("list watch", "policy", "poddisruptionbudgets"),
        *(("list watch", dra.GROUP, plural) for plural in dra.PLURALS),
        *(("list watch", kind.group, kind.plural) for kind in (*KINDS, *QUOTA_KINDS)),
        *(("list watch", kind.group, kind.plural) for kind in (CHECK, FLAVOR, CLUSTER_QUEUE)),
    ]
    if options.admission_check:
        rows += [("patch", CHECK.group, f"{plural}/status") for plural in (CHECK.plural, "workloads")]
    if enforcing:
        rows += [
            ("patch", "", "nodes"),
            ("patch delete", "", "pods"),
            ("patch", "", "pods/status"),
            ("create", "", "pods/eviction"),
            ("create", "", "events"),
            ("get patch", "leaderworkerset.x-k8s.io", "leaderworkersets/scale"),
            ("create patch delete", "", "configmaps", own),
            ("patch", "kueue.x-k8s.io", "workloads"),
            ("create patch delete", _ADMISSION, "validatingadmissionpolicies", "", names.GUARD),
            ("create patch delete", _ADMISSION, "validatingadmissionpolicybindings", "", names.GUARD),
            *(("delete", each.group, each.plural) for kind in KINDS for each in kind.deleted_to_cancel),
            *(("patch", kind.group, f"{kind.plural}/scale") for kind in KINDS if kind.scaled_to_cancel),
        ]
    if enforcing and options.restart_failed:
        rows += [("get create", "batch", "jobs"), ("get create delete", "", "secrets", own)]
    if enforcing and options.test_template:
        rows += [("create", "", "pods", own), ("get", "", "pods/log", own)]
        rows += [("get", "", "podtemplates", own, options.test_template)]
    rows += [("get", "", "pods/log", namespace) for namespace in options.progress_namespaces]
    for namespace in options.evidence_namespaces if enforcing else ():
        # A WebSocket is opened with `get`, and from 1.35 the API server asks for `create` too.
        rows += [("get create", "", "pods/exec", namespace)]
        rows += [("create patch", "", "secrets", namespace, names.EVIDENCE)]
    rights = (Right(verb, *rest) for verbs, *rest in rows for verb in verbs.split())
    return list(dict.fromkeys(rights))  # a kind may have several versions
