"""When an endpoint backs off as a whole. This only decides, and does no I/O."""

from dataclasses import dataclass

from relay.errors import Reject, Retry, SlowDown, Unreachable
from relay.failures import backoff
from relay.options import RouteOptions

STRIKES = 12
"""So many messages must fail their first attempts, with no success between, before the endpoint is blamed."""
LONGEST_BACKOFF = 300.0


def is_about_the_message(error: Exception) -> bool:
    """A reply such as 422 shows that the endpoint is up, and reads what it is sent."""
    return isinstance(error, Retry | Reject)


@dataclass(slots=True)
class Health:
    """What one worker knows. `failing`, `backoffs` and `held_until` are shared through the database."""

    failing: bool = False
    backoffs: int = 0
    """While there are any, the endpoint is probed with one request at a time."""
    held_until: float = 0.0
    strikes: int = 0

    def succeed(self) -> None:
        self.failing, self.backoffs, self.strikes = False, 0, 0

    def fail(self, error: Exception, attempt: int, route: RouteOptions, now: float, chance: float) -> None:
        self.failing = True
        is_certain = isinstance(error, SlowDown | Unreachable)
        # A retry that fails is no news, or a few bad messages would shut out the good ones.
        is_news = is_certain or attempt == 1
        self.strikes += is_news
        if not (is_certain or self.backoffs or (is_news and self.strikes >= STRIKES)):
            return
        hold = 0.0
        if now >= self.held_until:  # else it was in flight beside the one that began this back-off
            self.backoffs += is_news
            hold = backoff(self.backoffs, route.backoff, min(route.backoff_max, LONGEST_BACKOFF), chance)
        if isinstance(error, SlowDown) and isinstance(error.after, float):
            hold = error.after
        self.held_until = max(self.held_until, now + hold)
