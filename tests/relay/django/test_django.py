"""The Django shop of examples/, with the files of docs/django.md added, in processes of its own."""

import os
import shutil
import subprocess
import sys
import textwrap

import django
import psycopg
import pytest

from relay.store.schema import latest_version
from tests.support.pages import ROOT, code_blocks

needs_tasks = pytest.mark.skipif(
    django.VERSION < (6,), reason="django.tasks needs Django 6, and so Python 3.12"
)

SCRIPT_START = """
import asyncio, contextlib, datetime, django
django.setup()
import relay
from django.core.management import call_command
from django.db import connection, connections, transaction
from shop.models import Order
call_command("migrate", verbosity=0)
"""


class Shop:
    def __init__(self, folder, url):
        self.folder = shutil.copytree(ROOT / "examples" / "django_shop", folder)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RELAY_")}
        self.environment = inherited | {
            "SHOP_DATABASE_URL": url,
            "DJANGO_SETTINGS_MODULE": "shop.settings",
            "RELAY_WORKERS": "1",
        }

    def add(self, name, text):
        with (self.folder / "shop" / name).open("a") as file:
            file.write("\n" + textwrap.dedent(text))

    def add_from_docs(self, *holding):
        for block in code_blocks("django.md", "python"):
            if any(text in block for text in holding):
                self.add(block.split()[1].removeprefix("shop/"), block)

    def python(self, *arguments, code=0):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stderr
        return done

    def script(self, text):
        return self.python("-c", SCRIPT_START + textwrap.dedent(text))

    def drain(self):
        return self.python("manage.py", "relay", "run", "--until-empty")


@pytest.fixture
def shop(tmp_path, database_url):
    return Shop(tmp_path / "project", database_url)


def rows(db, query):
    return db.execute(query).fetchall()


def test_each_version_of_the_schema_has_a_django_migration():
    assert len(list((ROOT / "relay" / "django" / "migrations").glob("0*.py"))) == latest_version()


def test_the_shop_migrates_sells_and_invoices(tmp_path, empty_url):
    shop = Shop(tmp_path / "project", empty_url)
    shop.add_from_docs("def pay", "def ship")
    shop.script("""
        from django.test import Client
        from shop.orders import pay
        call_command("makemigrations", check=True)
        client = Client(SERVER_NAME="localhost")
        placed = [client.post("/orders", {"total": total}) for total in ("19.99", "5", "x")]
        assert [response.status_code for response in placed] == [201, 201, 400]
        assert [client.post("/orders/1/pay").status_code for _ in "12"] == [200, 404]
        assert not relay.cancel(connection, dedupe_key="expire-1")
        assert relay.replace(connection, "order.expired", 2, dedupe_key="expire-2", delay=0)
        pay(Order.objects.create(total=1))
    """)
    shop.drain()
    with psycopg.connect(empty_url) as db:
        assert rows(db, "SELECT order_id, total::text FROM shop_invoice") == [(1, "19.99")]
        assert rows(db, "SELECT state FROM shop_order ORDER BY id") == [("paid",), ("expired",), ("shipped",)]


def test_messages_follow_commit_rollback_and_savepoint(shop, db):
    shop.script("""
        with contextlib.suppress(KeyError), transaction.atomic():
            relay.enqueue(connection, "rolled back", 1)
            raise KeyError
        with transaction.atomic():
            relay.enqueue(connections["default"], "100% kept", b"\\0")
            with contextlib.suppress(KeyError), transaction.atomic():
                relay.enqueue_many(connection, [("undone", 1)])
                raise KeyError
            relay.enqueue_many(connection, [("100% kept too", 1)])

        from asgiref.sync import async_to_sync
        with transaction.atomic():
            async_to_sync(relay.aenqueue)(connection, "async, rolled back", 1)
            transaction.set_rollback(True)
        asyncio.run(relay.aenqueue(connection, "async", 1))
    """)
    assert rows(db, "SELECT topic FROM relay.outbox ORDER BY position") == [
        ("100% kept",),
        ("100% kept too",),
        ("async",),
    ]


def test_handlers_get_a_new_connection_after_theirs_was_cut(shop, db):
    shop.add("settings.py", 'DATABASES["default"].update(CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=False)')
    shop.add(
        "relay_handlers.py",
        """
        from asgiref.sync import sync_to_async
        from django.db import connection

        def cut_then_write(message):
            if message.attempt == 1:
                connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")
            Order.objects.create(total=message.attempt, state=message.topic)

        app.handler("plain", backoff=0.01, max_attempts=2)(cut_then_write)

        @app.handler("async", backoff=0.01, max_attempts=2)
        async def awaiting(message: relay.Message):
            await sync_to_async(cut_then_write)(message)
        """,
    )
    shop.environment["RELAY_THREADS"] = "1"
    shop.script('relay.enqueue_many(connection, [("plain", 1), ("async", 1), ("order.paid", {"total": 1})])')
    shop.drain()
    assert rows(db, "SELECT state, total FROM shop_order ORDER BY 1") == [("async", 2), ("plain", 2)]
    [(error, attempts)] = rows(db, "SELECT error, attempts FROM relay.dead_letter")
    assert "not a valid OrderPaid: order_id: Field required" in error
    assert attempts == 1


def test_another_kind_of_database_is_one_clear_line(shop):
    shop.add(
        "settings.py", 'DATABASES["default"] = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}'
    )
    [line] = shop.python("manage.py", "relay", "status", code=1).stderr.splitlines()
    assert "needs PostgreSQL" in line


@needs_tasks
def test_tasks_commit_run_retry_and_wait(shop, db):
    shop.add_from_docs("TASKS =", "def archive")
    shop.add("settings.py", 'TASKS["default"]["OPTIONS"].update(backoff=0.01, max_attempts=2)')
    shop.add(
        "tasks.py",
        """
        from django.tasks.signals import task_finished

        @task(takes_context=True, queue_name="exports")
        async def flaky(context, *, succeed_at):
            if context.attempt != succeed_at:
                raise OSError("not yet")
            return context.task_result.id

        def record(task_result, **_):
            if task_result.task.name == "flaky":
                assert task_result.errors or task_result.return_value == task_result.id
                Order.objects.create(total=task_result.kwargs["succeed_at"], state=task_result.status)

        task_finished.connect(record)
        """,
    )
    shop.script("""
        from shop.tasks import archive, flaky
        first, second = (Order.objects.create(total=0).id for _ in "12")
        with transaction.atomic():
            archive.enqueue(second)
            transaction.set_rollback(True)
        archive.enqueue(first)
        later = archive.using(run_after=datetime.datetime(2100, 1, 1, tzinfo=datetime.UTC))
        later.enqueue(second)
        assert relay.cancel(connection, id=later.enqueue(second).id)
        flaky.enqueue(succeed_at=2)
        asyncio.run(flaky.aenqueue(succeed_at=9))
        no_task = {"task": "os.getpid", "args": [], "kwargs": {}}
        relay.enqueue(connection, "django.tasks.default.default", no_task)
    """)
    shop.drain()
    assert rows(db, "SELECT total, state FROM shop_order ORDER BY total, id") == [
        *((0, "archived"), (0, "placed")),
        *((2, "FAILED"), (2, "SUCCESSFUL"), (9, "FAILED"), (9, "FAILED")),
    ]
    assert rows(db, "SELECT count(*) FROM relay.outbox") == [(1,)]
    dead = dict(rows(db, "SELECT name, error FROM relay.dead_letter JOIN relay.route ON route.id = route"))
    assert "os.getpid is not a Django task" in dead["tasks_default_default"]
    assert "not yet" in dead["tasks_default_exports"]
