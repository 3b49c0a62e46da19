"""Recurring work that the parent does on its connection."""

from typing import Protocol


class Duty(Protocol):
    due: float
    """When, on the monotonic clock, it next wants the connection."""

    async def reconnected(self) -> None: ...

    async def step(self) -> None: ...
