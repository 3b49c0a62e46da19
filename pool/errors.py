"""Errors that a person can fix, shown as one line with no traceback."""


class StartError(Exception):
    """The host cannot start. The message names the cause and the fix."""


class SettingsError(StartError):
    """A setting is missing, misspelt or has a bad value."""


class DependencyError(StartError):
    """A dependency is missing, circular, or would outlive one that it holds."""
