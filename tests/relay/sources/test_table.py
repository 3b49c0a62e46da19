import json
import os
from uuid import UUID

import psycopg
import pytest

from relay.embedded import EmbeddedPostgres
from relay.sources import reader
from relay.store.schema import migrate_sync
from tests.support.pages import code_blocks

SOURCE = '[sources.old]\nfrom = "table:outbox"\n'
TABLE = (
    "CREATE TABLE outbox (id uuid DEFAULT gen_random_uuid(), aggregatetype text DEFAULT 'order',"
    " aggregateid text, type text, payload jsonb)"
)


@pytest.fixture(autouse=True)
def table(db):
    db.execute(TABLE)


def insert(db, *payloads, key="k"):
    db.execute(
        "INSERT INTO outbox (aggregateid, payload) SELECT %s, jsonb_array_elements(%s::jsonb)",
        [key, json.dumps(payloads)],
    )


def left(db):
    return [payload for (payload,) in db.execute("SELECT payload FROM outbox ORDER BY payload")]


def test_transactions_keep_their_order_when_later_rows_fill_earlier_space(sources, db):
    insert(db, -2, -1)
    insert(db, 0, 1)
    db.execute("DELETE FROM outbox WHERE payload::integer < 0")
    db.execute("VACUUM (INDEX_CLEANUP ON) outbox")
    insert(db, 2, 3, 4)
    assert [payload for (payload,) in db.execute("SELECT payload FROM outbox")] == [2, 3, 0, 1, 4]
    sources.start(SOURCE)
    assert (sources.stored(5), left(db)) == ([0, 1, 2, 3, 4], [])


def test_a_sequence_orders_transactions_that_overlap(sources, db, database_url):
    db.execute(code_blocks("sources.md", "sql")[0])
    with psycopg.connect(database_url) as began_first:
        began_first.execute("SELECT pg_current_xact_id()")
        insert(db, 0)
        insert(began_first, 1)
    sources.start(SOURCE)
    assert sources.stored(2) == [0, 1]


def test_commit_times_order_overlapping_transactions_and_savepoints(sources):
    settings = {"fsync": "off", "track_commit_timestamp": "on"}
    with (
        EmbeddedPostgres(settings=settings, binaries=os.environ.get("RELAY_TEST_POSTGRES_BIN")) as server,
        psycopg.connect(server.url, autocommit=True) as other,
        psycopg.connect(server.url) as began_first,
    ):
        migrate_sync(server.url)
        other.execute(TABLE)
        began_first.execute("SELECT pg_current_xact_id()")
        insert(other, 0)
        with began_first.transaction():
            insert(began_first, 1)
        insert(began_first, 2)
        began_first.commit()
        sources.url, sources.db = server.url, other
        sources.start(SOURCE)
        assert sources.stored(3) == [0, 1, 2]
        sources.stop()


def test_a_late_commit_is_taken_and_a_rollback_is_not(sources, db, database_url):
    sources.start(SOURCE)
    with psycopg.connect(database_url) as late:
        insert(late, "rolled back")
        late.rollback()
        insert(late, "late")
        insert(db, "early")
        sources.stored(1)
    assert sources.stored(2) == ["early", "late"]


@pytest.mark.parametrize(("batch", "batch_bytes"), [(1000, 1000), (2, 1000), (1000, 1)])
def test_a_locked_row_holds_back_the_later_rows_of_its_key_alone(
    sources, db, database_url, monkeypatch, batch, batch_bytes
):
    monkeypatch.setattr(reader, "BATCH", batch)
    monkeypatch.setattr(reader, "BATCH_BYTES", batch_bytes)
    insert(db, 0, 1, 2, 3, 4)
    insert(db, 10, 11, key=None)
    insert(db, 20, key="other")
    with psycopg.connect(database_url) as other:
        other.execute("SELECT FROM outbox WHERE payload IN ('1', '10') FOR UPDATE")
        sources.start(SOURCE)
        assert sources.stored(3) == [0, 11, 20]
    # The keyless row may overtake, if the locks go between two looks.
    assert [n for n in sources.stored(8)[3:] if n != 10] == [1, 2, 3, 4]


def test_two_readers_at_once_move_each_row_once_and_in_order(sources, db, monkeypatch):
    monkeypatch.setattr(reader, "BATCH", 20)
    insert(db, *range(1000))
    for _ in range(2):
        sources.start(SOURCE, lambda source: setattr(source, "one_reader", False))
    assert (sources.stored(1000), left(db)) == (list(range(1000)), [])


def test_a_row_stays_while_its_message_cannot_be_stored(sources, db):
    db.execute("ALTER TABLE relay.outbox RENAME TO elsewhere")
    insert(db, 1)
    sources.start(SOURCE)
    sources.wait_for_event("source.lost")
    assert left(db) == [1]
    db.execute("ALTER TABLE relay.elsewhere RENAME TO outbox")
    assert sources.stored(1) == [1]


def test_the_documented_mapping_reads_a_partitioned_table_of_bytes(sources, db):
    db.execute("""
        CREATE SCHEMA shop;
        CREATE TABLE shop.events
            (number serial, entity text, action text, entity_id int, tenant text, body bytea)
            PARTITION BY LIST (entity);
        CREATE TABLE shop.carts PARTITION OF shop.events FOR VALUES IN ('cart');
        CREATE TABLE shop.rest PARTITION OF shop.events DEFAULT;
        INSERT INTO shop.events VALUES
            (1, 'user', 'left', 7, 'a''b', '\\x00ff'), (2, 'cart', 'paid', NULL, NULL, '1');
    """)
    sources.start(code_blocks("sources.md", "toml")[1])
    assert sources.stored(2, "topic, key, headers, payload_bytes") == [
        ("user.left", "7", {"tenant": "a'b", "source-id": "1"}, b"\0\xff"),
        ("cart.paid", None, {"source-id": "2"}, b"1"),
    ]


def test_names_and_templates_stay_text(sources, db):
    db.execute("""
        CREATE TABLE "Odd {key} $1;" (id uuid, "it's ""x"" %s" text, payload text);
        INSERT INTO "Odd {key} $1;" VALUES (NULL, 'v', 'not json');
    """)
    template = json.dumps("""\\'{{table}} $2 {it's "x" %s}""")
    sources.start(f'[sources.odd]\nfrom = "table:Odd {{key}} $1;"\ntopic = {template}\nkey = ""')
    assert sources.stored(1, "topic, key, payload_bytes") == [("\\'{table} $2 v", None, b"not json")]


def test_the_converters_of_the_cut_over_page_are_matched(sources, db):
    insert(db, {"a": "é"}, key="7")
    db.execute("INSERT INTO outbox (aggregateid, type) VALUES ('8', 'Gone')")
    sources.start(
        SOURCE + """payload_as_string = true\nkey = '"{aggregateid}"'\nheaders.eventType = "{type}\""""
    )
    assert sources.stored(2, "key, payload::text, headers") == [
        ('"7"', r'"{\"a\": \"é\"}"', None),
        ('"8"', "null", {"eventType": "Gone"}),
    ]


def test_rows_that_the_outbox_refuses_are_kept_whole_and_block_nothing(sources, db):
    db.execute("""
        INSERT INTO outbox (aggregatetype, type, payload) VALUES
            ('order', repeat('h', 20000), '1'), (NULL, NULL, '2'), (repeat('t', 300), NULL, '3'),
            ('order', NULL, to_jsonb(repeat('x', 17000000))), ('order', NULL, '5')
    """)
    sources.start(SOURCE + 'headers.type = "{type}"')
    assert (sources.stored(1), left(db)) == ([5], [])
    reasons, sizes = zip(*sources.refused("reason, length(body)"), strict=True)
    assert sizes == (1, 1, 1, 17_000_002)
    for reason, words in zip(reasons, ["16_kb", '"topic"', "255_bytes", "16_mb"], strict=True):
        assert words in reason
    sources.wait_for_event("source.refused")
    db.execute(code_blocks("sources.md", "sql")[1])
    assert sources.stored(2) == [5, 1]


def test_until_empty_waits_for_the_table_and_delivers_it_in_order(project, db):
    insert(db, *range(3000))
    db.execute("INSERT INTO relay.source_lease VALUES ('old', gen_random_uuid(), now() + interval '3 s')")
    project.settings(SOURCE + '[routes.out]\nto = "stdout:"')
    first = db.execute("SELECT id FROM outbox WHERE payload = '0'").fetchone()[0]
    done = project.drain()
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["payload"] for line in lines] == list(range(3000))
    assert UUID(lines[0]["id"]) == first
    assert "on 3 database connections" in done.stderr and "no sequence" in done.stderr
    assert project.count("source_lease") == 0


def test_a_table_that_does_not_fit_stops_the_start_and_says_why(project):
    project.settings(SOURCE + 'payload_column = "body"')
    done = project.cli("run", check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "payload_column needs the column body, and public.outbox has only id, " in done.stderr


@pytest.mark.parametrize(("name", "complaint"), [("outbux", "has no table"), ("relay.outbox", "own schema")])
def test_a_wrong_table_is_named(sources, caplog, name, complaint):
    sources.start(f'[sources.old]\nfrom = "table:{name}"')
    sources.wait_until(lambda: complaint in caplog.text)
