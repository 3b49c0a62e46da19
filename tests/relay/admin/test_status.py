"""Status and doctor."""

import json
import secrets
import signal
import subprocess
import sys

import click
import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from relay.admin import Admin, doctor
from relay.admin.wording import age
from relay.cli import main
from tests.support.pooler import Pooler
from tests.support.waiting import wait_until

OPERATING = ["status", "doctor", "show", "tail", "dead", "replay", "routes", "erase", "dashboard"]


def findings(admin, **options):
    """Other tests' sessions on the same server can hold a snapshot."""
    return {each.check: each for each in admin.doctor(**options) if each.check != "old_snapshot"}


def test_status_counts_each_message_once(stage, cli):
    stage.route("mail", topics=["test"])
    stage.send("dead", "held", key="a")
    stage.bury("mail")
    stage.send("failed", key="b")
    stage.settle(stage.claim("mail")[0], 0, "timeout")
    stage.send(1, 2, 3, 4, 5)
    stage.claim("mail", 2)
    stage.send("unrouted", topic="other")
    stage.send("waiting", intake=False)
    stage.db.execute("INSERT INTO relay.outbox (topic, payload, deliver_at) VALUES ('t', '1', now() + '1h')")
    stage.db.execute("UPDATE relay.message SET taken_at = now() - interval '100 s'")
    stage.db.execute(
        "INSERT INTO relay.traffic (route, at, taken, delivered) SELECT id, now(), 600, 300 FROM relay.route"
    )

    status = cli("status").json()
    mail = status["routes"]["mail"]
    counts = {"pending": 5, "in_flight": 2, "dead": 1, "due": 3, "retrying": 1, "held_keys": 1}
    assert {name: mail[name] for name in counts} == counts
    assert 100 <= mail["oldest_seconds"] < 200
    assert 10 <= mail["rate_out"] <= 15
    assert 0 <= mail["rate_in"] - 2 * mail["rate_out"] <= 1 / 20, "the outbox's one message is coming in too"
    assert (status["outbox"], status["delayed"], status["unrouted"]) == (1, 1, 1)
    assert [(w["id"], w["host"], w["pid"], w["state"]) for w in status["workers"]] == [
        ("w", "box", 41, "running")
    ]


def test_a_worker_shows_what_it_does_or_that_it_is_stuck_or_stale(stage, admin, cli):
    stage.route("mail")
    stage.db.execute(
        """UPDATE relay.heartbeat SET activity = '{"mail": {"in_flight": 3, "oldest_seconds": 75}}'"""
    )
    assert "mail: 3 in flight, longest 1m15s" in cli("status", "--text").stdout
    stage.db.execute("UPDATE relay.heartbeat SET state = 'stuck'")
    assert admin.status()["workers"][0]["state"] == "stuck"
    assert list(findings(admin)) == ["worker_stuck"]
    stage.db.execute("UPDATE relay.heartbeat SET expires_at = now()")
    status = admin.status()
    assert (status["workers"][0]["state"], status["routes"]["mail"]["served"]) == ("stale", False)
    assert list(findings(admin)) == ["no_live_host", "worker_stale"]


def test_check_fails_on_a_backlog_or_dead_letters_past_their_limits(stage, cli):
    stage.route("mail")
    stage.send(1)
    assert cli("status", "--check").json()["problems"] == []
    stage.db.execute("UPDATE relay.message SET taken_at = now() - interval '6m'")
    assert "mail is behind" in cli("status", "--check", "--text", exit_code=1).stdout
    cli("status", "--check", "--max-age", "1h")
    stage.bury("mail")
    assert cli("status", "--check", exit_code=1).json()["problems"][0]["check"] == "dead_letters"
    cli("status", "--check", "--max-dead", "1")
    assert "must be a duration" in cli("status", "--max-age", "soon", exit_code=2).stderr


def test_watch_reports_again_and_ends_quietly_on_ctrl_c(project):
    command = [sys.executable, "-m", "relay", "status", "--watch"]
    with subprocess.Popen(
        command, env=project.environment, cwd=project.folder, stdout=subprocess.PIPE
    ) as watch:
        try:
            assert json.loads(watch.stdout.readline())["outbox"] == 0
            project.send(1)
            wait_until(lambda: json.loads(watch.stdout.readline())["outbox"] == 1)
        finally:
            watch.send_signal(signal.SIGINT)
    assert watch.returncode == 0


def test_doctor_names_each_route_s_trouble_with_its_fix(stage, admin, cli):
    for name in ("down", "held", "paused", "failing"):
        stage.route(name, topics=[name])
    assert findings(admin) == {}
    for topic in ("down", "held", "paused", "failing", "typo"):
        stage.send(1, topic=topic, key="k")
    stage.bury("held")
    stage.settle(stage.claim("failing")[0], 0, "timeout")
    admin.routes.pause("paused")
    stage.db.execute(
        "UPDATE relay.route SET unreachable_since = now(), last_error = 'refused' WHERE name = 'down'"
    )
    stage.route("left", topics=["left"])
    stage.db.execute("UPDATE relay.heartbeat SET routes = routes - 'left'")

    found = findings(admin)
    assert {check: (each.route, each.level) for check, each in found.items()} == {
        "destination_down": ("down", "problem"),
        "keys_held": ("held", "problem"),
        "route_unserved": ("left", "problem"),
        "unrouted": (None, "problem"),
        "paused": ("paused", "note"),
        "retrying": ("failing", "note"),
    }
    assert "refused" in found["destination_down"].cause
    assert "typo (1)" in found["unrouted"].cause
    assert "relay dead retry --route held" in cli("doctor", "--text", exit_code=1).stdout


def test_doctor_names_the_session_that_holds_a_snapshot_but_not_its_query(admin, database_url):
    with psycopg.connect(database_url, application_name="report") as old:
        old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        old.execute("SELECT 'hunter2'")
        ending = f"pg_terminate_backend({old.info.backend_pid})"
        [found] = wait_until(lambda: [each for each in admin.doctor(max_age=0) if ending in each.fix])
    assert "report, idle in transaction" in found.cause
    assert "hunter2" not in found.cause


def test_doctor_notices_vacuum_that_is_off_or_behind(stage, admin, monkeypatch):
    stage.db.execute("ALTER TABLE relay.run SET (autovacuum_enabled = off)")
    assert findings(admin)["vacuum_behind"].cause == "Autovacuum is off for relay.run."
    stage.db.execute("ALTER TABLE relay.run RESET (autovacuum_enabled)")
    monkeypatch.setattr(doctor, "DEAD_ROWS", 100)
    with psycopg.connect(stage.url, autocommit=True) as other:  # a session reports its counts when it ends
        type(stage)(other, stage.url).fill(500)
    assert "relay.outbox has 500 dead rows" in wait_until(lambda: findings(admin).get("vacuum_behind")).cause


def test_a_role_that_may_only_read_can_look_and_learns_that_its_connections_run_out(stage, database_url):
    stage.route("mail")
    [id] = stage.send(1)
    stage.db.execute("SELECT setval('relay.last_seq', 1000000)")
    stage.send(2)
    role = f"reader_{secrets.token_hex(4)}"
    stage.db.execute(
        f"CREATE ROLE {role} LOGIN PASSWORD '{role}' CONNECTION LIMIT 5 IN ROLE pg_read_all_data"
    )
    url = make_conninfo(database_url, user=role, password=role)
    try:
        assert Admin(url).messages.show(id)["payload"] == "1"
        assert "connections" not in findings(Admin(url))
        with psycopg.connect(url), psycopg.connect(url), psycopg.connect(url), psycopg.connect(url):
            assert "5 of the 5" in wait_until(lambda: findings(Admin(url)).get("connections")).cause
    finally:
        stage.db.execute(f"DROP ROLE {role}")


def test_doctor_notices_a_pooler_and_works_through_it(stage, tmp_path):
    stage.route("mail")
    with Pooler(stage.url, tmp_path) as pooler:
        assert list(findings(Admin(pooler.url))) == ["pooler"]


def test_doctor_reports_a_missing_schema_and_a_missing_database(cli, database_url):
    found = cli("doctor", exit_code=1, RELAY_SCHEMA="other").json()["findings"][0]
    assert (found["check"], found["fix"]) == ("schema", "Run: relay migrate")
    assert list(findings(Admin(make_conninfo(database_url, dbname="absent")))) == ["database"]


def test_nothing_that_users_wrote_can_steer_a_terminal(stage, cli):
    hostile = "\x1b]0;x\x07\x9b2J\u202e"
    stage.route("mail")
    [id] = stage.send(hostile, topic=hostile, key=hostile)
    stage.bury("mail", hostile)
    stage.db.execute("UPDATE relay.route SET last_error = %s, paused = true", [hostile])

    dead = [["dead", "list"], ["dead", "show", id], ["dead", "list", "--group"]]
    for command in [["status"], ["show", id], ["tail", "--since", "1h", "--limit", "1"], ["doctor"], *dead]:
        for form in ("--text", "--json"):
            output = cli(*command, form, exit_code=int(command == ["doctor"])).stdout
            assert "2J" in output
            assert output.replace("\n", "").isprintable(), command


@pytest.mark.parametrize("name", OPERATING)
def test_each_help_has_an_example(name):
    command = main.get_command(None, name)
    for each in [command, *(command.commands.values() if isinstance(command, click.Group) else [])]:
        assert f"Example: relay {name}" in each.help


def test_the_shell_completes_route_names(stage, cli):
    stage.route("billing")
    stage.route("mail")
    words = {"COMP_WORDS": "relay routes pause b", "COMP_CWORD": "3"}
    assert cli(_RELAY_COMPLETE="bash_complete", **words).stdout.split() == ["plain,billing"]


def test_an_age_has_two_units_at_most():
    assert list(map(age, [0.4, 45, 200, 3600, 7530, 273_600])) == ["0s", "45s", "3m20s", "1h", "2h5m", "3d4h"]
