"""The destination of a route with `to = "endpoints:"`: it copies each message for its endpoints."""

import logging
import time
from collections.abc import Sequence

from relay.destination import Destination
from relay.endpoints.delivery import log_disabled
from relay.endpoints.directory import Directory
from relay.endpoints.options import EndpointOptions
from relay.message import Message
from relay.options import RouteOptions

log = logging.getLogger("relay")

STEP = 1000
"""Copies in one statement."""
REVIEW_EVERY = 60.0
MOST_WARNINGS = 100


class FanOut(Destination):
    batch_size = 256
    keeps_order = True

    def __init__(
        self, name: str, route: RouteOptions, options: EndpointOptions, directory: Directory
    ) -> None:
        super().__init__(name, route, options)
        self._directory = directory
        self._review_at = 0.0
        self._warned: set[str] = set()

    async def send_batch(self, messages: Sequence[Message]) -> Sequence[BaseException | None]:
        await self._disable_held()
        seqs, done, at_endpoint = [message.seq for message in messages], 0, None
        try:
            while done < len(seqs):
                [(more, at_endpoint, untenanted)] = await self._directory.run(
                    "endpoints_fan_out", self.name, seqs[done:], STEP, at_endpoint
                )
                done += more
                self._warn(untenanted or ())
        except Exception as error:
            return [None if nth < done else error for nth in range(len(seqs))]
        return [None] * done

    async def _disable_held(self) -> None:
        """Only new copies make a held endpoint's backlog grow, so this is the place to look."""
        if time.monotonic() >= self._review_at:
            limit, reason = self.options.disable_after, self.options.given_up
            self._review_at = time.monotonic() + min(REVIEW_EVERY, limit / 10)
            for (id,) in await self._directory.run("endpoints_give_up_held", self.name, limit, reason):
                log_disabled(id, reason)

    def _warn(self, topics: Sequence[str]) -> None:
        for topic in topics:
            if topic not in self._warned and len(self._warned) < MOST_WARNINGS:
                self._warned.add(topic)
                log.warning(
                    "A message on %s reached no endpoint. Name one tenant in its header `tenant`.",
                    topic,
                    extra={"event": "endpoint.no_tenant", "route": self.name, "topic": topic},
                )
