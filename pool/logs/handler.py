"""Our own output: text on a terminal, JSON lines elsewhere."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Mapping

from pool.logs.app_logging import is_shown_by_the_app
from pool.logs.context import context_fields
from pool.logs.lines import UnblockingStream
from pool.redaction import Secret, mask, printable, redact

_NOT_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_COLOURS = {"debug": "2", "info": "32", "warning": "33", "error": "31", "critical": "1;31"}
_PRIORITIES = ((logging.CRITICAL, 2), (logging.ERROR, 3), (logging.WARNING, 4), (logging.INFO, 6))
_DEEPEST_FIELD = 6


class ConsoleHandler(logging.Handler):
    def __init__(self, form: str, worker: str | None) -> None:
        super().__init__()
        self._gives_way = form == "auto"
        self._worker = {"worker": worker} if worker else {}
        self._stream: UnblockingStream | None = None
        terminal = sys.stderr is not None and sys.stderr.isatty()
        self._as_text = form == "text" or (form == "auto" and terminal)
        self._colour = (
            terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM", "dumb") != "dumb"
        )
        self._journal = _stderr_is_journal()

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is None or (self._gives_way and is_shown_by_the_app(record)):
            return
        if self._stream is None or self._stream.stream is not sys.stderr:
            self._stream = UnblockingStream(sys.stderr)
            if self._stream.writer:
                self._stream.writer.describe_loss = self._describe_loss
        self._stream.write(self.format(record))

    def _describe_loss(self, count: int) -> str:
        text = f"{count:,} log lines were dropped, because stderr was not being read"
        fields = {"name": "pool", "levelno": logging.WARNING, "levelname": "WARNING", "msg": text}
        return self.format(logging.makeLogRecord(fields | {"event": "log.dropped", "lines": count}))

    def format(self, record: logging.LogRecord) -> str:
        try:
            lines = self._lines(record)
        except Exception as error:  # logging's own report of this would print the arguments, secrets and all
            place = f"{record.pathname}:{record.lineno}"
            reason = f"Cannot format the record from {place}: {type(error).__name__}: {error}"
            lines = self._render(record, redact(reason), self._worker, "")
        if self._journal:
            priority = next((number for level, number in _PRIORITIES if record.levelno >= level), 7)
            lines = [f"<{priority}>{line}" for line in lines]
        return "\n".join(lines) + "\n"

    def _lines(self, record: logging.LogRecord) -> list[str]:
        fields = self._worker | context_fields()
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
