"""A TCP proxy on loopback, between a host and its database, whose links can be cut, slowed or frozen."""

import asyncio
import contextlib
import threading
from urllib.parse import urlsplit


class Proxy:
    def __init__(self, url):
        self.target(url)
        self.refusing = False
        self.freezing_new_links = False
        self.cut_after = None
        """Bytes. The next request that holds them reaches the server, and its reply is lost."""
        self.freeze_after = None
        """Bytes. The next request that holds them reaches the server, and nothing follows it either way."""
        self.delay = 0.0
        """Seconds that each piece waits, in each direction."""
        self.links_asked_for = 0
        self._links = set()
        self._frozen = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        address = urlsplit(url)
        user = address.netloc.rpartition("@")[0]
        port = self._server.sockets[0].getsockname()[1]
        self.url = address._replace(netloc=f"{user}@127.0.0.1:{port}", query="sslmode=disable").geturl()

    def target(self, url):
        """Where new connections go."""
        self._address = urlsplit(url).hostname, urlsplit(url).port or 5432

    def cut(self):
        self._loop.call_soon_threadsafe(lambda: [link.cancel() for link in self._links])

    def freeze(self, *, new_links_too):
        """The sockets stay open, and nothing more gets through them."""
        self.freezing_new_links = new_links_too
        self._frozen = set(self._links.copy())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close(self):
        self._server.close()
        links = [task for task in asyncio.all_tasks() if task is not asyncio.current_task()]
        for link in links:
            link.cancel()
        await asyncio.gather(*links, return_exceptions=True)

    async def _serve(self, client_reader, client_writer):
        link, writers = asyncio.current_task(), [client_writer]
        self._links.add(link)
        self.links_asked_for += 1
        if self.freezing_new_links:
            self._frozen.add(link)
        doomed = False

        async def forward(reader, writer, is_request):
            nonlocal doomed
            while data := await reader.read(65536):
                if self.delay:
                    await asyncio.sleep(self.delay)
                if is_request and self.freeze_after and self.freeze_after in data:
                    self.freeze_after = None
                    self._frozen.add(link)
                    writer.write(data)
                if is_request and self.cut_after and self.cut_after in data:
                    self.cut_after, doomed = None, True
                if doomed and not is_request:
                    if data.endswith(b"Z\0\0\0\5I"):  # ReadyForQuery: it has committed
                        break
                elif link not in self._frozen:
                    writer.write(data)
                    await writer.drain()
            if link not in self._frozen:
                link.cancel()

        try:
            with contextlib.suppress(OSError, asyncio.CancelledError):
                if not self.refusing:
                    server_reader, server_writer = await asyncio.open_connection(*self._address)
                    writers.append(server_writer)
                    await asyncio.gather(
                        forward(client_reader, server_writer, True),
                        forward(server_reader, client_writer, False),
                    )
        finally:
            self._links.discard(link)
            self._frozen.discard(link)
            for writer in writers:
                writer.transport.abort()
