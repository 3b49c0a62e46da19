"""How a failure is put into words, and how long to wait after one."""

import os
import sysconfig
import traceback
from dataclasses import dataclass
from typing import Literal

from pool.logs import redact
from relay.errors import Reject, Retry

MAX_ERROR_LENGTH = 2000
MAX_TRACEBACK_LENGTH = 8000
MOST_FRAMES = 50
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    "<frozen ",
)


@dataclass(frozen=True, slots=True)
class Verdict:
    """What an attempt that did not succeed means for its message."""

    charged: bool
    """Whether the attempt counts towards `max_attempts`."""
    delay: float = 0.0
    dead: bool = False
    error: str | None = None
    ended: Literal["cancelled", "expired"] | None = None
    """The message is dropped from the route, without a dead letter."""
    rest: float = 0.0
    """How long the whole route is to wait."""


def backoff(failures: int, first: float, most: float, chance: float) -> float:
    """Doubles from `first` up to `most`, and is up to a quarter longer so that retries spread out."""
    return min(first * 2.0 ** min(failures - 1, 60) * (1 + chance / 4), most)


def describe(error: BaseException) -> str:
    """Short text that is safe to store: no secrets, and nothing that PostgreSQL's text cannot hold."""
    text = "".join(traceback.format_exception_only(error)).strip()
    if type(error).__module__.startswith("relay."):
        text = text.partition(": ")[2] or type(error).__name__
    return _storable(redact(text[: 10 * MAX_ERROR_LENGTH]))[:MAX_ERROR_LENGTH]


def is_deliberate(error: BaseException) -> bool:
    """Then its text says it all, and a traceback would add nothing."""
    return isinstance(error, Retry | Reject) or type(error).__module__.startswith("relay.")


def traceback_of(error: BaseException) -> str | None:
    """Safe to store, like `describe`. Of a long one the end is kept, where the cause is."""
    if is_deliberate(error) or error.__traceback__ is None:
        return None
    # Each part is masked before it is cut, since half a secret would no longer be recognised.
    parts = traceback.format_exception(error, limit=-MOST_FRAMES)[-4 * MOST_FRAMES :]
    text = "".join(_storable(redact(part[: 10 * MAX_ERROR_LENGTH]))[:MAX_ERROR_LENGTH] for part in parts)
    return text if len(text) <= MAX_TRACEBACK_LENGTH else "..." + text[3 - MAX_TRACEBACK_LENGTH :]


def fingerprint(error: BaseException) -> str | None:
    """The error's type and its last place in the application's code, which failures of one cause share."""
    in_library = in_application = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in ("relay", "pool"):
            in_library = f"{module}.{frame.f_code.co_name}:{line}"
            if not frame.f_code.co_filename.startswith(_LIBRARIES):
                in_application = in_library
    place = in_application or in_library
    return place and _storable(f"{type(error).__name__} at {place}")[:300]


def _storable(text: str) -> str:
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
