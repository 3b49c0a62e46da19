"""Cleans up after a registered class that has `close`, `aclose` or `__exit__`."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing
from typing import Any


def closing_factory(cls: Any) -> Callable[..., Any] | None:
    """A generator that makes an instance and later closes it, or None if there is nothing to close.

    Only for a class: a function may hand out something that it shares with others.
    """
    if not isinstance(cls, type):
        return None
    method = next((name for name in ("aclose", "close") if _takes_no_arguments(cls, name)), None)

    def close(**needs: object) -> Iterator[object]:
        with closing(cls(**needs)) as made:
            yield made

    async def close_async(**needs: object) -> AsyncIterator[object]:
        made = cls(**needs)
        try:
            yield made
        finally:
            await getattr(made, str(method))()

    def enter(**needs: object) -> Iterator[object]:
        with (made := cls(**needs)):
            yield made

    async def enter_async(**needs: object) -> AsyncIterator[object]:
        async with (made := cls(**needs)):
            yield made

    if method:
        return close_async if method == "aclose" or inspect.iscoroutinefunction(cls.close) else close  # type: ignore[attr-defined]
    if hasattr(cls, "acquire"):  # entering a lock would take it
        return None
    return enter_async if hasattr(cls, "__aexit__") else enter if hasattr(cls, "__exit__") else None


def _takes_no_arguments(cls: type, method: str) -> bool:
    """A domain's own `close(ticket)` is not a clean-up."""
    try:
        inspect.signature(getattr(cls, method)).bind(None)
    except (AttributeError, TypeError):
        return False
    except ValueError:  # written in C, with no signature
        pass
    return True
