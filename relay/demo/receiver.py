"""The warehouse: a webhook receiver on loopback that checks signatures, and sometimes fails."""

import hmac
import json
import secrets
import threading
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from relay.demo.shop import Event

_FAILS_FOR_EVERY = 20


class Warehouse(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Request)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/hooks"
        self.arrivals: list[Event] = []
        self.turned_away: set[Event] = set()
        self._key = secrets.token_bytes(32)
        self.secret = f"whsec_{b64encode(self._key).decode()}"

    def receive(self, id: str, timestamp: str, signature: str, body: bytes) -> HTTPStatus:
        expected = b"v1," + b64encode(hmac.digest(self._key, f"{id}.{timestamp}.".encode() + body, "sha256"))
        if not hmac.compare_digest(expected, signature.encode()):
            return HTTPStatus.UNAUTHORIZED
        payload = json.loads(body)
        event = payload["order"], payload["step"]
        if event[0] % _FAILS_FOR_EVERY == 0 and event[1] == "paid" and event not in self.turned_away:
            self.turned_away.add(event)
            return HTTPStatus.INTERNAL_SERVER_ERROR
        self.arrivals.append(event)
        return HTTPStatus.NO_CONTENT

    def handle_error(self, request: object, client_address: object) -> None:
        """A killed worker's connections break off."""


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Warehouse

    def do_POST(self) -> None:
        body = self.rfile.read(min(int(self.headers["content-length"]), 4096))
        id, timestamp, signature = (
            self.headers[f"webhook-{name}"] for name in ("id", "timestamp", "signature")
        )
        self.send_response_only(self.server.receive(id, timestamp, signature or "", body))
        self.send_header("content-length", "0")
        self.end_headers()


@contextmanager
def warehouse() -> Iterator[Warehouse]:
    with Warehouse() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
