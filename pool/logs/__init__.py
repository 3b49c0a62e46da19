"""Standard logging to stderr, or through the app's own set-up. `docs/logging.md` describes it."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from pool.logs import app_logging
from pool.logs.context import log_context
from pool.logs.handler import ConsoleHandler
from pool.logs.masking import mask_records
from pool.redaction import printable, redact

__all__ = ["LogOptions", "configure", "log_context", "printable", "protect", "redact"]

Level = Literal["debug", "info", "warning", "error", "critical"]

_levels_set: list[str] = []


@dataclass(frozen=True)
class LogOptions:
    """The `[log]` table."""

    level: Level | None = None
    """By default info, or the app's own level if it logs to the console itself."""
    format: Literal["auto", "text", "json", "none"] = "auto"
    levels: dict[str, Level] = field(default_factory=dict)


def configure(options: LogOptions | None = None, *, worker: str | None = None) -> None:
    """Sends to stderr what the app does not show itself. Calling it again replaces what it set up before."""
    options = options or LogOptions()
    root = logging.getLogger()
    for handler in root.handlers[:]:
        if isinstance(handler, ConsoleHandler):
            root.removeHandler(handler)
    while _levels_set:
        logging.getLogger(_levels_set.pop()).setLevel(logging.NOTSET)
    app_logging.adopt_handlers(worker)
    if options.level or not app_logging.app_has_a_console():
        root.setLevel((options.level or "info").upper())
    if options.format != "none":
        root.addHandler(ConsoleHandler(options.format, worker))
    for name, level in options.levels.items():
        logging.getLogger(name).setLevel(level.upper())
        _levels_set.append(name)
    logging.captureWarnings(True)
    protect()


def protect(packages: Iterable[str] = ()) -> None:
    """Whoever writes the records: masks their secrets, and keeps these packages' loggers and ours enabled."""
    mask_records()
    app_logging.keep_enabled({"pool", *packages})
