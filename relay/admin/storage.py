"""Tables that are missing or locked. It reads only the catalog, so it works when nothing else does."""

import re
from functools import cache

from relay.admin.findings import Finding
from relay.admin.session import Row, Session
from relay.admin.wording import age
from relay.store.sql_files import migrations

LOCK_NOTED = 1.5


def faults(session: Session) -> list[Finding]:
    found = [_locked(lock) for lock in session.rows("doctor_locks", LOCK_NOTED)]
    for row in session.rows("doctor_missing_tables", _tables()):
        cause = f"Table {session.schema}.{row['name']} is missing."
        fix = "Rename it back, or restore it from a backup."
        found.append(Finding("table_missing", "problem", cause, fix))
    return found


def _locked(lock: Row) -> Finding:
    who = f"Session {lock['pid']} ({lock['about']})" if lock["pid"] else "A prepared transaction"
    cause = f"{who} {'has locked' if lock['granted'] else 'is waiting to lock'} {lock['tables']}"
    if lock["seconds"] is not None:
        cause += f", in a transaction that began {age(lock['seconds'])} ago"
    ending = f"SELECT pg_terminate_backend({lock['pid']})" if lock["pid"] else "find it in pg_prepared_xacts"
    fix = f"Let it finish, or if it is abandoned: {ending}"
    return Finding("table_locked", "problem", f"{cause}. Whatever needs that table waits.", fix)


@cache
def _tables() -> list[str]:
    changes = re.findall(r"(CREATE|DROP) TABLE \{schema\}\.(\w+)", "".join(migrations()))
    last_change = {name: verb for verb, name in changes}
    return [name for name, verb in last_change.items() if verb == "CREATE"]
