"""What a failed attempt means for its message."""

import time

from relay.errors import Cancelled, Pause, Reject, Retry, SlowDown, Snooze, Unreachable, seconds
from relay.failures import Verdict, backoff, describe
from relay.message import Message
from relay.options import RouteOptions

GRACE = 2.0
"""How long past its timeout an attempt may take to end, before its worker counts as stuck."""
MAX_DELAY = 10 * 365 * 86_400.0
MAX_EXITS = 3
"""`sys.exit()` in a handler is an attempt to kill the worker, and gets as few tries as one that does."""
FREE_SLOW_DOWNS_FOR = 86_400.0
"""An older message pays for them, so that one that is always refused this way does end."""


def judge(
    error: BaseException,
    attempt: int,
    route: RouteOptions,
    *,
    draining: bool,
    chance: float,
    age: float = 0.0,
) -> Verdict:
    """`chance` is a random number from 0 to 1, and `age` the seconds since the message was enqueued."""
    if isinstance(error, Unreachable | Pause):
        return Verdict(charged=False)
    if isinstance(error, Cancelled):
        return Verdict(charged=False, ended="cancelled")
    asked = asked_delay(error)
    usual = min(backoff(attempt, route.backoff, route.backoff_max, chance), MAX_DELAY)
    if isinstance(error, SlowDown):
        rest = min(route.backoff, route.backoff_max) if asked is None else asked
        if age < FREE_SLOW_DOWNS_FOR:
            return Verdict(charged=False, delay=rest, rest=rest)
        return Verdict(True, max(rest, usual), attempt >= route.max_attempts, describe(error), rest=rest)
    if isinstance(error, Snooze) or (draining and isinstance(error, Retry)):
        return Verdict(charged=False, delay=asked or 0.0)
    limit = min(route.max_attempts, MAX_EXITS) if isinstance(error, SystemExit) else route.max_attempts
    if attempt >= limit or not _is_worth_a_retry(error, route):
        return Verdict(charged=True, dead=True, error=describe(error))
    return Verdict(charged=True, delay=usual if asked is None else asked, error=describe(error))


def is_last(error: BaseException, message: Message, route: RouteOptions, *, draining: bool) -> bool:
    """For a wrapper round a handler: whether raising `error` makes the message a dead letter."""
    return judge(error, message.attempt, route, draining=draining, chance=0, age=age_of(message)).dead


def age_of(message: Message) -> float:
    return time.time() - message._enqueued if message._enqueued else 0.0


def asked_delay(error: BaseException) -> float | None:
    """A subclass may give `after` as a class attribute, in any form that the constructor takes."""
    if not isinstance(error, Retry | Snooze | SlowDown) or error.after is None:
        return None
    return min(seconds(error.after), MAX_DELAY)


def _is_worth_a_retry(error: BaseException, route: RouteOptions) -> bool:
    """Where both lists have a class of the error's, the more specific decides."""
    if isinstance(error, Retry | Reject):
        return isinstance(error, Retry)
    for kind in type(error).__mro__:
        if kind in route.retry_on or kind in route.reject_on:
            return kind in route.retry_on
    return not route.retry_on
