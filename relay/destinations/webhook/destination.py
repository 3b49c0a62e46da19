"""A route's webhook."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from pool import Secret
from relay.destination import Destination
from relay.destinations.batches import within
from relay.destinations.http import HttpClient, Url
from relay.destinations.network import TlsOptions, connect_timeout
from relay.destinations.webhook.replies import failure
from relay.destinations.webhook.requests import Requests
from relay.message import Message
from relay.options import RouteOptions

# Leaves room for the envelopes under 1 MB, the usual limit of servers and proxies.
BATCH_PAYLOAD_BYTES = 512 * 1024


@dataclass(frozen=True)
class WebhookOptions(TlsOptions):
    secret: tuple[Secret, ...] = ()
    headers: dict[str, Secret] = field(default_factory=dict)
    format: Literal["plain", "cloudevents"] = "plain"
    source: str = "outbox-relay"
    batch_size: int = 1

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ValueError("batch_size must be at least 1")
        if self.batch_size > 1 and self.format == "cloudevents":
            raise ValueError("CloudEvents' binary mode has one event in a request, so batch_size must be 1")
        if not self.source:
            raise ValueError("source must not be empty")


class Webhook(Destination):
    Options = WebhookOptions

    def __init__(self, name: str, route: RouteOptions, options: WebhookOptions) -> None:
        super().__init__(name, route, options)
        url = Url.parse(route.to)
        options.check_tls(in_use=url.origin.scheme == "https")
        source = options.source if options.format == "cloudevents" else None
        self.batch_size = options.batch_size
        self._origin = url.origin
        self._requests = Requests(url, options.secret, options.headers, cloudevents_source=source)
        self._client = HttpClient(
            options, connect_timeout=connect_timeout(route.timeout), max_idle=route.concurrency
        )

    async def send(self, message: Message) -> None:
        status, reply = await self._client.post(self._origin, self._requests.single(message))
        if status >= 300:
            raise failure(self._origin, status, reply)

    async def send_batch(self, messages: Sequence[Message]) -> Sequence[BaseException | None]:
        # A retry travels alone, so that one bad message cannot keep failing its neighbours.
        groups = [[message] for message in messages if message.attempt > 1]
        fresh = (message for message in messages if message.attempt <= 1)
        groups += within(BATCH_PAYLOAD_BYTES, fresh, lambda message: len(message.body))
        outcomes = await asyncio.gather(*map(self._send_together, groups), return_exceptions=True)
        results = {
            message: outcome for group, outcome in zip(groups, outcomes, strict=True) for message in group
        }
        return [results[message] for message in messages]

    async def _send_together(self, messages: Sequence[Message]) -> None:
        status, reply = await self._client.post(self._origin, self._requests.batch(messages))
        if status >= 300:
            raise failure(self._origin, status, reply, alone=len(messages) == 1)

    async def close(self) -> None:
        self._client.close()
