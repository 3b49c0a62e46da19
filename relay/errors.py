"""What a handler or destination raises to steer a message, and what the relay raises at its callers."""

import math
from datetime import timedelta


class _Delaying(Exception):
    after: float | str | timedelta | None = None  # for a subclass whose constructor does not call this one

    def __init__(self, reason: str = "", *, after: float | str | timedelta | None = None) -> None:
        super().__init__(reason)
        if after is not None:
            self.after = seconds(after)


class Retry(_Delaying):
    """Try this message again `after` a duration, or after the route's back-off. It uses an attempt."""


class Snooze(_Delaying):
    """It is too early: run this message again `after` a duration. No attempt is used."""

    after: float | str | timedelta | None = 1.0
    is_fault = False
    """True in a subclass that waits because something is wrong. It is then logged, and counts as failed."""


class Interrupted(Snooze):
    """The attempt gives way, as in a drain. Any worker may start the message again at once."""

    after = 0.0


class SlowDown(_Delaying):
    """The destination asks for a rest. The whole route waits on every host, and no attempt is used."""


class Cancelled(Exception):
    """This message is no longer wanted. It ends as cancelled, is no dead letter, and frees its key."""


class Reject(Exception):
    """This message can never succeed: make it a dead letter now."""


class Unreachable(Exception):
    """The destination is down, or at fault as a whole. The route backs off, and no attempt is used."""


class Pause(Exception):
    """The destination wants no more messages. The route waits for `relay routes resume`."""


class InvalidMessage(ValueError):
    """A message that could never be relayed. Nothing was sent to the database."""


class RelayError(Exception):
    """An operation that cannot go ahead. The text names the cause and the fix."""


def seconds(duration: float | str | timedelta) -> float:
    """A duration as users write it. One that is already over counts as zero."""
    if isinstance(duration, str):
        from pool import parse_duration

        return parse_duration(duration)
    value = duration.total_seconds() if isinstance(duration, timedelta) else float(duration)
    if not math.isfinite(value):
        raise ValueError(f"{duration} is not a duration. Give seconds, a timedelta or text such as '5m'.")
    return max(value, 0.0)
