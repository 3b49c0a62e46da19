"""`table:`, and the trigger that `changes:` shares with it."""

import json
import secrets
from uuid import UUID

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from relay.errors import RelayError
from relay.sources.capture import triggers
from relay.sources.installing import faults
from relay.store.connection import connect
from relay.store.schema import migrate_sync
from tests.support.pages import code_blocks
from tests.support.servers import own_server

SOURCE = '[sources.old]\nfrom = "table:outbox"\n'
TABLE = (
    "CREATE TABLE outbox (id uuid DEFAULT gen_random_uuid(), aggregatetype text DEFAULT 'order',"
    " aggregateid varchar(99), type text, payload jsonb)"
)


@pytest.fixture(autouse=True)
def table(db):
    db.execute(TABLE)


@pytest.fixture
def role(db, database_url):
    """A role with no rights, and an address that acts as it."""
    name = f"role_{secrets.token_hex(4)}"
    db.execute(f"CREATE ROLE {name}")
    yield name, make_conninfo(database_url, options=f"-c role={name}")
    db.execute(f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


def insert(db, *payloads, key="k"):
    db.execute(
        "INSERT INTO outbox (aggregateid, payload) SELECT %s, jsonb_array_elements(%s::jsonb)",
        [key, json.dumps(payloads)],
    )


def left(db):
    return [payload for (payload,) in db.execute("SELECT payload FROM outbox ORDER BY payload")]


def found_by_doctor(sources, settings):
    with connect(sources.url) as conn:
        return " ".join(cause for _, cause, _ in faults(conn, "relay", sources.checked(settings).settings))


def test_events_are_in_commit_order_though_inserted_before_their_entity_is_locked(sources, db, database_url):
    sources.migrate(SOURCE)
    with psycopg.connect(database_url) as inserted_first:
        insert(inserted_first, "rolled back")
        inserted_first.rollback()
        insert(inserted_first, 2, 3)
        insert(db, 1)
        assert sources.stored() == [1]
    assert (sources.stored(), left(db)) == ([1, 2, 3], [])


def test_a_row_that_its_own_transaction_deletes_or_updates_is_sent_once_as_it_was_inserted(sources, db):
    sources.migrate(SOURCE)
    with db.transaction():
        insert(db, 1, 2, 3)
        assert db.execute("DELETE FROM outbox WHERE payload = '1'").rowcount == 1
        for _ in range(2):
            db.execute("UPDATE outbox SET type = 'x' WHERE payload = '2'")
        with db.transaction(force_rollback=True):
            insert(db, "undone")
    assert (sources.stored(), left(db)) == ([1, 2, 3], [])


def test_serializable_producers_do_not_fail_each_other(sources, db, database_url):
    sources.migrate(SOURCE)
    db.execute("ANALYZE outbox")
    with psycopg.connect(database_url) as one, psycopg.connect(database_url) as other:
        for n, conn in enumerate([one, other]):
            conn.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
            insert(conn, n)
            conn.execute("SET CONSTRAINTS ALL IMMEDIATE")  # so that both triggers run before either commits
    assert (sources.stored(), left(db)) == ([0, 1], [])


def test_old_rows_move_once_and_in_order_when_later_ones_fill_earlier_space(sources, db, monkeypatch):
    insert(db, -2, -1)
    insert(db, 0, 1)
    db.execute("DELETE FROM outbox WHERE payload::integer < 0")
    db.execute("VACUUM (INDEX_CLEANUP ON) outbox")
    insert(db, 2, 3)
    create = triggers._create

    def after_the_first_move(*arguments):
        db.execute("VACUUM FULL outbox")
        insert(db, 4)
        create(*arguments)

    monkeypatch.setattr(triggers, "_create", after_the_first_move)
    assert "Moved 5 rows" in sources.migrate(SOURCE)
    assert sources.migrate(SOURCE) == ""
    insert(db, 5)
    assert (sources.stored(), left(db)) == ([0, 1, 2, 3, 4, 5], [])


def test_a_sequence_orders_old_rows_whose_transactions_overlapped(sources, db, database_url):
    db.execute("ALTER TABLE outbox ADD position bigint GENERATED ALWAYS AS IDENTITY")
    with psycopg.connect(database_url) as began_first:
        began_first.execute("SELECT pg_current_xact_id()")
        insert(db, 0)
        insert(began_first, 1)
    sources.migrate(SOURCE)
    assert sources.stored() == [0, 1]


def test_commit_times_order_old_rows_across_overlaps_and_savepoints(sources):
    with (
        own_server(track_commit_timestamp="on") as server,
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
        sources.migrate(SOURCE)
        assert sources.stored() == [0, 1, 2]


@pytest.mark.parametrize("holding", ["SELECT FROM outbox FOR UPDATE", "LOCK outbox IN ROW EXCLUSIVE MODE"])
def test_migrate_gives_way_to_the_applications_locks(sources, db, database_url, monkeypatch, holding):
    monkeypatch.setattr(triggers, "LOCK_TRIES", 1)
    insert(db, 1)
    with psycopg.connect(database_url) as other:
        other.execute(holding)
        with pytest.raises(RelayError, match=r"holds a lock on public\.outbox"):
            sources.migrate(SOURCE)
    sources.migrate(SOURCE)
    assert sources.stored() == [1]


def test_kept_rows_stay_and_are_never_sent_again_unasked(sources, db):
    insert(db, 0)
    assert "relay sources backfill old" in sources.migrate(SOURCE + "keep = true")
    insert(db, 1)
    assert (sources.stored(), left(db), sources.state()["cause"]) == ([1], [0, 1], None)
    sources.migrate(SOURCE)
    assert sources.stored() == [1] and "relay sources backfill old" in sources.state()["fix"]
    assert sources.command("backfill", "old", "--yes")["sent"] == 2
    assert (sources.stored(), left(db), sources.state()["state"]) == ([1, 0, 1], [], "ok")


def test_producers_need_no_new_rights_even_under_row_level_security(sources, db, role):
    name, url = role
    db.execute(f"""
        GRANT INSERT ON outbox TO {name};
        ALTER TABLE outbox ENABLE ROW LEVEL SECURITY;
        CREATE POLICY write_only ON outbox FOR INSERT WITH CHECK (true)
    """)
    insert(db, 0)
    sources.migrate(SOURCE)
    with psycopg.connect(url, autocommit=True) as producer:
        insert(producer, 1)
    assert (sources.stored(), left(db)) == ([0, 1], [])


def test_a_role_that_migrates_is_told_each_right_that_it_lacks(sources, db, role):
    name, url = role
    db.execute(f"GRANT ALL ON SCHEMA relay TO {name}; GRANT ALL ON ALL TABLES IN SCHEMA relay TO {name}")
    db.execute(f"GRANT ALL ON ALL SEQUENCES IN SCHEMA relay TO {name}")
    db.execute(
        f"GRANT SELECT, UPDATE, DELETE ON outbox TO {name}; ALTER TABLE outbox ENABLE ROW LEVEL SECURITY"
    )
    with pytest.raises(RelayError, match="row-level security hides rows"):
        sources.migrate(SOURCE, url)
    db.execute("ALTER TABLE outbox DISABLE ROW LEVEL SECURITY")
    with pytest.raises(RelayError, match=rf"GRANT TRIGGER ON public\.outbox TO {name}"):
        sources.migrate(SOURCE, url)
    db.execute(f"GRANT TRIGGER ON outbox TO {name}")
    sources.migrate(SOURCE, url)
    insert(db, 1)
    assert "is removed" in sources.migrate("", url)
    insert(db, 2)
    assert (sources.stored(), left(db), sources.state()) == ([1], [2], {})


def test_a_table_that_another_inherits_from_is_not_taken_for_captured(sources, db):
    sources.migrate(SOURCE + "keep = true")
    db.execute("CREATE TABLE recent () INHERITS (outbox)")
    assert "inherits" in sources.state()["cause"]
    with pytest.raises(RelayError, match="recent inherits from"):
        sources.migrate(SOURCE + "keep = true")


def test_the_documented_mapping_captures_a_partitioned_table_of_bytes(sources, db, role):
    db.execute(f"""
        CREATE SCHEMA shop AUTHORIZATION {role[0]}
            CREATE TABLE events
                (number serial, entity text, action text, entity_id int, tenant text, body bytea)
            PARTITION BY LIST (entity)
            CREATE TABLE rest PARTITION OF events DEFAULT;
        INSERT INTO shop.events VALUES (1, 'user', 'left', 7, 'a''b', '\\x00ff');
    """)
    sources.migrate(code_blocks("sources.md", "toml")[1])
    with psycopg.connect(role[1], autocommit=True) as owner:
        owner.execute("CREATE TABLE shop.carts PARTITION OF shop.events FOR VALUES IN ('cart')")
        owner.execute("INSERT INTO shop.events VALUES (2, 'cart', 'paid', NULL, NULL, '1')")
    assert sources.stored(2, "topic, key, headers, payload_bytes") == [
        ("user.left", "7", {"tenant": "a'b", "source-id": "1"}, b"\0\xff"),
        ("cart.paid", None, {"source-id": "2"}, b"1"),
    ]
    assert sources.state()["waiting"] == 0
    db.execute("ALTER TABLE shop.carts DISABLE TRIGGER ALL")
    assert "is disabled" in sources.state()["cause"]


def test_names_and_templates_stay_text(sources, db):
    db.execute('CREATE TABLE "Odd {key} $1; $$" (id uuid, "it\'s ""x"" %s" text, payload text, t text)')
    add = """INSERT INTO "Odd {key} $1; $$" VALUES
        (NULL, 'v', 'not json'), (NULL, NULL, '2'), (NULL, '', '[1 ]')"""
    db.execute(add)
    template = json.dumps("""\\'{{table}} $2 {it's "x" %s}""")
    sources.migrate(f'[sources."é"]\nfrom = "table:Odd {{key}} $1; $$"\ntopic = {template}\nkey = ""')
    db.execute(add)
    expected = [("\\'{table} $2 v", b"not json", None), ("\\'{table} $2 ", None, "[1 ]")]
    assert sources.stored(4, "topic, payload_bytes, payload::text") == expected * 2
    assert len(sources.refused("reason")) == 2


def test_the_converters_of_the_cut_over_page_are_matched(sources, db):
    sources.migrate(
        SOURCE + """payload_as_string = true\nkey = '"{aggregateid}"'\nheaders.eventType = "{type}\""""
    )
    insert(db, {"a": "é"}, key="7")
    db.execute("INSERT INTO outbox (aggregateid, type) VALUES ('8', 'Gone')")
    assert sources.stored(2, "key, payload::text, headers") == [
        ('"7"', r'"{\"a\": \"é\"}"', None),
        ('"8"', "null", {"eventType": "Gone"}),
    ]


def test_a_large_objects_content_is_the_payload(sources, db):
    db.execute("ALTER TABLE outbox DROP payload, ADD payload oid")
    sources.migrate(SOURCE)
    db.execute(
        "INSERT INTO outbox (payload) VALUES (lo_from_bytea(0, '[12]')), (lo_from_bytea(0, '\\xff')), (1)"
    )
    assert sources.stored(2, "payload, payload_bytes") == [([12], None), (None, b"\xff")]
    assert sources.refused("reason") == [("large object 1 does not exist",)]


def test_rows_that_the_outbox_refuses_are_kept_whole_and_fail_no_transaction(sources, db):
    sources.migrate(SOURCE + 'headers.type = "{type}"')
    db.execute("""
        INSERT INTO outbox (aggregatetype, aggregateid, type, payload) VALUES
            ('order', 'a', repeat('h', 20000), '1'), (NULL, 'b', NULL, '2'),
            (repeat('t', 300), 'c', NULL, '3'), ('order', 'd', NULL, to_jsonb(repeat('x', 17000000))),
            ('order', 'e', NULL, '5')
    """)
    assert (sources.stored(), left(db)) == ([5], [])
    listed = sources.command("refused", "list")
    for row, key, words in zip(listed, "abcd", ["16_kb", '"topic"', "255_bytes", "16_mb"], strict=True):
        assert row["key"] == key and words in row["reason"]
    assert "refused 4 messages" in sources.command("list", "--text")

    sources.migrate(SOURCE)
    assert "refused again" in sources.command("refused", "retry", 1, 2, "--yes", code=1)
    assert sources.stored() == [5, 1]
    assert "Say which" in sources.command("refused", "discard", code=2)
    assert sources.command("refused", "discard", "--source", "old", "--yes")["discarded"] == 3
    assert sources.state()["cause"] is None


@pytest.mark.parametrize("renamed_back", [False, True])
def test_a_renamed_column_is_a_problem_and_its_rows_are_retried_whole(sources, db, renamed_back):
    sources.migrate(SOURCE)
    insert(db, 0)
    db.execute("ALTER TABLE outbox RENAME payload TO body")
    assert "the column payload, which is gone" in sources.state()["cause"]
    db.execute("""INSERT INTO outbox (aggregateid, body) VALUES ('k', '{"a": 1.10}'), ('k', '"two"')""")
    if renamed_back:
        db.execute("ALTER TABLE outbox RENAME body TO payload")
        assert sources.command("refused", "retry", "--all", "--yes")["retried"] == 2
    else:
        assert "Moved 2 rows" in sources.migrate(SOURCE + 'payload_column = "body"')
    assert sources.stored(columns="payload::text") == ["0", '{"a": 1.10}', '"two"']
    assert sources.state()["cause"] is None


def test_a_new_type_a_failing_delete_and_a_missing_outbox_fail_no_transaction(sources, db):
    sources.migrate(SOURCE)
    insert(db, 0)
    db.execute("ALTER TABLE outbox ALTER aggregateid TYPE text")
    insert(db, 1)
    db.execute("ALTER TABLE relay.outbox RENAME TO elsewhere")
    insert(db, 2)
    db.execute("ALTER TABLE relay.elsewhere RENAME TO outbox")
    db.execute("CREATE PUBLICATION forbids_deletes FOR TABLE outbox")
    insert(db, 3)
    assert (sources.stored(), left(db), len(sources.refused("body"))) == ([0, 1, 3], [3], 1)
    assert "could not delete" in sources.state()["cause"]


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        ("ALTER TABLE outbox DISABLE TRIGGER ALL", "is disabled"),
        (f"DROP TABLE outbox; {TABLE}", "is missing"),
        ("ALTER TABLE outbox ALTER payload TYPE text", "out of date"),
    ],
)
def test_a_broken_trigger_is_a_problem_until_migrate_mends_it(sources, db, damage, fault):
    assert "is missing" in found_by_doctor(sources, SOURCE)
    sources.migrate(SOURCE)
    assert "out of date" in found_by_doctor(sources, SOURCE + 'key = ""')
    db.execute(damage)
    assert fault in sources.state()["cause"] and fault in found_by_doctor(sources, SOURCE)
    db.execute("INSERT INTO outbox (aggregateid) VALUES ('meanwhile')")
    sources.migrate(SOURCE)
    assert (sources.stored(columns="key"), sources.state()["state"]) == (["meanwhile"], "ok")
    assert not found_by_doctor(sources, SOURCE)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (SOURCE.replace(":outbox", ":outbux"), "has no table outbux"),
        (SOURCE.replace(":outbox", ":relay.outbox"), "own schema"),
        (
            SOURCE + 'payload_column = "body"',
            "payload_column needs the column body, and public.outbox has only id",
        ),
        (SOURCE, "note has a foreign key to them. Set keep = true"),
        (SOURCE.replace("table:", "changes:"), "needs a primary key"),
    ],
)
def test_a_table_that_does_not_fit_is_named(sources, db, settings, complaint):
    db.execute("ALTER TABLE outbox ADD UNIQUE (id); CREATE TABLE note (event uuid REFERENCES outbox (id))")
    with pytest.raises(RelayError, match=complaint):
        sources.migrate(settings)


def test_a_host_starts_only_with_the_trigger_and_one_topics_dead_letter_holds_no_others_key(project, db):
    project.app("""
        @app.handler("*")
        def take(message):
            if "Purchase" in message.topic:
                raise relay.Reject("no")
            note(message)
    """)
    project.settings(SOURCE + 'poll = "1s"')
    refusal = project.cli("run", check=False)
    assert refusal.returncode == 1 and "is missing. Run: relay migrate" in refusal.stderr
    project.cli("migrate")
    rows = db.execute("""
        INSERT INTO outbox (aggregatetype, aggregateid, payload)
        VALUES ('Purchase Order', '7', '0'), ('customer', '7', '1'), ('customer', '7', '2') RETURNING id
    """).fetchall()
    project.drain(check=False)
    assert [(UUID(note["id"]), note["key"]) for note in project.notes()] == [(id, "7") for (id,) in rows[1:]]
