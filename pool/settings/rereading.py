"""`pool.current`: a setting as its files have it now."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_readers: dict[int, Callable[[], Any]] = {}


def current(value: T) -> T:
    """A secret or an options object from the settings, read again if one of their files has changed.

    The answer is the same object until then. A value that did not come from settings is returned as it is.
    """
    reader = _readers.get(id(value))
    latest = reader and reader()
    return value if latest is None else latest


def remember(value: object, reader: Callable[[], Any]) -> None:
    """`reader` gives the value's successor, or None while there is none."""
    with suppress(TypeError):  # a class with slots cannot be followed
        weakref.finalize(value, _readers.pop, id(value), None).atexit = False
        _readers[id(value)] = reader
