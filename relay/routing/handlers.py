"""Python functions as destinations."""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import wraps
from typing import Any

from pool import Scopes, StartError, is_async
from relay.message import Message
from relay.routing.annotations import payload_reader

Deliver = Callable[[Any], Any]
"""Takes a message, or a list of them for a batch handler."""
Wrap = Callable[[Deliver, Scopes], Deliver]
"""Called once in each worker. Given an async function it returns one, and likewise a plain one."""


class Layer(IntEnum):
    """Where a wrapper goes, from the outside in. Dependencies are made inside them all."""

    REPLY = auto()
    OUTCOME = auto()
    """Sees every ending, even that of an attempt whose own process was killed."""
    ISOLATION = auto()
    """With `isolate`, the layers below this run in the attempt's process."""
    FRAMEWORK = auto()
    JOB = auto()
    MIDDLEWARE = auto()
    TRANSACTION = auto()
    BEFORE_COMMIT = auto()


@dataclass(frozen=True)
class HandlerOptions:
    batch: int | None = None
    """With this, the handler takes a list of up to so many messages."""

    def __post_init__(self) -> None:
        if self.batch is not None and self.batch < 1:
            raise ValueError("batch must be at least 1")


@dataclass(frozen=True)
class Handler:
    function: Callable[..., Any]
    options: Mapping[str, object]
    """As given to the decorator. Settings overrule them."""
    batch: int | None = None
    wrappers: tuple[tuple[Layer, Wrap], ...] = ()

    def __post_init__(self) -> None:
        name = getattr(self.function, "__name__", self.function)
        if _yields(self.function):
            raise StartError(f"The handler {name} has a `yield`, so calling it would run nothing. Remove it.")
        if not inspect.signature(self.function).parameters:
            raise StartError(f"The handler {name} needs a first parameter, for the message.")

    def with_options(self, options: HandlerOptions) -> "Handler":
        return replace(self, batch=options.batch)

    def wrapped(self, layer: Layer, wrap: Wrap) -> "Handler":
        """Within a layer, the wrapper that was added first is the outermost."""
        wrappers = sorted((*self.wrappers, (layer, wrap)), key=lambda wrapper: wrapper[0])
        return replace(self, wrappers=tuple(wrappers))

    @property
    def is_async(self) -> bool:
        return is_async(self.function)

    @property
    def given(self) -> object:
        """The type of what the relay passes as the first argument."""
        return list[Message] if self.batch else Message

    def bind(self, scopes: Scopes) -> Deliver:
        """A function of the message alone. One that needs nothing more is returned as it is."""
        read = None if self.batch else self._payload_reader()
        call = scopes.bind(self._reading(read) if read else self.function, self.given)
        for _, wrap in reversed(self.wrappers):
            call = wrap(call, scopes)
        return call

    def _reading(self, read: Callable[[Message], object]) -> Callable[..., Any]:
        function = self.function

        async def read_then_await(message: Message, /, **injected: object) -> object:
            return await function(read(message), **injected)

        def read_then_call(message: Message, /, **injected: object) -> object:
            return function(read(message), **injected)

        return wraps(function)(read_then_await if self.is_async else read_then_call)

    def _payload_reader(self) -> Callable[[Message], object] | None:
        """For a handler whose first parameter is annotated with the payload's own class."""
        annotation = next(iter(inspect.signature(self.function).parameters.values())).annotation
        if isinstance(annotation, str):
            namespace = getattr(inspect.unwrap(self.function), "__globals__", {})
            holder = type("Holder", (), {"__annotations__": {"first": annotation}})
            try:
                annotation = typing.get_type_hints(holder, namespace)["first"]
            except NameError as error:
                if annotation.rpartition(".")[2] == "Message":  # imported for type checkers only
                    return None
                raise StartError(f"The handler {self.function.__name__} cannot be read: {error}.") from None
        return payload_reader(annotation)


def taking_a_message(function: Callable[..., Any]) -> Callable[..., Any]:
    """A handler that calls `function`, whose annotated parameters are all injected, a Message too."""
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    if parameters and parameters[0].annotation is parameters[0].default is signature.empty:
        return function

    async def await_it(_: Message, /, **injected: object) -> object:
        return await function(**injected)

    def call_it(_: Message, /, **injected: object) -> object:
        return function(**injected)

    handler: Any = wraps(function)(await_it if is_async(function) else call_it)
    first = inspect.Parameter("_message", inspect.Parameter.POSITIONAL_ONLY)
    handler.__signature__ = signature.replace(parameters=[first, *parameters])
    return function if _yields(function) else handler  # which Handler refuses


def _yields(function: Callable[..., Any]) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
