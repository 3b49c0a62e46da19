"""A route's webhook."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Literal, TypeVar

from pool import Secret, current
from relay.destination import Destination
from relay.destinations.batches import within
from relay.destinations.http import HttpClient, Proxy, Url
from relay.destinations.http.connection import Request
from relay.destinations.network import TlsOptions, connect_timeout
from relay.destinations.webhook.oauth import OAuthOptions, Tokens
from relay.destinations.webhook.replies import failure
from relay.destinations.webhook.requests import Format, Requests, check_headers, signing_key
from relay.destinations.webhook.targets import target_template
from relay.message import Message
from relay.options import RouteOptions

T = TypeVar("T")

# Leaves room for the envelopes under 1 MB, the usual limit of servers and proxies.
BATCH_PAYLOAD_BYTES = 512 * 1024


@dataclass(frozen=True)
class WebhookOptions(TlsOptions):
    secret: tuple[Secret, ...] = ()
    headers: dict[str, Secret] = field(default_factory=dict)
    method: Literal["POST", "PUT", "PATCH", "DELETE"] = "POST"
    format: Format = "plain"
    source: str = "outbox-relay"
    batch_size: int = 1
    proxy: Secret | None = None
    oauth2: OAuthOptions | None = None

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ValueError("batch_size must be at least 1")
        if self.batch_size > 1 and self.format != "plain":
            raise ValueError(f"format {self.format} has one event in a request, so batch_size must be 1")
        if not self.source:
            raise ValueError("source must not be empty")
        # Checked here, so that a bad value in a file that is read again leaves the last good one in use.
        check_headers(self.headers)
        for secret in self.secret:
            signing_key(secret)


class Webhook(Destination):
    Options = WebhookOptions

    def __init__(self, name: str, route: RouteOptions, options: WebhookOptions) -> None:
        super().__init__(name, route, options)
        self._url = url = Url.parse(route.to)
        self._target = target_template(url)
        if self._target and options.batch_size > 1:
            raise ValueError("an address with fields is one message's, so batch_size must be 1")
        self.batch_size = options.batch_size
        self._client = self._client_for(url)
        self._tokens: Tokens | None = None
        schemes = {url.origin.scheme}
        if options.oauth2:
            if url.authorization or "authorization" in map(str.lower, options.headers):
                raise ValueError("oauth2 writes the header authorization, so no password or header may")
            token_url = Url.parse(options.oauth2.token_url)
            self._tokens = Tokens(self._client_for(token_url), connect_timeout(route.timeout))
            schemes.add(token_url.origin.scheme)
        options.check_tls(in_use="https" in schemes)
        self._prepare(options, "")

    async def send(self, message: Message) -> None:
        if self._tokens:
            status, reply = await self._send_with_token(self._tokens, Requests.single, message)
        else:
            status, reply = await self._client.send(self._url.origin, self._requests().single(message))
        if status >= 300:
            raise failure(self._url.origin, status, reply)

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

    async def close(self) -> None:
        self._client.close()
        if self._tokens:
            self._tokens.close()

    async def _send_together(self, messages: Sequence[Message]) -> None:
        if self._tokens:
            status, reply = await self._send_with_token(self._tokens, Requests.batch, messages)
        else:
            status, reply = await self._client.send(self._url.origin, self._requests().batch(messages))
        if status >= 300:
            raise failure(self._url.origin, status, reply, alone=len(messages) == 1)

    async def _send_with_token(
        self, tokens: Tokens, write: Callable[[Requests, T], Request], what: T
    ) -> tuple[int, bytes]:
        """A token may be revoked before it expires, so after a 401 the request goes once more."""
        for _ in range(2):
            token = await tokens.get(current(self.options).oauth2 or self.options.oauth2)
            status, reply = await self._client.send(self._url.origin, write(self._requests(token), what))
            if status != HTTPStatus.UNAUTHORIZED:
                break
            tokens.refused(token)
        return status, reply

    def _requests(self, token: str = "") -> Requests:
        options = current(self.options)
        if options is not self._prepared_from or token is not self._token:
            self._prepare(options, token)
        return self._prepared

    def _prepare(self, now: WebhookOptions, token: str) -> None:
        """Only secrets and headers follow their files. A file that has become empty unsigns nothing."""
        options = self.options
        self._prepared = Requests(
            self._url,
            self._client.request_line(options.method, self._url.origin),
            now.secret or options.secret,
            now.headers | ({"authorization": Secret(f"Bearer {token}")} if token else {}),
            format=options.format,
            source=options.source,
            target=self._target,
        )
        self._prepared_from, self._token = now, token

    def _client_for(self, url: Url) -> HttpClient:
        return HttpClient(
            self.options,
            connect_timeout=connect_timeout(self.route.timeout),
            max_idle=self.route.concurrency,
            proxy=Proxy.chosen(self.options.proxy, url.origin),
        )
