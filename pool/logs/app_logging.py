"""Living with the logging that an app has set up."""

import logging
import sys
from collections.abc import Iterator

from pool.logs.context import context_fields
from pool.logs.lines import UnblockingStream


class _NeverDisabled(logging.Logger):
    """`dictConfig` and Django's LOGGING disable every logger that they do not name. A level still counts."""

    @property
    def disabled(self) -> bool:
        return False

    @disabled.setter
    def disabled(self, _: bool) -> None:
        pass


def keep_enabled(packages: set[str]) -> None:
    for logger in [*map(logging.getLogger, packages), *_loggers()]:
        if type(logger) is logging.Logger and logger.name.partition(".")[0] in packages:
            logger.__class__ = _NeverDisabled


def adopt_handlers(worker: str | None) -> None:
    """The app's handlers get our fields on their records, and no longer block on stderr or stdout."""
    for logger in [logging.getLogger(), *_loggers()]:
        for handler in logger.handlers:
            if not any(isinstance(each, _AddFields) for each in handler.filters):
                handler.addFilter(_AddFields(worker))
            if isinstance(handler, logging.StreamHandler) and _is_standard(vars(handler).get("stream")):
                handler.stream = UnblockingStream(handler.stream)


def is_shown_by_the_app(record: logging.LogRecord) -> bool:
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        if any(_is_console(h) and record.levelno >= h.level and h.filter(record) for h in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False


def app_has_a_console() -> bool:
    return any(map(_is_console, logging.getLogger().handlers))


def _is_console(handler: logging.Handler) -> bool:
    """In doubt it is not: a line that shows twice is better than one that never does."""
    if isinstance(handler, logging.StreamHandler):
        return isinstance(handler.stream, UnblockingStream) or _is_standard(handler.stream)
    names = [kind.__name__ for kind in type(handler).__mro__]
    return "RichHandler" in names or ("loguru" in sys.modules and "Intercept" in names[0])


def _is_standard(stream: object) -> bool:
    return stream is not None and stream in (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)


def _loggers() -> Iterator[logging.Logger]:
    known = list(logging.Logger.manager.loggerDict.values())
    return (logger for logger in known if isinstance(logger, logging.Logger))


class _AddFields(logging.Filter):
    def __init__(self, worker: str | None) -> None:
        super().__init__()
        self._worker = {"worker": worker} if worker else {}

    def filter(self, record: logging.LogRecord) -> bool:
        for name, value in (self._worker | context_fields()).items():
            vars(record).setdefault(name, value)
        return True
