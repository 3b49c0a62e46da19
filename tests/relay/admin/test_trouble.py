"""Whatever stops messages is named by `status --check` and by `doctor`, with advice that fits."""

import json

import psycopg
import pytest

from tests.relay.admin.scenes import fail_with, to_customers
from tests.support.receiver import Receiver, reply
from tests.support.waiting import wait_until


def problems(cli):
    """As both commands give them. Other tests' sessions on the same server can trouble `doctor` alone."""
    checked = cli("status", "--check", exit_code=1).json()["problems"]
    examined = cli("doctor", exit_code=1).json()["findings"]
    assert {each["check"] for each in checked} <= {each["check"] for each in examined}
    return {each["check"]: each for each in checked}


@pytest.fixture
def behind(stage):
    """A backlog for which more workers would be the advice, if nothing else were wrong."""
    stage.route("mail")
    stage.send(1)
    stage.send(2, intake=False)
    stage.db.execute("UPDATE relay.message SET taken_at = now() - interval '1h'")
    stage.db.execute("UPDATE relay.outbox SET created_at = now() - interval '1h'")


def test_a_reported_problem_is_shown_and_more_workers_are_not_advised(stage, behind, cli):
    assert "add workers" in problems(cli)["route_behind"]["fix"]
    stage.db.execute("SELECT relay.report_problem('intake', 'No space left on device', 'Add disk.', 3600)")
    found = problems(cli)
    assert list(found) == ["intake", "outbox_behind", "route_behind"]
    assert found["intake"]["cause"].endswith(": No space left on device")
    assert "add workers" not in cli("doctor", "--text", exit_code=1).stdout


def test_a_long_job_does_not_make_its_route_behind(stage, behind, cli):
    stage.claim("mail")
    assert list(problems(cli)) == ["outbox_behind"]


@pytest.mark.parametrize(("table", "mode"), [("traffic", "SHARE"), ("run", "ACCESS EXCLUSIVE")])
def test_a_locked_table_is_named_with_the_session_that_holds_it(stage, behind, cli, monkeypatch, table, mode):
    monkeypatch.setattr("relay.admin.storage.LOCK_NOTED", 0)
    monkeypatch.setattr("relay.admin.status.LOCK_PATIENCE", "50ms")
    with psycopg.connect(stage.url) as holder:
        holder.execute(f"LOCK relay.{table} IN {mode} MODE")
        found = problems(cli)
        assert f"has locked relay.{table}" in found["table_locked"]["cause"]
        assert f"pg_terminate_backend({holder.info.backend_pid})" in found["table_locked"]["fix"]
        assert not any("add workers" in each["fix"] for each in found.values())


@pytest.mark.parametrize("table", ["dedupe", "traffic", "problem"])
def test_a_missing_table_is_named(stage, behind, cli, table):
    stage.db.execute(f"ALTER TABLE relay.{table} RENAME TO elsewhere")
    assert problems(cli)["table_missing"]["cause"] == f"Table relay.{table} is missing."


def test_a_stale_function_is_named(stage, behind, cli):
    stage.db.execute("DROP FUNCTION relay.note_failing")
    found = problems(cli)["schema"]
    assert ("note_failing" in found["cause"], found["fix"]) == (True, "Run: relay migrate")


def test_a_disabled_trigger_is_named_and_its_source_is_failing(project, cli):
    project.db.execute("CREATE TABLE product (id integer PRIMARY KEY)")
    project.settings('[sources.products]\nfrom = "changes:product"')
    assert "products" in cli("doctor", "--text", exit_code=1).stdout, "it has yet to be set up"
    project.cli("migrate")
    assert cli("status").json()["sources"]["products"]["state"] == "ok"
    project.db.execute("ALTER TABLE product DISABLE TRIGGER USER")
    assert "is disabled" in problems(cli)["source_failing"]["cause"]
    assert "failing" in cli("status", "--text").stdout


def test_a_webhook_that_answers_503_is_failing_until_it_delivers(project, admin):
    with Receiver(lambda request: reply(503)) as receiver:
        project.settings(f'[routes.crm]\nto = "{receiver.url}"\nbackoff = 0.05\nbackoff_max = 0.2')
        project.start(routes__crm__max_attempts=100_000)
        project.send(1, key="k")
        project.wait_until(lambda: project.count("route_failing"))
        project.db.execute("UPDATE relay.route_failing SET since = since - interval '1 min'")
        route = admin.status()["routes"]["crm"]
        assert (route["state"], route["since"]) == ("failing", route["failing_since"])
        assert "503" in wait_until(lambda: admin.status()["routes"]["crm"]["last_error"])
        assert "route_failing" in [finding.check for finding in admin.doctor()]

        receiver.answer = lambda request: reply(200)
        project.wait_until(lambda: not project.count("route_failing"))
        assert admin.status()["routes"]["crm"]["state"] == "ok"


def test_an_attempt_that_hung_counts_as_failing_from_its_start(stage, admin):
    stage.route("mail")
    stage.send(1)
    news = {"route": stage.one("SELECT id FROM relay.route"), "failed": 1, "dead": 0, "lag_seconds": 0}
    for delivered, state in (0, "failing"), (1, "ok"):
        counts = json.dumps([news | {"delivered": delivered, "attempt_seconds": 30}])
        stage.db.execute("SELECT relay.record_traffic(%s, 10)", [counts])
        assert admin.status()["routes"]["mail"]["state"] == state


@pytest.mark.parametrize(("dead", "held"), [(True, 2), (False, 0)])
def test_what_waits_behind_a_lone_message_is_not_due_on_a_paused_route(stage, admin, dead, held):
    stage.route("mail")
    stage.db.execute(
        "INSERT INTO relay.outbox (topic, key, payload) SELECT 't', n, '1' FROM generate_series(1, 8) n"
    )
    stage.intake()
    fail_with(stage, "mail", "refused", dead=dead)
    stage.deliver("mail")
    admin.routes.pause("mail")
    stage.send("a", "b", key="1")
    assert stage.one("SELECT count(*) FROM relay.run WHERE lane >= 0") == 1, "the failed message was lone"
    route = admin.status()["routes"]["mail"]
    assert (route["due"], route["held"]) == (0, held)


def test_a_customer_s_trouble_is_a_note(stage, cli):
    endpoint = to_customers(stage, "acme")
    stage.db.execute("UPDATE relay.message SET taken_at = now() - interval '1 day'")
    stage.db.execute(
        "INSERT INTO relay.dead_letter (route, seq, attempts, error, created_at, id, topic, payload)"
        " SELECT route, 0, 1, 'HTTP 422', now(), gen_random_uuid(), 't', '1' FROM relay.run"
    )
    stage.db.execute(
        "INSERT INTO relay.route_failing SELECT id, '2020-01-01Z' FROM relay.route WHERE name ~ 'delivery'"
    )
    assert cli("status", "--check").json()["problems"] == []
    assert [(each["tenant"], str(each["endpoint"])) for each in stage.admin.tenants(part="acm")] == [
        ("acme", endpoint)
    ]
    assert "relay endpoints list" in [each.fix.partition(": ")[2] for each in stage.admin.doctor()]


def test_tenants_backlogs_come_largest_first_and_a_parked_one_is_not_due(stage, admin, cli):
    stage.route("mail")
    stage.db.execute(
        "INSERT INTO relay.outbox (topic, headers, payload)"
        " SELECT 't', jsonb_build_object('tenant', name), '1' FROM unnest('{Ann,Bob,Bob,Bob}'::text[]) name"
    )
    stage.intake()
    assert [(each["tenant"], each["pending"]) for each in cli("status", "--tenants").json()] == [
        ("Bob", 3),
        ("Ann", 1),
    ]
    assert [each["tenant"] for each in admin.tenants(part="an", route="mail")] == ["Ann"]
    stage.db.execute(
        "INSERT INTO relay.tenant_limit (route, tenant, held_until)"
        " SELECT id, 'Bob', 'infinity' FROM relay.route"
    )
    route = admin.status()["routes"]["mail"]
    assert (route["due"], route["held"], stage.one("SELECT sum(ready) FROM relay.backlog")) == (1, 3, 1)


def test_lag_counts_the_wait_in_the_outbox_but_not_a_chosen_delay(stage, admin):
    for name in ("late", "delayed"):
        stage.route(name, topics=[name])
    stage.db.execute(
        "INSERT INTO relay.outbox (topic, payload, created_at, deliver_at) VALUES"
        " ('late', '1', now() - interval '10 min', NULL), ('delayed', '1', now() - interval '1 day', now())"
    )
    for _ in range(2):  # before intake and after it
        lags = [point["lag_seconds"] for point in admin.traffic(900, "late")]
        assert lags == sorted(lags)
        assert (lags[0], 600 <= lags[-1] < 900, 300 <= lags[-30] < 600) == (0, True, True)
        assert admin.traffic(900, "delayed")[-1]["lag_seconds"] < 300
        stage.intake()
