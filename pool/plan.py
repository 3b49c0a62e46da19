"""Everything that an app has declared on its host. The parent and the children run from this."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pool import logs
from pool.checks import Check
from pool.dependencies import Registry, Scopes
from pool.lifetime import Lifetime, Stopping
from pool.options import HostOptions
from pool.service import Declaration
from pool.settings import Settings


@dataclass(frozen=True)
class Address:
    """Where another process can import a host."""

    module: str
    """A module's name or, when `main` is set, also the path of a script."""
    attribute: str
    main: bool = False


@dataclass
class Plan:
    name: str
    owner: "HasPlan"
    root: Path | None
    app_folder: Path | None
    only_in_children: Collection[type]
    only_in_parent: Collection[type]
    address: Address | None = None
    config: Path | None = None
    overrides: dict[str, object] = field(default_factory=dict)
    registry: Registry = field(default_factory=Registry)
    services: list[Declaration] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    option_paths: dict[type, str] = field(default_factory=dict)
    health: Callable[[str], Any] | None = None
    """Reports on a tag, while the host runs in this process."""
    options: HostOptions = field(init=False, repr=False)
    """Set by `check`."""
    _checked: bool = False

    def configure(self, config: Path | None, overrides: Mapping[str, object]) -> None:
        self.config = Path(config).absolute() if config else self.config
        self.overrides |= overrides
        self._checked = False
        vars(self).pop("settings", None)

    @functools.cached_property
    def settings(self) -> Settings:
        return self.load_settings()

    def load_settings(self) -> Settings:
        root = self.root
        if root is None and self.config is None:
            folders = (Path.cwd(), self.app_folder or Path.cwd())
            files = (folder / name for name in (f"{self.name}.toml", ".env") for folder in folders)
            root = next((file.parent for file in files if file.exists() and not file.is_dir()), None)
        fallbacks = self.owner.fallbacks
        return Settings.load(
            self.name, config=self.config, root=root, overrides=self.overrides, fallbacks=fallbacks
        )

    def check(self, *, quiet: bool = False) -> None:
        if self._checked:
            return
        self.options = self.settings.bind(HostOptions)
        self.settings.bind(logs.LogOptions, "log")
        self.owner.prepare()
        for cls, path in self.option_paths.items():
            self.registry.instance(cls, self.settings.bind(cls, path))
        self.settings.check_unknown(quiet=quiet)
        everywhere = (Scopes, Settings, HostOptions, Lifetime, Stopping)
        self.registry.check(
            builtins=(*everywhere, *self.only_in_children),
            services=[declared.cls for declared in self.declared(("host", "worker"))],
            absent=dict.fromkeys(self.only_in_parent, 'Only a service with per="supervisor" can have it.'),
        )
        advice = "A supervisor service runs in no worker. Inject Workers to see them."
        self.registry.check(
            builtins=(*everywhere, *self.only_in_parent),
            services=[declared.cls for declared in self.declared(("supervisor",))],
            absent=dict.fromkeys(self.only_in_children, advice),
            required=False,
        )
        self._checked = True

    def configure_logs(self, worker: str | None = None) -> None:
        logs.configure(self.settings.bind(logs.LogOptions, "log"), worker=worker)
        self.protect_logs()

    def protect_logs(self) -> None:
        """The packages that the host's class comes from, such as a framework's, must be heard."""
        logs.protect(kind.__module__.partition(".")[0] for kind in type(self.owner).__mro__[:-1])

    def scopes(self, lifetime: Lifetime, instances: Mapping[type, object]) -> Scopes:
        builtins = {Settings: self.settings, HostOptions: self.options}
        return Scopes(
            self.registry, {**builtins, Lifetime: lifetime, Stopping: lifetime.stopping, **instances}
        )

    def declare(self, declared: Declaration) -> None:
        if declared not in self.services:  # prepare() runs again after configure()
            self.services.append(declared)

    def declared(self, per: Collection[str], *, spare: bool = False) -> list[Declaration]:
        return [each for each in self.services if each.per in per and (each.spare or not spare)]

    def placements(self) -> list[str]:
        """The kinds of process that have something to run."""
        checks = self.checks if self.options.health.port is not None else []
        return sorted({declared.per for declared in self.services} | {check.per for check in checks})


class HasPlan:
    """A `Host`, as the layers below it know one."""

    fallbacks: ClassVar[Mapping[str, str]] = {"workers": "WEB_CONCURRENCY"}
    """Variables, by setting, that fill in what is not set."""
    _plan: Plan

    def prepare(self) -> None:
        """For subclasses: runs once in every process, after the settings load and before any service."""
