"""Lets each of the parent's duties fail, back off and be reported alone."""

import logging
import re
import time

from relay.failures import describe
from relay.store.connection import Refused, Unavailable
from relay.store.database import BRIEF_LOCK_WAIT, Database
from relay.store.duty import Duty
from relay.store.outage import pause_after
from relay.store.problems import Problems

log = logging.getLogger("relay")

PATIENCE_WITH_LOCKS = 10.0
"""How long a duty may find a table locked before that is a problem."""
PAUSES, VITAL_PAUSES = (0.25, 5.0), (0.02, 0.5)
"""After its first failure, and at most."""


class GuardedDuty:
    """Delivery needs the `vital` ones. They go first, and the host is not ready while one is failing."""

    def __init__(
        self,
        duty: Duty,
        database: Database,
        problems: Problems,
        *,
        vital: bool = False,
        lock_wait: float = BRIEF_LOCK_WAIT,
    ) -> None:
        self.vital = vital
        self._duty = duty
        self._database = database
        self._problems = problems
        self._lock_wait = lock_wait
        self._name = getattr(duty, "name", None) or re.sub(r"\B([A-Z])", r"_\1", type(duty).__name__).lower()
        self._subject = f"duty {self._name}"
        self._on_new_connection = False
        self._failures = 0
        self._failing_since = self._retry_at = 0.0

    @property
    def due(self) -> float:
        return self._retry_at if self._failures or self._on_new_connection else self._duty.due

    def reconnected(self) -> None:
        self._on_new_connection = True
        if self.vital:
            self._retry_at = 0.0

    async def step_if_due(self) -> None:
        """Raises only when the connection is lost."""
        if self.due > time.monotonic():
            return
        self._database.lock_wait = self._lock_wait
        try:
            if self._on_new_connection:
                await self._duty.reconnected()
                self._on_new_connection = False
            if self._failures or self._duty.due <= time.monotonic():
                await self._duty.step()
        except Exception as error:
            self._fail(error)
            if isinstance(error, Unavailable) and not self._database.connected:
                raise
        else:
            self._recover()

    def _fail(self, error: Exception) -> None:
        now = time.monotonic()
        if not self._failures:
            self._failing_since = now
        self._failures += 1
        self._retry_at = now + pause_after(self._failures, *(VITAL_PAUSES if self.vital else PAUSES))
        if isinstance(error, Refused):
            cause, fix, may_pass = str(error), error.fix, error.is_passing
        elif isinstance(error, Unavailable):
            cause, fix, may_pass = str(error), "Look for the cause in the database server's log.", True
        else:
            cause, fix, may_pass = (
                describe(error),
                "The host's log has the traceback. Please report it.",
                False,
            )
        if may_pass and (self._failures < 2 or now - self._failing_since < PATIENCE_WITH_LOCKS):
            return
        text = f"The host's duty {self._name} keeps failing: {cause}"
        if self._subject not in self._problems.current:
            traceback = None if isinstance(error, Unavailable) else error
            extra = {"event": "duty.failed", "duty": self._name}
            log.error("%s. %s", text, fix, exc_info=traceback, extra=extra)
        self._problems.report(self._subject, text, fix, stops_host=self.vital)

    def _recover(self) -> None:
        if self._failures and self._subject in self._problems.current:
            self._problems.clear(self._subject)
            extra = {"event": "duty.recovered", "duty": self._name}
            log.info("The host's duty %s works again", self._name, extra=extra)
        self._failures, self._retry_at = 0, 0.0
