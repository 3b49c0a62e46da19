"""What a failed attempt means for its message."""

import traceback
from dataclasses import dataclass

from pool.logs import redact
from relay.errors import Pause, Reject, Retry, Unreachable
from relay.options import RouteOptions

MAX_ERROR_LENGTH = 2000
MAX_DELAY = 10 * 365 * 86_400.0
MAX_EXITS = 3
"""`sys.exit()` in a handler is an attempt to kill the worker, and gets as few tries as one that does."""


class Interrupted(Exception):
    """The drain's deadline cut the attempt short."""


@dataclass(frozen=True, slots=True)
class Verdict:
    charged: bool
    """Whether the attempt counts towards `max_attempts`."""
    delay: float = 0.0
    dead: bool = False
    error: str | None = None


def judge(
    error: BaseException, attempt: int, route: RouteOptions, *, draining: bool, chance: float
) -> Verdict:
    """`chance` is a random number from 0 to 1."""
    if isinstance(error, Unreachable | Pause | Interrupted):
        return Verdict(charged=False)
    asked = min(error.after, MAX_DELAY) if isinstance(error, Retry) and error.after is not None else None
    if draining and isinstance(error, Retry):
        return Verdict(charged=False, delay=asked or 0.0)
    limit = min(route.max_attempts, MAX_EXITS) if isinstance(error, SystemExit) else route.max_attempts
    if isinstance(error, Reject) or attempt >= limit:
        return Verdict(charged=True, dead=True, error=describe(error))
    delay = backoff(attempt, route.backoff, route.backoff_max, chance) if asked is None else asked
    return Verdict(charged=True, delay=min(delay, MAX_DELAY), error=describe(error))


def backoff(failures: int, first: float, most: float, chance: float) -> float:
    """Doubles from `first` up to `most`, and is up to a quarter longer so that retries spread out."""
    return min(first * 2.0 ** min(failures - 1, 60) * (1 + chance / 4), most)


def describe(error: BaseException) -> str:
    """Short text that is safe to store: no secrets, and nothing that PostgreSQL's text cannot hold."""
    text = "".join(traceback.format_exception_only(error)).strip()
    if type(error).__module__.startswith("relay."):
        text = text.partition(": ")[2] or type(error).__name__
    text = redact(text[: 10 * MAX_ERROR_LENGTH])[:MAX_ERROR_LENGTH]
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
