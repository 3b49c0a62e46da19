"""What an app registers."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

from pool.dependencies.graph import Graph, Lifetime, Provider, Survey, name_of, refuse_scoped
from pool.errors import DependencyError

Factory = Callable[..., Any]

_UNSET: Any = object()


class Registry:
    """A factory is a class, a function or a generator, plain or async. Without one, the type is its own."""

    def __init__(self) -> None:
        self._providers: dict[object, Provider] = {}
        self._instances: dict[object, object] = {}
        self._overrides: list[tuple[object, object, Factory | None]] = []
        self._required: list[tuple[Factory, tuple[object, ...]]] = []

    def singleton(self, cls: Any, factory: Factory | None = None) -> None:
        """One for each process, made on first use."""
        self._add(cls, "singleton", factory)

    def scoped(self, cls: Any, factory: Factory | None = None) -> None:
        """One for each scope: a message, a tick or a check."""
        self._add(cls, "scoped", factory)

    def transient(self, cls: Any, factory: Factory | None = None) -> None:
        """A new one wherever it is injected."""
        self._add(cls, "transient", factory)

    def instance(self, cls: Any, value: object) -> None:
        """A ready-made value, which is never cleaned up."""
        self._providers.pop(cls, None)
        self._instances[cls] = value

    def override(
        self, cls: Any, value: object = _UNSET, *, factory: Factory | None = None
    ) -> AbstractContextManager[object]:
        """For tests: wins over any registration, from the next start. Used in a `with`, it ends there."""
        if (value is _UNSET) == (factory is None):
            raise DependencyError(f"Override {name_of(cls)} with either a value or a factory.")
        entry = (cls, value, factory)
        self._overrides.append(entry)

        def undo() -> None:
            self._overrides = [other for other in self._overrides if other is not entry]

        stack = ExitStack()
        stack.callback(undo)
        return stack

    def requires(self, fn: Factory, *given: object) -> None:
        """Declares a function that will be passed to `Scopes.bind`, so that `check` covers it."""
        self._required.append((fn, given))

    def asked_by(self, fn: Factory, *given: object) -> set[object]:
        """The types that `fn` asks for, at any depth, whether or not they are registered."""
        survey = Survey(*self.resolved({}))
        survey.needs(fn, skip=len(given))
        return survey.asked

    def check(
        self,
        *,
        builtins: Iterable[object] = (),
        services: Iterable[Factory] = (),
        absent: Mapping[object, str] = {},
        required: bool = True,
    ) -> None:
        """Raises DependencyError for anything missing, circular or captive, without building a thing.

        `builtins` are the types that need no provider. `services` will be passed to `Scopes.create`.
        `absent` are built in only in another kind of process, each with advice. `required` is whether
        the functions declared by `requires` run in this kind.
        """
        providers, instances = self.resolved(dict.fromkeys(builtins))
        for fn, given in self._required if required else ():
            Graph(providers, instances, given, absent).needs(fn, skip=len(given))
        every_given = {key for _, given in self._required for key in given}
        graph = Graph(providers, instances, every_given, absent)
        for service in services:
            refuse_scoped(graph.needs(service), (service,))
        anywhere = Graph(providers, (*instances, *absent.keys() - providers.keys()), every_given)
        for key in providers:
            anywhere.node(key)

    def resolved(self, builtins: dict[object, object]) -> tuple[dict[object, Provider], dict[object, object]]:
        """The providers and the instances, once overrides are applied."""
        providers = dict(self._providers)
        instances = {key: value for key, value in builtins.items() if key not in providers} | self._instances
        for key, value, factory in self._overrides:
            if factory is None:
                providers.pop(key, None)
                instances[key] = value
            else:
                instances.pop(key, None)
                providers[key] = replace(
                    self._providers.get(key, Provider("singleton", factory)), factory=factory
                )
        return providers, instances

    def _add(self, cls: Any, lifetime: Lifetime, factory: Factory | None) -> None:
        factory = cls if factory is None else factory
        if not callable(factory):
            raise DependencyError(
                f"The factory for {name_of(cls)} is not callable. Register a ready-made value with instance."
            )
        self._instances.pop(cls, None)
        self._providers[cls] = Provider(lifetime, factory)
