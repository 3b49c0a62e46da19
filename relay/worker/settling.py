"""Lets a feature write its own records of finished work, ahead of the settle that would forget that work."""

from collections.abc import Awaitable, Callable

from relay.store.database import Database


class BeforeSettle:
    """A feature that needs this registers it as a singleton."""

    def __init__(self) -> None:
        self._writers: list[Callable[[Database], Awaitable[object]]] = []

    def add(self, write: Callable[[Database], Awaitable[object]]) -> None:
        """`write` runs on the worker's connection, once a settlement is collected and before each send."""
        self._writers.append(write)

    async def __call__(self, database: Database) -> None:
        for write in self._writers:
            await write(database)
