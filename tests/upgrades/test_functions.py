"""The database's record of its functions, and what was released."""

import re
from hashlib import sha256

import psycopg
import pytest

from relay.errors import RelayError
from relay.store import functions, schema, sql_files
from tests.support.validators import ROOT

RELEASED = {
    "sql/migrations/001/*": "6183e4ec8a980a24",
    "sql/released/001.sql.gz": "bde021ad259f7685",
    "tests/backups/dumps/001.sql.gz": "e94f4b1c3bf914c4",
}
CATALOG = """
SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'relay'::regnamespace AND prokind <> 'a'
UNION ALL
SELECT pg_get_triggerdef(t.oid) FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid
WHERE relnamespace = 'relay'::regnamespace AND NOT tgisinternal
UNION ALL
SELECT indexdef FROM pg_indexes WHERE schemaname = 'relay'
UNION ALL
SELECT concat_ws(' ', table_name, column_name, udt_name, is_nullable, column_default)
FROM information_schema.columns WHERE table_schema = 'relay'
"""
SAMPLE = "CREATE OR REPLACE FUNCTION {schema}.sample(%s) LANGUAGE sql AS $$ SELECT %s $$;\n"
BUILT_ON_IT = (
    "CREATE OR REPLACE FUNCTION {schema}.on_it() RETURNS text LANGUAGE sql RETURN {schema}.sample(1)::text;\n"
)
FIRST = SAMPLE % ("n integer, OUT a integer", "n") + BUILT_ON_IT


@pytest.fixture
def conn(database_url):
    with psycopg.connect(database_url, autocommit=True, cursor_factory=psycopg.RawCursor) as connection:
        yield connection


@pytest.fixture
def release(monkeypatch):
    """Makes this process a release that has some more functions."""

    def with_functions(text):
        for module in (schema, functions):
            monkeypatch.setattr(module, "functions", lambda: [*sql_files.functions(), text])
        functions.release_digest.cache_clear()

    yield with_functions
    functions.release_digest.cache_clear()


def catalog(conn):
    return sorted(line for (line,) in conn.execute(CATALOG))


@pytest.mark.parametrize("pattern", RELEASED)
def test_what_was_released_is_never_edited(pattern):
    contents = b"".join(path.read_bytes() for path in sorted(ROOT.glob(pattern)))
    assert sha256(contents).hexdigest()[:16] == RELEASED[pattern], "Put the change in a new version."


def test_a_pinned_revision_prints_what_its_release_printed(old):
    assert schema.script("relay", 0, 1) == old.cli("migrate", "--sql").stdout


def test_an_upgraded_schema_is_the_same_as_a_new_one(conn, empty_url):
    with psycopg.connect(empty_url, autocommit=True, cursor_factory=psycopg.RawCursor) as upgraded:
        upgraded.execute(schema.script("relay", 0, 1))
        assert schema.migrate(upgraded) == 1
        assert catalog(upgraded) == catalog(conn)


def test_every_function_in_the_files_is_recorded(conn):
    created = len(re.findall("CREATE OR REPLACE (FUNCTION|PROCEDURE)", "".join(sql_files.functions())))
    assert conn.execute("SELECT count(*) FROM relay.schema_function").fetchone() == (created,)


@pytest.mark.parametrize(
    "later",
    [
        SAMPLE % ("n integer, OUT a integer", "n + 0") + BUILT_ON_IT,
        SAMPLE % ("n integer, more integer DEFAULT 0, OUT a integer", "n + more") + BUILT_ON_IT,
        SAMPLE % ("n integer, OUT a integer, OUT b integer", "n, 2") + BUILT_ON_IT,
        "",
    ],
    ids=["body", "defaulted argument", "OUT column", "removed"],
)
def test_a_changed_function_is_refused_until_migrate_replaces_it(conn, release, later):
    release(FIRST)
    schema.migrate(conn)
    schema.require_current(conn, "relay")
    release(later)
    with pytest.raises(RelayError, match=r"another release's\. Run: relay migrate"):
        schema.require_current(conn, "relay")
    assert schema.migrate_and_repair(conn, "relay") == (schema.latest_version(), True)
    schema.require_current(conn, "relay")
    left = conn.execute("SELECT count(*) FROM pg_proc WHERE proname IN ('sample', 'on_it')").fetchone()
    assert left == (2 if later else 0,)
    assert schema.migrate_and_repair(conn, "relay") == (schema.latest_version(), False)


def test_a_change_to_what_braces_stand_for_is_noticed(conn, release, monkeypatch):
    monkeypatch.setattr(sql_files, "_PINNED", sql_files._PINNED + " SET enable_material = off")
    release("")
    with pytest.raises(RelayError, match="Run: relay migrate"):
        schema.require_current(conn, "relay")


def test_a_host_refuses_a_missing_function_and_migrate_restores_it(project):
    project.settings('[routes.out]\nto = "stdout:"')
    project.db.execute("DROP FUNCTION relay.tidy")
    for command in ("run", "doctor"):
        refused = project.cli(command, check=False)
        assert refused.returncode == 1
        assert "(tidy)" in refused.stdout + refused.stderr
    assert "its functions are now this release's" in project.cli("migrate").stdout
    project.send("arrives")
    assert "arrives" in project.drain().stdout


def test_an_edited_function_is_restored_and_keeps_its_grants(conn, release):
    release(FIRST)
    schema.migrate(conn)
    conn.execute("REVOKE EXECUTE ON FUNCTION relay.sample FROM PUBLIC")
    conn.execute(sql_files.fill(SAMPLE % ("n integer, OUT a integer", "7"), "relay"))
    with pytest.raises(RelayError, match=r"\(sample\)"):
        schema.require_current(conn, "relay")
    schema.migrate(conn)
    asked = "SELECT relay.sample(1), has_function_privilege('public', 'relay.sample(integer)', 'execute')"
    assert conn.execute(asked).fetchone() == (1, False)


def test_the_applications_own_objects_are_never_dropped(conn, release):
    release(FIRST)
    schema.migrate(conn)
    conn.execute("CREATE FUNCTION relay.sample(text, text, text) RETURNS text RETURN 'theirs'")
    conn.execute("CREATE VIEW report AS SELECT relay.sample(1)")
    release("")
    with pytest.raises(RelayError, match="view report depends on"):
        schema.migrate(conn)
    conn.execute("DROP VIEW report")
    schema.migrate(conn)
    assert conn.execute("SELECT relay.sample('', '', '')").fetchone() == ("theirs",)


def test_the_upgrade_neither_reads_nor_rewrites_the_history(empty_url):
    """So it takes as long with millions retained as with none, and producers wait no longer."""
    touched = """
        SELECT pg_relation_filenode('relay.message'), (SELECT count(*) FROM pg_index WHERE indrelid = relid),
            seq_scan + idx_scan
        FROM pg_stat_xact_user_tables WHERE relid = 'relay.message'::regclass"""
    with psycopg.connect(empty_url) as conn:
        conn.execute(schema.script("relay", 0, 1))
    with psycopg.connect(empty_url) as conn:
        file, indexes, _ = conn.execute(touched).fetchone()
        conn.execute(schema.script("relay", 1))
        file_after, indexes_after, scans = conn.execute(touched).fetchone()
    assert (file_after, scans) == (file, 0) and indexes_after <= indexes
