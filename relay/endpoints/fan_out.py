"""The destination of a route with `to = "endpoints:"`: it copies each message for its endpoints."""

import logging
from collections import Counter
from collections.abc import Sequence
from time import monotonic

from relay.destination import Destination
from relay.endpoints.link import Link
from relay.endpoints.options import EndpointOptions
from relay.errors import Interrupted, Unreachable
from relay.message import Message
from relay.options import RouteOptions

log = logging.getLogger("relay")

STEP = 4000
"""About so many copies are made in one statement, which holds up intake."""
TURN = 0.25
"""After so many seconds the rest of a batch is handed back, so that other tenants get their turns."""
MOST_WARNINGS = 100


class FanOut(Destination):
    batch_size = 256
    keeps_order = True

    def __init__(self, name: str, route: RouteOptions, options: EndpointOptions, link: Link) -> None:
        super().__init__(name, route, options)
        self._link = link
        self._warned: set[str] = set()

    async def send_batch(self, messages: Sequence[Message]) -> Sequence[BaseException | None]:
        left, done, turn_ends = _small_tenants_first(messages), 0, monotonic() + TURN
        rest: Exception = Interrupted()
        try:
            # Out of time, it still finishes the block that it has begun, or a probe would prove nothing.
            while left and (not done or monotonic() < turn_ends):
                seqs, ids = [message.seq for message in left], [message.id_text for message in left]
                [(done, untenanted)] = await self._link.run("endpoints_fan_out", self.name, seqs, ids, STEP)
                del left[:done]
                self._warn(untenanted or ())
        except Unreachable as error:
            rest = error
        results = dict.fromkeys(left, rest)
        return [results.get(message) for message in messages]

    def _warn(self, topics: Sequence[str]) -> None:
        for topic in topics:
            if topic not in self._warned and len(self._warned) < MOST_WARNINGS:
                self._warned.add(topic)
                log.warning(
                    "A message on %s reached no endpoint. Name one tenant in its header `tenant`.",
                    topic,
                    extra={"event": "endpoint.no_tenant", "route": self.name, "topic": topic},
                )


def _small_tenants_first(messages: Sequence[Message]) -> list[Message]:
    """A key's messages stay in their order, even if they have several tenants."""
    shares = Counter(message.tenant for message in messages)
    of_key = {message.key: shares[message.tenant] for message in messages if message.key is not None}
    return sorted(messages, key=lambda m: shares[m.tenant] if m.key is None else of_key[m.key])
