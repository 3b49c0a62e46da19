"""The supervising loop's logger. Handlers are user code and stderr can block, so a thread writes."""

import logging
import queue
import threading

log = logging.getLogger("pool.supervisor")

_MOST_WAITING = 10_000

_waiting: queue.SimpleQueue[logging.LogRecord | threading.Event] = queue.SimpleQueue()
_writer: threading.Thread | None = None


def flush(timeout: float = 0.5) -> bool:
    """Whether everything logged so far was written in time."""
    if _writer is None:
        return True
    written = threading.Event()
    _enqueue(written)
    return written.wait(timeout)


def _hand_off(record: logging.LogRecord) -> bool:
    if threading.current_thread().name == __name__:
        return True
    if _waiting.qsize() < _MOST_WAITING:
        _enqueue(record)
    return False


def _enqueue(item: logging.LogRecord | threading.Event) -> None:
    global _writer
    _waiting.put(item)
    if not (_writer and _writer.is_alive()):  # a fork or a failing handler ends it
        _writer = threading.Thread(target=_write, name=__name__, daemon=True)
        _writer.start()


def _write() -> None:
    while True:
        item = _waiting.get()
        if isinstance(item, threading.Event):
            item.set()
        else:
            log.handle(item)


log.addFilter(_hand_off)
