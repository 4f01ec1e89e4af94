"""A webhook and a mail server on loopback, which keep what they are sent."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler, ThreadingTCPServer

SECRET = "s3cr3tT0ken"


class _Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        hook = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = hook.status
        hook.tried.append(body | {"header": self.headers["X-Rackward-Id"], "path": self.path})
        hook.answers.wait()
        if status == 200:
            hook.taken.append(body)
        with suppress(OSError):
            self.send_response(status)
            self.end_headers()

    def log_message(self, *_):
        pass


class Webhook(ThreadingHTTPServer):
    """It answers with `status`, and hangs while `answers` is clear."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Hook)
        self.status, self.tried, self.taken, self.answers = 200, [], [], threading.Event()
        self.answers.set()
        self.url = f"json://127.0.0.1:{self.server_port}/{SECRET}?rto=600"

    @property
    def titles(self) -> list[str]:
        return [each["title"].partition("] ")[2] for each in self.taken]

    def server_close(self) -> None:
        self.answers.set()
        super().server_close()


class _Mail(StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 here\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                text = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.taken.append(message_from_bytes(text, policy=policy.default))
            self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")


class MailServer(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Mail)
        self.taken = []
        addresses = "from=rackward@example.org&to=oncall@example.org"
        self.url = f"mailto://127.0.0.1:{self.server_address[1]}?smtp=127.0.0.1&{addresses}"


@contextmanager
def listening(server) -> Iterator:
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()
