"""Posts each copy to its endpoint. Whatever an endpoint does, only its own run waits."""

import asyncio
import logging
import time
from functools import lru_cache
from http import HTTPStatus
from uuid import UUID

from relay.destination import Destination
from relay.destinations.http import HttpClient, HttpError, Origin, Url
from relay.destinations.network import connect_timeout
from relay.destinations.webhook import Requests, failure
from relay.endpoints.addresses import Address, Resolver, is_allowed
from relay.endpoints.directory import Directory, Endpoint
from relay.endpoints.options import EndpointOptions
from relay.endpoints.sealing import Keyring, new_secret
from relay.errors import Interrupted, Pause, Reject, Retry, SlowDown, Unreachable
from relay.failures import describe
from relay.message import Message
from relay.options import RouteOptions

log = logging.getLogger("relay")

PREPARED_ENDPOINTS = 10_000


def log_disabled(id: str, reason: str) -> None:
    text = "Endpoint %s is disabled: %s. Its backlog is kept. To go on, run: relay endpoints enable %s"
    log.warning(text, id, reason, id, extra={"event": "endpoint.disabled", "endpoint": id})


class Delivery(Destination):
    def __init__(
        self, name: str, route: RouteOptions, options: EndpointOptions, directory: Directory, max_idle: int
    ) -> None:
        super().__init__(name, route, options)
        options.check_tls(in_use=True)
        self._directory = directory
        self._keyring = Keyring(options.encryption_key)
        self._allowed = options.networks()
        self._prepared = lru_cache(PREPARED_ENDPOINTS)(self._prepare)
        self._client = HttpClient(
            options,
            connect_timeout=connect_timeout(route.timeout),
            max_idle=max_idle,
            check_address=self._check_address,
            look_up=Resolver(),
        )

    async def send(self, message: Message) -> None:
        endpoint = await self._directory.look_up(_endpoint_of(message))
        if endpoint is None:
            return  # it was removed, and is owed nothing
        if endpoint.disabled:
            raise Reject(f"endpoint {endpoint.id} is disabled")
        sealed = endpoint.sealed_secret or await self._first_secret(endpoint.id)
        signers = self._prepared(endpoint.id, endpoint.url, sealed, endpoint.sealed_previous_secret)
        began = time.monotonic()
        status, error = await self._post(signers, message)
        self._directory.record(endpoint.id, message, began, status, describe(error) if error else None)
        if error is None:
            return
        if status == HTTPStatus.GONE:
            await self._give_up(endpoint, "it answered 410 Gone")
        elif endpoint.failing_seconds >= self.options.disable_after:
            await self._give_up(endpoint, self.options.given_up)
        raise error

    async def close(self) -> None:
        self._client.close()
        await self._directory.close()

    async def _post(
        self, prepared: tuple[Origin, Requests] | None, copy: Message
    ) -> tuple[int | None, Exception | None]:
        """The error is never `Unreachable` or `Pause`, which would stop every endpoint."""
        if prepared is None:
            return None, HttpError("its URL must look like https://example.com/hooks")
        origin, requests = prepared
        headers = copy.headers.copy()
        key = headers.pop("relay-key", None)
        request = requests.single(Message(copy.topic, copy.body, key, headers, copy.binary, copy.id_text))
        try:
            async with asyncio.timeout(self.route.timeout):
                status, reply = await self._client.send(origin, request)
        except TimeoutError:
            return None, HttpError(f"{origin} did not answer within {self.route.timeout:g} s")
        except (Unreachable, HttpError) as error:
            return None, HttpError(str(error))
        if status < HTTPStatus.MULTIPLE_CHOICES:
            return status, None
        refusal = failure(origin, status, reply)
        if isinstance(refusal, SlowDown):
            return status, Retry(str(refusal), after=refusal.after)
        return status, HttpError(str(refusal)) if isinstance(refusal, Pause | Unreachable) else refusal

    def _prepare(self, id: str, url: str, *sealed: bytes | None) -> tuple[Origin, Requests] | None:
        secrets = [self._keyring.open(id, each) for each in sealed if each]
        try:
            parsed = Url.parse(url)
        except ValueError:  # the table's own check is looser
            return None
        return parsed.origin, Requests(parsed, self._client.request_line("POST", parsed.origin), secrets)

    async def _first_secret(self, id: str) -> bytes:
        sealed = self._keyring.seal(id, new_secret())
        if rows := await self._directory.run("endpoints_first_secret", id, sealed.hex()):
            return bytes(rows[0][0])
        await asyncio.sleep(0.1)  # another transaction has its row, which is worth no attempt
        raise Interrupted

    async def _give_up(self, endpoint: Endpoint, reason: str) -> None:
        if await self._directory.run("endpoints_give_up", endpoint.id, endpoint.url, reason):
            log_disabled(endpoint.id, reason)
            raise Reject(f"endpoint {endpoint.id} is disabled: {reason}")

    def _check_address(self, address: Address) -> None:
        # Customers read this text, so it does not say what an inner name resolves to.
        if not is_allowed(address, self._allowed):
            raise HttpError("the address is not public, and is not in allow_networks")


def _endpoint_of(copy: Message) -> str:
    try:
        return str(UUID((copy.key or "").removeprefix("endpoint:")))
    except ValueError:
        raise Reject("it is no endpoint's copy. Was this route's name once another route's?") from None
