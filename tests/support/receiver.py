"""A webhook receiver on loopback, whose replies a test scripts down to the byte."""

import socket
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message as Headers
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.brokers import HOST


def reply(status, *headers, body=b""):
    lines = [f"HTTP/1.1 {status} Reason", *headers, f"content-length: {len(body)}"]
    return "".join(f"{line}\r\n" for line in lines).encode() + b"\r\n" + body


@dataclass
class Request:
    path: str
    headers: Headers
    body: bytes
    connection: socket.socket
    method: str


class Receiver:
    """`answer(request)` returns the reply's bytes, or None to hang up."""

    def __init__(self, answer=lambda request: reply(200), certificates=None, ask_for_certificate=False):
        self.answer = answer
        self.requests, self.connections = [], []
        self.awake = threading.Event()
        self.awake.set()
        self.port, self.tls, self.tunnel_to = 0, None, None
        if certificates:
            self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificates.ca)
            self.tls.load_cert_chain(certificates.cert, certificates.key)
            self.tls.verify_mode = ssl.CERT_REQUIRED if ask_for_certificate else ssl.CERT_NONE
        self.start()
        self.url = f"{'https' if certificates else 'http'}://{HOST}:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.awake.set()
        self.stop()

    def start(self):
        self._server = _Server((HOST, self.port), _Handler)
        self._server.receiver = self
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        for connection in self.connections:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def open_connections(self):
        return sum(connection.fileno() != -1 for connection in self.connections)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def finish_request(self, connection, address):
        receiver = self.receiver
        if receiver.tls:
            connection = receiver.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        receiver.connections.append(connection)
        with suppress(OSError), connection:
            try:
                super().finish_request(connection, address)
            except ssl.SSLError:
                while socket.socket.recv(connection, 4096):  # closing now could destroy the alert on its way
                    pass


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        receiver = self.server.receiver
        body = self.rfile.read(int(self.headers["content-length"]))
        request = Request(self.path, self.headers, body, self.connection, self.command)
        receiver.awake.wait()
        receiver.requests.append(request)
        if (answer := receiver.answer(request)) is None:
            self.close_connection = True
        else:
            self.wfile.write(answer)

    do_PUT = do_PATCH = do_DELETE = do_POST

    def do_CONNECT(self):
        """As a proxy, it joins every tunnel to its `tunnel_to`, whatever name was asked for."""
        receiver = self.server.receiver
        request = Request(self.path, self.headers, b"", self.connection, self.command)
        receiver.requests.append(request)
        self.close_connection = True
        answer = receiver.answer(request)
        for line in answer.splitlines(keepends=True):
            self.wfile.write(line)
        if answer.startswith(b"HTTP/1.1 200"):
            with socket.create_connection((HOST, receiver.tunnel_to.port)) as onward:
                threading.Thread(target=_pipe, args=(onward, self.connection), daemon=True).start()
                _pipe(self.connection, onward)


def _pipe(source, sink):
    with suppress(OSError):
        for data in iter(lambda: source.recv(65536), b""):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
