"""Steers routes, and takes their backlogs away."""

from collections.abc import Iterator

from relay.admin.session import Opener, Progress, Row, Session, unreported
from relay.admin.wording import counted
from relay.errors import RelayError
from relay.routing.routes import ROUTE_NAME

STEP = 5000
FIRST_LANE = -(2**63)


class Routes:
    def __init__(self, open_session: Opener) -> None:
        self._open = open_session

    def all(self) -> list[Row]:
        with self._open() as session:
            return session.rows("routes_list")

    def owed(self, name: str) -> Row:
        """How many are `pending`, `in_flight` and `dead`, and how many of the pending are `backing_off`."""
        with self._open() as session:
            return session.row("routes_owed", session.route(name)["id"])

    def pause(self, name: str) -> None:
        """Workers claim no more of it. Its messages wait, and what is already claimed goes on."""
        with self._open() as session:
            session.rows("routes_set_paused", session.route(name)["id"], True)

    def resume(self, name: str) -> None:
        """Also ends a wait that its destination asked for."""
        with self._open() as session:
            session.rows("routes_set_paused", session.route(name)["id"], False)

    def retry_now(self, name: str, progress: Progress = unreported) -> int:
        """Ends the back-off of messages that wait for a retry. Returns how many."""
        total, lane = 0, FIRST_LANE
        with self._open() as session:
            route = session.route(name)["id"]
            while (step := session.row("routes_retry_now", route, lane, STEP))["hurried"]:
                total, lane = total + step["hurried"], step["at_lane"]
                progress(step["hurried"])
        return total

    def rename(self, name: str, new_name: str) -> None:
        """Its backlog and dead letters go with it. No live host may be serving it."""
        if not ROUTE_NAME.fullmatch(new_name):
            raise RelayError(f"{new_name!r} cannot name a route. Use up to 100 letters, digits, _ and -.")
        with self._open() as session:
            refusal = session.value("routes_rename", session.route(name)["id"], new_name)
        if refusal == "served":
            raise RelayError(
                f"A live host serves {name}, and would register it again. Stop those hosts, rename it, "
                f"and start them with {new_name} in their settings."
            )
        if refusal == "taken":
            raise RelayError(
                f"There is already a route named {new_name}, and two backlogs cannot be merged in order. "
                f"Choose another name, or let a host drain {name} and then remove it."
            )

    def purge(self, name: str, progress: Progress = unreported) -> int:
        """Drops what is pending now. Dead letters and messages in flight stay. Returns how many."""
        total = 0
        with self._open() as session:
            for purged in _purge_steps(session, session.route(name)["id"]):
                total += purged
                progress(purged)
        return total

    def check_removable(self, name: str) -> None:
        with self._open() as session:
            _removable(session, name)

    def remove(self, name: str, progress: Progress = unreported) -> int:
        """Deletes it with its backlog and dead letters, and returns how many those were."""
        total = 0
        with self._open() as session:
            route = _removable(session, name)["id"]
            while (step := session.row("routes_remove_step", route, STEP))["outcome"] != "served":
                total += int(step["removed"])
                progress(step["removed"])
                if step["outcome"] == "done":
                    return total
        raise _still_served(name)


def _purge_steps(session: Session, route: int) -> Iterator[int]:
    yield session.value("routes_drop_copies", route)
    _, upto = session.span(None, None)
    step: Row = {"at_lane": FIRST_LANE}
    while step["at_lane"] is not None:
        step = session.row("routes_purge_short_runs", route, upto, STEP // 3, step["at_lane"])
        yield step["purged"]
    for start in 0, FIRST_LANE:  # the ranges first, since a claim may move a message from one to its key
        step = {"at_lane": start, "at_seq": 0}
        while step["at_lane"] is not None:
            step = session.row("routes_purge_step", route, upto, STEP, step["at_lane"], step["at_seq"])
            yield step["purged"]


def _removable(session: Session, name: str) -> Row:
    route = session.route(name)
    if route["hosts"]:
        raise _still_served(name)
    if endpoints := session.value("routes_endpoint_count", name):
        raise RelayError(
            f"Route {name} has {counted(endpoints, 'endpoint')}. First: relay endpoints remove ID"
        )
    return route


def _still_served(name: str) -> RelayError:
    return RelayError(
        f"A live host serves {name}, and would register it again. Take it out of the settings and restart "
        f"the hosts first. To drop only its backlog: relay routes purge {name}"
    )
