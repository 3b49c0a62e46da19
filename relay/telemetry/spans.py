"""An OpenTelemetry span around each attempt. Imported only where the app has imported OpenTelemetry."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from inspect import isawaitable
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from relay.failures import describe
from relay.message import Message
from relay.telemetry.propagation import w3c

Function = Callable[[Any], Any]

_TRACE_HEADERS = ("traceparent", "tracestate")


def has_provider() -> bool:
    """Libraries import the API too. Only an app that has set a provider wants spans."""
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


class Spans:
    def __init__(self, route: str, *, sends: bool) -> None:
        self._tracer = trace.get_tracer("outbox-relay")
        self._sends = sends
        operation = "send" if sends else "process"
        self._name = f"{operation} {route}"
        self._kind = SpanKind.PRODUCER if sends else SpanKind.CONSUMER
        self._attributes = {
            "messaging.system": "outbox-relay",
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "relay.route": route,
        }

    def around(self, function: Function, *, on_threads: bool) -> Function:
        async def await_it(given: Message | list[Message]) -> object:
            return await _awaited(self._start(given), lambda: function(given), isinstance(given, list))

        def call_it(given: Message | list[Message]) -> object:
            span, is_batch = self._start(given), isinstance(given, list)
            try:
                with _current(span):
                    result = function(given)
            except BaseException as error:
                _end(span, error)
                raise
            if isawaitable(result):  # an async function behind a plain decorator
                return _awaited(span, lambda: result, is_batch)
            _end(span, _first_failure(result) if is_batch else None)
            return result

        return call_it if on_threads else await_it

    def around_each(self, send_batch: Function) -> Function:
        """A destination's batch is the relay's own idea, so each message keeps to its own trace."""

        async def send(messages: list[Message]) -> object:
            spans = [self._start(message) for message in messages]
            results: Any = None
            try:
                results = await send_batch(messages)
            except BaseException as error:
                results = [error] * len(spans)
                raise
            finally:
                fits = isinstance(results, Sequence) and len(results) == len(spans)
                for nth, span in enumerate(spans):
                    _end(span, results[nth] if fits else None)
            return results

        return send

    def _start(self, given: Message | list[Message]) -> Span:
        if isinstance(given, list):
            origins = [trace.get_current_span(_origin(message)).get_span_context() for message in given]
            links = [Link(origin) for origin in origins if origin.is_valid]
            size = {"messaging.batch.message_count": len(given)}
            return self._tracer.start_span(self._name, Context(), self._kind, self._attributes | size, links)
        own: dict[str, str | int] = {
            "messaging.message.id": given.id_text,
            "messaging.destination.name": given.topic,
            "relay.attempt": given.attempt,
        }
        span = self._tracer.start_span(self._name, _origin(given), self._kind, self._attributes | own)
        if self._sends:
            for name in [name for name in given.headers if name.lower() in _TRACE_HEADERS]:
                del given.headers[name]
            w3c().inject(given.headers, trace.set_span_in_context(span))
        return span


def _origin(message: Message) -> Context:
    return w3c().extract({name.lower(): value for name, value in message.headers.items()}, Context())


def _current(span: Span) -> AbstractContextManager[Span]:
    # The library would record an exception's text as it is, secrets and all.
    return trace.use_span(span, record_exception=False, set_status_on_exception=False)


async def _awaited(span: Span, begin: Callable[[], Awaitable[object]], is_batch: bool) -> object:
    try:
        with _current(span):
            result = await begin()
    except BaseException as error:
        _end(span, error)
        raise
    _end(span, _first_failure(result) if is_batch else None)
    return result


def _first_failure(results: object) -> object:
    return next(filter(None, results), None) if isinstance(results, Sequence) else None


def _end(span: Span, failure: object) -> None:
    if isinstance(failure, BaseException):
        span.set_attribute("error.type", type(failure).__qualname__)
        span.set_status(StatusCode.ERROR, describe(failure))
    span.end()
