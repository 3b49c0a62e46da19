"""Databases for every test.

RELAY_TEST_DATABASE_URL names a server to use, as a superuser. Otherwise the tests start their own,
from the binaries in RELAY_TEST_POSTGRES_BIN if that is set. With RELAY_TEST_POOLER=1, the commands
that `project` runs reach it through PgBouncer.
"""

import os
import secrets
import signal
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import psycopg
import pytest
from hypothesis import HealthCheck, settings

from relay.embedded import EmbeddedPostgres

settings.register_profile(
    "relay", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("relay")

# A shell starts background jobs with SIGINT ignored, which the commands that tests interrupt would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def new_database(server_url, template="template0"):
    name = f"relay_test_{secrets.token_hex(6)}"
    with psycopg.connect(server_url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    try:
        address = urlsplit(server_url)
        yield f"{address.scheme}://{address.netloc}/{name}" + (f"?{address.query}" if address.query else "")
    finally:
        with psycopg.connect(server_url, autocommit=True) as server:
            server.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


@pytest.fixture(scope="session")
def server_url():
    if url := os.environ.get("RELAY_TEST_DATABASE_URL"):
        yield url
        return
    with EmbeddedPostgres(
        tcp=True,
        settings={"fsync": "off", "max_connections": 200},
        binaries=os.environ.get("RELAY_TEST_POSTGRES_BIN"),
    ) as server:
        yield server.url


@pytest.fixture(scope="session")
def migrated_template(server_url):
    from relay.store.schema import migrate_sync

    with new_database(server_url) as url:
        migrate_sync(url, schema="relay")
        yield urlsplit(url).path.lstrip("/")


@pytest.fixture
def empty_url(server_url):
    """A database of this test's own, with nothing in it."""
    with new_database(server_url) as url:
        yield url


@pytest.fixture
def database_url(server_url, migrated_template):
    """A database of this test's own, with the schema `relay` in it."""
    with new_database(server_url, migrated_template) as url:
        yield url


@pytest.fixture
def db(database_url):
    with psycopg.connect(database_url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def project(tmp_path, database_url, db):
    """A folder in which to run real `relay` commands against this test's database."""
    from tests.support.hosts import Project
    from tests.support.pooler import Pooler

    with ExitStack() as stack:
        if os.environ.get("RELAY_TEST_POOLER"):
            database_url = stack.enter_context(Pooler(database_url, tmp_path)).url
        project = Project(tmp_path, database_url, db)
        yield project
        project.close()
