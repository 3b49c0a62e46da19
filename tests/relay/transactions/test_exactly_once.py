import os
import re
import signal
import uuid

import psycopg
import pytest

import relay
from pool import StartError
from relay.admin import Admin, History, Which
from tests.support.hosts import project_on
from tests.support.pages import code_blocks
from tests.support.pooler import Pooler
from tests.support.proxy import Proxy
from tests.support.servers import own_server

# One handler of each kind. Each adds the payload to its row of `counter`, and then calls `then`.
HANDLERS = """
ADD = "UPDATE counter SET n = n + %s WHERE kind = %s"

@app.handler("test", **OPTIONS)
def plain(message, transaction: relay.Transaction):
    note(message, kind="plain")
    transaction.execute(ADD, [message.payload, "plain"])
    relay.enqueue(transaction, "added", message.payload)
    for statement in then(message, "plain"):
        transaction.execute(statement)

@app.handler("test", **OPTIONS)
async def awaiting(message, transaction: relay.AsyncTransaction):
    note(message, kind="awaiting")
    await transaction.execute(ADD, [message.payload, "awaiting"])
    await relay.aenqueue(transaction, "added", message.payload)
    for statement in then(message, "awaiting"):
        await transaction.execute(statement)
"""


@pytest.fixture
def counting(project):
    project.db.execute("CREATE TABLE counter AS SELECT unnest('{plain,awaiting}'::text[]) kind, 0 n")

    def write(then="return []", **options):
        project.app(f"OPTIONS = {options}\ndef then(message, kind):\n    {then}\n{HANDLERS}")

    return write


def counters(project):
    return [n for (n,) in project.db.execute("SELECT n FROM counter")]


def test_a_counter_is_exact_under_kill_9_behind_pgbouncer(project, counting, database_url):
    counting()
    folder = project.folder / "pooler"
    folder.mkdir()
    with Pooler(database_url, folder, size=8) as pooler:
        host, sent = project.start(database_url=pooler.url), 0
        # Until kills have twice fallen between a commit and its settling, which is what makes a repeat.
        repeats = 0
        while repeats < 2:
            [worker] = project.wait_until(lambda: project.worker_pids(host))
            project.send(*[1] * 60)
            sent += 60
            project.wait_for_notes(2 * sent - 90)
            os.kill(worker, signal.SIGSTOP)
            repeats += bool(project.count("receipt, relay.owed_id(route, seq)"))
            os.kill(worker, signal.SIGKILL)
            project.wait_until_settled()
            project.wait_until(lambda worker=worker: worker not in project.worker_pids(host))
        assert counters(project) == [sent, sent]
        assert project.count("message WHERE topic = 'added'") == 2 * sent
        assert "and 7 as a rule" in host.log
        project.wait_until(lambda: not project.count("receipt"))


def test_two_workers_that_race_after_a_false_reaping_commit_once(project, counting):
    counting("return ['SELECT pg_advisory_xact_lock_shared(1)']")
    project.db.execute("SELECT pg_advisory_lock(1)")
    project.start(workers=2)
    project.send(1)
    project.wait_for_notes(2)
    project.db.execute("UPDATE relay.run SET worker = NULL, token = NULL, claimed = 0")
    racing = "SELECT FROM pg_stat_activity WHERE wait_event = 'transactionid' AND query LIKE 'BEGIN%'"
    project.wait_until(lambda: project.db.execute(racing + " AND datname = current_database()").rowcount == 2)
    project.db.execute("SELECT pg_advisory_unlock(1)")
    project.wait_until_settled()
    assert (counters(project), len(project.notes())) == ([1, 1], 2)


def test_an_outage_uses_no_attempts_and_a_lost_commit_is_not_repeated(project, counting, database_url):
    counting("return ['SELECT 1 AS midway']", max_attempts=1, timeout=1)
    with Proxy(database_url) as proxy:
        host = project.start(database_url=proxy.url)
        for sent, (fault, after) in enumerate(
            [
                ("cut_after", b"CLOSE relay_commits"),
                ("freeze_after", b"take_receipt"),
                ("freeze_after", b"midway"),
            ],
            1,
        ):
            setattr(proxy, fault, after)
            project.send(1)
            project.wait_until_settled()
            assert (getattr(proxy, fault), counters(project)) == (None, [sent, sent])
        proxy.cut()
        project.send(1)
        project.wait_until_settled()
        assert (counters(project), project.count("dead_letter")) == ([4, 4], 0)
        assert {note["attempt"] for note in project.notes()} == {1}
        assert len({note["pid"] for note in project.notes()}) == 1, host.log


def test_a_handler_that_fails_overruns_or_commits_early_leaves_nothing(project, counting):
    failures = {
        "SELECT 1 / 0": "division by zero",
        "COMMIT": "a handler cannot COMMIT",
        "ROLLBACK": "transaction is over",
        "SELECT pg_sleep(60)": "timeout|canceling statement",
        "SELECT pg_terminate_backend(pg_backend_pid())": "terminating connection",
    }
    counting("return [message.key] * (message.key != 'well')", max_attempts=1, timeout=1, concurrency=1)
    for statement in failures:
        project.send(1, key=statement)
    project.send(100, key="well")
    project.drain()
    assert (counters(project), project.count("message WHERE topic = 'added'")) == ([100, 100], 2)
    for statement, complaint in failures.items():
        dead = "SELECT error ~ %s, error FROM relay.dead_letter WHERE key = %s"
        errors = project.db.execute(dead, [complaint, statement]).fetchall()
        assert [matches for matches, _ in errors] == [True, True], errors


def test_dependencies_share_the_transaction_and_cannot_end_it(project, counting):
    project.app("""
        class Counter:
            def __init__(self, transaction: "relay.Transaction"):
                self.transaction = transaction
        def counter(transaction: "relay.Transaction"):
            yield Counter(transaction)
            transaction.execute("UPDATE counter SET n = n + 1")
        app.scoped(Counter, counter)

        @app.handler("test", max_attempts=1)
        def handle(message, counter: Counter):
            transaction = counter.transaction
            with transaction.transaction(force_rollback=True):
                transaction.execute("UPDATE counter SET n = 1000")
            exec(message.payload)
    """)
    mistakes = [
        "transaction.commit()",
        "transaction.rollback()",
        "transaction.close()",
        "with transaction: pass",
    ]
    project.send("note(timeout=transaction.execute('SHOW statement_timeout').fetchone()[0])", *mistakes)
    project.drain()
    assert counters(project) == [1, 1]
    assert project.count("dead_letter WHERE error LIKE 'The relay ends this%%'") == len(mistakes)
    assert project.notes()[0]["timeout"] == "32s"


def test_a_slow_route_leaves_a_connection_for_another(project):
    project.app("""
        @app.handler("slow")
        async def slow(message, transaction: relay.AsyncTransaction):
            note(message)
            await gate("open")

        @app.handler("quick")
        async def quick(message, transaction: relay.AsyncTransaction):
            note(message)
    """)
    project.start(transactions=2)
    project.send(*range(10), topic="slow")
    project.wait_for_notes(2)
    project.send(*range(20), topic="quick")
    project.wait_for_notes(20, topic="quick")
    assert len(project.notes(topic="slow")) == 2
    connections = (
        "SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'relay'"
    )
    assert project.db.execute(connections).rowcount == 2 + 3


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_batch_commits_once_for_each_message_and_one_can_fail_alone(project, db, kind):
    code = """
    @app.handler("test", batch=10, backoff=0.01)
    async def add(messages, transaction: relay.AsyncTransaction):
        numbers = [message.payload for message in messages]
        note(numbers=numbers)
        await transaction.execute("INSERT INTO effect SELECT unnest(%s::int[])", [numbers])
        if any(message.payload == 15 and message.attempt == 1 for message in messages):
            raise ValueError
        return [relay.Reject("no") if number == 3 else None for number in numbers]
    """
    project.app(code if kind == "async" else re.sub("async |await |Async", "", code))
    db.execute("CREATE TABLE effect (n int)")
    project.cli("migrate")
    project.send(*range(30))
    db.execute("SELECT relay.intake(100, 60)")
    # As if a worker had committed this one and died before it could settle.
    db.execute(
        "INSERT INTO relay.receipt SELECT seq, routes[1] FROM relay.message WHERE payload::text = '5';"
        "INSERT INTO effect VALUES (5)"
    )
    project.drain()
    assert [n for (n,) in db.execute("SELECT n FROM effect ORDER BY n")] == [n for n in range(30) if n != 3]
    assert db.execute("SELECT payload, attempts FROM relay.dead_letter").fetchall() == [(3, 1)]
    assert max(len(note["numbers"]) for note in project.notes()) == 10


def test_effects_outlast_a_crash_of_a_server_that_has_synchronous_commit_off(tmp_path):
    # Nothing flushes an asynchronous commit for 10 s, and a crash then undoes it.
    lazy = {"synchronous_commit": "off", "wal_writer_delay": "10s", "autovacuum": "off"}
    with own_server(**lazy) as server, project_on(server.url, tmp_path) as project:
        project.app("""
        @app.handler("test")
        def credit(message, transaction: relay.Transaction):
            transaction.execute("INSERT INTO effect VALUES (1)")
            note(setting=transaction.execute("SHOW synchronous_commit").fetchone()[0])
        """)
        project.db.execute("CREATE TABLE effect (n int)")
        project.send(1)
        project.start()
        project.wait_until_settled()
        project.close()
        server.restart("immediate")
        with psycopg.connect(server.url) as conn:
            assert conn.execute("SELECT n FROM effect").fetchall() == [(1,)]
        assert [note["setting"] for note in project.notes()] == ["on"]


class Owed:
    """One message that the route `r` owes, with the receipt's functions at hand."""

    def __init__(self, db, url, key):
        self.db, self.url = db, url
        route = '[{"name": "r", "topics": ["*"], "ordered": true, "dead_holds_key": true}]'
        db.execute("SELECT relay.register(%s)", [route])
        db.execute("INSERT INTO relay.outbox (topic, key, payload) VALUES ('t', %s, '1')", [key])
        self.take_in()

    def take_in(self):
        while self.db.execute("SELECT more FROM relay.intake(10, 60)").fetchone()[0]:
            pass

    def runs_handler(self, seq=1, id=None):
        with psycopg.connect(self.url) as conn:
            id = id or conn.execute("SELECT id FROM relay.message WHERE seq = %s", [seq]).fetchone()[0]
            take = "SELECT relay.take_receipts('r', %s::bigint[], %s::uuid[], 30000, 500) = '{}'"
            [(is_first,)] = conn.execute(take, [[seq], [id]])
            conn.execute("CLOSE relay_commits")
        return is_first

    def receipts_after_pruning(self):
        self.db.execute("SELECT relay.prune_receipts(0, 0, 10)")
        return self.db.execute("SELECT FROM relay.receipt").rowcount


@pytest.mark.parametrize("key", [None, "a"])
def test_a_receipt_lasts_while_owed_and_a_later_straggler_still_does_nothing(db, database_url, key):
    owed = Owed(db, database_url, key)
    assert [owed.runs_handler(), owed.receipts_after_pruning(), owed.runs_handler()] == [True, 1, False]
    db.execute("DELETE FROM relay.run")
    assert [owed.receipts_after_pruning(), owed.runs_handler()] == [0, False]

    Admin(database_url).replay.send(History("r"))
    owed.take_in()
    assert [owed.runs_handler(2), owed.runs_handler(2)] == [True, False]


def test_a_message_whose_intake_was_undone_takes_no_receipt_for_the_one_now_in_its_place(db, database_url):
    owed = Owed(db, database_url, None)
    assert [owed.runs_handler(id=uuid.uuid4()), owed.runs_handler()] == [False, True]


@pytest.mark.parametrize("key", [None, "a"])
@pytest.mark.parametrize("had_committed", [True, False])
def test_a_dead_letter_s_retry_runs_the_handler_unless_it_had_committed(db, database_url, key, had_committed):
    owed = Owed(db, database_url, key)
    assert not had_committed or owed.runs_handler()
    db.execute("UPDATE relay.run SET error = 'timed out'; SELECT relay.bury(run) FROM relay.run")
    assert owed.receipts_after_pruning() == had_committed
    assert Admin(database_url).dead.retry(Which(route="r")) == 1
    owed.take_in()
    ran = [owed.runs_handler(seq) for (seq,) in db.execute("SELECT first_seq FROM relay.run").fetchall()]
    assert sum(ran) == (not had_committed)


async def mismatched(message, transaction: relay.Transaction): ...
def also_mismatched(message, transaction: relay.AsyncTransaction): ...


@pytest.mark.parametrize(
    ("function", "options", "complaint"),
    [
        (mismatched, {}, "takes relay.AsyncTransaction in place"),
        (also_mismatched, {}, "takes relay.Transaction in place"),
    ],
)
def test_a_handler_that_could_not_work_is_refused_at_start(tmp_path, function, options, complaint):
    app = relay.App(root=tmp_path)
    app.handler("*", **options)(function)
    with pytest.raises(StartError, match=complaint):
        app.check()


def test_the_manual_s_example_works_and_passes_check_replay(db, database_url, tmp_path, monkeypatch):
    from relay.testing import check_replay

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATABASE_URL", database_url)
    db.execute("CREATE TABLE accounts AS SELECT 7 id, 0 balance")
    names, seen = {}, set()
    exec(code_blocks("exactly-once.md", "python")[0], names)

    def balance():
        seen.add(value := db.execute("SELECT balance FROM accounts").fetchone()[0])
        return value

    payments = [(topic, {"account": 7, "amount": 5}) for topic in ("payment.received", "payment.refunded")]
    payments.append(payments[0])
    reset = "UPDATE accounts SET balance = 0"
    check_replay(names["app"], payments, reset=lambda: db.execute(reset), state=balance, max_examples=10)
    assert 5 in seen


def test_the_manual_s_batch_example_works(project, db):
    project.app(code_blocks("exactly-once.md", "python")[1])
    db.execute("CREATE TABLE views (page text)")
    project.send({"page": "a"}, {"page": "b"}, topic="page.viewed")
    project.drain()
    assert db.execute("SELECT page FROM views ORDER BY page").fetchall() == [("a",), ("b",)]
