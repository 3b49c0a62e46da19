"""Carries what the enqueuing code knows, such as its tenant or a request's id, in each message's headers."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from relay.errors import InvalidMessage

Hook = Callable[[], Mapping[str, str | None] | None]
H = TypeVar("H", bound=Hook)

hooks: list[Hook] = []


def on_enqueue(hook: H) -> H:
    """Each enqueue in this process calls `hook()`, and adds the headers that it returns.

    Headers that a message was given win, and one whose value is None is left out.
    """
    if hook not in hooks:
        hooks.append(hook)
    return hook


def carried() -> dict[str, str] | None:
    if not hooks:
        return None
    headers: dict[str, str] = {}
    for hook in hooks:
        if not isinstance(given := hook() or {}, Mapping):
            raise InvalidMessage(f"The on_enqueue hook {hook!r} must be plain, and return a dict or None.")
        headers |= {name: value for name, value in given.items() if value is not None}
    return headers
