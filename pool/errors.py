"""Errors that a person can fix, shown as one line with no traceback."""

import traceback
from pathlib import Path

from pool.redaction import redact


class StartError(Exception):
    """The host cannot start. The message names the cause and the fix."""

    def __str__(self) -> str:
        # It often quotes another library's error, and may be shown by something other than our log.
        return redact(super().__str__())


class SettingsError(StartError):
    """A setting is missing, misspelt or has a bad value."""


class DependencyError(StartError):
    """A dependency is missing, circular, or would outlive one that it holds."""


def describe(error: BaseException) -> str:
    """One line: the error, and the innermost place in the app's own code that led to it."""
    if isinstance(error, StartError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (str(Path(__file__).parent), str(Path(traceback.__file__).parent), "<")
    own = [f for f in frames if not f.filename.startswith(libraries) and "site-packages" not in f.filename]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":") + place
