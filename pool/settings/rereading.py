"""`pool.current`: a setting as its files have it now."""

import dataclasses
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from pool.errors import SettingsError
from pool.redaction import Secret
from pool.settings.files import Files

T = TypeVar("T")
S = TypeVar("S")
Trail = tuple[str | int, ...]

log = logging.getLogger("pool.settings")

LOOK_EVERY = 0.1

_readers: dict[int, Callable[[], Any]] = {}
"""By the id of a bound value. A reader gives the value's successor, or None while it has none."""


def current(value: T) -> T:
    """A secret or an options object from the settings, read again if one of their files has changed.

    The answer is the same object until then. A value that did not come from settings is returned as it is.
    """
    reader = _readers.get(id(value))
    latest = reader() if reader else None
    return value if latest is None or latest == value else latest


class Rereader(Generic[S]):
    """Loads one host's settings again, at most once for each change of their files."""

    def __init__(self, files: Files, load: Callable[[], S]) -> None:
        self.lock = threading.RLock()
        self._files, self._load = files, load
        self._latest: S | None = None
        self._next_look = 0.0

    def latest(self) -> S | None:
        """None until a file has changed."""
        if time.monotonic() >= self._next_look:
            with self.lock:
                if self._files.changed():
                    try:
                        self._latest = self._load()
                    except SettingsError as error:
                        _warn(error)
                self._next_look = time.monotonic() + LOOK_EVERY
        return self._latest


class Followed(Generic[S]):
    """One options object, and the secrets in it, through later versions of the settings."""

    def __init__(self, rereader: Rereader[S], bind: Callable[[S], object], first: object) -> None:
        self._rereader, self._bind = rereader, bind
        self._version: S | None = None
        self._options: object = None
        self._secrets: dict[Trail, Secret] = {}
        self._required = _settings_with_secrets(first)
        self._remember(first)

    def _read(self, trail: Trail | None) -> object:
        if (latest := self._rereader.latest()) is not self._version and latest is not None:
            with self._rereader.lock:
                if latest is not self._version:
                    self._adopt(latest)
                    self._version = latest
        return self._options if trail is None else self._secrets.get(trail)

    def _adopt(self, settings: S) -> None:
        try:
            options = self._bind(settings)
            # A file that is caught half written must not leave a webhook unsigned.
            if gone := self._required - _settings_with_secrets(options):
                raise SettingsError(
                    f"{', '.join(sorted(gone))} is no longer set. To drop it, reload the host."
                )
        except SettingsError as error:
            _warn(error)
            return
        if options != self._options:
            self._options, self._secrets = options, dict(_secrets(options))
            self._remember(options)

    def _remember(self, options: object) -> None:
        for trail, value in [(None, options), *_secrets(options)]:
            with suppress(TypeError):  # a class with slots cannot be followed
                weakref.finalize(value, _readers.pop, id(value), None).atexit = False
                _readers[id(value)] = partial(self._read, trail)


def _secrets(value: object, trail: Trail = ()) -> Iterator[tuple[Trail, Secret]]:
    if isinstance(value, Secret):
        yield trail, value
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _secrets(getattr(value, field.name, None), (*trail, field.name))
    elif isinstance(value, Mapping | list | tuple):
        for step, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _secrets(item, (*trail, step))


def _settings_with_secrets(options: object) -> set[str]:
    return {".".join(step for step in trail if isinstance(step, str)) for trail, _ in _secrets(options)}


def _warn(error: SettingsError) -> None:
    message = "The settings have changed, but the old ones stay. %s"
    log.warning(message, error, extra={"event": "settings.reread_failed"})
