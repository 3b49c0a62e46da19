"""A dump with a message in every state. One is kept for each schema version, for later releases to open."""

import subprocess
from pathlib import Path

from psycopg.sql import SQL, Identifier

from relay.embedded import EmbeddedPostgres
from tests.support.hosts import project_on

DUMPS = Path(__file__).with_name("dumps")

APP = """
@app.handler("order.*", timeout=100)
async def orders(message):
    if (HERE / "troubled").exists():
        if message.payload == "retrying":
            raise relay.Retry("the warehouse is busy", after="1h")
        if message.payload == "dead":
            raise relay.Reject("no such customer")
        if message.payload == "in flight":
            note(started=True)
            await gate("never")
    note(message, headers=message.headers, body=message.body.hex())
"""
ODD_JSON = '{"total":  1e400, "name": "\\u0000 é😀\\t\\\\."}'
TAKEN_IN = """
INSERT INTO relay.outbox (topic, key, payload, dedupe_key) VALUES
    ('order.placed', 'a', '"delivered"', 'once'),
    ('order.placed', 'b', '"retrying"', NULL), ('order.paid', 'b', '"behind the retry"', NULL),
    ('order.placed', 'c', '"dead"', NULL), ('order.paid', 'c', '"held"', NULL),
    ('order.placed', NULL, '"dead"', NULL),
    ('order.placed', 'd', '"in flight"', NULL), ('order.paid', 'd', '"pending"', NULL),
    ('audit', 'e', '"unrouted"', NULL)
"""
LEFT_IN_THE_OUTBOX = """
INSERT INTO relay.outbox (topic, key, payload, payload_bytes, headers, deliver_at) VALUES
    ('order.sent', 'd', '"in the outbox"', NULL, NULL, NULL),
    ('order.placed', 'f', %s, NULL, '{"tenant": "7"}', NULL),
    ('order.placed', 'f', NULL, '\\x00ff0a', NULL, NULL),
    ('order.placed', 'g', '"delayed"', NULL, NULL, now() + '1 hour'),
    ('order.placed', 'g', '"not yet"', NULL, NULL, '3000-01-01Z')
"""
TIMES = """
SELECT table_name, array_agg(column_name::text) FROM information_schema.columns
    JOIN information_schema.tables USING (table_schema, table_name)
WHERE table_schema = 'relay' AND table_type = 'BASE TABLE' AND udt_name = 'timestamptz' GROUP BY 1
"""


def dump(server, *options):
    command = [server.binaries / "pg_dump", "--no-owner", *options, server.url]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def load(server, script):
    command = [server.binaries / "psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", server.url]
    subprocess.run(command, input=script, stdout=subprocess.DEVNULL, check=True)


def make(folder):
    with EmbeddedPostgres(settings={"fsync": "off"}) as server, project_on(server.url, folder) as project:
        project.app(APP)
        project.write("troubled")
        host = project.start(heartbeat_timeout=1)
        project.db.execute(TAKEN_IN)
        project.wait_for_notes(2)
        project.wait_until(
            lambda: project.count("dead_letter") == 2 and project.count("run WHERE attempts = 1") == 2
        )
        project.wait_until(lambda: project.count("run WHERE worker IS NOT NULL") == 1)
        host.kill()
        project.db.execute(LEFT_IN_THE_OUTBOX, [ODD_JSON])
        # So that what was an hour off is due, and the history past retention, on any machine that opens it.
        for table, columns in project.db.execute(TIMES).fetchall():
            shifts = [SQL("{0} = {0} - interval '10 years'").format(Identifier(name)) for name in columns]
            project.db.execute(
                SQL("UPDATE {} SET {}").format(Identifier("relay", table), SQL(", ").join(shifts))
            )
        return dump(server)
