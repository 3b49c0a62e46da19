"""Masks secrets in each record as it is made, for the sake of handlers that the app has added.

A record keeps its shape, since formatters depend on that: uvicorn's unpacks the arguments, structlog's
wants its dictionary, and error trackers want a traceback.
"""

import logging
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pool.redaction import redact

_DEEPEST = 6


def mask_records() -> None:
    if not isinstance(make := logging.getLogRecordFactory(), _MaskingFactory):
        logging.setLogRecordFactory(_MaskingFactory(make))


@dataclass(frozen=True)
class _MaskingFactory:
    make: Callable[..., logging.LogRecord]

    def __call__(self, *arguments: object, **named: object) -> logging.LogRecord:
        record = self.make(*arguments, **named)
        with suppress(Exception):  # a record that cannot be formatted is for its handler to report
            if record.exc_info and _has_secret(trace := logging.Formatter().formatException(record.exc_info)):
                error = _masked_error(record.exc_info[1])
                record.exc_info = error and (type(error), error, error.__traceback__)
                record.exc_text = redact(trace)
            if _has_secret(message := record.getMessage()):
                _mask_message(record, redact(message))
        return record


def _mask_message(record: logging.LogRecord, masked: str) -> None:
    if isinstance(record.msg, dict):
        record.msg = _masked_value(record.msg)
        return
    if isinstance(record.args, tuple):
        record.args = _masked_value(record.args)
    if _has_secret(record.getMessage()):
        record.msg, record.args = masked, ()


def _masked_value(value: Any, depth: int = 0) -> Any:
    if depth < _DEEPEST and isinstance(value, dict):
        return {name: _masked_value(item, depth + 1) for name, item in value.items()}
    if depth < _DEEPEST and type(value) in (list, tuple):
        return type(value)(_masked_value(item, depth + 1) for item in value)
    if isinstance(value, BaseException):
        return _masked_error(value)
    return redact(str(value)) if _has_secret(str(value)) else value


def _masked_error(error: BaseException | None, depth: int = 0) -> Any:
    """The error itself, or one of the same name and traceback, if its text or a cause's has a secret."""
    if error is None or depth > _DEEPEST:
        return None
    if not _has_secret("".join(traceback.format_exception(type(error), error, None, limit=0))):
        return error
    kind = type(error)
    masked = type(kind.__name__, (Exception,), {"__module__": kind.__module__})(redact(str(error)))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    masked.__cause__ = _masked_error(cause, depth + 1)
    return masked.with_traceback(error.__traceback__)


def _has_secret(text: str) -> bool:
    return redact(text) != text
