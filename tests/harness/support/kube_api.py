"""A plain client of the Kubernetes API, so that no test leans on Rackward's."""

import json
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

Object = dict[str, Any]
MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
UNREACHABLE = (OSError, HTTPException)

_GROUPS = {
    "jobs": "batch/v1",
    "cronjobs": "batch/v1",
    "statefulsets": "apps/v1",
    "replicasets": "apps/v1",
    "deployments": "apps/v1",
    "poddisruptionbudgets": "policy/v1",
    "priorityclasses": "scheduling.k8s.io/v1",
    "leases": "coordination.k8s.io/v1",
}


def path(plural: str, name: str = "", namespace: str = "") -> str:
    """The URL path of a common resource. `name` may end in a subresource, as in `a-0/status`."""
    root = f"/apis/{_GROUPS[plural]}" if plural in _GROUPS else "/api/v1"
    return "/".join(filter(None, (root, namespace and f"namespaces/{namespace}", plural, name)))


def path_of(thing: Object, plural: str = "pods") -> str:
    return path(plural, thing["metadata"]["name"], thing["metadata"].get("namespace", ""))


class ApiError(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status} {text}")
        self.status = status


class Api:
    """Synchronous calls as one user, from any thread."""

    def __init__(self, port: int, authority: Path, token: str) -> None:
        self.port, self._token = port, token
        self._tls = ssl.create_default_context(cafile=authority)
        self._idle: list[HTTPSConnection] = []
        self._watches: set[socket.socket] = set()
        self._lock = threading.Lock()

    def call(
        self, method: str, url: str, body: Any = None, kind: str = "application/json", **query: Any
    ) -> Any:
        """The decoded answer, or an `ApiError`."""
        url += f"?{urlencode(query)}" if query else ""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        while True:
            with self._lock:
                reused = bool(self._idle)
                connection = self._idle.pop() if reused else self._connection(60)
            try:
                connection.request(method, url, None if body is None else json.dumps(body), headers)
                response = connection.getresponse()
                text = response.read().decode()
                break
            except UNREACHABLE:
                connection.close()
                if not reused:  # a kept connection is dead after a restart
                    raise
        with self._lock:
            self._idle.append(connection)
        if response.status >= 400:
            raise ApiError(response.status, f"{method} {url}: {text}")
        return json.loads(text) if "json" in response.getheader("Content-Type", "") else text

    def get(self, url: str, **query: Any) -> Any:
        return self.call("GET", url, **query)

    def find(self, url: str) -> Object | None:
        """The object, or None if there is none."""
        try:
            return self.get(url)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def items(self, url: str, **query: Any) -> list[Object]:
        return self.get(url, **query)["items"]

    def post(self, url: str, body: Object) -> Object:
        return self.call("POST", url, body)

    def patch(self, url: str, body: Any, kind: str = MERGE) -> Object:
        return self.call("PATCH", url, body, kind)

    def delete(self, url: str, **options: Any) -> None:
        """With these DeleteOptions. Dependents go too, and what is gone already is no error."""
        try:
            self.call("DELETE", url, {"propagationPolicy": "Background", **options})
        except ApiError as error:
            if error.status != 404:
                raise

    def watch(self, url: str, version: str, **query: Any) -> Iterator[tuple[str, Object]]:
        """The events after `version`, until the server or `close` ends the watch."""
        query |= {"watch": "true", "resourceVersion": version}
        with closing(self._connection(None)) as connection:
            connection.request(
                "GET", f"{url}?{urlencode(query)}", None, {"Authorization": f"Bearer {self._token}"}
            )
            self._watches.add(wire := connection.sock)
            try:
                with connection.getresponse() as response:
                    if response.status >= 400:
                        raise ApiError(response.status, response.read().decode())
                    for line in response:
                        if not line.endswith(b"\n") or (event := json.loads(line))["type"] == "ERROR":
                            return
                        yield event["type"], event["object"]
            finally:
                self._watches.discard(wire)

    def close(self) -> None:
        """Ends every watch and connection. Later calls open new ones."""
        for wire in list(self._watches):
            with suppress(OSError):
                socket.socket.shutdown(wire, socket.SHUT_RDWR)  # beneath TLS, which another thread is in
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _connection(self, timeout: float | None) -> HTTPSConnection:
        return HTTPSConnection("127.0.0.1", self.port, timeout=timeout, context=self._tls)
