"""The longest names and large values work from end to end."""

import json

import psycopg
from psycopg.sql import SQL, Identifier

SCHEMA = 'Mixed Case "it\'s" {schema} 100%s; é-'.ljust(62, "X")


def test_a_63_byte_schema_name_that_needs_quoting_works_from_migration_to_retry(project, db):
    assert len(SCHEMA.encode()) == 63
    project.environment["RELAY_SCHEMA"] = SCHEMA
    project.app("""
    @app.handler("*")
    async def picky(message):
        if not (HERE / "mended").exists():
            raise relay.Reject("not yet")
        note(message)
    """)
    project.cli("migrate")
    host = project.start(wait=False, retention=0)
    host.wait_for_event("host.ready")
    row = {"topic": "t" * 255, "key": "k" * 1024, "payload": "x" * 1_000_000}
    insert = SQL("INSERT INTO {} (topic, key, payload) VALUES ($1, $2, $3)").format(
        Identifier(SCHEMA, "outbox")
    )
    psycopg.RawCursor(db).execute(insert, [row["topic"], row["key"], json.dumps(row["payload"])])
    host.wait_for_event("message.dead")
    project.wait_until(lambda: project.json("status")["routes"]["picky"]["dead"])
    project.write("mended")
    project.cli("dead", "retry", "--all")
    project.wait_for_notes(1, **row)
    assert host.stop() == 0
    assert not host.events("database.lost")
