"""A generic host: background services, settings, dependency scopes and supervised worker processes.

Start with `docs/pool.md`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pool.child.isolator import Isolator as Isolator
    from pool.child.isolator import ProcessDied as ProcessDied
    from pool.child.worker import Worker as Worker
    from pool.dependencies import Registry as Registry
    from pool.dependencies import Scope as Scope
    from pool.dependencies import Scopes as Scopes
    from pool.dependencies import is_async as is_async
    from pool.embedded import HostThread as HostThread
    from pool.errors import DependencyError as DependencyError
    from pool.errors import SettingsError as SettingsError
    from pool.errors import StartError as StartError
    from pool.host import Host as Host
    from pool.host import load as load
    from pool.ipc.shared_state import MOST_SLOTS as MOST_SLOTS
    from pool.ipc.shared_state import Slots as Slots
    from pool.lifetime import Event as Event
    from pool.lifetime import Lifetime as Lifetime
    from pool.lifetime import Stopping as Stopping
    from pool.logs import LogOptions as LogOptions
    from pool.options import HostOptions as HostOptions
    from pool.parent.health import Health as Health
    from pool.parent.workers import WorkerExit as WorkerExit
    from pool.parent.workers import WorkerHandle as WorkerHandle
    from pool.parent.workers import Workers as Workers
    from pool.platforms.systemd import systemd_unit as systemd_unit
    from pool.platforms.windows import install_windows_service as install_windows_service
    from pool.platforms.windows import remove_windows_service as remove_windows_service
    from pool.redaction import mask as mask
    from pool.redaction import printable as printable
    from pool.redaction import redact as redact
    from pool.redaction import register_secret as register_secret
    from pool.service import BackgroundService as BackgroundService
    from pool.service import call_off_loop as call_off_loop
    from pool.settings import Duration as Duration
    from pool.settings import Secret as Secret
    from pool.settings import Setting as Setting
    from pool.settings import Settings as Settings
    from pool.settings import Size as Size
    from pool.settings import parse_duration as parse_duration
    from pool.settings import parse_size as parse_size
    from pool.settings.rereading import current as current
    from pool.watching import WatchedTime as WatchedTime
else:
    # Imported on first use, so that a producer which only enqueues loads no host.
    _NAMES = {
        "ipc.shared_state": "MOST_SLOTS Slots",
        "dependencies": "Registry Scope Scopes is_async",
        "embedded": "HostThread",
        "errors": "DependencyError SettingsError StartError",
        "parent.health": "Health",
        "host": "Host load",
        "lifetime": "Event Lifetime Stopping",
        "child.isolator": "Isolator ProcessDied",
        "logs": "LogOptions",
        "options": "HostOptions",
        "platforms.systemd": "systemd_unit",
        "platforms.windows": "install_windows_service remove_windows_service",
        "service": "BackgroundService call_off_loop",
        "redaction": "mask printable redact register_secret",
        "settings.rereading": "current",
        "watching": "WatchedTime",
        "settings": "Duration Secret Setting Settings Size parse_duration parse_size",
        "parent.workers": "WorkerExit WorkerHandle Workers",
        "child.worker": "Worker",
    }
    _MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name == "logs":
            return importlib.import_module("pool.logs")
        if name not in _MODULES:
            raise AttributeError(f"module 'pool' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"pool.{_MODULES[name]}"), name)
        return value

    def __dir__():
        return __all__
