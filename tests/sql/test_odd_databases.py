"""Encodings other than UTF8, counters past 32 bits, and the one kind of topic that `*` leaves alone."""

import secrets
from contextlib import contextmanager
from urllib.parse import urlsplit

import psycopg
import pytest

from relay.errors import RelayError
from relay.store.schema import migrate_sync
from tests.support.hosts import project_on
from tests.support.stage import Stage


@contextmanager
def encoded(server_url, encoding):
    name = f"relay_test_{secrets.token_hex(6)}"
    with psycopg.connect(server_url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'")
        try:
            yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
        finally:
            server.execute(f"DROP DATABASE {name} WITH (FORCE)")


def test_a_database_that_cannot_hold_unicode_is_refused_with_the_cure(server_url):
    with encoded(server_url, "LATIN1") as url, pytest.raises(RelayError, match=r"has LATIN1.*createdb"):
        migrate_sync(url)


def test_sql_ascii_carries_unicode_and_refuses_bytes_that_could_not_be_read_back(server_url, tmp_path):
    with encoded(server_url, "SQL_ASCII") as url, project_on(url, tmp_path) as project:
        good = {"topic": "'é'", "key": "'é'", "headers": """'{"a": "é"}'""", "payload": """'"é"'"""}
        insert = f"INSERT INTO relay.outbox ({', '.join(good)}) VALUES (%s)"
        for column in good:
            values = b", ".join(v.encode("latin-1" if c == column else "utf-8") for c, v in good.items())
            with pytest.raises(psycopg.errors.CharacterNotInRepertoire):
                project.db.execute(insert.encode() % values)
        project.db.execute((insert % ", ".join(good.values())).encode())
        project.app("""
        @app.handler(backoff=0.01)
        async def once(message):
            if message.attempt == 1:
                raise RuntimeError("€" * 3000)
            note(message, headers=message.headers)
        """)
        project.drain()
        assert project.notes(topic="é", key="é", headers={"a": "é"}, payload="é", attempt=2)


def test_positions_and_sequence_numbers_go_on_past_32_bits(project, db):
    db.execute(f"SELECT setval('relay.last_seq', {2**32 - 3}), setval('relay.log_bytes', {2**53})")
    db.execute(f"ALTER TABLE relay.outbox ALTER position RESTART {2**31 - 3}")
    db.execute(f"ALTER TABLE relay.route ALTER id RESTART {2**31 - 1}")
    project.app("""
    @app.handler(backoff=0.01)
    async def once(message):
        if message.attempt == 1 and message.payload % 2:
            raise RuntimeError
        note(message, seq=message.seq)
    """)
    project.send(*range(6), key="k")
    project.send(*range(6, 12))
    project.drain(retention_size=0)
    assert project.payloads(key="k") == list(range(6))
    assert sorted(note["seq"] for note in project.notes()) == list(range(2**32 - 2, 2**32 + 10))


def test_registering_a_route_again_uses_up_no_id(db, database_url):
    stage = Stage(db, database_url)
    for name in "abc":
        stage.route(name)
    assert db.execute("SELECT array_agg(id ORDER BY id) FROM relay.route").fetchone() == ([1, 2, 3],)


def test_a_django_task_goes_only_to_a_route_that_names_tasks(db, database_url):
    stage = Stage(db, database_url)
    stage.route("everything", ["*", "[d]*", "django.*"])
    stage.send("task", topic="django.tasks.default.mail")
    stage.send("event", topic="django.started")
    assert stage.deliver("everything") == ["event"]
    stage.route("mail", ["django.tasks.default.mail"])
    stage.route("sets", ["django.tasks.[d]*"])
    stage.send("later", topic="django.tasks.default.mail")
    assert stage.deliver("mail") == stage.deliver("sets") == ["task", "later"]
    replayed = "SELECT payload FROM relay.replayable(1, 0, 100, 100, NULL, NULL, NULL)"
    assert (stage.deliver("everything"), db.execute(replayed).fetchall()) == ([], [("event",)])
