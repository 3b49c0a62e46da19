"""Short messages between the parent and one child: a JSON array on each line.

Child to parent: loaded, started, failed, may_linger, lingering, draining, trouble, stop, problems, answer.
Parent to child: start, linger, drain, ask.
"""

import contextlib
import json
import socket
import threading
from typing import Any


class Channel:
    def __init__(self, connection: socket.socket, *, send_timeout: float) -> None:
        connection.set_inheritable(False)
        connection.settimeout(send_timeout)
        self.socket = connection
        self.closed = False
        self._unread = b""
        self._sending = threading.Lock()

    def send(self, *message: object) -> None:
        """Safe from any thread. A peer that is gone or has stopped reading is noticed by other means."""
        with self._sending, contextlib.suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[list[Any]]:
        """The whole messages that have arrived. Call it when the socket is readable."""
        try:
            data = self.socket.recv(1 << 20)
        except (BlockingIOError, TimeoutError):
            return []
        except OSError:
            data = b""
        self.closed = not data
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        with self._sending:
            self.socket.close()


def ring(bell: socket.socket) -> None:
    """Wake whoever reads the other end. A full buffer means that it will wake anyway."""
    with contextlib.suppress(OSError):
        bell.send(b"!")


def hush(bell: socket.socket) -> bool:
    """Take the rings that have arrived. False once the other end has closed."""
    try:
        return bool(bell.recv(65_536))
    except BlockingIOError:
        return True
    except OSError:
        return False
