"""The state of the whole relay at one moment, and its traffic over time."""

import math
from dataclasses import asdict
from itertools import pairwise

import psycopg

from relay.admin import storage
from relay.admin.session import Row, Session
from relay.store.connection import Unavailable

POINTS = 90
BUCKET_SECONDS = 10
RATES = ("rate_in", "rate_out", "rate_failed")
LOCK_PATIENCE = "2s"
EXITS_SECONDS = 900.0
JOBS_LISTED = 20
BLOCKED_SECONDS = 5
"""A worker whose event loop has stood still this long shows as stuck."""


def read(session: Session) -> Row:
    try:
        with session.transaction(one_snapshot=True):
            session.rows("status_patience", LOCK_PATIENCE)
            return _read(session)
    except psycopg.Error:
        if faults := storage.faults(session):
            raise Unavailable(" ".join(f"{fault.cause} {fault.fix}" for fault in faults)) from None
        raise


def _read(session: Session) -> Row:
    outbox = {row.pop("route"): row for row in session.rows("status_outbox")}
    blocked = session.rows("status_blocked")
    counted = session.rows("status_routes", [run for row in blocked for run in row["held_runs"]])
    routes = {row["name"]: _route(row, outbox.get(row["name"], {})) for row in counted}
    for row in blocked:
        routes[row["name"]]["due"] -= row["due"]
        routes[row["name"]]["held"] += row["held"]
    return {
        "routes": routes,
        "sources": sources(session),
        **{name: outbox[None][name] for name in ("outbox", "delayed", "outbox_oldest_seconds")},
        "unrouted": session.value("status_unrouted"),
        "dropped": session.rows("status_dropped"),
        "workers": workers(session),
        "exits": session.rows("status_exits", EXITS_SECONDS),
        "jobs": session.rows("status_jobs", 0, JOBS_LISTED),
        "schedules": session.rows("status_schedules"),
        "reported": session.rows("status_reported"),
        "storage": [asdict(fault) for fault in storage.faults(session)],
    }


def sources(session: Session) -> dict[str, Row]:
    return {source.pop("name"): source for source in session.rows("status_sources")}


def workers(session: Session) -> list[Row]:
    found = session.rows("status_workers")
    for worker in found:
        if worker["state"] == "running" and any(map(_is_stuck, worker["activity"].values())):
            worker["state"] = "stuck"
    return found


def _is_stuck(doing: Row) -> bool:
    return bool(doing.get("overdue") or doing.get("blocked_seconds", 0) >= BLOCKED_SECONDS)


def _route(route: Row, in_outbox: Row) -> Row:
    state = _state(route)
    return {name: value for name, value in route.items() if name != "name"} | {
        "state": state,
        "since": {"down": route["unreachable_since"], "failing": route["failing_since"]}.get(state),
        "outbox": in_outbox.get("outbox", 0),
        "outbox_oldest_seconds": in_outbox.get("outbox_oldest_seconds", 0.0),
        "rate_in": route["rate_in"] + in_outbox.get("rate_in", 0.0),
    }


def _state(route: Row) -> str:
    if route["paused"]:
        return "paused"
    if not route["served"]:
        return "no_host"
    if route["unreachable_since"]:
        return "down"
    return "failing" if route["failing_since"] else "ok"


def traffic(session: Session, status: Row, seconds: float, route: str | None) -> list[Row]:
    """The last point is the present, as `status` has it."""
    step = BUCKET_SECONDS * max(math.ceil(seconds / POINTS / BUCKET_SECONDS), 1)
    route_id = None if route is None else session.route(route)["id"]
    points = session.rows("status_traffic", step, math.ceil(seconds / step), route_id)
    routes = [each for name, each in status["routes"].items() if route in (None, name)]
    waits = [each[wait] for each in routes for wait in ("oldest_seconds", "outbox_oldest_seconds")]
    lag = max([*waits, status["outbox_oldest_seconds"] if route is None else 0.0])
    rates = {rate: sum(each[rate] for each in routes) for rate in RATES}
    points.append({"at": session.now(), **rates, "lag_seconds": lag})
    # No host records the lag while none runs. But what has waited ten minutes had waited nine a minute ago.
    for later, earlier in pairwise(reversed(points)):
        between = (later["at"] - earlier["at"]).total_seconds()
        earlier["lag_seconds"] = max(earlier["lag_seconds"], later["lag_seconds"] - between)
    return points
