import re
import secrets

import psycopg
import pytest
import yaml
from psycopg.conninfo import make_conninfo
from psycopg.errors import InsufficientPrivilege

import relay
from relay.store.schema import migrate_sync
from tests.support.hosts import Project
from tests.support.validators import ROOT

APP = """
@app.handler("job", name="jobs", max_attempts=2, backoff=0.01)
def job(message):
    if message.payload == "crash" and message.attempt == 1:
        os._exit(1)
    if message.payload == "bad" and not (HERE / "mended").exists():
        raise ValueError("no")
    note(message)

@app.cron(every=0.2)
def tick(message):
    note(message)
"""


@pytest.fixture
def logins(empty_url):
    """A URL for each role of the two files, and for an owner that is no superuser."""
    suffix, password = secrets.token_hex(4), secrets.token_hex(8)

    def script(name):
        return re.sub(r"\brelay_[a-z_]+", rf"\g<0>_{suffix}", (ROOT / "deploy/postgres" / name).read_text())

    kinds = "owner", "producer", "job_client", "host", "reader", "autoscaler"
    roles = {kind: f"relay_{kind}_{suffix}" for kind in kinds}
    urls = {kind: make_conninfo(empty_url, user=role, password=password) for kind, role in roles.items()}
    with psycopg.connect(empty_url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {roles['owner']}; {script('roles.sql')}")
        try:
            for role in roles.values():
                admin.execute(f"ALTER ROLE {role} LOGIN PASSWORD '{password}'")
            admin.execute(f"REVOKE TEMPORARY ON DATABASE {admin.info.dbname} FROM PUBLIC")
            admin.execute(f"CREATE SCHEMA relay AUTHORIZATION {roles['owner']}")
            migrate_sync(urls["owner"])
            with psycopg.connect(urls["owner"]) as owner:
                owner.execute(script("grants.sql"))
            yield urls
        finally:
            admin.execute(f"DROP SCHEMA IF EXISTS relay CASCADE; DROP ROLE {', '.join(roles.values())}")


@pytest.fixture
def project(tmp_path, empty_url, logins):
    with psycopg.connect(empty_url, autocommit=True) as db:
        project = Project(tmp_path, logins["host"], db)
        yield project
        project.close()


def test_the_relay_and_its_commands_work_with_only_these_rights(project, logins):
    project.app(APP)
    with psycopg.connect(logins["producer"]) as producer:
        bad = relay.enqueue(producer, "job", "bad", key="k", headers={"a": "b"}, dedupe_key="d")
        relay.enqueue_many(producer, [("job", "crash"), ("job", b"bytes")])
        relay.enqueue(producer, "job", "later", delay=0.05)
    [trigger] = list(yaml.safe_load_all((ROOT / "deploy/kubernetes/keda.yaml").read_text()))[1]["spec"][
        "triggers"
    ]
    with psycopg.connect(logins["autoscaler"]) as autoscaler:
        assert autoscaler.execute(trigger["metadata"]["query"]).fetchone() in [(3,), (4,)]

    host = project.start(retention=0)
    project.wait_until(lambda: project.count("dead_letter") and project.count("traffic WHERE delivered > 0"))
    as_reader = {"database_url": logins["reader"]}
    assert project.json("status", **as_reader)["routes"]["jobs"]["dead"] == 1
    assert str(bad) in project.cli("dead", "list", "--json", **as_reader).stdout
    assert str(bad) in project.cli("show", bad, "--json", **as_reader).stdout
    assert "jobs" in project.cli("doctor", "--json", check=False, **as_reader).stdout
    assert "permission denied" in project.cli("routes", "pause", "jobs", check=False, **as_reader).stderr

    project.write("mended")
    project.cli("dead", "retry", "--all", "--yes")
    project.wait_until(
        lambda: set(project.payloads(topic="job")) == {"bad", "crash", "later", b"bytes".hex()}
    )
    project.wait_for_notes(1, topic="schedule.tick")
    project.wait_until(lambda: not project.count("message WHERE topic = 'job'"))
    assert host.stop() == 0
    assert "permission denied" not in host.log


JOBS = """
@app.handler("export", tenant_max_in_flight=2)
async def export(message, job: relay.Job):
    if message.payload == "slow":
        note(message)
        await gate("never")
    await job.asave(1, progress=0.5)
    return {"pages": 1}

@app.handler("done", "debounced")
def done(message, transaction: relay.Transaction):
    note(message)
"""


def test_jobs_groups_and_priorities_work_with_only_these_rights(project, logins):
    project.app(JOBS)
    with psycopg.connect(logins["producer"]) as producer:
        [(as_an_orm_does,)] = producer.execute(
            "INSERT INTO relay.outbox (topic, payload) VALUES ('export', '0') RETURNING id"
        )
        slow = relay.enqueue(producer, "export", "slow", priority=5, tenant="acme", expires_in="1h")
        later = relay.enqueue(producer, "export", 0, delay="1h")
        relay.enqueue(producer, "debounced", 0, debounce="d")
        relay.enqueue_many(producer, [("export", 1)], then=relay.Outgoing("done", 0))
    with psycopg.connect(logins["job_client"], autocommit=True) as client:
        assert relay.result(client, slow).state == "waiting"
        host = project.start()
        project.wait_for_notes(3)
        assert relay.result(client, as_an_orm_does, wait=30).value == {"pages": 1}
        assert relay.replace(client, "export", 1, id=later)
        assert relay.cancel(client, id=slow) and relay.cancel(client, id=later)
        assert [relay.result(client, id, wait=30).state for id in (slow, later)] == ["cancelled"] * 2
    assert host.stop() == 0
    assert "permission denied" not in host.log


def test_each_role_is_refused_what_it_does_not_need(logins):
    with psycopg.connect(logins["owner"]) as owner:
        owner.execute("CREATE TABLE relay.of_a_later_release (n integer)")
    for role, allowed in [("host", "INSERT INTO {} VALUES (1)"), ("reader", "TABLE {}")]:
        with psycopg.connect(logins[role]) as conn:
            conn.execute(allowed.format("relay.of_a_later_release"))
    for role, refused in [
        ("producer", "SELECT payload FROM relay.outbox"),
        ("producer", "INSERT INTO relay.outbox (topic, payload, only_route) VALUES ('t', '1', 1)"),
        ("producer", "SELECT relay.intake(10, 10)"),
        ("job_client", "TABLE relay.endpoint"),
        ("job_client", "DELETE FROM relay.message"),
        ("host", "DELETE FROM relay.schema_function"),
        ("host", "DROP TABLE relay.dead_letter"),
        ("host", "TRUNCATE relay.outbox"),
        ("host", "DELETE FROM relay.schema_version"),
        ("reader", "DELETE FROM relay.dead_letter"),
        ("reader", "SELECT setval('relay.last_seq', 0)"),
        ("autoscaler", "SELECT payload FROM relay.message"),
    ]:
        with psycopg.connect(logins[role]) as conn, pytest.raises(InsufficientPrivilege):
            conn.execute(refused)
