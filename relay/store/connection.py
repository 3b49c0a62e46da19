"""How the relay connects, and how it words a failure to."""

import pkgutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psycopg

from relay.address import Address
from relay.errors import RelayError
from relay.failures import describe
from relay.store import conninfo

if TYPE_CHECKING:
    from pool import Stopping

LOCK_NOT_AVAILABLE = "55P03"
DEFAULTS = {
    "application_name": "relay",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}


def parameters(url: str) -> dict[str, Any]:
    """What to pass to psycopg for one new connection. Nothing is prepared, so any pooler will do."""
    given = place_and_login(url)
    if isinstance(url, Address) and url.password_from:
        given["password"] = _fetch_password(url.password_from, given)
    # Only where there is a choice: PgBouncer goes on reporting a server as read-only after it no longer is.
    if "," in str(given.get("host", "")):
        given.setdefault("target_session_attrs", "read-write")
    return DEFAULTS | given | {"client_encoding": "utf8", "autocommit": True, "prepare_threshold": None}


def place_and_login(url: str) -> dict[str, Any]:
    return conninfo.parse(url.current() if isinstance(url, Address) else url)


def _fetch_password(name: str, given: dict[str, Any]) -> str:
    if (here := str(Path.cwd())) not in sys.path:  # for the commands that do not load the app
        sys.path.append(here)
    try:
        function = pkgutil.resolve_name(name)
        port = int(str(given.get("port") or 5432).partition(",")[0])
        password = function(host=given.get("host"), port=port, user=given.get("user"))
    except Exception as error:
        raise Unavailable(f"database_password_from ({name}) failed: {describe(error)}") from None
    if not isinstance(password, str):
        raise Unavailable(f"database_password_from ({name}) must be a plain function that returns a str")
    return password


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
        return self.sqlstate in (LOCK_NOT_AVAILABLE, "40P01", "40001", "57014")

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
