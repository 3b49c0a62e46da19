"""Cutting a batch down to what one request may carry."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def within(limit: int, items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Consecutive groups whose sizes add up to at most `limit`. A larger item is a group of its own."""
    group: list[T] = []
    total = 0
    for item in items:
        needed = size(item)
        if group and total + needed > limit:
            yield group
            group, total = [], 0
        group.append(item)
        total += needed
    if group:
        yield group
