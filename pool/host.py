"""The host: what an app declares, and the ways to run it."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn, TypeVar, get_args

from pool import logs
from pool.child.worker import Worker
from pool.dependencies import Registry, Scopes
from pool.errors import StartError
from pool.health import Check, Health, HealthServer
from pool.lifetime import Lifetime, Stopping
from pool.loading import Address
from pool.options import HostOptions
from pool.parent.workers import Workers
from pool.service import BackgroundService, Declaration, OnError, Placement
from pool.settings import Settings, parse_duration
from pool.timers import SHORTEST_INTERVAL, timer

if TYPE_CHECKING:
    from pool.embedded import HostThread

T = TypeVar("T")
S = TypeVar("S", bound=BackgroundService)
F = TypeVar("F", bound=Callable[..., Any])
Seconds = float | str
InChild = Literal["host", "worker"]


class Host:
    """Reads NAME.toml and NAME_* variables from `root`: by default the working folder, or else the app's."""

    fallbacks: ClassVar[Mapping[str, str]] = {"workers": "WEB_CONCURRENCY"}
    """Variables, by setting, that fill in what is not set."""

    def __init__(self, name: str = "app", *, root: Path | str | None = None) -> None:
        self.name = name
        self._root = None if root is None else Path(root)
        self._app_folder = _importing_folder()
        self._address: Address | None = None
        self._config: Path | None = None
        self._overrides: dict[str, object] = {}
        self._registry = Registry()
        self._services: list[Declaration] = []
        self._checks: list[Check] = []
        self._option_paths: dict[type, str] = {}
        self._checked = False
        self._health: Health | None = None

    # Settings

    def configure(self, *, config: Path | None = None, overrides: Mapping[str, object] = {}) -> None:
        """Name the settings file, and set values by dotted path above every layer. Children get both."""
        self._config = Path(config).absolute() if config else self._config
        self._overrides |= overrides
        self._checked = False
        vars(self).pop("settings", None)

    @functools.cached_property
    def settings(self) -> Settings:
        return self._load_settings()

    def options(self, path: str) -> Callable[[type[T]], type[T]]:
        """Bind a dataclass to a table of the settings, check it at start, and make it injectable."""

        def register(cls: type[T]) -> type[T]:
            self._option_paths[cls] = path
            return cls

        return register

    def prepare(self) -> None:
        """For subclasses: runs once in every process, after the settings load and before any service."""

    def check(self) -> None:
        """Raise StartError for a bad setting or dependency. Starts nothing."""
        self._check(quiet=False)

    # Dependencies

    def singleton(self, cls: Any, factory: Callable[..., Any] | None = None) -> None:
        """One for each process. A factory that is a generator cleans up after its `yield`."""
        self._registry.singleton(cls, factory)

    def scoped(self, cls: Any, factory: Callable[..., Any] | None = None) -> None:
        """One for each scope: a message, a tick or a check."""
        self._registry.scoped(cls, factory)

    def transient(self, cls: Any, factory: Callable[..., Any] | None = None) -> None:
        """A new one wherever it is injected."""
        self._registry.transient(cls, factory)

    def instance(self, cls: Any, value: object) -> None:
        """A ready-made value, which is never cleaned up."""
        self._registry.instance(cls, value)

    def override(
        self, cls: Any, *value: object, factory: Callable[..., Any] | None = None
    ) -> AbstractContextManager[object]:
        """For tests: a value or a factory that wins in this process. Used in a `with`, it ends there."""
        return self._registry.override(cls, *value, factory=factory)

    def requires(self, function: Callable[..., Any], *given: object) -> None:
        """Declare a function that a child will pass to `Scopes.bind`, so that it is checked at start."""
        self._registry.requires(function, *given)

    def asked_by(self, function: Callable[..., Any], *given: object) -> set[object]:
        """The types that a function asks for, at any depth, whether or not they are registered."""
        return self._registry.asked_by(function, *given)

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
            self._declare(Declaration(cls, cls.__name__, per, spare, limit, on_error))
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
            self._declare(Declaration(cls, _name(function), per, stuck_after=limit))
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
            if name in ("host", "supervisor", "progress") or any(c.name == name for c in self._checks):
                name = f"{name}_{len(self._checks) + 1}"
            self._checks.append(Check(name, (tag, *more_tags), per, function))
            return function

        return register

    # Running

    def run(self) -> NoReturn:
        """Supervise the services in child processes until a stop, then exit."""
        from pool.running import run

        run(self)

    async def serve(self) -> int:
        """`run`, as an awaitable that returns the exit code. Cancelling it drains the host."""
        from pool.running import serve

        return await serve(self)

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Run the services on this event loop for the length of the block, as an ASGI lifespan does."""
        from pool.embedded import lifespan

        async with lifespan(self):
            yield

    def start_thread(self) -> "HostThread":
        """Run the services on a thread of this process, as beside a WSGI app. Returns once they are ready."""
        from pool.embedded import HostThread

        return HostThread(self)

    async def health(self, tag: str = "ready") -> dict[str, bool]:
        """Each check with this tag and whether it passes, for a web app that serves its own health page."""
        return await self._health.report(tag) if self._health else {"host": False}

    def scopes(self) -> contextlib.aclosing[Scopes]:
        """For tests, in an `async with`: the dependencies alone, with no service running."""
        self.check()
        return contextlib.aclosing(self._scopes(Lifetime(lambda exit_code: None), {}))

    # What the rest of the package asks of a host

    def _load_settings(self) -> Settings:
        root = self._root
        if root is None and self._config is None:
            folders = (Path.cwd(), self._app_folder or Path.cwd())
            files = (folder / name for name in (f"{self.name}.toml", ".env") for folder in folders)
            root = next((file.parent for file in files if file.is_file()), None)
        return Settings.load(
            self.name, config=self._config, root=root, overrides=self._overrides, fallbacks=self.fallbacks
        )

    def _check(self, *, quiet: bool) -> None:
        if self._checked:
            return
        self._options = self.settings.bind(HostOptions)
        self.settings.bind(logs.LogOptions, "log")
        self.prepare()
        for cls, path in self._option_paths.items():
            self.instance(cls, self.settings.bind(cls, path))
        self.settings.check_unknown(quiet=quiet)
        everywhere = (Settings, HostOptions, Lifetime, Stopping)
        self._registry.check(
            builtins=(*everywhere, Worker),
            services=[declared.cls for declared in self._services if declared.per != "supervisor"],
            absent=dict.fromkeys((Workers, Health), 'Only a service with per="supervisor" can have it.'),
        )
        self._registry.check(
            builtins=(*everywhere, Workers, Health),
            services=[declared.cls for declared in self._services if declared.per == "supervisor"],
            absent={Worker: "A supervisor service runs in no worker. Inject Workers to see them."},
            required=False,
        )
        self._checked = True

    def _configure_logs(self, worker: str | None = None) -> None:
        logs.configure(self.settings.bind(logs.LogOptions, "log"), worker=worker)

    def _scopes(self, lifetime: Lifetime, instances: Mapping[type, object]) -> Scopes:
        builtins = {Settings: self.settings, HostOptions: self._options}
        return Scopes(
            self._registry, {**builtins, Lifetime: lifetime, Stopping: lifetime.stopping, **instances}
        )

    def _declare(self, declared: Declaration) -> None:
        if declared not in self._services:  # prepare() runs again after configure()
            self._services.append(declared)

    def _declared(self, per: Collection[str], *, spare: bool = False) -> list[Declaration]:
        services = self._services
        if self._options.health.port is not None:
            services = [Declaration(HealthServer, "HealthServer", "supervisor"), *services]
        return [declared for declared in services if declared.per in per and (declared.spare or not spare)]

    def _placements(self) -> list[str]:
        """The kinds of process that have something to run."""
        checks = self._checks if self._options.health.port is not None else []
        return sorted({declared.per for declared in self._services} | {check.per for check in checks})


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
