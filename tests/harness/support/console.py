"""Asks a console for its documents, as its page does, and reads those in a saved report."""

import gzip
import json
import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from support.cli import Argument, Cli, Running, wait_for
from support.nats import PATIENCE


class Console:
    def __init__(self, url: str, running: Running | None = None) -> None:
        self.url, self.running = url.strip(), running
        self.port, self.token = urlsplit(self.url).port, self.url.partition("?token=")[2]

    def connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def ask(self, path: str, method: str = "GET", **headers: str) -> tuple[HTTPResponse, bytes]:
        """With the token, unless `Authorization` is given."""
        sent = {"Authorization": f"Bearer {self.token}"} | {
            k.replace("_", "-"): v for k, v in headers.items()
        }
        with closing(self.connect()) as connection:
            connection.request(method, path, headers=sent)
            answer = connection.getresponse()
            return answer, answer.read()

    def get(self, path: str) -> Any:
        answer, body = self.ask(f"/api/{path}")
        assert answer.status == 200, body
        return json.loads(body)

    def settled(self) -> Any:
        """`now`, once the log has been read."""
        wait_for(lambda: self.get("now")["reading"] is None, "the console to read the log")
        return self.get("now")


@contextmanager
def console(cli: Cli, *arguments: Argument) -> Iterator[Console]:
    with cli.started("console", *arguments) as running:
        running.wait_for_output("The console's address is in ")
        named = running.stdout.partition(" is in ")[2].strip().removesuffix(".")
        yield Console((cli.home / named).read_text(), running)


def saved_documents(html: Path | bytes) -> dict[str, Any]:
    text = html.read_bytes() if isinstance(html, Path) else html
    shards = re.findall(rb'<script type="text/plain" id="shard-[0-9]+">([^<]*)<', text)
    return {
        path: one for each in shards for path, one in json.loads(gzip.decompress(b64decode(each))).items()
    }
