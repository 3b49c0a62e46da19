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
        """Rates and lag over `seconds`, in about 90 points, for one route or all. The last is now."""
        return self.overview(seconds, route)[1]

    def overview(self, seconds: float = 900, route: str | None = None) -> tuple[Row, list[Row]]:
        """`status` and `traffic`, for the price of one count."""
        with self._open() as session:
            now = status.read(session)
            return now, status.traffic(session, now, seconds, route)

    def sources(self) -> dict[str, Row]:
        with self._open() as session:
            return status.sources(session)

    def workers(self) -> list[Row]:
        with self._open() as session:
            return status.workers(session)

    def exits(self) -> list[Row]:
        """The workers that have ended, newest first: up to 100 of each cause."""
        with self._open() as session:
            return session.rows("status_exits", None)

    def jobs(self, *, offset: int = 0, limit: int = 50) -> list[Row]:
        """The tracked jobs that are running."""
        with self._open() as session:
            return session.rows("status_jobs", offset, limit)

    def tenants(
        self, *, route: str | None = None, part: str | None = None, offset: int = 0, limit: int = 50
    ) -> list[Row]:
        """Backlogs by route and tenant, largest first. `part` is part of a tenant's name."""
        with self._open() as session:
            route_id = None if route is None else session.route(route)["id"]
            return session.rows("status_tenants", route_id, part, offset, limit)

    def schedules(self) -> list[Row]:
        with self._open() as session:
            return session.rows("status_schedules")

    def doctor(self, max_age: float = MAX_AGE) -> list[Finding]:
        """Each cause of trouble with its fix. A backlog or a snapshot is a problem after `max_age` s."""
        try:
            with self._open(current=False) as session:
                return doctor.examine(session, max_age)
        except Unavailable as error:
            fix = "See that PostgreSQL is up, has a connection free, and lets this role in."
            return [Finding("database", "problem", str(error), fix)]
