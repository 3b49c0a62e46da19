"""Builds dependencies, and cleans them up in reverse."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from functools import wraps
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Self, TypeVar

from pool.dependencies.graph import Graph, Needs, Node, is_async, name_of, refuse_scoped
from pool.dependencies.registry import Registry
from pool.errors import DependencyError
from pool.logs import log_context

T = TypeVar("T")
log = logging.getLogger("pool.dependencies")

_MISSING: Any = object()


class Scopes:
    """Holds the singletons of one event loop, and opens scopes."""

    def __init__(self, registry: Registry, builtins: Mapping[Any, object] = {}) -> None:
        self._providers, self._singletons = registry.resolved({Scopes: self, **builtins})
        self._instances = tuple(self._singletons)
        self._graph = Graph(self._providers, self._instances)
        self._root = Scope(self, {})
        self._locks: dict[object, asyncio.Lock] = {}
        self._loop = _running_loop()
        self._closed = False

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """Where async dependencies live, for a thread that has async work to hand over."""
        self._loop = self._loop or asyncio.get_running_loop()
        return self._loop

    def scope(self) -> "Scope":
        """`async with scopes.scope() as scope: await scope.get(Session)`"""
        return Scope(self, {})

    def bind(self, fn: Callable[..., Any], *given: object) -> Callable[..., Any]:
        """`fn`, taking only arguments of the `given` types. The rest come from a new scope for each call."""
        needs = Graph(self._providers, self._instances, given).needs(fn, skip=len(given))
        if not needs:
            return fn
        self._loop = self._loop or _running_loop()

        @wraps(fn)
        async def call(*arguments: object) -> object:
            async with Scope(self, dict(zip(given, arguments, strict=True))) as scope:
                return await fn(*arguments, **await scope._arguments(needs))

        @wraps(fn)
        def call_on_this_thread(*arguments: object) -> object:
            scope = _ThreadScope(self, dict(zip(given, arguments, strict=True)))
            try:
                result = fn(*arguments, **_run_inline(scope._arguments(needs)))
                if type(result) is CoroutineType:  # an async function behind a plain decorator
                    result = _run_inline(scope._on_loop(result))
            except BaseException as error:
                _run_inline(scope.__aexit__(type(error), error, None))
                raise
            _run_inline(scope.__aexit__(None, None, None))
            return result

        return call if is_async(fn) else call_on_this_thread

    async def get(self, cls: type[T]) -> T:
        """A singleton or an instance."""
        needs = (("value", self._graph.node(cls)),)
        refuse_scoped(needs, (Scopes,))
        value: T = (await self._root._arguments(needs))["value"]
        return value

    async def create(self, cls: Callable[..., T], extra: Mapping[Any, object] = {}) -> T:
        """Constructs something that lasts, such as a service. `extra` is for its own parameters alone."""
        needs = Graph(self._providers, (*self._instances, *extra)).needs(cls)
        refuse_scoped(needs, (cls,))
        own = {name: extra[node.key] for name, node in needs if node.key in extra}
        return cls(**own, **await self._root._arguments(tuple(need for need in needs if need[0] not in own)))

    async def aclose(self) -> None:
        """Cleans up the singletons, last made first. One that fails is logged, and the rest still run."""
        self._closed = True
        while self._root._open:
            node, generator = self._root._open.pop()
            try:
                await _finish(node, generator, None)
            except Exception:
                log.exception(
                    "Cleaning up %s failed", name_of(node.key), extra={"event": "dependency.failed"}
                )

    async def _singleton(self, node: Node) -> object:
        async with self._locks.setdefault(node.key, asyncio.Lock()):
            if node.key not in self._singletons:
                if self._closed:
                    raise DependencyError(f"{name_of(node.key)} was asked for after the host had stopped.")
                # Tasks that the factory starts must not log as the message that happened to come first.
                token = log_context.set(None)
                try:
                    self._singletons[node.key] = await self._root._make(node)
                finally:
                    log_context.reset(token)
            return self._singletons[node.key]


class Scope:
    """One unit of work. Leaving it cleans up what it made, as nested `with` blocks would."""

    __slots__ = ("_lock", "_made", "_open", "_scopes")

    def __init__(self, scopes: Scopes, made: dict[object, object]) -> None:
        self._scopes = scopes
        self._made = made
        self._open: list[tuple[Node, Any]] = []
        self._lock: asyncio.Lock | None = None

    async def get(self, cls: type[T]) -> T:
        if _MISSING in self._made:
            raise DependencyError(f"{name_of(cls)} was asked of a scope that has ended.")
        self._lock = self._lock or asyncio.Lock()
        async with self._lock:  # tasks that share a scope share what it makes
            value: T = (await self._arguments((("value", self._scopes._graph.node(cls)),)))["value"]
        return value

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._made[_MISSING] = None
        latest = error
        while self._open:
            node, generator = self._open.pop()
            try:
                finishing = _finish(node, generator, latest)
                await (self._on_loop(finishing) if node.is_async else finishing)
            except BaseException as failure:
                latest = failure
        if latest is not error and latest is not None:
            raise latest

    async def _arguments(self, needs: Needs) -> dict[str, Any]:
        arguments = {}
        for name, node in needs:
            if node.lifetime == "singleton":
                value = self._scopes._singletons.get(node.key, _MISSING)
                if value is _MISSING:
                    value = await self._on_loop(self._scopes._singleton(node))
            elif node.lifetime == "transient":
                value = await self._make(node)
            elif (value := self._made.get(node.key, _MISSING)) is _MISSING:
                value = self._made[node.key] = await self._make(node)
            arguments[name] = value
        return arguments

    async def _make(self, node: Node) -> object:
        assert node.factory is not None
        made = node.factory(**await self._arguments(node.needs)) if node.needs else node.factory()
        if not node.is_generator:
            return await self._on_loop(made) if type(made) is CoroutineType else made
        if type(made) not in (GeneratorType, AsyncGeneratorType):  # decorated with contextmanager
            made = _entered_async(made) if node.is_async else _entered(made)
        value = await self._on_loop(_first(made)) if node.is_async else next(made, _MISSING)
        if value is _MISSING:
            raise DependencyError(f"The factory for {name_of(node.key)} ended without yielding.")
        self._open.append((node, made))
        return value

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        return work


class _ThreadScope(Scope):
    """Never suspends: it hands async work and singletons to the loop, and blocks until they are done."""

    __slots__ = ()

    async def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        loop = self._scopes._loop
        if loop is None or loop.is_closed() or loop is _running_loop():
            work.close()
            raise DependencyError("Call a plain function with dependencies on a thread, while the host runs.")
        return asyncio.run_coroutine_threadsafe(work, loop).result()


async def _finish(node: Node, generator: Any, error: BaseException | None) -> None:
    """Runs a factory past its `yield`. Catching `error` there does not make the work a success."""
    try:
        if node.is_async:
            await (generator.asend(None) if error is None else generator.athrow(error))
        elif error is None:
            if next(generator, _MISSING) is _MISSING:
                return
        else:
            generator.throw(error)
    except (StopIteration, StopAsyncIteration):
        return
    except BaseException as raised:
        if raised is error:
            return
        raise
    raise DependencyError(f"The factory for {name_of(node.key)} must yield only once.")


async def _first(generator: AsyncIterator[object]) -> object:
    return await anext(generator, _MISSING)


def _entered(manager: Any) -> Iterator[object]:
    with manager as value:
        yield value


async def _entered_async(manager: Any) -> AsyncIterator[object]:
    async with manager as value:
        yield value


def _run_inline(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("A thread's scope never suspends.")


def _running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None
