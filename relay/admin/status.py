"""The state of the whole relay at one moment, and its traffic over time."""

import math

from relay.admin.session import Row, Session

POINTS = 90
BUCKET_SECONDS = 10


def read(session: Session) -> Row:
    with session.transaction(one_snapshot=True):
        routes = {
            route.pop("name"): route | {"state": _state(route)} for route in session.rows("status_routes")
        }
        return {"routes": routes, **session.row("status_intake"), "workers": session.rows("status_workers")}


def _state(route: Row) -> str:
    if route["paused"]:
        return "paused"
    if not route["served"]:
        return "no_host"
    return "down" if route["unreachable_since"] else "ok"


def traffic(session: Session, seconds: float, route: str | None) -> list[Row]:
    step = BUCKET_SECONDS * max(math.ceil(seconds / POINTS / BUCKET_SECONDS), 1)
    route_id = None if route is None else session.route(route)["id"]
    return session.rows("traffic_series", step, math.ceil(seconds / step), route_id)
