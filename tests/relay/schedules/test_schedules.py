import asyncio
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import psycopg
import pytest

import pool
import relay
from relay.schedules import firing
from relay.schedules.wiring import schedules_of
from tests.support.pages import code_blocks

YEARLY = "0 0 1 1 *"


def make_due(db, ago="1 s"):
    query = "UPDATE relay.schedule SET next_at = now() - %s::interval RETURNING next_at"
    return db.execute(query, [ago]).fetchone()[0]


def topics(db):
    return [topic for (topic,) in db.execute("SELECT topic FROM relay.outbox ORDER BY position")]


def column(db, name):
    return db.execute(f"SELECT {name} FROM relay.schedule").fetchone()[0]


async def test_a_new_schedule_waits_for_its_first_time(start, db):
    await start(cron=YEARLY)
    assert column(db, "next_at") == datetime(datetime.now(UTC).year + 1, 1, 1, tzinfo=UTC)
    assert (topics(db), column(db, "last_at")) == ([], None)


async def test_hosts_that_race_for_an_occurrence_enqueue_it_once(start, db):
    hosts = await asyncio.gather(*(start(cron=YEARLY) for _ in range(5)))
    for _ in range(20):
        make_due(db)
        await asyncio.gather(*(host.step() for host in hosts))
    assert topics(db) == ["schedule.nightly"] * 20


async def test_any_number_of_missed_times_fire_once_with_the_first_of_them(start, db):
    options = {"every": 86400 * 365, "topic": "it's", "key": "k", "payload": ["\0"], "headers": {"a": "é"}}
    await start(**options)
    missed = make_due(db, "5 years").astimezone(UTC).isoformat()
    await asyncio.gather(start(**options), start(**options))
    assert db.execute("SELECT topic, key, payload, headers FROM relay.outbox").fetchall() == [
        ("it's", "k", ["\0"], {"a": "é", "schedule": "nightly", "scheduled-at": missed})
    ]
    assert column(db, "last_at <= now() AND next_at > now()")


async def test_an_occurrence_whose_message_is_not_stored_stays_due(start, db):
    host = await start(cron=YEARLY)
    due = make_due(db)
    db.execute("ALTER TABLE relay.outbox ADD CONSTRAINT full_up CHECK (false)")
    with pytest.raises(relay.RelayError, match="full_up"):
        await host.step()
    assert column(db, "next_at") == due


async def test_a_locked_row_does_not_hold_up_the_parent(start, db, database_url):
    host = await start(cron=YEARLY)
    make_due(db)
    with psycopg.connect(database_url) as other:
        other.execute("SELECT FROM relay.schedule FOR UPDATE")
        await host.step()
        assert topics(db) == []
    await host.step()
    assert len(topics(db)) == 1


async def test_the_host_that_started_last_decides_until_it_is_gone(start, db, monkeypatch):
    old, new = await start(cron=YEARLY, topic="old"), await start(cron=YEARLY, topic="new")
    make_due(db)
    for host in (old, new, old):
        await host.step()
    assert topics(db) == ["new"]

    make_due(db)
    db.execute("UPDATE relay.schedule SET seen_at = now() - interval '1 h'")
    await old.step()
    assert topics(db) == ["new"], "it has only just connected, and so may the other"
    monkeypatch.setattr(firing, "LAPSE", 0)
    await old.step()
    assert topics(db) == ["new", "old"]


async def test_a_changed_timing_applies_at_once_and_keeps_what_was_missed(start, db):
    await start(cron=YEARLY)
    await start(cron="0 0 2 1 *")
    assert (column(db, "next_at").astimezone(UTC).day, topics(db)) == (2, [])
    make_due(db)
    await start(cron="0 0 5 1 *")
    assert (column(db, "next_at").astimezone(UTC).day, len(topics(db))) == (5, 1)


async def test_a_new_timing_fires_for_a_time_in_the_gap_between_old_hosts_and_new(start, db):
    await start(cron=YEARLY)
    db.execute("UPDATE relay.schedule SET seen_at = now() - interval '2 days'")
    await start(cron="@daily")
    assert len(topics(db)) == 1


async def test_a_removed_schedule_stops_and_is_forgotten_in_the_end(start, db):
    await start(cron=YEARLY)
    make_due(db)
    await start()
    assert (topics(db), column(db, "count(*)")) == ([], 1)
    db.execute("UPDATE relay.schedule SET seen_at = %s", [make_due(db, "40 days")])
    await start()
    assert (topics(db), column(db, "count(*)")) == ([], 0)


def test_two_running_hosts_deliver_each_occurrence_once(project):
    project.app("""
        @app.cron(every=0.2)
        def tick(message):
            note(message)
    """)
    hosts = [project.start(), project.start()]
    project.wait_for_notes(len(project.notes()) + 5)
    assert [host.stop() for host in hosts] == [0, 0]
    times = sorted(datetime.fromisoformat(payload["scheduled_at"]) for payload in project.payloads())
    assert all(b - a >= timedelta(seconds=0.2) for a, b in pairwise(times))
    assert all(moment.microsecond % 200_000 == 0 for moment in times)


def test_the_documented_schedules_fire_before_a_host_decides_that_it_is_empty(project):
    project.settings(code_blocks("schedules.md", "toml")[0] + '[routes.out]\nto = "stdout:"')
    project.app(code_blocks("schedules.md", "python")[0])
    project.drain()
    assert project.count("schedule") == 4
    make_due(project.db)
    output = project.drain().stdout
    for expected in ('"export.due"', '{"currency":"NOK"}', "Reporting for 20", "Sweeping"):
        assert expected in output


def checked(folder, text, app=None):
    (folder / "relay.toml").write_text(text)
    app = app or relay.App()
    app.configure(config=folder / "relay.toml")
    app.check()
    return app


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("", "set either cron"),
        ('cron = "@daily"\nevery = 5', "not both"),
        ('cron = "61 * * * *"', "bad minute"),
        ('cron = "* * * *"', "five fields"),
        ('cron = "0 0 31 2 *"', "bad day-of-month"),
        ('cron = "0 0 */31 2 MON#2"', "never comes"),
        ("every = 0", "at least 100ms"),
        ('every = 5\ntimezone = "Europe/Olso"', "Did you mean Europe/Oslo?"),
        ('every = 5\ntimezone = "../x"', "is not known"),
        ('every = 5\ntopic = ""', "topic is empty"),
        ("every = 5\npayload = nan", "JSON cannot hold"),
        ('every = 5\ntopik = "a"', "Did you mean topic?"),
    ],
)
def test_a_bad_schedule_is_refused_at_start_with_its_name(tmp_path, table, complaint):
    with pytest.raises(pool.SettingsError, match=r"schedules\.nightly") as refusal:
        checked(tmp_path, f"[schedules.nightly]\n{table}")
    assert complaint in str(refusal.value)


def test_settings_overrule_the_code(tmp_path):
    app = relay.App()
    app.cron("@daily", name="often")(lambda: None)
    app.cron("@daily", name="off")(lambda: None)
    checked(tmp_path, '[schedules.often]\nevery = "1m"\n[schedules.off]\nenabled = false', app)
    assert [(s.name, s.timing.text) for s in schedules_of(app.setup)] == [("often", "every 60 s")]


def test_a_command_without_the_app_passes_over_the_settings_of_its_crons(tmp_path):
    app = relay.App()
    app.skip_handlers = True
    assert not schedules_of(checked(tmp_path, '[schedules.sweep]\ntimezone = "Europe/Oslo"', app).setup)


def test_a_host_with_no_schedules_or_jobs_imports_none_of_their_code(tmp_path):
    script = "import relay, sys; relay.App().check(); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    modules = set(done.stdout.split())
    assert "relay.app" in modules
    assert not modules & {
        "cronsim",
        "relay.schedules.definitions",
        "relay.schedules.timing",
        "relay.jobs.tracking",
    }
