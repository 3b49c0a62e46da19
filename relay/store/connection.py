"""How the relay connects, and how it words a failure to."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from relay.errors import RelayError

if TYPE_CHECKING:
    from pool import Stopping

DEFAULTS = {
    "application_name": "relay",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}


def parameters(url: str) -> dict[str, Any]:
    """What to pass to psycopg. Nothing is prepared and no session is changed, so any pooler will do."""
    scheme, separator, rest = url.partition("://")
    if separator:
        url = f"{scheme.lower().partition('+')[0]}://{rest}"  # SQLAlchemy's URLs name a driver
    try:
        given = conninfo_to_dict(url)
    except (psycopg.ProgrammingError, UnicodeError):
        # libpq's own message quotes the text, password and all.
        raise RelayError(
            "database_url is not a PostgreSQL URL. Write it as postgresql://user:password@host/database, "
            "with special characters percent-encoded."
        ) from None
    if "@" in str(given.get("host", "")).lstrip("@"):
        raise RelayError("database_url has more than one @. Write the one in the password as %40.")
    if not str(given.get("port", "0")).replace(",", "0").isdigit():
        raise RelayError(
            "database_url has a port that is no number. Percent-encode a / or : in the password."
        )
    # Only where there is a choice: PgBouncer goes on reporting a server as read-only after it no longer is.
    if "," in str(given.get("host", "")):
        given.setdefault("target_session_attrs", "read-write")
    return DEFAULTS | given | {"client_encoding": "utf8", "autocommit": True, "prepare_threshold": None}


@contextmanager
def connect(
    url: str, *, patience: float = 0.0, stopping: "Stopping | None" = None
) -> Iterator[psycopg.Connection]:
    """A blocking connection, whose errors become one line. Waits `patience` seconds for a server."""
    give_up_at = time.monotonic() + patience
    while True:
        try:
            conn = psycopg.connect(**parameters(url), cursor_factory=psycopg.RawCursor)
            break
        except psycopg.Error as error:
            reason = one_line(error).removeprefix("connection failed: ")
            refused = "FATAL:" in reason and "the database system is" not in reason
            if refused or time.monotonic() >= give_up_at or not (stopping and stopping.sleep_sync(0.2)):
                raise Unavailable(f"Cannot connect to the database: {reason}. Check DATABASE_URL.") from None
    conn.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    try:
        with conn:
            yield conn
    except psycopg.Error as error:
        raise Unavailable(f"The database said: {one_line(error)}") from None


class Unavailable(RelayError):
    """The database did not answer, or refused. The call may or may not have taken effect."""


class Refused(Unavailable):
    """The server answered with an error, and the connection is still good. Reconnecting would not help."""

    def __init__(self, error: psycopg.Error) -> None:
        super().__init__(one_line(error))
        self.sqlstate = error.sqlstate or ""

    @property
    def is_passing(self) -> bool:
        """A lock that was not granted in time, a deadlock or a cancelled statement."""
        return self.sqlstate in ("55P03", "40P01", "40001", "57014")

    @property
    def fix(self) -> str:
        if self.is_passing:
            return "End the session that holds a lock on the relay's tables. pg_stat_activity shows it."
        if self.sqlstate == "42501":
            return "Grant the relay's role what deploy/postgres/grants.sql lists."
        if self.sqlstate.startswith("53"):
            return "Give the database server more disk space or memory."
        return "Undo any change that was made to the relay's schema by hand, then run: relay migrate"


def one_line(error: psycopg.Error) -> str:
    """The server's details can quote a row, so only the main message is kept."""
    return error.diag.message_primary or str(error).strip().partition("\n")[0] or type(error).__name__
