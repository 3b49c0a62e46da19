"""Schedules that are changed while hosts run, that skip a time, or that were written for other crons."""

import json
import re
import shlex
from datetime import UTC, datetime

import psycopg
import pytest
from click.testing import CliRunner

import relay
from relay import schedules
from relay.cli import main
from relay.schedules import dialects
from relay.schedules.timing import timing
from relay.testing import Outbox
from tests.support.pages import ROOT, code_blocks

YEARLY = "0 0 1 1 *"


async def tick(db, host):
    db.execute("UPDATE relay.schedule SET next_at = now() - interval '1 s' WHERE next_at IS NOT NULL")
    await host.step()


def enqueued(db, columns="topic"):
    return db.execute(f"SELECT {columns} FROM relay.outbox ORDER BY position").fetchall()


def schedule(db, columns):
    return db.execute(f"SELECT {columns} FROM relay.schedule").fetchone()


async def test_any_host_fires_an_added_schedule_once_until_it_is_removed(start, db):
    hosts = await start(), await start()
    given = {"topic": "t", "payload": ["\0"], "key": 7, "priority": 3, "tenant": "acme", "expires_in": "1h"}
    schedules.add(db, "digest", cron=YEARLY, timezone="Asia/Tokyo", **given)
    await hosts[0].step()
    [next_at] = schedule(db, "next_at")
    assert (next_at.astimezone(UTC).strftime("%m-%d %H"), enqueued(db)) == ("12-31 15", [])
    schedules.add(db, "digest", cron=YEARLY, timezone="Asia/Tokyo", **given | {"topic": "u"})
    assert schedule(db, "next_at") == (next_at,)
    await tick(db, hosts[1])
    await hosts[0].step()
    assert enqueued(db, "topic, payload, key, priority, headers ->> 'tenant', expires_at > now()") == [
        ("u", ["\0"], "7", 3, "acme", True)
    ]
    assert [schedules.remove(db, "digest") for _ in "12"] == [True, False]


async def test_a_pause_outlasts_a_deploy_and_firing_by_hand_leaves_the_times_alone(start, db):
    await start(cron=YEARLY)
    assert schedules.pause(db, "nightly") and not schedules.pause(db, "other")
    host = await start(cron=YEARLY, topic="new")
    await tick(db, host)
    assert (enqueued(db), schedule(db, "next_at > now()")) == ([], (True,))
    next_at = schedule(db, "next_at")
    assert schedules.fire(db, "nightly") and schedules.resume(db, "nightly")
    for _ in "12":
        await host.step()
    assert (enqueued(db), schedule(db, "next_at")) == ([("new",)], next_at)
    await tick(db, host)
    assert len(enqueued(db)) == 2


async def test_a_declared_name_is_not_taken_over_but_takes_over(start, db, database_url):
    async with await psycopg.AsyncConnection.connect(database_url) as conn:
        await schedules.aadd(conn, "nightly", every="1h", topic="added")
    host = await start(cron=YEARLY, topic="declared")
    with pytest.raises(relay.RelayError, match="running host declares"):
        schedules.add(db, "nightly", every="1h")
    assert not schedules.remove(db, "nightly")
    await tick(db, host)
    assert enqueued(db) == [("declared",)]


async def test_a_bad_definition_is_refused_or_reported_and_stops_no_other(start, db):
    for bad, why in [
        ({"cron": "61 * * * *"}, "bad minute"),
        ({}, "either cron"),
        ({"every": 1, "overlap": "skip"}, "true or false"),
        ({"every": 1, "topic": ""}, "empty"),
    ]:
        with pytest.raises(relay.InvalidMessage, match=why):
            schedules.add(db, "bad", **bad)
    db.execute(
        "SELECT relay.add_schedule('bad', '61 * * * *'), relay.add_schedule('good', every => '1 year')"
    )
    host = await start()
    await tick(db, host)
    assert enqueued(db) == [("schedule.good",)]
    [(subject, cause)] = db.execute("SELECT subject, cause FROM relay.current_problem").fetchall()
    assert "bad" in subject and "bad minute" in cause


async def test_without_overlap_times_are_skipped_until_the_last_has_ended(start, db, database_url, tmp_path):
    app = relay.App(root=tmp_path)

    @app.handler("schedule.nightly", max_attempts=2)
    def slow(message):
        raise relay.Retry(after="1h")

    host = await start(cron=YEARLY, overlap=False)
    with Outbox(app, database_url) as outbox:
        for _ in range(2):  # in the outbox, and then backing off
            await tick(db, host)
            await tick(db, host)
            await outbox.arun_due()
        schedules.fire(db, "nightly")
        await host.step()
        assert (len(outbox.enqueued()), schedule(db, "skipped")) == (1, (3,))
        outbox.advance("2h")
        await outbox.arun_due()  # it dies
        await host.step()
        assert len(outbox.enqueued()) == 2
    assert db.execute("SELECT count(*) FROM relay.message_group").fetchone() == (1,)


async def test_the_manuals_three_ways_in(start, db, database_url):
    names = {"relay": relay}
    exec(code_blocks("schedules.md", "python")[-1], names)
    names["subscribe"](db, 6)
    db.execute(code_blocks("schedules.md", "sql")[0])
    for line in [*code_blocks("schedules.md", "sh")[0].splitlines(), "relay schedules list --json"]:
        done = CliRunner().invoke(main, shlex.split(line)[1:], env={"RELAY_DATABASE_URL": database_url})
        assert done.exit_code == 0, done.output
    assert [each["state"] for each in json.loads(done.output)] == ["active", "paused", "paused"]
    await start()
    assert (7,) in enqueued(db, "payload")
    missing = CliRunner().invoke(
        main, ["schedules", "fire", "nope"], env={"RELAY_DATABASE_URL": database_url}
    )
    assert missing.exit_code == 1 and "no schedule nope" in missing.output


def test_the_manuals_table_of_other_crons():
    page = (ROOT / "docs" / "schedules.md").read_text().partition("## Other crons")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(.+?)` \| (?:`([^`]+)` \|$)?", page, re.MULTILINE)
    assert len(rows) == 8
    for written, read in rows:
        timing(written, None, None)
        assert not read or " ".join(dialects.read(written).fields) == read


@pytest.mark.parametrize(
    ("expression", "first"),
    [
        ("*/15 * * * * *", "01-04T12:00:15"),
        ("0 0 12 ? * 1 *", "01-10T12:00:00"),  # Quartz, whose 1 is Sunday
        ("0 18 ? * 6L *", "01-29T18:00:00"),  # AWS, whose 6 is Friday
        ("0 9, 17 ? * Tues", "01-05T09:00:00"),
        ("0 0 1 november-February *", "02-01T00:00:00"),
        ("0 0 * * SAT-SUN", "01-09T00:00:00"),
        ("0 0 * * 6-7", "01-09T00:00:00"),
        ("50-10/7 * * * *", "01-04T12:04:00"),
        ("0 0 * * FRIL", "01-29T00:00:00"),
        ("TZ=Asia/Tokyo 0 0 * * *", "01-04T15:00:00"),
        ("@every 1h30m", "01-04T13:30:00"),
        ("rate(1 hour)", "01-04T13:00:00"),
    ],
)
def test_an_expression_means_what_it_does_where_it_comes_from(expression, first):
    monday_noon = datetime(2027, 1, 4, 12, tzinfo=UTC)
    assert timing(expression, None, None).after(monday_noon) == datetime.fromisoformat(f"2027-{first}Z")


@pytest.mark.parametrize(
    ("expression", "why"),
    [
        ("0 0 12 ? * 2", "Sunday in Quartz"),
        ("cron(0 12 * * ? 2030)", "year"),
        ("H 3 * * *", "Write a number"),
        ("0 0 15W * *", "bad day-of-month"),
        ("@reboot", "service"),
        ("CRON_TZ=Asia/Tokyo 0 0 * * *", "different time zones"),
        ("0 0 * * * /usr/bin/backup --all --quiet", "five fields"),
    ],
)
def test_one_that_could_be_misread_is_refused(expression, why):
    with pytest.raises(ValueError, match=why):
        timing(expression, None, "UTC")
