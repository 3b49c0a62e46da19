"""Pickled messages of any size between a worker and the processes of its isolated calls."""

import asyncio
import pickle
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

_LENGTH = struct.Struct("!Q")


def _encode(message: tuple[object, ...]) -> bytes:
    body = pickle.dumps(message)
    return _LENGTH.pack(len(body)) + body


class BlockingEnd:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        connection.set_inheritable(False)
        self.socket = connection
        self._sending = threading.Lock()

    def send(self, *message: object) -> None:
        with self._sending, suppress(OSError):
            self.socket.sendall(_encode(message))

    def receive(self) -> Any:
        """None once the other end has closed."""
        try:
            (length,) = _LENGTH.unpack(self._exactly(_LENGTH.size))
            body = self._exactly(length)
        except (OSError, EOFError):
            return None
        return pickle.loads(body)

    def _exactly(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (more := self.socket.recv(min(size - len(data), 1 << 20))):
                raise EOFError
            data += more
        return data


class AsyncEnd:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def of(cls, connection: socket.socket) -> "AsyncEnd":
        return cls(*await asyncio.open_connection(sock=connection))

    def send(self, *message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(_encode(message))

    async def receive(self) -> Any:
        """None once the other end has closed."""
        try:
            (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            body = await self._reader.readexactly(length)
        except (OSError, EOFError):
            return None
        return pickle.loads(body)

    def close(self) -> None:
        self._writer.transport.abort()
