"""Sends history again, no faster than the route takes it."""

import time
from dataclasses import dataclass
from typing import Any

from relay.admin.session import Opener, Progress, Session, When, unreported
from relay.errors import RelayError

FIRST_BATCH, LARGEST_BATCH = 32, 5000
BATCH_SECONDS = 0.2
"""About the longest that a live message should wait behind one batch of copies."""


@dataclass(frozen=True)
class History:
    """The retained messages, taken in from `since` and before `until`, that match a route's topics."""

    route: str
    since: When | None = None
    until: When | None = None
    topic: str | None = None
    key: str | None = None


class Replays:
    def __init__(self, open_session: Opener) -> None:
        self._open = open_session

    def count(self, history: History) -> int:
        with self._open() as session:
            return int(session.value("replay_count", *_arguments(session, history)))

    def send(self, history: History, progress: Progress = unreported) -> int:
        """Enqueues copies in their old order, and returns how many. Live traffic goes first.

        Messages that the route still owes, or has as dead letters, are left out.
        """
        total, batch = 0, FIRST_BATCH
        with self._open() as session, self._open() as guard, guard.transaction():
            # The copies count towards retention_size, and would push out the history that is still to go.
            guard.rows("replay_hold_retention")
            route, after, *rest = _arguments(session, history)
            while after is not None:
                with session.transaction():
                    step = session.row("replay_step", route, after, *rest, batch)
                    if step["copied"] and not session.value("routes_exists", route):
                        raise RelayError(f"Route {history.route} was removed during the replay.")
                after, total = step["at_seq"], total + step["copied"]
                progress(step["copied"])
                if step["copied"] and after is not None:
                    batch = next_batch(batch, step["copied"], _wait_for_room(session, route, batch))
        return total


def next_batch(batch: int, sent: int, seconds: float) -> int:
    """As many as the route gets through in BATCH_SECONDS, growing by no more than double."""
    return max(1, min(int(sent * BATCH_SECONDS / max(seconds, 1e-6)), 2 * batch, LARGEST_BATCH))


def _wait_for_room(session: Session, route: int, batch: int) -> float:
    began = time.monotonic()
    while session.value("replay_is_crowded", route, batch // 2):
        time.sleep(min(0.01 + (time.monotonic() - began) / 10, 0.5))
    return time.monotonic() - began


def _arguments(session: Session, history: History) -> list[Any]:
    route = session.route(history.route)["id"]
    span = session.span(history.since, history.until)
    return [
        route,
        *span,
        session.value("replay_owed_from", route),
        *session.patterns(history.topic),
        history.key,
    ]
