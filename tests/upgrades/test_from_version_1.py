"""Version 1's own code runs under traffic, and is upgraded in each of the three ways."""

import json
import subprocess
import sys

import pytest
from standardwebhooks import Webhook

from tests.support.hosts import Project, first_arrivals
from tests.support.receiver import Receiver, reply

APP = """
@app.handler(TOPICS, backoff=0.05, backoff_max=0.2, max_attempts=10_000, timeout=200)
async def orders(message):
    if OLD and message.payload == "retrying":
        raise ValueError("the warehouse is busy")
    if OLD and message.payload == "dead":
        raise relay.Reject("no such customer")
    if OLD and message.payload == "in flight":
        note(started=True, key=None, payload=None)
        await gate("migrated")
    note(message)
"""
SETTINGS = """
[routes.customers]
topics = ["invoice.*"]
to = "endpoints:"
encryption_key = "a key for tests that has 32 characters or more"
allow_networks = ["127.0.0.1"]
backoff = 0.05
backoff_max = 0.2

[schedules.tick]
every = 1
topic = "order.tick"
key = "tick"
"""
STATES = """
INSERT INTO relay.outbox (topic, key, payload, dedupe_key, deliver_at) VALUES
    ('order.placed', 'a', '"delivered"', 'once', NULL),
    ('order.placed', 'b', '"retrying"', NULL, NULL), ('order.paid', 'b', '"behind the retry"', NULL, NULL),
    ('order.placed', 'c', '"dead"', NULL, NULL), ('order.paid', 'c', '"held"', NULL, NULL),
    ('order.placed', 'd', '"in flight"', NULL, NULL), ('order.paid', 'd', '"pending"', NULL, NULL),
    ('audit', 'e', '"unrouted"', NULL, NULL),
    ('order.placed', 'f', '"delayed"', NULL, now() + '1 hour')
"""
DUPLICATE = """
INSERT INTO relay.outbox (topic, key, payload, dedupe_key) VALUES ('order.placed', 'a', '"again"', 'once')
"""
PRODUCER = """
import itertools, os, pathlib, psycopg, relay, time

with psycopg.connect(os.environ["DATABASE_URL"]) as conn:
    for n in itertools.count():
        if pathlib.Path("enough").exists():
            print(n)
            break
        with conn.transaction():
            relay.enqueue(conn, "order.counted", n, key=f"count-{n % 3}")
            if n % 10 == 0:
                relay.enqueue(conn, "invoice.sent", n, key="invoices", headers={"tenant": "acme"})
        time.sleep(0.01)
"""
DJANGO_SETTINGS = """
import os
from psycopg.conninfo import conninfo_to_dict

given = conninfo_to_dict(os.environ["DATABASE_URL"])
INSTALLED_APPS = ["relay.django"]
database = {"ENGINE": "django.db.backends.postgresql", "NAME": given.pop("dbname"), "OPTIONS": given}
DATABASES = {"default": database}
"""
ALEMBIC_ENV = """
import os, psycopg, sqlalchemy
from alembic import context

url = os.environ["DATABASE_URL"]
engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(url))
with engine.begin() as connection:
    context.configure(connection=connection)
    context.run_migrations()
"""
REVISION = """
import subprocess, sys, sqlalchemy
from alembic import op

revision, down_revision = "{end}", {before}

def upgrade():
    command = [sys.executable, "-m", "relay", "migrate", "--sql", "--from", "{start}", "--to", "{end}"]
    op.execute(sqlalchemy.DDL(subprocess.check_output(command, encoding="utf-8").replace("%", "%%")))
"""


def run(project, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=project.folder,
        env=project.environment,
        capture_output=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stderr.decode()


def by_command(project, version):
    project.cli("migrate")


def by_django(project, version):
    project.write("site_settings.py", DJANGO_SETTINGS)
    run(project, "-m", "django", "migrate", "--settings", "site_settings")


def by_alembic(project, version):
    (project.folder / "migrations" / "versions").mkdir(parents=True)
    project.write("alembic.ini", "[alembic]\nscript_location = migrations")
    project.write("migrations/env.py", ALEMBIC_ENV)
    for end in range(1, version + 1):
        before = repr(str(end - 1)) if end > 1 else None
        project.write(f"migrations/versions/{end}.py", REVISION.format(start=end - 1, end=end, before=before))
    run(project, "-m", "alembic", "upgrade", "head")


def counted(project):
    return len(project.notes(topic="order.counted"))


@pytest.mark.timeout(240)
@pytest.mark.parametrize("migrate", [by_command, by_django, by_alembic])
def test_nothing_is_lost_or_reordered(old, empty_url, tmp_path, migrate):
    new = Project(tmp_path, empty_url, old.db)
    for project, names in (
        (old, 'OLD, TOPICS = True, "order.*"'),
        (new, 'OLD, TOPICS = False, "[oa][ru]d*"'),
    ):
        project.app(names + APP)
        project.settings(SETTINGS)
    migrate(old, 1)
    old_host = old.start()
    accepted = []
    with Receiver(lambda _: reply(503)) as receiver:
        endpoint = old.json("endpoints", "add", receiver.url, "--tenant", "acme")
        old.db.execute(STATES)
        producer = subprocess.Popen(
            [sys.executable, "-c", PRODUCER], cwd=old.folder, env=old.environment, stdout=subprocess.PIPE
        )
        try:
            old.wait_until(lambda: old.notes(started=True) and old.notes(key="tick") and counted(old) > 30)
            old.wait_until(lambda: old.count("dead_letter") and receiver.requests)

            migrate(new, 2)
            new.start()
            old.wait_until(lambda: "Replace this host" in old_host.log)
            old.write("migrated")
            receiver.answer = lambda request: accepted.append(request) or reply(200)
            new.wait_until(
                lambda: new.notes(payload="pending") and new.notes(key="tick") and counted(new) > 30
            )
            old_host.stop()
            old.write("enough")
            sent = int(producer.communicate(timeout=40)[0])

            new.db.execute(DUPLICATE)
            new.db.execute("UPDATE relay.outbox SET deliver_at = NULL WHERE key = 'f'")
            new.cli("dead", "retry", "--all")
            new.send("last", topic="order.placed", key="a")

            def arrived():
                return first_arrivals(
                    [n for n in old.notes() + new.notes() if n["key"] not in (None, "tick")]
                )

            def invoices():
                return list(dict.fromkeys(json.loads(request.body) for request in accepted))

            expected = {
                "a": ["delivered", "last"],
                "b": ["retrying", "behind the retry"],
                "c": ["dead", "held"],
                "d": ["in flight", "pending"],
                "e": ["unrouted"],
                "f": ["delayed"],
            } | {f"count-{key}": list(range(key, sent, 3)) for key in range(3)}
            new.wait_until(lambda: sum(map(len, arrived().values())) >= sum(map(len, expected.values())))
            new.wait_until(lambda: len(invoices()) >= len(range(0, sent, 10)))
        finally:
            producer.kill()
            new.close()
    assert arrived() == expected
    assert old.notes(payload="in flight") and not new.notes(payload="in flight")
    assert invoices() == list(range(0, sent, 10))
    ticks = {
        (note["payload"]["scheduled_at"], note["id"]) for p in (old, new) for note in p.notes(key="tick")
    }
    assert len(ticks) == len(dict(ticks))
    Webhook(endpoint["secret"]).verify(accepted[-1].body, dict(accepted[-1].headers))
