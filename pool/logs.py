"""Standard logging to stderr: text on a terminal, JSON lines elsewhere. `docs/logging.md` describes it."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from pool.lines import LineWriter
from pool.redaction import Secret, mask, printable, redact

__all__ = ["LogOptions", "configure", "log_context", "printable", "redact"]

Level = Literal["debug", "info", "warning", "error", "critical"]

# Holds a function, so that work which logs nothing builds no fields.
log_context: ContextVar[Callable[[], Mapping[str, object]] | None] = ContextVar("log_context", default=None)

_NOT_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_COLOURS = {"debug": "2", "info": "32", "warning": "33", "error": "31", "critical": "1;31"}
_PRIORITIES = ((logging.CRITICAL, 2), (logging.ERROR, 3), (logging.WARNING, 4), (logging.INFO, 6))
_DEEPEST_FIELD = 6


@dataclass(frozen=True)
class LogOptions:
    """The `[log]` table."""

    level: Level = "info"
    format: Literal["auto", "text", "json"] = "auto"
    levels: dict[str, Level] = field(default_factory=dict)


def configure(options: LogOptions | None = None, *, worker: str | None = None) -> None:
    """Sends every logger's records to stderr. Calling it again replaces what it set up before."""
    options = options or LogOptions()
    root = logging.getLogger()
    for handler in root.handlers[:]:
        if isinstance(handler, _Handler):
            for name in handler.options.levels:
                logging.getLogger(name).setLevel(logging.NOTSET)
            root.removeHandler(handler)
        elif type(handler) is logging.StreamHandler and handler.stream is sys.stderr:
            root.removeHandler(handler)  # basicConfig's, which would repeat each record with its secrets
    root.addHandler(_Handler(options, worker))
    root.setLevel(options.level.upper())
    for name, level in options.levels.items():
        logging.getLogger(name).setLevel(level.upper())
    logging.captureWarnings(True)
    mask_records()


def mask_records() -> None:
    """Masks secrets in each record as it is made, for the sake of handlers that the app has added."""
    if not isinstance(make := logging.getLogRecordFactory(), _MaskingFactory):
        logging.setLogRecordFactory(_MaskingFactory(make))


@dataclass(frozen=True)
class _MaskingFactory:
    make: Callable[..., logging.LogRecord]

    def __call__(self, *arguments: object, **named: object) -> logging.LogRecord:
        record = self.make(*arguments, **named)
        with suppress(Exception):  # a record that cannot be formatted is for its handler to report
            if record.exc_info and _has_secret(trace := logging.Formatter().formatException(record.exc_info)):
                record.exc_info, record.exc_text = None, redact(trace)
            if _has_secret(message := record.getMessage()):
                self._mask_message(record, redact(message))
        return record

    def _mask_message(self, record: logging.LogRecord, masked: str) -> None:
        """Keeps the arguments apart where it can, since a formatter such as uvicorn's unpacks them."""
        if isinstance(record.args, tuple):
            record.args = tuple(redact(part) if isinstance(part, str) else part for part in record.args)
        if _has_secret(record.getMessage()):
            record.msg, record.args = masked, ()


def _has_secret(text: str) -> bool:
    return redact(text) != text


class _Handler(logging.Handler):
    def __init__(self, options: LogOptions, worker: str | None) -> None:
        super().__init__()
        self.options = options
        self._worker = {"worker": worker} if worker else {}
        self._writer = LineWriter()
        terminal = sys.stderr is not None and sys.stderr.isatty()
        self._as_text = options.format == "text" or (options.format == "auto" and terminal)
        self._colour = (
            terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM", "dumb") != "dumb"
        )
        self._journal = _stderr_is_journal()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            lines = self._lines(record)
        except Exception as error:  # logging's own report of this would print the arguments, secrets and all
            place = f"{record.pathname}:{record.lineno}"
            reason = f"Cannot format the record from {place}: {type(error).__name__}: {error}"
            lines = self._render(record, redact(reason), self._worker, "")
        if self._journal:
            priority = next((number for level, number in _PRIORITIES if record.levelno >= level), 7)
            lines = [f"<{priority}>{line}" for line in lines]
        if sys.stderr is not None:
            with suppress(OSError, ValueError):  # a closed stderr must not stop the work
                self._writer.write(sys.stderr, "\n".join(lines) + "\n")

    def _lines(self, record: logging.LogRecord) -> list[str]:
        context = log_context.get()
        fields = {**self._worker, **(context() if context else {})}
        fields |= {name: value for name, value in vars(record).items() if name not in _NOT_FIELDS}
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else record.exc_text
        trace = "\n".join(filter(None, (trace, record.stack_info)))
        shown = {str(name): _plain(value) for name, value in fields.items() if value is not None}
        return self._render(record, redact(record.getMessage()), shown, redact(trace))

    def _render(
        self, record: logging.LogRecord, message: str, fields: Mapping[str, object], trace: str
    ) -> list[str]:
        level = record.levelname.lower()
        milliseconds = f".{int(record.msecs):03}"
        if not self._as_text:
            stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + milliseconds + "Z"
            own = {"time": stamp, "level": level, "logger": record.name, "message": message}
            entry = own | {f"{name}_" if name in own else name: value for name, value in fields.items()}
            return [json.dumps(entry | {"exception": trace} if trace else entry, separators=(",", ":"))]
        first, *rest = message.rstrip("\n").split("\n")
        stamp = time.strftime("%H:%M:%S", time.localtime(record.created)) + milliseconds
        pairs = " ".join(f"{name}={_as_word(value)}" for name, value in fields.items())
        head = (
            self._paint("2", stamp),
            self._paint(_COLOURS.get(level, "0"), f"{level:7}"),
            printable(f"{record.name}: {first}"),
            self._paint("2", printable(pairs)),
        )
        # Indented, so that a line inside a message cannot pass for a record.
        rest += trace.split("\n") if trace else []
        return [" ".join(filter(None, head)), *(f"    {printable(line)}" for line in rest)]

    def _paint(self, colour: str, text: str) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if self._colour and text else text


def _plain(value: object, depth: int = 0) -> object:
    """A field as JSON can hold it, without secrets."""
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth < _DEEPEST_FIELD:
        if isinstance(value, Mapping):
            return {redact(str(name)): _plain(item, depth + 1) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [_plain(item, depth + 1) for item in value]
    return redact(mask(value) if isinstance(value, Secret) else str(value))


def _as_word(value: object) -> str:
    bare = isinstance(value, str) and value and " " not in value and '"' not in value
    return str(value) if bare else json.dumps(value, ensure_ascii=False)


def _stderr_is_journal() -> bool:
    """The variable alone is not enough, since a process whose stderr goes elsewhere inherits it too."""
    try:
        stream = os.fstat(sys.stderr.fileno())
    except (AttributeError, OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
