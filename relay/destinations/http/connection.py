"""One HTTP connection, carrying one request at a time."""

import asyncio
from typing import cast

from httptools import HttpParserError, HttpParserUpgrade

from relay.destinations.http.reply import Reply, lenient_parser

MAX_REPLY_BYTES = 64 * 1024
NO_REPLY = "the connection closed without a reply"

Request = bytes | tuple[bytes, bytes]
"""A large body stays apart from the head, since joining them would copy it."""


class HttpError(Exception):
    """A request that may have arrived, and was not acknowledged."""


class Dropped(HttpError):
    """The connection ended before the first byte of a reply. Its `__cause__` may say why."""


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.open = True
        self.used_lately = True
        self.received = b""
        self.loop = asyncio.get_running_loop()
        self._parser = lenient_parser(self)
        self._status: asyncio.Future[int] | None = None

    def request(self, data: Request, status: asyncio.Future[int]) -> None:
        """`status` gets that of the reply, once it is complete. `received` then holds its bytes."""
        if not self.open or self._transport.is_closing():
            status.set_exception(Dropped(NO_REPLY))
            return
        self.used_lately = True
        self.received = b""
        self._status = status
        if isinstance(data, bytes):
            self._transport.write(data)
        else:
            self._transport.writelines(data)

    def abort(self) -> None:
        self.open = False
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.received += data
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self._read_loosely()
        if len(self.received) > MAX_REPLY_BYTES:
            self.cut_short(HttpError(f"the reply's headers are over {MAX_REPLY_BYTES} bytes"))

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        error = (HttpError if self.received else Dropped)(NO_REPLY)
        error.__cause__ = exc
        self.cut_short(error)

    def on_message_begin(self) -> None:
        if self._status is None:  # unasked for, and must not pass for the next request's reply
            self.abort()

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._finish(status, self._parser.should_keep_alive())

    def _read_loosely(self) -> None:
        """llhttp has given up on this connection, so nothing can tell where this reply ends."""
        if self._status is None or not b"HTTP/".startswith(self.received.lstrip()[:5]):
            self.cut_short(HttpError("the reply is not HTTP"))
        elif status := Reply(self.received).status:
            self._finish(status, keep=False)

    def _finish(self, status: int, keep: bool) -> None:
        if (waiting := self._status) is None:
            return
        unsent = self._transport.get_write_buffer_size()
        if unsent and status < 300:
            # A server may accept a request before reading it. Closing sends the rest, then ends the wait.
            self.open = False
            self._transport.close()
            return
        self._status = None
        if not waiting.done():
            waiting.set_result(status)
        if unsent or not keep:
            self.abort()

    def cut_short(self, error: HttpError) -> None:
        """Nothing more will be read. A reply whose headers are all in still counts."""
        self.abort()
        waiting, self._status = self._status, None
        if waiting is None or waiting.done():
            return
        if status := Reply(self.received).status:
            waiting.set_result(status)
        else:
            waiting.set_exception(error)
