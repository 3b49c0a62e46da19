"""Steers routes."""

from relay.admin.session import Opener, Row


class Routes:
    def __init__(self, open_session: Opener) -> None:
        self._open = open_session

    def all(self) -> list[Row]:
        with self._open() as session:
            return session.rows("routes_list")

    def pause(self, name: str) -> None:
        """Workers claim no more of it. Its messages wait, and what they have claimed goes on."""
        with self._open() as session:
            session.rows("routes_set_paused", session.route(name)["id"], True)

    def resume(self, name: str) -> None:
        with self._open() as session:
            session.rows("routes_set_paused", session.route(name)["id"], False)
