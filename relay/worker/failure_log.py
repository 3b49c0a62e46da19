"""A route's log lines about failed attempts, of which a flood is counted and not written."""

import logging
import time

from relay.failures import Verdict, describe, is_deliberate
from relay.message import Message

log = logging.getLogger("relay")

LINES_A_SECOND = 20


class FailureLog:
    def __init__(self, route: str) -> None:
        self._route = route
        self._second = self._logged = self._unlogged = 0

    def write(self, message: Message, error: BaseException, verdict: Verdict) -> None:
        second = int(time.monotonic())
        if second != self._second:
            self._second, self._logged = second, 0
        self._logged += 1
        if self._logged > LINES_A_SECOND:
            self._unlogged += 1
            return
        fields = {"route": self._route, "message_id": message.id_text, "topic": message.topic}
        skipped, self._unlogged = {"failures_not_logged": self._unlogged} if self._unlogged else {}, 0
        log.log(
            logging.ERROR if verdict.dead else logging.WARNING,
            "Attempt %d failed, %s: %s",
            message.attempt,
            "and it is now a dead letter" if verdict.dead else f"and is tried again in {verdict.delay:.3g} s",
            verdict.error or describe(error),
            exc_info=None if is_deliberate(error) or error.__traceback__ is None else error,
            extra={"event": "message.dead" if verdict.dead else "message.failed", **fields, **skipped},
        )
