"""PostgreSQL servers of a test's own, to stop and to fail over to."""

import os
import shutil
import subprocess

import psycopg

from relay.embedded import EmbeddedPostgres
from tests.support.waiting import wait_until

CAUGHT_UP = "SELECT FROM pg_stat_replication WHERE sync_state = 'sync' AND flush_lsn >= %s"


def own_server(folder=None, **settings):
    """No test loses the kernel's cache, so fsync would add nothing but time."""
    binaries = os.environ.get("RELAY_TEST_POSTGRES_BIN")
    return EmbeddedPostgres(folder, settings={"fsync": "off"} | settings, tcp=True, binaries=binaries)


def alter_system(admin, setting, value):
    admin.execute(f"ALTER SYSTEM SET {setting} = '{value}'")
    admin.execute("SELECT pg_reload_conf()")


def synchronous_standby(primary, folder):
    """A running server, for the caller to close, that has every commit the primary has acknowledged."""
    data = folder / "data"
    folder.mkdir()
    copy = [primary.binaries / "pg_basebackup", "-d", primary.url, "-D", data, "-c", "fast", "--no-sync"]
    subprocess.run(copy, check=True)
    (data / "standby.signal").touch()
    shutil.copy(primary.directory / "password", folder)
    owner = (primary.directory / "data").stat().st_uid
    for path in (data, *data.rglob("*")):
        os.chown(path, owner, -1)

    settings = primary.settings | {"primary_conninfo": primary.url}
    standby = EmbeddedPostgres(folder, settings=settings, tcp=True, binaries=primary.binaries)
    try:
        standby.start()
        with psycopg.connect(primary.url, autocommit=True) as admin:
            alter_system(admin, "synchronous_standby_names", "*")
            wait_until(lambda: admin.execute(CAUGHT_UP, ["0/0"]).rowcount, 90)
            [written] = admin.execute("SELECT pg_current_wal_flush_lsn()").fetchone()
            wait_until(lambda: admin.execute(CAUGHT_UP, [written]).rowcount, 90)
    except BaseException:
        standby.close()
        raise
    return standby


def promote(standby):
    with psycopg.connect(standby.url, autocommit=True) as admin:
        assert admin.execute("SELECT pg_promote()").fetchone() == (True,)
