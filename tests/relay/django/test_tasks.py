"""The backend for django.tasks."""

import django
import pytest

pytestmark = pytest.mark.skipif(
    django.VERSION < (6,), reason="django.tasks needs Django 6, and so Python 3.12"
)


@pytest.fixture
def shop(shop):
    shop.add_from_docs("TASKS =", "def archive", "def export")
    shop.add("settings.py", 'TASKS["default"]["OPTIONS"].update(backoff=0.01, max_attempts=3)')
    return shop


def rows(db, query):
    return db.execute(query).fetchall()


def test_tasks_commit_run_and_wait_and_a_queue_has_its_own_workers(shop, db):
    shop.script("""
        from shop.tasks import archive, export
        first, second = (Order.objects.create(total=0).id for _ in "12")
        with transaction.atomic():
            archive.enqueue(second)
            transaction.set_rollback(True)
        asyncio.run(archive.aenqueue(first))
        later = archive.using(run_after=datetime.datetime(2100, 1, 1, tzinfo=datetime.UTC))
        later.enqueue(second)
        assert relay.cancel(connection, id=later.enqueue(second).id)
        export.enqueue(order_id=first)
        no_task = {"task": "os.getpid", "args": [], "kwargs": {}}
        relay.enqueue(connection, "django.tasks.default.default", no_task)
    """)
    shop.drain("--skip", "tasks_default_exports*")
    assert rows(db, "SELECT state FROM shop_order ORDER BY id") == [("archived",), ("placed",)]
    assert rows(db, "SELECT count(*) FROM relay.outbox") == [(1,)]
    [(error,)] = rows(db, "SELECT error FROM relay.dead_letter")
    assert "os.getpid is not a Django task" in error

    exports = "SELECT key, value FROM relay.job WHERE value IS NOT NULL"
    assert rows(db, exports) == []
    shop.drain("--serve", "tasks_default_exports*")
    assert rows(db, exports) == [("order-1", {"pages": 3})]


def test_only_a_tasks_death_is_a_failure_however_it_dies(shop, db):
    shop.add("settings.py", 'ADMINS = ["ops@shop.example"]; SECRET_KEY = "k"')
    shop.add("settings.py", 'EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"')
    shop.add(
        "tasks.py",
        """
        import time
        from django.tasks.signals import task_finished
        from shop.saying import say

        @task(takes_context=True)
        async def flaky(context, *, succeed_at):
            if context.attempt != succeed_at:
                raise OSError("not yet")

        @task
        @options(isolate=True, timeout=1, max_attempts=1)
        def hang():
            time.sleep(300)

        def record(task_result, **_):
            errors = [error.exception_class.__name__ for error in task_result.errors]
            say("finished", task_result.task.name, task_result.status, task_result.attempts, *errors)

        task_finished.connect(record)
        """,
    )
    shop.script("""
        from shop.tasks import flaky, hang
        flaky.enqueue(succeed_at=3), flaky.enqueue(succeed_at=9), hang.enqueue()
    """)
    output = shop.drain().stdout
    assert sorted(line for line in output.splitlines() if line.startswith("finished")) == [
        "finished flaky FAILED 3 OSError",
        "finished flaky SUCCESSFUL 3",
        "finished hang FAILED 1 TimeoutError",
    ]
    assert output.count("To: ops@shop.example") == 2 and "OSError: not yet" in output
    listed = shop.python("manage.py", "relay", "dead", "list", "--text").stdout
    assert "shop.tasks.flaky" in listed and "shop.tasks.hang" in listed


def test_results_priorities_and_options(shop):
    shop.add(
        "tasks.py",
        """
        ran = []

        @task
        @options(tenant=lambda name, **_: name[0], expires_in="1h")
        def greet(name, fail=False):
            ran.append(name)
            if fail:
                raise KeyError(name)
            return {"hello": name}
        """,
    )
    shop.add(
        "tests.py",
        """
        import relay, uuid
        from django.db import connection
        from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
        from django.test import TestCase
        from relay.django.testing import Outbox
        from shop.tasks import archive, export, greet, ran

        class Results(TestCase):
            def test_each_status(self):
                outbox = Outbox()
                low, high = greet.enqueue("ada"), greet.using(priority=5).enqueue("alan")
                bad, unwanted = (greet.enqueue(name, fail=True) for name in ("bob", "cy"))
                self.assertEqual(outbox.enqueued()[2].headers, {"task": "shop.tasks.greet", "tenant": "b"})
                waiting = greet.get_result(high.id)
                self.assertEqual((waiting.status, waiting.task.priority), ("READY", 5))
                self.assertEqual(waiting.args, ["alan"])
                outbox.run_due(raise_errors=False)
                relay.cancel(connection, id=unwanted.id)
                self.assertEqual((ran[0], sorted(ran)), ("alan", ["ada", "alan", "bob", "cy"]))
                for result in low, bad, unwanted:
                    result.refresh()
                self.assertEqual((low.return_value, low.attempts), ({"hello": "ada"}, 1))
                self.assertIsNotNone(low.finished_at)
                self.assertEqual((bad.status, bad.attempts, unwanted.status), ("READY", 1, "FAILED"))
                for _ in range(2):
                    outbox.advance("1m")
                    outbox.run_due(raise_errors=False)
                bad.refresh()
                self.assertEqual((bad.status, bad.attempts), ("FAILED", 3))
                self.assertEqual([error.exception_class for error in bad.errors], [KeyError] * 3)
                self.assertIn("in greet", bad.errors[-1].traceback)

            def test_what_is_refused(self):
                for id in "7", str(uuid.uuid4()), str(relay.enqueue(connection, "no.task", 1)):
                    self.assertRaises(TaskResultDoesNotExist, greet.get_result, id)
                self.assertRaises(TaskResultMismatch, greet.get_result, archive.enqueue(1).id)
                self.assertRaises(InvalidTask, export.using(queue_name="default").enqueue, 1)
        """,
    )
    assert "Ran 2 tests" in shop.python("manage.py", "test", "--noinput").stderr
