"""The webhook receiver of a fault run. A request counts as arrived only when its 200 is written whole."""

import asyncio
import re
import socket
import threading
import time
import zlib
from contextlib import suppress

OK = b"HTTP/1.1 200 OK\r\nx-padding: " + b"." * 200 + b"\r\ncontent-length: 0\r\n\r\n"
BUSY = b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\n\r\n"
HEADER = re.compile(rb"\r\n([\w-]+): *([^\r]*)")


class Webhook:
    def __init__(self, path):
        self.mood = "well"
        """Or "hanging", "trickling" or "failing"."""
        self._arrivals = path.open("ab", buffering=0)
        self._writers = set()
        self._reserved = socket.socket()  # keeps the port ours while nothing listens
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.url = "http://{}:{}".format(*self._reserved.getsockname())
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.open()

    def open(self):
        self._server = self._run(
            asyncio.start_server(self._serve, *self._reserved.getsockname(), backlog=1024)
        )

    def shut(self):
        """Connections break, and new ones are refused."""
        self._run(self._shut())

    def close(self):
        self.mood = "well"
        self.shut()
        self._run(asyncio.sleep(0.1))  # for the connections' tasks to end
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        for resource in (self._loop, self._reserved, self._arrivals):
            resource.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _shut(self):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        with suppress(OSError, asyncio.IncompleteReadError):
            while await self._answer(reader, writer):
                pass
        self._writers.remove(writer)
        writer.transport.abort()

    async def _answer(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        headers = {name.lower(): value for name, value in HEADER.findall(head)}
        body = await reader.readexactly(int(headers[b"content-length"]))
        if self.mood == "failing":
            writer.write(BUSY)
            return True
        sent = 0
        while self.mood in ("hanging", "trickling"):
            if self.mood == "trickling" and sent < 200:
                writer.write(OK[sent : sent + 1])
                sent += 1
            await asyncio.sleep(0.05)
            if reader.at_eof() or writer.is_closing():
                return False
        host = head.split(b" ")[1].lstrip(b"/")
        fields = headers[b"webhook-id"], headers.get(b"relay-key", b"-"), zlib.crc32(body), host
        self._arrivals.write(b"%b %b %d %b 0 %.4f\n" % (*fields, time.monotonic()))
        writer.write(OK[sent:])
        return True
