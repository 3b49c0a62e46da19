"""Operating the relay from Python. The commands and the dashboard are built on this."""

from functools import partial

from relay.admin import doctor, status
from relay.admin.dead import DeadLetters, Which
from relay.admin.findings import MAX_AGE, Finding
from relay.admin.messages import Messages
from relay.admin.replay import History, Replays
from relay.admin.routes import Routes
from relay.admin.session import NotFound, Row, open_session
from relay.store.connection import Unavailable

__all__ = ["Admin", "Finding", "History", "NotFound", "Which"]


class Admin:
    """Each call blocks, on a connection of its own, so threads may share one `Admin`."""

    def __init__(self, url: str, schema: str = "relay") -> None:
        self.url, self.schema = url, schema
        self._open = partial(open_session, url, schema)
        self.dead = DeadLetters(self._open)
        self.messages = Messages(self._open)
        self.replay = Replays(self._open)
        self.routes = Routes(self._open)

    def status(self) -> Row:
        with self._open() as session:
            return status.read(session)

    def traffic(self, seconds: float = 900, route: str | None = None) -> list[Row]:
        """Rates and lag over the last `seconds`, in up to 90 points, for one route or all."""
        with self._open() as session:
            return status.traffic(session, seconds, route)

    def schedules(self) -> list[Row]:
        with self._open() as session:
            return session.rows("schedules_list")

    def doctor(self, max_age: float = MAX_AGE) -> list[Finding]:
        """Each cause of trouble with its fix. A backlog or a snapshot is a problem after `max_age` s."""
        try:
            with self._open(current=False) as session:
                return doctor.examine(session, max_age)
        except Unavailable as error:
            fix = "See that PostgreSQL is up, has a connection free, and lets this role in."
            return [Finding("database", "problem", str(error), fix)]
