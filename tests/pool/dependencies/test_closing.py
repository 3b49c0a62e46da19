import asyncio

import pytest

from pool.dependencies import Registry, Scopes

done = []


class Closes:
    def close(self):
        done.append("closed")


class ClosesAsync:
    async def close(self):
        done.append("closed")


class Exits:
    def __enter__(self):
        done.append("entered")

    def __exit__(self, *_):
        done.append("exited")


class ExitsAsync:
    async def __aenter__(self):
        done.append("entered")

    async def __aexit__(self, *_):
        done.append("exited")


class Tickets:
    def close(self, ticket):
        done.append("closed")


@pytest.mark.parametrize("lifetime", ["singleton", "scoped"])
@pytest.mark.parametrize(
    ("cls", "factory", "expected"),
    [
        (Closes, None, ["closed"]),
        (ClosesAsync, None, ["closed"]),
        (Exits, None, ["entered", "exited"]),
        (ExitsAsync, None, ["entered", "exited"]),
        (Tickets, None, []),
        (Closes, lambda: Closes(), []),  # a function may hand out what it shares
    ],
)
async def test_a_registered_class_is_cleaned_up(lifetime, cls, factory, expected):
    done.clear()
    getattr(registry := Registry(), lifetime)(cls, factory)
    scopes = Scopes(registry)
    async with scopes.scope() as scope:
        assert isinstance(await scope.get(cls), cls)
        assert done == expected[:-1]
    await scopes.aclose()
    assert done == expected


async def test_a_registered_lock_is_not_taken():
    (registry := Registry()).singleton(asyncio.Lock)
    assert not (await Scopes(registry).get(asyncio.Lock)).locked()
