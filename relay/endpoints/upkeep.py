"""The parent's duties for a route's endpoints."""

import logging
from time import monotonic
from uuid import UUID

from relay.endpoints.directory import log_disabled
from relay.endpoints.options import EndpointOptions
from relay.store.database import Database

log = logging.getLogger("relay")

EVERY = 1.0
STEP = 1000
PRUNE_EVERY = 60.0
PRUNE_STEP = 5000
FIRST_ID = str(UUID(int=0))


async def all_tended(route: str, database: Database) -> bool:
    """For `until_empty`: whether nothing is left to retry or recover."""
    return not await database.all("endpoints_untended", route)


class _EndpointsDuty:
    def __init__(self, database: Database, route: str, options: EndpointOptions) -> None:
        self.due = 0.0
        self._database = database
        self._route = route
        self._options = options

    async def reconnected(self) -> None:
        pass


class EndpointChores(_EndpointsDuty):
    """Retries, recovers or clears up after endpoints that were enabled, moved or removed, in turns."""

    _untended: tuple[str, ...] = ()
    _look_at = 0.0

    async def step(self) -> None:
        if monotonic() >= self._look_at:
            self._look_at = monotonic() + EVERY
            found = [id for (id,) in await self._database.all("endpoints_untended", self._route)]
            self._untended = tuple(dict.fromkeys([*self._untended, *found]))
        if self._untended:
            id, self._untended = self._untended[0], self._untended[1:]
            if (await self._database.one("endpoints_tend", id, STEP))[0]:
                self._untended += (id,)
        self.due = 0.0 if self._untended else self._look_at


class EndpointReview(_EndpointsDuty):
    """Tells of endpoints that keep failing, and in the end disables them."""

    async def step(self) -> None:
        self.due, options = monotonic() + EVERY, self._options
        reason = f"it failed for {options.disable_after / 3600:.3g} hours"
        limits = options.notify_after, options.disable_after
        for id, event, cause in await self._database.all("endpoints_review", self._route, *limits, reason):
            if event == "disabled":
                log_disabled(id, cause)
            else:
                log.warning(
                    "Endpoint %s is failing: %s",
                    id,
                    cause,
                    extra={"event": "endpoint.failing", "endpoint": id},
                )


class EndpointRetention(_EndpointsDuty):
    """Deletes old attempts, and notes of missed messages that are no longer retained."""

    _at_endpoint: str | None = None

    async def step(self) -> None:
        keep = self._options.keep_attempts
        [self._at_endpoint] = await self._database.one(
            "endpoints_prune", self._route, keep, PRUNE_STEP, self._at_endpoint or FIRST_ID
        )
        self.due = 0.0 if self._at_endpoint else monotonic() + min(PRUNE_EVERY, max(keep / 10, EVERY))
