"""Posts each copy to its endpoint. Whatever an endpoint does, only its own messages wait."""

import random
import re
from collections.abc import Iterable
from http import HTTPStatus
from time import monotonic

from pool import current, redact
from relay.destination import Destination
from relay.destinations.http import HttpClient, HttpError, Proxy, Reply, Url
from relay.destinations.network import connect_timeout
from relay.destinations.webhook import Requests, failure
from relay.endpoints.addresses import Address, Resolver, is_allowed
from relay.endpoints.attempts import Attempts
from relay.endpoints.directory import Directory, Endpoint, Prepared
from relay.endpoints.health import is_about_the_message
from relay.endpoints.link import Link
from relay.endpoints.options import EndpointOptions
from relay.endpoints.sealing import Keyring, new_secret
from relay.errors import Cancelled, Reject, RelayError, SlowDown, Snooze, Unreachable
from relay.failures import describe
from relay.message import Message
from relay.options import RouteOptions

ID_LENGTH = 36
KEPT_OF_A_REPLY = 500
WAITING_BYTES = 256 << 20
"""For payloads in flight, beside the worker's own budget, which a few hung endpoints would use up."""
UNSEALING_RETRY = 10.0

is_id = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").fullmatch


class Delivery(Destination):
    fails_as_a_whole = False

    def __init__(
        self,
        name: str,
        route: RouteOptions,
        options: EndpointOptions,
        links: tuple[Link, Link],
        max_idle: int,
    ) -> None:
        """The first link is for what a request waits on, and the second for longer statements."""
        super().__init__(name, route, options)
        options.check_tls(in_use=True)
        Keyring(options.encryption_key)
        self._link = links[1]
        self._directory = Directory(links[0])
        self._attempts = Attempts(links[1])
        self._allowed = options.networks()
        self._waiting_bytes = 0
        self._proxy = Proxy.parse(options.proxy or "")
        self._client = HttpClient(
            options,
            connect_timeout=connect_timeout(route.timeout),
            reply_timeout=route.timeout,
            max_idle=max_idle,
            proxy=self._proxy,
            check_address=self._check_address,
            look_up=Resolver(),
        )

    def expect(self, messages: Iterable[Message]) -> None:
        for copy in messages:
            if is_id(id := copy.tenant or ""):
                self._directory.expect(id, copy)

    async def send(self, message: Message) -> None:
        headers, began = message.headers.copy(), monotonic()
        key = headers.pop("relay-key", None)
        id = headers.pop("tenant", None) or (message.key or "").removeprefix("endpoint:")
        endpoint = self._directory.if_fresh(id, message, began)
        if endpoint is None or endpoint.prepared is None:
            endpoint, began = await self._find(id, message), monotonic()
        prepared = endpoint.prepared
        body, status, error, reply = message.body, None, None, None
        try:
            if prepared is None:
                raise Unreachable("its URL must look like https://example.com/hooks")
            request = prepared.requests.with_fields(message, key, headers)
            if self._waiting_bytes < WAITING_BYTES:
                message.body = b""
            self._waiting_bytes += len(body)
            try:
                status, received = await self._client.send(prepared.origin, request)
            finally:
                self._waiting_bytes -= len(body)
                message.body = body
            if received.find(b"\r\n\r\n") != len(received) - 4:
                reply = _start_of(received, prepared.secrets)
            if status >= 300:
                error = failure(prepared.origin, status, received)
        except (Unreachable, HttpError) as raised:
            error = raised
        text = self._for_customers(error) if error else None
        details = (text, key if reply else None, reply) if text or reply else None
        self._attempts.add(
            (
                endpoint.id,
                message.id_text,
                message.topic,
                message.attempt,
                began,
                monotonic(),
                status,
                details,
            )
        )
        if len(id) > ID_LENGTH:  # a test has one attempt, and changes nothing
            if error:
                raise Cancelled(text)
        elif error and text:
            await self._fail(endpoint, message, status, error, text)
        elif endpoint.health.failing:
            await self._succeed(endpoint)

    async def close(self) -> None:
        self._client.close()
        try:
            await self._attempts.close()
        finally:
            self._directory.close()
            self._link.close()

    async def _find(self, tenant: str, copy: Message) -> Endpoint:
        """Returns it only if a request may go now."""
        id, _, test = tenant.partition(":")
        if not is_id(id):
            raise Reject("it is no endpoint's copy. Was this route's name once another route's?")
        endpoint = await self._directory.look_up(id, copy)
        if endpoint and not endpoint.sealed[0]:
            await self._directory.give_secret(id, self._keyring().seal(id, new_secret()))
            endpoint = await self._directory.look_up(id, copy)
        if endpoint is None:
            raise Cancelled(f"endpoint {id} was removed")
        wait = endpoint.health.held_until - monotonic()
        # With no secret still, an application's transaction has its row.
        if not endpoint.sealed[0] or (not test and (endpoint.disabled or wait > 0)):
            raise Snooze(after=max(wait, 0.1))
        try:
            endpoint.prepared = endpoint.prepared or self._prepare(endpoint)
        except RelayError as error:  # a missing key is no customer's fault, so it uses no attempt
            cause, _, fix = str(error).partition(". ")
            await self._directory.link.complain(cause, fix)
            raise Snooze(after=UNSEALING_RETRY) from None
        return endpoint

    def _prepare(self, endpoint: Endpoint) -> Prepared | None:
        keyring, (*sealed_secrets, sealed_headers) = self._keyring(), endpoint.sealed
        secrets = [keyring.open(endpoint.id, sealed) for sealed in sealed_secrets if sealed]
        headers = keyring.open_headers(endpoint.id, sealed_headers)
        try:
            url = Url.parse(endpoint.url)
        except ValueError:  # the table's own check is looser
            return None
        line = self._client.request_line("POST", url.origin)
        private = [url.target, url.target.partition("?")[0], *headers.values()]
        private += [value.rpartition(" ")[2] for value in headers.values()]  # a token without its "Bearer"
        requests = Requests(url, line, secrets, headers, format=self.options.format)
        return Prepared(url.origin, requests, [text for text in private if len(text) > 3])

    async def _fail(
        self, endpoint: Endpoint, copy: Message, status: int | None, error: Exception, text: str
    ) -> None:
        """The message keeps its slot during the report, so no claim comes between a failure and its hold."""
        health = endpoint.health
        if not is_about_the_message(error):
            health.fail(error, copy.attempt, self.route, monotonic(), random.random())
            await self._directory.report(endpoint, text, gone=status == HTTPStatus.GONE)
        elif endpoint.has_one_key:  # all its other messages wait behind this one
            health.failing = True
            await self._directory.report(endpoint, text)
        elif health.failing:
            await self._succeed(endpoint)
        if status == HTTPStatus.GONE:
            raise Snooze
        # `Unreachable` would stop every endpoint.
        raise error if is_about_the_message(error) or isinstance(error, SlowDown) else HttpError(text)

    async def _succeed(self, endpoint: Endpoint) -> None:
        endpoint.health.succeed()
        await self._directory.report(endpoint, None)

    def _keyring(self) -> Keyring:
        return Keyring(current(self.options).encryption_key)

    def _for_customers(self, error: Exception) -> str:
        """Less the proxy's address, and advice on settings that only the relay's operator has."""
        text = describe(error).partition(" Set ca_file")[0]
        return text.replace(f" through {self._proxy.origin}", "") if self._proxy else text

    def _check_address(self, address: Address) -> None:
        # Customers read this text, so it does not say what an inner name resolves to.
        if not is_allowed(address, self._allowed):
            raise Unreachable("the address is not public, and is not in allow_networks")


def _start_of(received: bytes, secrets: list[str]) -> str | None:
    text = Reply(received).body[: 20 * KEPT_OF_A_REPLY].decode(errors="replace")
    for secret in secrets:
        text = text.replace(secret, "***")
    return redact(text)[:KEPT_OF_A_REPLY].replace("\0", "\ufffd") or None
