"""Reads a database's address, also as Prisma, SQLAlchemy, JDBC and others write it."""

import re
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from relay.errors import RelayError

_SCHEME = re.compile(r"(?:jdbc:)?(?:postgres(?:ql)?|postgis|pgsql)(?:\+\w+)?://", re.IGNORECASE)
_BEFORE_QUERY = re.compile(r"(?:[^@/]*@)?[^?]*")
_DOTNET = re.compile(r"(?:^|;)\s*(?:Host|Server)=[^;]*;")

# These tune another client's pool, statement cache or default schema, and mean nothing to the relay.
_IGNORED = re.compile(
    r"schema|currentSchema|search_path|pgbouncer|supa|connection_limit|socket_?timeout|pool|pool_\w+"
    r"|(prepared_)?statement_cache_\w+|prepare_?threshold|prepared_statements|default_query_exec_mode"
    r"|max_(idle_)?connection_lifetime|conn_max_age|async_fallback|uselibpqcompat|serverVersion"
    r"|charset|encoding|timezone|reconnect|reWriteBatchedInserts",
    re.IGNORECASE,
)
_RENAMED = {"ssl": "sslmode", "ApplicationName": "application_name", "connectTimeout": "connect_timeout"}
_SSL_MODES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}


def parse(address: str) -> dict[str, Any]:
    """libpq's parameters. No error quotes more of the address than an option's name."""
    address = address.strip()
    if address[:1] in "\"'" and address[-1:] == address[:1]:  # `docker run --env-file` keeps the quotes
        address = address[1:-1]
    if scheme := _SCHEME.match(address):
        address = f"postgresql://{_with_libpq_options(address[scheme.end() :])}"
    elif _DOTNET.search(address):
        raise RelayError(
            "database_url is a .NET connection string. Write it as postgresql://user:password@host/database."
        )
    try:
        given = conninfo_to_dict(address)
    except (psycopg.ProgrammingError, UnicodeError):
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
    return given


def _with_libpq_options(rest: str) -> str:
    place = _BEFORE_QUERY.match(rest)
    assert place is not None
    query = rest[place.end() + 1 :]
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()} | {"requiressl"}
    kept = []
    for option in filter(None, query.split("&")):
        name, equals, value = option.partition("=")
        name = _RENAMED.get(name, name)
        if name == "sslmode":
            value = _SSL_MODES.get(value.lower(), value)
        if _IGNORED.fullmatch(name):
            continue
        # With an @ to come, what looks like an option may be part of the password.
        if name not in known and name.isidentifier() and "@" not in query:
            advice = "Say it with sslmode and sslrootcert" if "ssl" in name.lower() else "Remove it"
            raise RelayError(
                f"database_url has the option {name}, which PostgreSQL's client does not know. {advice}. "
                "RELAY_DATABASE_URL can give the relay an address of its own."
            )
        kept.append(f"{name}{equals}{value}")
    return place[0] + (f"?{'&'.join(kept)}" if kept else "")
