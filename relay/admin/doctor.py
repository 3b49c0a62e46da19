"""Examines the relay and the database under it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import psycopg
from psycopg.sql import Literal

from relay.admin import findings, status, storage
from relay.admin.findings import Finding
from relay.admin.session import Session
from relay.admin.wording import age
from relay.errors import RelayError
from relay.store.connection import Refused, Unavailable
from relay.store.schema import require_current

SNAPSHOT_NOTED = 3.0
CONNECTIONS_SHARE = 0.85
DEAD_ROWS = 100_000
VACUUM_OVERDUE = 600.0


def examine(session: Session, max_age: float) -> list[Finding]:
    """Problems first."""
    try:
        require_current(session.conn, session.schema)
    except RelayError as error:
        cause, _, fix = str(error).rpartition(". ")
        found = [Finding("schema", "problem", f"{cause}.", fix)]
    else:
        found = [*_relay(session, max_age), *_vacuum(session)]
    found += [*_snapshots(session, max_age), *_connections(session), *_pooler(session)]
    return sorted(found, key=lambda finding: finding.level != "problem")


def _relay(session: Session, max_age: float) -> Iterator[Finding]:
    try:
        now = status.read(session)
    except (Unavailable, psycopg.Error) as error:
        yield from _without_status(session, error)
        return
    for finding in findings.in_status(now, max_age=max_age):
        if finding.check == "unrouted":
            topics = ", ".join(
                f"{row['topic']} ({row['count']:,})" for row in session.rows("doctor_unrouted")
            )
            finding = replace(finding, cause=f"{finding.cause} The commonest unrouted topics: {topics}.")
        yield finding


def _without_status(session: Session, error: Exception) -> Iterator[Finding]:
    if faults := storage.faults(session):
        yield from faults
    else:
        fix = Refused(error).fix if isinstance(error, psycopg.Error) else "Try again."
        cause = Refused(error) if isinstance(error, psycopg.Error) else error
        yield Finding("database", "problem", f"The relay's tables cannot be read: {cause}", fix)
    with suppress(psycopg.Error), session.transaction():  # that table may be the one
        session.rows("status_patience", status.LOCK_PATIENCE)
        problems = session.rows("status_reported")
        yield from map(findings.reported, problems)


def _snapshots(session: Session, max_age: float) -> Iterator[Finding]:
    for holder in session.rows("doctor_snapshots", min(SNAPSHOT_NOTED, max_age)):
        name, seconds = holder["name"], holder["seconds"]
        what, ending = {
            "session": ("Session", f"SELECT pg_terminate_backend({name})"),
            "prepared": ("Prepared transaction", f"ROLLBACK PREPARED {Literal(name).as_string()}"),
            "slot": ("Replication slot", f"SELECT pg_drop_replication_slot('{name}')"),
        }[holder["kind"]]
        held = f"{holder['transactions']:,} transactions" if seconds is None else age(seconds)
        yield Finding(
            "old_snapshot",
            "problem" if seconds is None or seconds >= max_age else "note",
            f"{what} {name} ({holder['about']}) has held a snapshot for {held}. "
            "While it does, vacuum removes nothing and the relay slows.",
            f"Let it finish, or if it is abandoned: {ending}",
        )


def _vacuum(session: Session) -> Iterator[Finding]:
    for table in session.rows("doctor_vacuum"):
        name, dead_rows, seconds = table["name"], table["dead_rows"], table["seconds"]
        if not table["automatic"]:
            fix = f"Turn autovacuum on, for the server and the table, then: VACUUM {name}"
            yield Finding("vacuum_behind", "problem", f"Autovacuum is off for {name}.", fix)
        elif dead_rows > max(DEAD_ROWS, table["live_rows"]):
            # A busy queue gathers this many between two vacuums that are on time.
            is_overdue = seconds is not None and seconds > VACUUM_OVERDUE
            last = "has yet to be vacuumed" if seconds is None else f"was last vacuumed {age(seconds)} ago"
            yield Finding(
                "vacuum_behind",
                "problem" if is_overdue else "note",
                f"Vacuum is behind: {name} has {dead_rows:,} dead rows, and {last}.",
                f"End any old snapshot, then: VACUUM {name}. If it recurs, raise autovacuum_max_workers.",
            )


def _connections(session: Session) -> Iterator[Finding]:
    for limit in session.rows("doctor_connections"):
        used, most = limit["used"], limit["most"]
        if used >= CONNECTIONS_SHARE * most:
            yield Finding(
                "connections",
                "problem",
                f"Connections are running out: {used} of the {most} that {limit['name']} allows.",
                "Lower workers (a host needs workers + 1) or the application's pools, or raise the limit.",
            )


def _pooler(session: Session) -> Iterator[Finding]:
    if session.value("doctor_backend") != session.conn.info.backend_pid:
        yield Finding(
            "pooler",
            "note",
            "The connection goes through a pooler, so hosts poll every 20 ms instead of being notified.",
            "Nothing is at risk. For the lowest latency, give the hosts a direct DATABASE_URL.",
        )
