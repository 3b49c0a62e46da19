from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import relay
from relay.routing.routes import deploy
from relay.sources.capture import backfill, triggers
from relay.store.connection import connect
from tests.support.pages import code_blocks

SOURCE = '[sources.people]\nfrom = "changes:users"\n'
SENT = "topic, key, payload"


@pytest.fixture(autouse=True)
def table(db):
    db.execute("CREATE TABLE users (id integer PRIMARY KEY, email text, plan text, password text)")


def user(id, email=None, plan=None, password=None):
    return {"id": id, "email": email, "plan": plan, "password": password}


def run_backfill(sources, progress):
    with connect(sources.url) as conn:
        mapping = triggers.fit_installed(conn, "relay", sources.built(SOURCE).captures[0])
        return backfill.backfill(conn, mapping, progress)


def test_each_change_has_its_topic_key_and_both_states(sources, db):
    sources.migrate(SOURCE)
    with db.transaction():
        db.execute("INSERT INTO users VALUES (7, 'a')")
        db.execute("UPDATE users SET email = 'b'")
        db.execute("UPDATE users SET id = 8")
        db.execute("DELETE FROM users")
    db.execute("ALTER TABLE users ADD later integer; INSERT INTO users (id, later) VALUES (9, 1)")
    assert sources.stored(columns=SENT) == [
        ("users.insert", "7", {"old": None, "new": user(7, "a")}),
        ("users.update", "7", {"old": user(7, "a"), "new": user(7, "b")}),
        ("users.delete", "7", {"old": user(7, "b"), "new": None}),
        ("users.insert", "8", {"old": None, "new": user(8, "b")}),
        ("users.delete", "8", {"old": user(8, "b"), "new": None}),
        ("users.insert", "9", {"old": None, "new": user(9) | {"later": 1}}),
    ]
    assert sources.state()["state"] == "ok" and sources.migrate(SOURCE) == ""


def test_a_handler_gets_a_truncate_as_deletes_in_each_keys_order(project, db):
    project.app('app.handler("users.*", name="copy")(lambda message: note(message))')
    project.settings(SOURCE + 'columns = ["email"]')
    project.cli("migrate")
    db.execute("INSERT INTO users VALUES (1, 'a', NULL, 'hunter2'), (2, 'b', NULL, NULL)")
    with db.transaction(force_rollback=True):
        db.execute("TRUNCATE users")
    db.execute("TRUNCATE users; INSERT INTO users VALUES (1, 'c')")
    project.drain()
    a, b, c = ({"email": email} for email in "abc")
    assert project.payloads(key="1") == [
        {"old": None, "new": a},
        {"old": a, "new": None},
        {"old": None, "new": c},
    ]
    assert [note["topic"] for note in project.notes(key="2")] == ["users.insert", "users.delete"]
    assert project.payloads(key="2")[1] == {"old": b, "new": None} and project.count("refused") == 0


def test_an_after_trigger_that_changes_a_row_again_keeps_its_order(sources, db):
    db.execute("""
        INSERT INTO users VALUES (1, 'a'), (2, 'a');
        CREATE FUNCTION again() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN UPDATE users SET email = 'c' WHERE id = 3 - NEW.id; RETURN NEW; END $$;
        CREATE TRIGGER again AFTER UPDATE ON users FOR EACH ROW WHEN (NEW.email = 'b')
        EXECUTE FUNCTION again()
    """)
    sources.migrate(SOURCE)
    db.execute("UPDATE users SET email = 'b'")
    assert "".join(change["new"]["email"] for change in sources.stored()) == "bbcc"


def test_a_truncate_sends_each_row_of_a_partitioned_table_once(sources, db):
    def truncated(table):
        db.execute("INSERT INTO parts VALUES (1), (2), (3) ON CONFLICT DO NOTHING")
        db.execute("DELETE FROM relay.outbox")
        db.execute(f"TRUNCATE {table}")
        return sorted(sources.stored(columns="key::integer"))

    settings = '[sources.p]\nfrom = "changes:parts"'
    db.execute("""
        CREATE TABLE parts (t integer PRIMARY KEY) PARTITION BY LIST (t);
        CREATE TABLE low PARTITION OF parts FOR VALUES IN (1, 2) PARTITION BY LIST (t);
        CREATE TABLE one PARTITION OF low FOR VALUES IN (1);
        CREATE TABLE two PARTITION OF low FOR VALUES IN (2)
    """)
    sources.migrate(settings)
    db.execute("CREATE TABLE three PARTITION OF parts FOR VALUES IN (3)")
    assert [truncated(table) for table in ("parts", "low", "two")] == [[1, 2, 3], [1, 2], [2]]
    assert sources.state()["state"] == "ok" and sources.migrate(settings) == ""
    assert [truncated(table) for table in ("parts", "three")] == [[1, 2, 3], [3]]
    db.execute("ALTER TABLE low DETACH PARTITION one; CREATE TABLE rest PARTITION OF low DEFAULT")
    assert truncated("one") == [] and sources.state()["cause"] is None


def test_a_truncate_refuses_only_the_rows_that_cannot_be_sent(sources, db):
    db.execute("INSERT INTO users VALUES (1, 'a'), (2, repeat('x', 17000000)), (3, 'c')")
    sources.migrate(SOURCE)
    db.execute("TRUNCATE users")
    assert (sources.stored(columns="key"), sources.refused("topic, key")) == (
        ["1", "3"],
        [("users.delete", "2")],
    )


def test_a_truncate_that_may_have_missed_rows_is_a_problem_and_can_be_sent(sources, db):
    sources.migrate(SOURCE + 'operations = ["delete"]')
    with psycopg.connect(sources.url) as application:
        application.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        db.execute("INSERT INTO users VALUES (1)")
        application.execute("TRUNCATE users")
    assert "a TRUNCATE of public.users may have deleted rows unseen" in sources.state()["cause"]
    sources.command("refused", "retry", "--all", "--yes")
    assert sources.stored(columns=SENT) == [("users.truncate", None, {"old": None, "new": None})]


def test_the_trigger_for_truncate_is_mended_and_goes_with_deletes(sources, db):
    sources.migrate(SOURCE)
    [(name,)] = db.execute("SELECT tgname FROM pg_trigger WHERE tgname LIKE 'relay%truncate'")
    db.execute(f"DROP TRIGGER {name} ON users")
    assert "is missing for TRUNCATE" in sources.state()["cause"]
    sources.migrate(SOURCE)
    assert sources.state()["cause"] is None
    sources.migrate(SOURCE + 'operations = ["update"]')
    db.execute("INSERT INTO users VALUES (1); TRUNCATE users")
    assert (sources.stored(), sources.state()["cause"]) == ([], None)


def test_the_documented_choice_of_columns_and_operations_keeps_the_rest_out_even_of_refused(sources, db):
    sources.migrate(code_blocks("sources.md", "toml")[2])
    db.execute("INSERT INTO users VALUES (7, 'a', 'free', 'hunter2')")
    for change in "password = 'hunter3'", "plan = 'paid'", "email = repeat('x', 17000000)":
        db.execute(f"UPDATE users SET {change}")
    db.execute("DELETE FROM users")
    free, paid = ({"id": 7, "email": "a", "plan": plan} for plan in ("free", "paid"))
    assert sources.stored() == [{"old": None, "new": free}, {"old": free, "new": paid}]
    [(topic, key, body)] = sources.refused("topic, key, body")
    assert (topic, key) == ("users.update", "7") and b'"paid"' in body and b"hunter" not in body


def test_changes_that_a_renamed_column_refused_go_ahead_of_later_ones(sources, db, monkeypatch):
    def after_the_first_move(*arguments):
        db.execute("UPDATE users SET address = 'c' WHERE id = 7")
        return install(*arguments)

    db.execute("INSERT INTO users VALUES (7, 'a')")
    sources.migrate(SOURCE + 'columns = ["email"]')
    db.execute("INSERT INTO users VALUES (8, repeat('x', 17000000))")
    db.execute("ALTER TABLE users RENAME email TO address")
    db.execute("UPDATE users SET address = 'b' WHERE id = 7")
    install = triggers._install
    monkeypatch.setattr(triggers, "_install", after_the_first_move)
    assert "Moved 2 rows" in sources.migrate(SOURCE + 'columns = ["address"]')
    db.execute("UPDATE users SET address = 'd' WHERE id = 7")
    assert sources.stored() == [
        {"old": {"address": old}, "new": {"address": new}} for old, new in ("ab", "bc", "cd")
    ]
    assert sources.refused("operation, lacked_column") == [("INSERT", False)]


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE users RENAME email TO address",
        "ALTER TABLE users DROP email",
        "ALTER TABLE users RENAME email TO address; ALTER TABLE users RENAME password TO secret",
        "ALTER TABLE users DROP email, ADD token text DEFAULT 'hunter3'",
        # As after a restore, where another column has the chosen one's number.
        "UPDATE relay.source SET table_oid = 1, column_numbers = '{1,4}'; ALTER TABLE users DROP email",
    ],
)
def test_columns_that_were_not_chosen_stay_out_of_refused_when_a_chosen_one_is_gone(sources, db, change):
    db.execute("INSERT INTO users VALUES (7, 'a', 'free', 'hunter2')")
    sources.migrate(SOURCE + 'columns = ["email", "plan"]')
    db.execute(change)
    db.execute("UPDATE users SET plan = 'paid'")
    [(body,)] = sources.refused("body")
    assert b'"paid"' in body and b"hunter" not in body


def test_a_retry_does_not_pass_a_column_that_was_left_out_for_null(sources, db):
    sources.migrate(SOURCE + 'columns = ["email"]')
    db.execute("ALTER TABLE users DROP email; INSERT INTO users VALUES (7, 'paid')")
    sources.migrate(SOURCE + 'columns = ["plan"]')
    assert "without its column plan" in sources.command("refused", "retry", "--all", "--yes", code=1)
    assert sources.stored() == []


def test_a_row_that_cannot_be_made_json_is_refused_and_fails_no_transaction(sources, db):
    db.execute("""
        CREATE TYPE mood AS ENUM ('calm');
        CREATE FUNCTION label(mood) RETURNS text LANGUAGE sql AS 'SELECT $1::text';
        CREATE FUNCTION as_json(mood) RETURNS json LANGUAGE sql AS 'SELECT to_json(label($1))';
        CREATE CAST (mood AS json) WITH FUNCTION as_json;
        ALTER TABLE users ADD mood mood, ADD notes jsonb
    """)  # `label` is not on the trigger's search path
    sources.migrate(SOURCE + 'columns = ["mood", "notes"]')
    db.execute("INSERT INTO users VALUES (1, NULL, NULL, 'hunter2', 'calm', '[1]')")
    [(body,)] = sources.refused("body")
    assert b"hunter" not in body
    sources.command("refused", "retry", "--all", "--yes")
    assert sources.stored() == [{"old": None, "new": {"mood": "calm", "notes": [1]}}]


def test_a_key_of_several_columns_is_the_same_from_any_session_and_from_a_backfill(sources, db):
    db.execute("CREATE TABLE readings (meter text, at timestamptz, last integer, PRIMARY KEY (meter, at))")
    sources.migrate('[sources.r]\nfrom = "changes:public.readings"')
    db.execute("SET timezone = 'Asia/Tokyo'")
    hours = "generate_series(timestamptz '2027-01-01Z', '2027-01-02 15:00Z', '1 h')"
    db.execute(f"INSERT INTO readings SELECT 'm', {hours}")
    assert sources.command("backfill", "public.readings", "--yes")["sent"] == 40
    sent = sources.stored(columns="topic, key")
    assert sent[0] == ("public.readings.insert", '["m", "2027-01-01T00:00:00+00:00"]')
    assert sorted(sent[40:]) == sent[:40]
    db.execute("ALTER TABLE readings DROP CONSTRAINT readings_pkey")
    assert "out of date" in sources.state()["cause"]


def test_a_deferrable_key_is_refused_and_is_a_problem_if_it_comes_later(sources, db):
    sources.migrate(SOURCE)
    db.execute("ALTER TABLE users DROP CONSTRAINT users_pkey, ADD PRIMARY KEY (id) DEFERRABLE")
    assert "out of date" in sources.state()["cause"]
    with pytest.raises(relay.RelayError, match="not DEFERRABLE"):
        sources.migrate(SOURCE)


def test_only_the_app_that_set_a_source_up_removes_it_by_leaving_it_out(sources, db):
    ours, theirs = (f'[routes.{name}]\nto = "stdout:"\n' for name in ("ours", "theirs"))
    sources.migrate(ours + SOURCE)
    for settings in "", theirs, theirs + SOURCE.replace("people", "folk") + 'operations = ["delete"]':
        assert "Source people is not in these settings" in sources.migrate(settings)
    db.execute("INSERT INTO users VALUES (1)")
    assert len(sources.stored()) == 1
    assert "people is no longer" in sources.migrate(ours)
    assert "folk is no longer" in sources.migrate(SOURCE.replace("people", "folk") + "enabled = false")
    assert sources.state() == {}


def test_a_migration_from_a_folder_with_no_settings_removes_no_trigger(sources, db, tmp_path_factory):
    sources.migrate(SOURCE)
    app = relay.App(root=tmp_path_factory.mktemp("elsewhere"))
    app.check()
    with connect(sources.url) as conn:
        deploy(conn, "relay", app.routing)
    db.execute("INSERT INTO users VALUES (1)")
    assert len(sources.stored()) == 1


def test_a_source_that_is_renamed_sends_each_change_once(sources, db):
    sources.migrate(SOURCE)
    assert "backfill" not in sources.migrate(SOURCE.replace("people", "folk"))
    db.execute("INSERT INTO users VALUES (1)")
    assert len(sources.stored()) == 1 and sources.state()["name"] == "folk"


def test_an_interrupted_backfill_goes_on_where_it_was(sources, db):
    def interrupt(_):
        raise KeyboardInterrupt

    db.execute("INSERT INTO users SELECT generate_series(1, 100)")
    sources.migrate(SOURCE)
    assert "add --yes" in sources.command("backfill", "people", code=1)
    with pytest.raises(KeyboardInterrupt):
        run_backfill(sources, interrupt)
    rest = 100 - len(sources.stored())
    assert 0 < rest < 100
    assert sources.command("backfill", "people", "--yes") == {"sent": rest, "matched": rest, "dry_run": False}
    assert sorted(sources.stored(columns="key::integer")) == list(range(1, 101))
    assert sources.stored(columns="topic, headers")[0] == ("users.insert", {"backfill": "true"})
    assert sources.command("backfill", "people", "--dry-run")["matched"] == 100


def test_a_backfill_never_sends_an_old_state_after_a_new_one_nor_holds_rows_while_it_waits(sources, db):
    db.execute("INSERT INTO users SELECT generate_series(1, 60), 'old'")
    sources.migrate(SOURCE)
    with psycopg.connect(sources.url) as application, ThreadPoolExecutor() as threads:
        application.execute("UPDATE users SET email = 'new' WHERE id IN (20, 50)")
        application.execute("UPDATE users SET id = 55555 WHERE id = 21")
        application.execute("DELETE FROM users WHERE id = 22")
        running = threads.submit(run_backfill, sources, lambda _: None)
        try:
            sources.stored(19)
            application.execute("UPDATE users SET email = 'new' WHERE id IN (19, 23)")  # would deadlock
        finally:
            application.commit()
        running.result(60)
    rebuilt = {}
    for key, change in sources.stored(columns="key::integer, payload"):
        rebuilt[key] = change["new"] and change["new"]["email"]
    now = dict(db.execute("SELECT id, email FROM users").fetchall())
    assert rebuilt == now | {21: None, 22: None}
