import os
import signal
import sys

import httpx
import psutil
import pytest
from psycopg.conninfo import conninfo_to_dict

import pool
import relay
from tests.support.hosts import is_alive
from tests.support.pages import code_blocks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes as only Linux can")

# With a thread running at import, the app cannot be forked, so each attempt imports it.
BOTH_WAYS = pytest.mark.parametrize(
    "preamble",
    ["", "import threading; threading.Thread(target=time.sleep, args=[999], daemon=True).start()"],
    ids=["forked", "imported"],
)


def dead_letters(db):
    return dict(db.execute("SELECT payload #>> '{}', error FROM relay.dead_letter"))


@BOTH_WAYS
def test_each_attempt_has_a_process_whose_end_touches_no_other(project, db, preamble):
    project.app(f"""
    import ctypes, logging
    {preamble}
    seen = []

    class Declined(relay.Reject):
        def __init__(self, card, *, code):
            super().__init__(f"card {{card}}: {{code}}")

    @app.handler("*", isolate=True, max_attempts=1, memory_limit="150MB", timeout=100)
    def work(message: relay.Message):
        seen.append(message.payload)
        note(message, seen=seen)
        logging.warning("inside", extra={{"event": "inside"}})
        match message.payload:
            case "crash":
                ctypes.string_at(0)
            case "grow":
                held = b"x" * 200_000_000
                time.sleep(100)
            case "decline":
                raise Declined(7, code="stolen")
            case "fail":
                {{}}["vat"]
        return lambda: "this cannot be pickled"
    """)
    host = project.start()
    [worker] = project.worker_pids(host)
    ids = project.send("fine", "crash", "grow", "decline", "fail")
    project.wait_until_settled()
    notes = project.notes()
    assert len({worker, *(note["pid"] for note in notes)}) == 6
    assert all(note["seen"] == [note["payload"]] for note in notes)
    assert {record["message_id"] for record in host.events("inside")} == set(ids)
    dead = dead_letters(db)
    assert dead.keys() == {"crash", "grow", "decline", "fail"}
    assert "SIGSEGV" in dead["crash"] and "over its limit of 150 MB" in dead["grow"]
    assert dead["decline"].endswith("card 7: stolen") and dead["fail"] == "KeyError: 'vat'"
    assert project.count("""attempt WHERE traceback LIKE '%%{}["vat"]%%'""") == 1
    assert project.worker_pids(host) == [worker]
    processes = host.descendants()
    assert host.stop() == 0
    assert not any(map(is_alive, processes))


def test_a_timeout_sets_stopping_and_then_kills_all_that_the_attempt_started(project, db):
    project.app("""
    import subprocess
    SLEEP = [sys.executable, "-c", "import time; time.sleep(100)"]

    @app.handler("*", isolate=True, max_attempts=1, timeout=5, soft_timeout=0.05)
    def hang(message: relay.Message, stopping: pool.Stopping):
        program = subprocess.Popen(SLEEP, env={}, start_new_session=True)
        stopping.wait_sync()
        note(program=program.pid)
        time.sleep(100)
    """)
    host = project.start()
    project.send("hang")
    project.wait_until(lambda: dead_letters(db))
    [note] = project.notes()
    assert "timeout" in dead_letters(db)["hang"]
    project.wait_until(lambda: not any(map(is_running, (note["pid"], note["program"]))))
    assert not host.events("worker.stuck")


def is_running(pid):
    try:
        return is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False


def test_an_async_job_with_a_transaction_and_middleware_survives_a_drain_and_a_kill(project, db):
    db.execute("CREATE TABLE effect (n int)")
    project.app("""
    @app.middleware
    def log_pid(message):
        note(middleware=True)
        yield

    @app.handler("export", isolate=True, timeout=100)
    async def export(message: relay.Message, job: relay.Job):
        start = job.checkpoint or 0
        await job.asave(start + 1)
        note(start=start)
        while start < 2:
            await asyncio.sleep(0.02)
            await job.asave(start + 1)
        return {"from": start}

    @app.handler("once", isolate=True)
    def once(message: relay.Message, transaction: relay.Transaction):
        transaction.execute("INSERT INTO effect VALUES (1)")
    """)
    host = project.start()
    [id] = project.send(1, topic="export")
    project.send(2, topic="once")
    project.wait_for_notes(1, start=0)
    assert host.stop() == 0
    host = project.start()
    [second] = project.wait_for_notes(1, start=1)
    os.kill(project.worker_pids(host)[0], signal.SIGKILL)
    project.wait_until_settled()
    assert not is_running(second["pid"])
    assert relay.result(db, id).value == {"from": 2}
    assert db.execute("SELECT n FROM effect").fetchall() == [(1,)]
    assert second["pid"] in [note["pid"] for note in project.notes(middleware=True)]


def test_a_memory_limit_without_isolate_stops_the_start(tmp_path):
    app = relay.App(root=tmp_path)
    app.handler("*", name="work", memory_limit="1GB")(lambda message: None)
    with pytest.raises(pool.SettingsError, match="memory_limit needs isolate"):
        app.check()


def test_the_pages_example_runs_its_program(project):
    project.app("".join(code_blocks("isolation.md", "python")))
    project.write("ocrmypdf", f"#!{sys.executable}\nimport sys; open(sys.argv[2], 'w').write('text')")
    (project.folder / "ocrmypdf").chmod(0o755)
    project.environment["PATH"] = str(project.folder)
    project.send({"path": "scan.pdf"}, topic="scan.uploaded")
    project.drain()
    assert (project.folder / "scan.pdf").read_text() == "text"


def test_django_handlers_have_their_own_connections_and_counters_reach_the_host(project, db, database_url):
    given = conninfo_to_dict(database_url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": given.pop("dbname"), "OPTIONS": given}
    databases = {"default": database}
    project.write("settings.py", f"INSTALLED_APPS = ['relay.django']\nDATABASES = {databases}")
    project.environment["DJANGO_SETTINGS_MODULE"] = "settings"
    project.app("""
    from django.db import connection
    from prometheus_client import Counter
    from relay.django.worker import app

    queries = Counter("queries", "Queries made")

    @app.handler("*", isolate=True)
    def query(message: relay.Message):
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid()")
            note(backend=cursor.fetchone()[0])
        queries.inc()
    """)
    host = project.start(health__port=0, health__address="127.0.0.1")
    project.send(1, 2, 3)
    project.wait_until_settled()
    assert len({note["backend"] for note in project.notes()}) == 3
    url = f"http://127.0.0.1:{host.wait_for_event('health.listening')['port']}/metrics"
    project.wait_until(lambda: "\nqueries_total 3.0" in httpx.get(url, trust_env=False, timeout=30).text)
