"""Operating the relay from Python. The commands and the dashboard are built on this."""

from functools import partial

from relay.admin import status
from relay.admin.dead import DeadLetters, Which
from relay.admin.routes import Routes
from relay.admin.session import NotFound, Row, open_session

__all__ = ["Admin", "NotFound", "Which"]


class Admin:
    """Each call blocks, on a connection of its own, so threads may share one `Admin`."""

    def __init__(self, url: str, schema: str = "relay") -> None:
        self._open = partial(open_session, url, schema)
        self.dead = DeadLetters(self._open)
        self.routes = Routes(self._open)

    def status(self) -> Row:
        with self._open() as session:
            return status.read(session)
