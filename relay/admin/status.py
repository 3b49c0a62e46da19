"""The state of the whole relay at one moment."""

from relay.admin.session import Row, Session


def read(session: Session) -> Row:
    with session.transaction(one_snapshot=True):
        routes = {route.pop("name"): route for route in session.rows("status_routes")}
        return {"routes": routes, **session.row("status_intake"), "workers": session.rows("status_workers")}
