"""Errors that a person can fix, shown as one line with no traceback."""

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
