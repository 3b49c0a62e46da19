"""`relay migrate` and `relay run`, and what they say to bad input."""

import subprocess
import sys

import psycopg
import pytest

from relay.store import schema
from tests.support.pages import code_blocks


def one_line(done):
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    [line] = done.stderr.splitlines()
    return line


def test_migrate_is_safe_to_repeat_and_from_several_hosts_at_once(project, empty_url):
    project.settings('[routes.out]\nto = "stdout:"')
    environment = project.environment | {"DATABASE_URL": empty_url}
    command = [sys.executable, "-m", "relay", "migrate"]
    racers = [
        subprocess.Popen(command, cwd=project.folder, env=environment, stdout=subprocess.PIPE) for _ in "abcd"
    ]
    said = [racer.communicate()[0].decode() for racer in racers]
    assert [racer.returncode for racer in racers] == [0] * 4
    assert sum("is now at version" in text for text in said) == 1
    with psycopg.connect(empty_url) as db:
        assert db.execute("SELECT name FROM relay.route").fetchall() == [("out",)]


def test_the_printed_sql_makes_a_schema_that_the_relay_runs_on(project, empty_url):
    project.settings('[routes.out]\nto = "stdout:"')
    with psycopg.connect(empty_url) as db:
        db.execute(project.cli("migrate", "--sql").stdout)
        db.execute("INSERT INTO relay.outbox (topic, payload) VALUES ('t', '42')")
    assert '"payload":42' in project.drain(database_url=empty_url).stdout


def test_run_without_a_schema_says_what_to_do(project, empty_url):
    assert "Run: relay migrate" in one_line(project.cli("run", check=False, database_url=empty_url))


def test_an_older_schema_is_refused_with_what_to_do(db, monkeypatch):
    monkeypatch.setattr(schema, "latest_version", lambda: 99)
    db.cursor_factory = psycopg.RawCursor
    with pytest.raises(Exception, match=r"this release needs 99\. Run: relay migrate"):
        schema.require_current(db, "relay")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (
            '[routes.a]\nto = "stdout:"\ntimout = 1',
            "routes.a.timout is not a setting (relay.toml). Did you mean timeout?",
        ),
        ('[routes.a]\nto = "stdout:"\ntimeout = "soon"', "routes.a.timeout"),
        ('[routes.a]\nto = "stdout:"\nconcurrency = 0', "concurrency must be 1 to"),
        ('[routes.a]\nto = "stdout:"\ntopics = []', "topics needs a pattern"),
        ('[routes.a]\nto = "stdout:"\ntopics = ["[z-a]"]', "topics"),
        ('[routes.a]\nto = "stdout:"\nrate_limit = "fast"', "rate_limit must be like"),
        ('[routes.a]\nto = "stdout:"\nstart_from = "yesterday"', "neither a time"),
        ('[routes.a]\nto = "gopher://hunter2@x"', "to must start with one of"),
        ("[routes.a]\ntimeout = 1", "routes.a has no destination"),
        ('[routes."a b"]\nto = "stdout:"', "cannot name a route"),
        ('app = "missing:app"', "There is no module 'missing'"),
        ('database_url = "postgresql://me:hunter2@[::1"', "database_url is not a PostgreSQL URL"),
        ('database_url = "mysql://me:hunter2@127.0.0.1/x"', "database_url is not a PostgreSQL URL"),
        ('database_url = "postgresql://me:hun@ter2@127.0.0.1/x"', "more than one @"),
        ('database_url = "postgresql://me:hunter2@127.0.0.1:1/x"', "Cannot connect to the database"),
    ],
)
def test_a_bad_setting_is_one_clear_line(project, settings, complaint):
    project.settings(settings)
    line = one_line(project.cli("run", check=False))
    assert complaint.replace('"', '\\"') in line or complaint in line
    assert "ter2" not in line


def test_no_database_is_one_clear_line(project):
    del project.environment["DATABASE_URL"]
    for command in "run", "migrate", "status":
        assert "Set DATABASE_URL" in one_line(project.cli(command, check=False))


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("raise KeyError('boom')", "KeyError: 'boom'"),
        ("@app.handler\ndef bare(message): ...", "with the topics that it takes"),
        ("@app.handler('*')\ndef lazy(message): yield", "has a `yield`"),
        ("@app.handler('*')\ndef deaf(): ...", "needs a first parameter"),
        ("@app.handler('*', timout=1)\ndef typo(message): ...", "Did you mean timeout?"),
        ("@app.handler('*')\ndef needy(message, clock: Path): ...", "Path"),
        ("for _ in 'ab':\n    @app.handler('*')\n    def twin(message): ...", "Two handlers are named twin"),
    ],
)
def test_an_app_that_cannot_start_says_why_once(project, code, complaint):
    project.app(code)
    assert complaint in one_line(project.cli("run", check=False, workers=3))


def test_a_delivered_message_is_not_logged(project):
    project.app("@app.handler('*')\nasync def quiet(message): ...")
    [id] = project.send(1)
    assert id not in project.drain().stderr


def test_the_examples_of_the_routes_page_run(project):
    project.write("app.py", "\n".join(code_blocks("routes.md", "python")))
    project.settings(code_blocks("routes.md", "toml")[0])
    project.send({"total": 12}, topic="order.placed", key="order-7")
    project.send({"total": -1}, topic="order.placed")
    project.send({}, topic="export.due")
    printed = project.drain().stdout
    for text in "invoice for order-7 12", "indexing", "exported part 2", '"topic":"order.placed"':
        assert text in printed
    assert project.count("dead_letter") == 2


def test_the_dashboards_settings_can_share_the_file(project):
    project.settings("[dashboard]\nport = 9000")
    assert project.drain().returncode == 0
    project.settings("[dashboard]\nprot = 9000")
    assert "Did you mean port?" in one_line(project.cli("run", check=False))


def test_a_running_host_summarises_the_log_for_searches(project, db):
    db.execute("INSERT INTO relay.outbox (topic, payload) SELECT 't', '1' FROM generate_series(1, 150000)")
    project.start()
    project.wait_until(lambda: project.count("log_summary"))
    assert db.execute("SELECT min(block) FROM relay.log_summary").fetchone() == (0,)
