"""What a scope with two injected services adds to one call. Exits 1 past the 10 µs target."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from pool.dependencies import Registry, Scopes

CALLS = 20_000
ROUNDS = 5
TARGET_MICROSECONDS = 10


class Engine:
    pass


class Session:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine


def open_session(engine: Engine) -> Iterator[Session]:
    yield Session(engine)


async def open_session_async(engine: Engine) -> AsyncIterator[Session]:
    yield Session(engine)


async def async_handler(message: int, engine: Engine, session: Session) -> None:
    pass


def plain_handler(message: int, engine: Engine, session: Session) -> None:
    pass


async def time_async(call: Callable[..., Any], *arguments: object) -> float:
    started = time.perf_counter()
    for _ in range(CALLS):
        await call(*arguments)
    return time.perf_counter() - started


def time_plain(call: Callable[..., Any], *arguments: object) -> float:
    started = time.perf_counter()
    for _ in range(CALLS):
        call(*arguments)
    return time.perf_counter() - started


async def added_microseconds(handler: Callable[..., Any], factory: Callable[..., Any]) -> float:
    registry = Registry()
    registry.singleton(Engine)
    registry.scoped(Session, factory)
    bound = Scopes(registry).bind(handler, int)

    async def best(*call: Any) -> float:
        if handler is async_handler:
            return min([await time_async(*call) for _ in range(ROUNDS)])
        return min([await asyncio.to_thread(time_plain, *call) for _ in range(ROUNDS)])

    return (await best(bound, 1) - await best(handler, 1, None, None)) / CALLS * 1e6


async def main() -> int:
    cases = {
        "async handler, class": (async_handler, Session),
        "async handler, async generator": (async_handler, open_session_async),
        "plain handler, class": (plain_handler, Session),
        "plain handler, generator": (plain_handler, open_session),
    }
    results = {name: await added_microseconds(*case) for name, case in cases.items()}
    for name, microseconds in results.items():
        print(f"{name:32}{microseconds:6.2f} µs")
    return int(max(results.values()) >= TARGET_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
