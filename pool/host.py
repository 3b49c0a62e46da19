"""The host: what an app declares, and the ways to run it."""

import contextlib
import inspect
import sys
import types
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, cast, get_args

from pool import embedded, loading, running
from pool.checks import Check
from pool.child.isolator import Isolator
from pool.child.worker import Worker
from pool.dependencies import Scopes
from pool.errors import StartError
from pool.lifetime import Lifetime, Stopping
from pool.parent.health import Health
from pool.parent.workers import Workers
from pool.plan import HasPlan, Plan
from pool.service import BackgroundService, Declaration, OnError, Placement, defines
from pool.settings import Settings, parse_duration
from pool.timers import SHORTEST_INTERVAL, timer

T = TypeVar("T")
S = TypeVar("S", bound=BackgroundService)
F = TypeVar("F", bound=Callable[..., Any])
Seconds = float | str
InChild = Literal["host", "worker"]


class Host(HasPlan):
    """Reads NAME.toml and NAME_* variables from `root`: by default the working folder, or else the app's."""

    def __init__(self, name: str = "app", *, root: Path | str | None = None) -> None:
        self.name = name
        folder = None if root is None else Path(root)
        self._plan = Plan(name, self, folder, _importing_folder(), (Worker, Isolator), (Workers, Health))

    # Settings

    def configure(self, *, config: Path | None = None, overrides: Mapping[str, object] = {}) -> None:
        """Name the settings file, and set values by dotted path above every layer. Children get both."""
        self._plan.configure(config, overrides)

    @property
    def settings(self) -> Settings:
        return self._plan.settings

    def options(self, path: str) -> Callable[[type[T]], type[T]]:
        """Bind a dataclass to a table of the settings, check it at start, and make it injectable."""

        def register(cls: type[T]) -> type[T]:
            self._plan.option_paths[cls] = path
            return cls

        return register

    def check(self) -> None:
        """Raise StartError for a bad setting or dependency. Starts nothing."""
        self._plan.check()

    # Dependencies

    def singleton(self, cls: Any, factory: Callable[..., Any] | None = None) -> None:
        """One for each process. A factory that is a generator cleans up after its `yield`."""
        self._plan.registry.singleton(cls, factory)

    def scoped(self, cls: Any, factory: Callable[..., Any] | None = None) -> None:
        """One for each scope: a message, a tick or a check."""
        self._plan.registry.scoped(cls, factory)

    def transient(self, cls: Any, factory: Callable[..., Any] | None = None) -> None:
        """A new one wherever it is injected."""
        self._plan.registry.transient(cls, factory)

    def instance(self, cls: Any, value: object) -> None:
        """A ready-made value, which is never cleaned up."""
        self._plan.registry.instance(cls, value)

    def override(
        self, cls: Any, *value: object, factory: Callable[..., Any] | None = None
    ) -> AbstractContextManager[object]:
        """For tests: a value or a factory that wins in this process. Used in a `with`, it ends there."""
        return self._plan.registry.override(cls, *value, factory=factory)

    def requires(self, function: Callable[..., Any], *given: object) -> None:
        """Declare a function that a child will pass to `Scopes.bind`, so that it is checked at start."""
        self._plan.registry.requires(function, *given)

    def asked_by(self, function: Callable[..., Any], *given: object) -> set[object]:
        """The types that a function asks for, at any depth, whether or not they are registered."""
        return self._plan.registry.asked_by(function, *given)

    # Services

    def service(
        self,
        per: Placement = "host",
        *,
        spare: bool = False,
        stuck_after: Seconds | None = None,
        on_error: OnError = "stop",
    ) -> Callable[[type[S]], type[S]]:
        """Run a BackgroundService once in the host, or in every worker. Its constructor is injected."""
        if isinstance(per, type):
            raise StartError("Write @host.service(), with the parentheses.")
        _choose("per", per, get_args(Placement))
        _choose("on_error", on_error, get_args(OnError))
        limit = None if stuck_after is None else _seconds("stuck_after", stuck_after)
        if limit and per == "supervisor":
            raise StartError("A supervisor service cannot have stuck_after: nothing could replace it.")

        def register(cls: type[S]) -> type[S]:
            if not (isinstance(cls, type) and issubclass(cls, BackgroundService)):
                raise StartError(f"{_name(cls)} must be a class that extends pool.BackgroundService.")
            # A constructor alone is enough to subscribe to one of these.
            subscribes = self.asked_by(cls) & {Worker, Workers, Health, Lifetime, Stopping}
            if not subscribes and not any(defines(cls, method) for method in ("start", "run", "stop")):
                raise StartError(f"{cls.__name__} would do nothing. Give it a start, run or stop method.")
            self._plan.declare(Declaration(cls, cls.__name__, per, spare, limit, on_error))
            return cls

        return register

    def every(
        self,
        interval: Seconds,
        *,
        per: InChild = "host",
        at_start: bool = False,
        stuck_after: Seconds | None = None,
    ) -> Callable[[F], F]:
        """Call a function each `interval`, in a new scope. Ticks never overlap, drift or catch up."""
        _choose("per", per, get_args(InChild))
        seconds = _seconds("The interval of every()", interval)
        limit = None if stuck_after is None else _seconds("stuck_after", stuck_after)

        def register(function: F) -> F:
            self.requires(function)
            cls = timer(_name(function), function, seconds, at_start, limit)
            self._plan.declare(Declaration(cls, _name(function), per, stuck_after=limit))
            return function

        return register

    def health_check(self, tag: str = "ready", *more_tags: str, per: InChild = "host") -> Callable[[F], F]:
        """Put a function behind /health/TAG. It fails by returning False, raising or overrunning."""
        if not isinstance(tag, str):
            raise StartError('Write @host.health_check("ready"), with a tag.')
        _choose("per", per, get_args(InChild))

        def register(function: F) -> F:
            self.requires(function)
            name = _name(function)
            if name in ("host", "supervisor", "progress") or any(c.name == name for c in self._plan.checks):
                name = f"{name}_{len(self._plan.checks) + 1}"
            self._plan.checks.append(Check(name, (tag, *more_tags), per, function))
            return function

        return register

    # Running

    def run(self) -> NoReturn:
        """Supervise the services in child processes until a stop, then exit."""
        running.run(self._plan)

    async def serve(self) -> int:
        """`run`, as an awaitable that returns the exit code. Cancelling it drains the host."""
        return await running.serve(self._plan)

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Run the services on this event loop for the length of the block, as an ASGI lifespan does."""
        async with embedded.lifespan(self._plan):
            yield

    def start_thread(self) -> embedded.HostThread:
        """Run the services on a thread of this process, as beside a WSGI app. Returns once they are ready."""
        return embedded.HostThread(self._plan)

    async def health(self, tag: str = "ready") -> dict[str, bool]:
        """Each check with this tag and whether it passes, for a web app that serves its own health page."""
        return await self._plan.health(tag) if self._plan.health else {"host": False}

    def scopes(self) -> contextlib.aclosing[Scopes]:
        """For tests, in an `async with`: the dependencies alone, with no service running."""
        self.check()
        return contextlib.aclosing(self._plan.scopes(Lifetime(lambda exit_code: None), {}))


def load(path: str) -> Host:
    """The host at "module:attribute", or the one that a function or class there returns."""
    return cast(Host, loading.load(loading.parse_address(path)).owner)


def _importing_folder() -> Path | None:
    """The folder of the module whose top-level code is running."""
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    file = frame.f_globals.get("__file__") if frame else None
    return Path(file).absolute().parent if file else None


def _name(thing: Any) -> str:
    return str(getattr(inspect.unwrap(thing), "__name__", type(thing).__name__))


def _choose(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise StartError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _seconds(name: str, value: Seconds) -> float:
    try:
        seconds = parse_duration(value)
    except ValueError as error:
        raise StartError(f"{name} {error}.") from None
    if seconds < SHORTEST_INTERVAL:
        raise StartError(f"{name} must be at least 1ms, not {value!r}.")
    return seconds
