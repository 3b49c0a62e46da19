"""Migrating, enqueueing, handlers and tests, on any version of Django."""

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

import relay
from relay.store.schema import latest_version
from tests.support.pages import ROOT


def rows(db, query):
    return db.execute(query).fetchall()


def test_each_version_of_the_schema_has_a_django_migration():
    assert len(list((ROOT / "relay" / "django" / "migrations").glob("0*.py"))) == latest_version()


def test_the_shop_migrates_sells_and_invoices(new_shop, empty_url):
    shop = new_shop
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


def test_migrate_registers_a_new_handler_before_any_worker_has_it(shop, db):
    shop.python("manage.py", "migrate")
    shop.add("relay_handlers.py", 'app.handler("order.*", name="audit")(lambda message: None)')
    assert "audit" in shop.python("manage.py", "migrate").stdout
    relay.enqueue(db, "order.paid", {})
    db.execute("SELECT relay.intake(10, 60)")
    assert ("audit",) in rows(db, "SELECT name FROM relay.run JOIN relay.route ON route.id = route")

    shop.add("relay_handlers.py", 'app.handler("x", name="bad", timeout="soon")(lambda message: None)')
    assert "routes were not registered" in shop.python("manage.py", "migrate", code=1).stderr
    shop.add("settings.py", "RELAY_MIGRATE_ROUTES = False")
    shop.python("manage.py", "migrate")


def test_any_alias_gets_an_outbox_and_can_be_served(shop, empty_url):
    name = conninfo_to_dict(empty_url)["dbname"]
    shop.add("settings.py", f'DATABASES["other"] = DATABASES["default"] | {{"NAME": "{name}"}}')
    shop.add("relay_handlers.py", 'app.handler("t", name="say")(lambda message: print(message.payload))')
    shop.script("""
        call_command("migrate", database="other", verbosity=0)
        relay.enqueue(connections["other"], "t", "from the other")
    """)
    assert (
        "from the other"
        in shop.python("manage.py", "relay", "--database", "other", "run", "--until-empty").stdout
    )


def test_a_check_warns_that_psycopg2_is_no_longer_used(shop):
    shop.add("../psycopg2.py", "")
    assert "relay.W001" in shop.python("manage.py", "check").stderr
    without = (
        "import sys, runpy; sys.modules['psycopg2'] = None; runpy.run_path('manage.py', run_name='__main__')"
    )
    assert "no issues" in shop.python("-c", without, "check").stdout


@pytest.mark.parametrize("max_age", [0, None])
def test_each_attempt_finds_a_fresh_session_without_a_new_login(max_age, shop, db):
    shop.add(
        "settings.py",
        f'DATABASES["default"]["CONN_MAX_AGE"] = {max_age}; TIME_ZONE, USE_TZ = "Asia/Tokyo", False',
    )
    shop.add(
        "relay_handlers.py",
        """
        from django.db import connection
        from django.db.backends.signals import connection_created

        def mark(connection, **_):
            connection.cursor().execute("SET shop.mark = 'created'")

        connection_created.connect(mark)

        @app.handler("t", max_attempts=1)
        def careless(message):
            with connection.cursor() as cursor:
                cursor.execute(
                    "SELECT pg_backend_pid(), current_setting('shop.mark'), current_setting('TimeZone'),"
                    " (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())")
                print(*cursor.fetchone())
                cursor.execute("SET shop.mark = 'left'; SET TimeZone = 'UTC'; CREATE TEMP TABLE scratch ()")
                cursor.execute("SELECT pg_advisory_lock(1)")
                if message.payload == 3:
                    cursor.execute("BEGIN")
        """,
    )
    shop.environment["RELAY_THREADS"] = "1"
    shop.script('relay.enqueue_many(connection, [relay.Outgoing("t", n, key="k") for n in range(1, 5)])')
    pids, found = zip(*(line.split(" ", 1) for line in shop.drain().stdout.splitlines()), strict=True)
    assert found == ("created Asia/Tokyo 0",) * 4
    assert pids[0] == pids[1] == pids[2] != pids[3]


TENANT_SETTINGS = """
DATABASES["default"].update(ENGINE="django_tenants.postgresql_backend", CONN_MAX_AGE=None)
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
SHARED_APPS = ["django_tenants", "django.contrib.contenttypes", "relay.django", "customers"]
TENANT_APPS = ["shop"]
INSTALLED_APPS = SHARED_APPS + TENANT_APPS
TENANT_MODEL, TENANT_DOMAIN_MODEL = "customers.Customer", "customers.Domain"
"""


def test_the_recipe_for_django_tenants_and_a_message_with_no_tenant(shop, db):
    pytest.importorskip("django_tenants")
    (shop.folder / "customers" / "migrations").mkdir(parents=True)
    shop.add("../customers/migrations/__init__.py", "")
    shop.add(
        "../customers/models.py",
        """
        from django_tenants.models import DomainMixin, TenantMixin
        class Customer(TenantMixin): pass
        class Domain(DomainMixin): pass
        """,
    )
    shop.add("settings.py", TENANT_SETTINGS)
    shop.add(
        "relay_handlers.py",
        """
        import asyncio
        from asgiref.sync import sync_to_async
        from django.db import connection
        from shop.saying import say

        def schema():
            with connection.cursor() as cursor:
                cursor.execute("SELECT current_schema()")
                return cursor.fetchone()[0]

        @app.handler("careless")
        def careless(message):
            say("plain", schema())
            connection.set_schema("acme")

        arrived = []

        @app.handler("async")
        async def awaiting(message):
            before = await sync_to_async(schema)()
            await sync_to_async(lambda: connection.set_schema(message.payload))()
            arrived.append(message)
            while len(arrived) < 2:
                await asyncio.sleep(0.01)
            say("async", before, message.payload, await sync_to_async(schema)())

        @app.handler("order")
        def order(message):
            Order.objects.create(total=message.payload)
        """,
    )
    shop.environment["RELAY_THREADS"] = "1"
    shop.environment["RELAY_ROUTES__AWAITING__CONCURRENCY"] = "2"
    shop.python("manage.py", "makemigrations", "customers")
    shop.script("""
        from customers.models import Customer
        for name in "acme", "zenith":
            Customer(schema_name=name).save(verbosity=0)
            relay.enqueue_many(connection, [("careless", 1), ("async", name)])
    """)
    assert sorted(filter(None, shop.drain().stdout.splitlines())) == [
        *("async public acme acme", "async public zenith zenith", "plain public", "plain public")
    ]

    shop.add_from_docs("def carry_tenant", "def in_its_tenant")
    shop.script("""
        for total, name in enumerate(["acme", "zenith", "acme"]):
            connection.set_schema(name)
            relay.enqueue(connection, "order", total)
    """)
    shop.drain()
    assert rows(db, "SELECT total FROM acme.shop_order ORDER BY 1") == [(0,), (2,)]
    assert rows(db, "SELECT total FROM zenith.shop_order") == [(1,)]


MORE_TESTS = """
import relay
from django.db import connection
from django.test import TransactionTestCase
from relay.django.worker import app

@app.handler("job")
async def job(message: relay.Message, job: relay.Job):
    await job.asave(await Order.objects.acount())
    return job.checkpoint

@app.handler("once")
def once(message: relay.Message, transaction: relay.Transaction):
    transaction.execute("INSERT INTO shop_order (total, state) VALUES (1, 'once')")

class Inside(TestCase):
    def test_jobs_groups_and_time(self):
        outbox, order = Outbox(), Order.objects.create(total=1)
        outbox.assert_not_enqueued()
        then = relay.Outgoing("order.shipping", {"id": order.id})
        [id] = relay.enqueue_many(connection, [relay.Outgoing("job", 1, delay="1h")], then=then)
        self.assertEqual(outbox.run_due(), [])
        outbox.advance("2h")
        self.assertEqual([attempt.route for attempt in outbox.run_due()], ["job", "ship"])
        self.assertEqual(relay.result(connection, id).value, 1)

    def test_a_handlers_own_transaction_is_refused(self):
        relay.enqueue(connection, "once", 1)
        with self.assertRaisesMessage(relay.RelayError, "TransactionTestCase"):
            Outbox().run_due()

class Committed(TransactionTestCase):
    def test_it_runs_and_leaves_nothing(self):
        with Outbox() as outbox:
            relay.enqueue(connection, "once", 1)
            outbox.run_due()
        self.assertEqual(Order.objects.get().state, "once")
        Outbox().assert_not_enqueued()
"""


def test_what_is_due_runs_inside_the_test_cases_transaction(shop, db):
    shop.add_from_docs("def pay", "def ship", "class PayingTests")
    shop.add("tests.py", MORE_TESTS)
    assert "Ran 4 tests" in shop.python("manage.py", "test", "--noinput").stderr
    assert rows(db, "SELECT FROM relay.outbox UNION ALL SELECT FROM relay.route") == []


def test_the_fixture_watches_djangos_database_or_refuses(shop):
    pytest.importorskip("pytest_django")
    shop.add(
        "../test_shop.py",
        """
        import django, pytest, relay
        from django.db import connection
        django.setup()

        def test_it(relay_outbox):
            relay.enqueue(connection, "refund.due", 1)
            with pytest.raises(AssertionError):
                relay_outbox.assert_not_enqueued("refund.*")
            with pytest.raises(relay.RelayError, match="relay.django.testing.Outbox"):
                relay.testing.Outbox(relay_outbox.app, "postgresql:///another")
        """,
    )
    command = "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_shop.py"
    assert "1 passed" in shop.python(*command).stdout
    assert "no test database" in shop.python(*command, "-p", "no:django", code=1).stdout


def test_a_projects_own_pool_module_is_named_and_does_not_stop_its_web_process(shop):
    shop.add("../pool.py", "")
    shop.python("manage.py", "check")
    assert "hides the package pool" in shop.python("manage.py", "relay", "status", code=1).stderr
