"""Health checks, wherever they run."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pool.errors import describe

log = logging.getLogger("pool")

Probe = Callable[[], Awaitable[object]]


@dataclass(frozen=True)
class Check:
    name: str
    tags: tuple[str, ...]
    per: str
    function: Callable[..., Any]


async def run_checks(checks: Mapping[str, Probe], timeout: float) -> dict[str, bool]:
    """A check passes unless it returns something false other than None, raises or overruns."""

    async def passes(name: str, probe: Probe) -> bool:
        try:
            async with asyncio.timeout(timeout):
                result = await probe()
            return result is None or bool(result)
        except Exception as error:
            log.warning("The check %s failed: %s", name, describe(error), extra={"event": "health.failed"})
            return False

    results = await asyncio.gather(*(passes(name, probe) for name, probe in checks.items()))
    return dict(zip(checks, results, strict=True))
