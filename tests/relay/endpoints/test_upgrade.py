"""Version 1 kept an endpoint's copies under one key, in the outbox, the log and dead letters."""

import psycopg
from standardwebhooks import Webhook

from relay.endpoints.sealing import Keyring, new_secret
from relay.store import schema
from tests.support.customers import KEY, Customers
from tests.support.hosts import Project
from tests.support.receiver import Receiver

ROUTES = """[
    {"name": "customers", "topics": ["test"], "ordered": true, "dead_holds_key": true},
    {"name": "customers-delivery", "topics": [], "ordered": true, "dead_holds_key": true}]"""
FAN_OUT = """
    SELECT relay.intake(100, 60);
    SELECT relay.fan_out('customers', array_agg(seq ORDER BY seq), 1000, NULL)
    FROM relay.run r, relay.messages_of(r.route, r.lane, r.first_seq, r.last_seq) m WHERE NOT m.is_copy;
    DELETE FROM relay.run WHERE route = (SELECT id FROM relay.route WHERE name = 'customers')"""


def test_version_1_s_endpoints_get_their_pending_copies_in_order_and_then_go_parallel(empty_url, tmp_path):
    with psycopg.connect(empty_url, autocommit=True) as db, Receiver() as receiver:
        project, secret = Project(tmp_path, empty_url, db), new_secret()
        customers = Customers(project, empty_url, receiver)
        db.execute(schema.script(end=1))
        db.execute("SELECT relay.register(%s::jsonb)", [ROUTES])
        adding = "INSERT INTO relay.endpoint (route, url) VALUES ('customers', %s) RETURNING id"
        ids = {
            name: db.execute(adding, [f"{receiver.url}/{name}"]).fetchone()[0] for name in ("well", "gone")
        }
        for id in ids.values():
            db.execute(
                "UPDATE relay.endpoint SET sealed_secret = %s WHERE id = %s",
                [Keyring([KEY]).seal(id, secret), id],
            )
            db.execute(
                "INSERT INTO relay.endpoint_attempt VALUES (%s, 0, 1, now(), 0.5, %s, 503, 't', 'busy')",
                [id, id],
            )
        for payloads in (1, 2), (3, 4):  # the second two stay in the outbox
            customers.send(*payloads, key="a")
            db.execute(FAN_OUT)
        db.execute("UPDATE relay.endpoint SET disabled_at = now() WHERE id = %s", [ids["gone"]])
        gone = f"lane = relay.lane_of('endpoint:{ids['gone']}')"
        db.execute(f"UPDATE relay.run SET error = 'gone' WHERE {gone}")
        db.execute(f"SELECT relay.bury(run) FROM relay.run WHERE {gone}")

        schema.migrate_sync(empty_url)
        customers.configure()
        endpoints = customers.endpoints
        assert [(each["status"], each["error"]) for each in endpoints.attempts(ids["well"])] == [
            (503, "busy")
        ]
        assert [endpoints.get(ids["gone"])[name] for name in ("state", "pending", "dead")] == [
            "disabled",
            1,
            1,
        ]
        customers.send(5, key="a")
        project.drain()
        assert (customers.got("well"), customers.got("gone")) == ([1, 2, 3, 4, 5], [])
        endpoints.enable(ids["gone"])
        project.drain()
        customers.send(6, key="a")
        project.drain()
        for name in ids:
            verified = [
                Webhook(secret).verify(each.body, dict(each.headers)) for each in customers.requests(name)
            ]
            assert verified == [1, 2, 3, 4, 5, 6]
        assert project.count("endpoint WHERE has_one_key") == 0
