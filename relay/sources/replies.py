"""Sends a handler's return value to the RabbitMQ queue that the request named."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, cast
from uuid import uuid5

from pool import BackgroundService, Secret, is_async
from relay.destinations import rabbitmq as destination
from relay.destinations.link import BrokerError
from relay.errors import InvalidMessage, Reject
from relay.message import Message
from relay.options import RouteOptions
from relay.payloads import encode
from relay.producer.columns import BINARY
from relay.routing.handlers import Handler, Layer
from relay.routing.routes import Route
from relay.sources.rabbitmq import REPLY_VIA, RabbitMQ
from relay.sources.source import Source

log = logging.getLogger("relay")

MOST_UNSENT = 1000


class Repliers:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = [source for source in sources if isinstance(source, RabbitMQ)]
        self.all: list[Replier] = []

    def added_to(self, route: Route) -> Route:
        """Leaves alone a route that no request can reach, and a handler that says it returns nothing."""
        handler, patterns = route.target, route.options.topics
        if not isinstance(handler, Handler) or handler.batch:
            return route
        if inspect.signature(handler.function).return_annotation in (None, "None"):
            return route
        topics = [source.rows.fixed_topic for source in self._sources]
        if not any(topic is None or fnmatchcase(topic, pattern) for topic in topics for pattern in patterns):
            return route
        self.all.append(replier := Replier(route, self._sources))
        return replace(route, target=handler.wrapped(Layer.REPLY, replier))


class Replier:
    """A request is acknowledged only once the broker has confirmed its reply."""

    def __init__(self, route: Route, sources: Sequence[RabbitMQ]) -> None:
        self._route = route
        self._sources = {source.name: source for source in sources}
        self._brokers: dict[str, destination.RabbitMQ] = {}
        self._unsent: dict[int, Message] = {}
        """By the request's seq, so that waiting for the broker does not run the handler over and over."""

    def __call__(self, call: Callable[[Message], Any], scopes: object) -> Callable[[Message], Any]:
        def answer(request: Message) -> Any:
            """On a thread, what it returns is awaited on the worker's loop."""
            if REPLY_VIA not in request.headers:
                return call(request)
            deadline = time.monotonic() + self._route.options.timeout
            reply = self._unsent.pop(request.seq, None)
            return self._reply(request, reply, None if reply else call(request), deadline)

        async def answer_on_the_loop(request: Message) -> Any:
            return await answer(request)

        return answer_on_the_loop if is_async(call) else answer

    async def close(self) -> None:
        await asyncio.gather(*(broker.close() for broker in self._brokers.values()))

    async def _reply(self, request: Message, reply: Message | None, result: object, deadline: float) -> None:
        if reply is None:
            result = await result if inspect.isawaitable(result) else result
            if result is None:
                return
            reply = _reply_to(request, result, self._route.name)
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                [error] = await self._broker(request.headers[REPLY_VIA]).send_batch([reply])
            if isinstance(error, BrokerError) and str(error).startswith("NO_ROUTE"):
                # Its client has left, or uses direct reply-to, for which RabbitMQ says this on success too.
                log.debug("No queue took the reply", extra={"event": "reply.unrouted"})
            elif error:
                raise error
        except Reject:
            raise
        except BaseException:
            self._unsent[request.seq] = reply
            if len(self._unsent) > MOST_UNSENT:
                self._unsent.pop(min(self._unsent.copy()), None)  # handlers' threads remove entries too
            raise

    def _broker(self, name: str) -> destination.RabbitMQ:
        if name not in self._brokers:
            if (source := self._sources.get(name)) is None:
                raise BrokerError(f"its reply needs [sources.{name}], which this host does not have")
            tls = source.options
            self._brokers[name] = destination.RabbitMQ(
                name,
                RouteOptions(to=cast(Secret, source.address), timeout=self._route.options.timeout),
                destination.RabbitMQOptions(
                    tls.ca_file, tls.cert_file, tls.key_file, tls.tls_verify, routing_key="{key}"
                ),
            )
        return self._brokers[name]


class Replies(BackgroundService):
    """Closes a worker's connections for replies, after its drain."""

    def __init__(self, repliers: Repliers) -> None:
        self._repliers = repliers.all

    async def stop(self) -> None:
        await asyncio.gather(*(replier.close() for replier in self._repliers))


def _reply_to(request: Message, result: object, route: str) -> Message:
    try:
        body = bytes(result) if isinstance(result, BINARY) else encode(result)
    except InvalidMessage as error:
        raise Reject(f"The handler's reply cannot be sent. {error}") from None
    headers = request.headers
    correlation = headers.get("correlation-id", headers.get("source-id"))
    return Message(
        request.topic,
        body,
        key=headers.get("reply-to"),
        headers={} if correlation is None else {"correlation-id": correlation},
        binary=isinstance(result, BINARY),
        id_text=str(uuid5(request.id, route)),
    )
