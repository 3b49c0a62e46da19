"""Works out, and checks, what a function needs. Nothing is built here."""

import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pool.dependencies.closing import closing_factory
from pool.errors import DependencyError

Lifetime = Literal["singleton", "scoped", "transient"]
Needs = tuple[tuple[str, "Node"], ...]

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True, slots=True)
class Provider:
    lifetime: Lifetime
    factory: Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Node:
    """A type, with how it is made. One that is handed in ready-made has no factory."""

    key: object
    lifetime: Lifetime
    factory: Callable[..., Any] | None = None
    needs: Needs = ()
    is_async: bool = False
    is_generator: bool = False
    scoped_by: tuple[object, ...] = ()  # the chain from here to something that lasts only for a scope


class Graph:
    """`instances` exist for the whole process, and `given` for one scope. `absent` has advice by type."""

    def __init__(
        self,
        providers: Mapping[object, Provider],
        instances: Collection[object],
        given: Collection[object] = (),
        absent: Mapping[object, str] = {},
    ) -> None:
        self._providers = providers
        self._absent = absent
        self._nodes = {key: Node(key, "singleton") for key in instances}
        self._nodes |= {key: Node(key, "scoped", scoped_by=(key,)) for key in given}

    def node(self, key: object, chain: tuple[object, ...] = ()) -> Node:
        if key in self._nodes:
            return self._nodes[key]
        if key in chain and key in self._providers:
            raise DependencyError(f"{name_of(key)} depends on itself: {_show(*chain, key)}.")
        if key not in self._providers:
            advice = self._absent.get(key, "Register it with singleton, scoped, transient or instance.")
            raise DependencyError(f"Nothing provides {name_of(key)}: {_show(*chain, key)}. {advice}")
        lifetime, factory = self._providers[key].lifetime, self._providers[key].factory
        needs = self.needs(factory, chain=(*chain, key))
        if lifetime == "singleton":
            refuse_scoped(needs, (*chain, key))
        held = next((need.scoped_by for _, need in needs if need.scoped_by), ())
        scoped_by = (key,) if lifetime == "scoped" else held and (key, *held)
        inner = _innermost(factory)
        async_generator = inspect.isasyncgenfunction(inner)
        is_generator = async_generator or inspect.isgeneratorfunction(inner)
        if closing := closing_factory(factory):
            factory, is_generator, async_generator = closing, True, inspect.isasyncgenfunction(closing)
        awaited = async_generator or is_async(factory)
        node = Node(key, lifetime, factory, needs, awaited, is_generator, scoped_by)
        self._nodes[key] = node
        return node

    def needs(self, fn: Callable[..., Any], *, skip: int = 0, chain: tuple[object, ...] = ()) -> Needs:
        """What to pass to `fn`, by name, after the `skip` arguments that its caller passes."""
        chain = chain or (fn,)
        try:
            signature = inspect.signature(fn)
        except ValueError:  # built-in types such as dict describe no parameters
            return ()
        try:
            passed = signature.bind_partial(*[None] * skip).arguments
        except TypeError:
            raise DependencyError(f"{name_of(fn)} must take {skip} positional argument(s) first.") from None
        needs = []
        for name, parameter in signature.parameters.items():
            if name in passed or parameter.kind in _VARIADIC:
                continue
            required = parameter.default is parameter.empty
            try:
                key = self._key(fn, parameter)
            except TypeError as error:
                if required:
                    problem = f"Cannot inject `{name}` of {name_of(fn)}: {error} ({_show(*chain)})."
                    raise DependencyError(problem) from None
                continue
            if required or self._provides(key):
                needs.append((name, self.node(key, chain)))
        return tuple(needs)

    def _provides(self, key: object) -> bool:
        return key in self._nodes or key in self._providers

    def _key(self, fn: Callable[..., Any], parameter: inspect.Parameter) -> object:
        if parameter.annotation is parameter.empty:
            raise TypeError("it has no type annotation")
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError("it is positional-only")
        # Each is read alone, since another may name a type that is imported only for type checkers.
        alone = SimpleNamespace(__annotations__={"type": parameter.annotation})
        registered = {name_of(key): key for key in (*self._nodes, *self._providers)}  # covers local classes
        try:
            key = get_type_hints(alone, registered | _namespace(fn), include_extras=True)["type"]
        except (NameError, AttributeError, SyntaxError) as error:
            raise TypeError(f"{error}; import its type at run time and register it") from None
        if not self._provides(key) and get_origin(key) in (Union, UnionType):
            kinds = [kind for kind in get_args(key) if kind is not NoneType]
            return kinds[0] if len(kinds) == 1 else key
        return key


class Survey(Graph):
    """Notes each type that is asked for, and does not mind one that is yet to be registered."""

    def __init__(self, providers: Mapping[object, Provider], instances: Collection[object]) -> None:
        super().__init__(providers, instances)
        self.asked: set[object] = set()

    def node(self, key: object, chain: tuple[object, ...] = ()) -> Node:
        return super().node(key, chain) if self._provides(key) else Node(key, "singleton")

    def _key(self, fn: Callable[..., Any], parameter: inspect.Parameter) -> object:
        try:
            self.asked.add(key := super()._key(fn, parameter))
        except TypeError:
            return None
        return key


def refuse_scoped(needs: Needs, chain: tuple[object, ...]) -> None:
    """Something that lasts as long as the process would keep a scoped dependency past its clean-up."""
    for _, need in needs:
        if need.scoped_by:
            holder, held = name_of(chain[-1]), name_of(need.scoped_by[-1])
            raise DependencyError(
                f"{holder} outlives every scope, so it cannot hold the scoped {held}: "
                f"{_show(*chain, *need.scoped_by)}. Inject Scopes and open a scope for each piece of work."
            )


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def name_of(key: object) -> str:
    if get_origin(key) is Annotated or get_args(key):
        return repr(key).removeprefix("typing.")
    return str(getattr(key, "__name__", type(key).__name__))


def _show(*chain: object) -> str:
    return " -> ".join(map(name_of, chain))


def _innermost(fn: Callable[..., Any]) -> Any:
    while isinstance(fn := inspect.unwrap(fn), partial):
        fn = fn.func
    return fn


def _namespace(fn: Callable[..., Any]) -> dict[str, Any]:
    inner = _innermost(fn)
    if isinstance(inner, type):  # the constructor may be inherited from another module
        inner = next((base for base in inner.__mro__ if "__init__" in vars(base)), inner)
    return getattr(inner, "__globals__", None) or getattr(sys.modules.get(inner.__module__), "__dict__", {})
