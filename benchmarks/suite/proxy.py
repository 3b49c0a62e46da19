"""A slow link to PostgreSQL. It delays bytes without limiting how many are on their way.

    python proxy.py SOCKET HOST PORT MILLISECONDS

It has threads, because an event loop's timers are no finer than the delay itself.
"""

import queue
import socket
import sys
import threading
import time
from contextlib import suppress


def carry(source: socket.socket, target: socket.socket, delay: float) -> None:
    on_the_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        with suppress(OSError):
            while (parcel := on_the_way.get())[1]:
                time.sleep(max(0.0, parcel[0] - time.monotonic()))
                target.sendall(parcel[1])
            target.shutdown(socket.SHUT_WR)

    threading.Thread(target=deliver, daemon=True).start()
    with suppress(OSError):
        while data := source.recv(1 << 18):
            on_the_way.put((time.monotonic() + delay, data))
    on_the_way.put((0.0, b""))


def connect(host: str, port: str) -> socket.socket:
    if host.startswith("/"):
        server = socket.socket(socket.AF_UNIX)
        server.connect(f"{host}/.s.PGSQL.{port}")
    else:
        server = socket.create_connection((host, int(port)))
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server


def main(path: str, host: str, port: str, milliseconds: str) -> None:
    listener = socket.create_server(path, family=socket.AF_UNIX)
    print("listening", flush=True)
    while True:
        client, server = listener.accept()[0], connect(host, port)
        for ends in ((client, server), (server, client)):
            threading.Thread(target=carry, args=(*ends, float(milliseconds) / 2000), daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
