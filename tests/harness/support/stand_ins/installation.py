"""What installing a stand-in adds to a cluster: definitions that accept any fields, and its webhook."""

import base64
import copy
import json
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support.kube_api import Object
from support.kube_kinds import CLUSTER_WIDE, VERSIONS, plural
from support.stand_ins.controller import Controller, DeniedError


def definition(kind: str) -> Object:
    group, version = VERSIONS[kind].split("/")
    parts = {"status": {}}
    if kind == "LeaderWorkerSet":
        parts["scale"] = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = [version, "v1beta1"] if group == "kueue.x-k8s.io" else [version]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural(kind)}.{group}"},
        "spec": {
            "group": group,
            "scope": "Cluster" if kind in CLUSTER_WIDE else "Namespaced",
            "names": {"kind": kind, "plural": plural(kind)},
            "versions": [
                {"name": one, "served": True, "storage": one == version}
                | {"schema": schema, "subresources": parts}
                for one in served
            ],
        },
    }


def webhooks(stand_in: type[Controller]) -> Object:
    hooks = [
        {
            "name": f"{kind.lower()}.stand-in.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"service": {"path": f"/{kind}"}},
            "objectSelector": {"matchExpressions": [{"key": label, "operator": "Exists"}] if label else []},
            "rules": [
                {"apiGroups": [VERSIONS[kind].rpartition("/")[0]], "apiVersions": ["*"]}
                | {"operations": ["CREATE"], "resources": [plural(kind)]}
            ],
        }
        for kind, label in stand_in.admits.items()
    ]
    return {"kind": "MutatingWebhookConfiguration", "webhooks": hooks}


def _verdict(stand_in: Controller, request: Object) -> Object:
    try:
        stand_in.admit(request["kind"]["kind"], thing := copy.deepcopy(request["object"]))
    except DeniedError as error:
        return {"allowed": False, "status": {"code": 403, "message": str(error)}}
    patch = [{"op": "add", "path": f"/{key}", "value": thing[key]} for key in ("metadata", "spec")]
    encoded = base64.b64encode(json.dumps(patch).encode()).decode()
    return {"allowed": True, "patchType": "JSONPatch", "patch": encoded}


@contextmanager
def serving(stand_in: Controller, port: int, certificates: Path) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = review.pop("request")
            answer = {"uid": request["uid"]} | _verdict(stand_in, request)
            body = json.dumps(review | {"response": answer}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_: object) -> None:
            """The API server drops connections at will, and reports a review that got no answer."""

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates / "tls.crt", certificates / "tls.key")
    with Server(("127.0.0.1", port), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
