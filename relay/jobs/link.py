"""The one connection on which a process's jobs read and save their checkpoints."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from relay.errors import Unreachable
from relay.options import RelayOptions
from relay.store.connection import Unavailable
from relay.store.database import Database, Row


class Link:
    """It has a thread of its own, so that handlers may call it from threads and from the loop alike."""

    def __init__(self, options: RelayOptions) -> None:
        self._database = Database(options.url, options.schema, options.database_timeout)
        self._turn = asyncio.Lock()
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="relay-jobs", daemon=True)
        self._thread.start()

    def submit(self, statement: str, *arguments: object) -> Future[list[Row]]:
        """The statement must be safe to repeat. A failure is `Unreachable`, which uses no attempt."""
        return asyncio.run_coroutine_threadsafe(self._execute(statement, arguments), self._loop)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _execute(self, statement: str, arguments: tuple[object, ...]) -> list[Row]:
        async with self._turn:
            try:
                if self._database.connected:
                    try:
                        return await self._database.all(statement, *arguments)
                    except Unavailable:
                        if self._database.connected:  # the server refused, and would again
                            raise
                await self._database.connect()
                return await self._database.all(statement, *arguments)
            except Unavailable as error:
                raise Unreachable(f"the database failed: {error}") from None

    async def _end(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        self._database.close()


def open_link(options: RelayOptions) -> Iterator[Link]:
    link = Link(options)
    yield link
    link.close()
