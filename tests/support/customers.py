"""A route to customers' endpoints. Import the fixture `customers` into a conftest."""

import json
import socket

import pytest

import relay
from relay.endpoints import Endpoints
from relay.routing.routes import definitions
from tests.support.receiver import Receiver, reply

KEY = "a key for tests that has 32 characters or more"
NAMES = {"example.com": "93.184.215.14", "intranet.test": "10.0.0.7"}
"""All that resolves in the tests' own process. No host is ever started for these."""


def fan_out_step(db, route, seqs, step):
    """Returns how many of the messages are now complete."""
    return db.execute(
        "SELECT done FROM relay.fan_out(%s, %s::bigint[], ARRAY(SELECT (SELECT id FROM relay.message"
        " WHERE seq = given) FROM unnest(%s::bigint[]) given), %s)",
        [route, seqs, seqs, step],
    ).fetchone()[0]


def fan_out(db, route, seqs, step=4000):
    while seqs:
        seqs = seqs[fan_out_step(db, route, seqs, step) :]


class Customers:
    """A project with a route to endpoints, and one server on loopback with a path for each."""

    def __init__(self, project, database_url, receiver):
        self.project, self.receiver, self.url, self.key = project, receiver, database_url, KEY
        self.endpoints = Endpoints(database_url, encryption_key=KEY)
        self.answers = {}
        receiver.answer = lambda request: self.answers.get(request.path[1:], lambda _: reply(200))(request)

    def configure(self, **options):
        """Writes the settings, and registers the routes as `relay migrate` does."""
        defaults = {
            "to": "endpoints:",
            "topics": ["test", "order.*", "refund.*", "own", "other"],
            "encryption_key": KEY,
            "allow_networks": ["127.0.0.1"],
            "backoff": 0.01,
        }
        lines = [
            f"{name} = {json.dumps(value)}"
            for name, value in (defaults | options).items()
            if value is not None
        ]
        self.project.settings("\n".join(["[routes.customers]", *lines]))
        app = relay.App(root=self.project.folder)
        app.check()
        self.project.db.execute("SELECT relay.register(%s::jsonb)", [definitions(app.routes).decode()])

    def add(self, name, tenant=None, **fields):
        return self.endpoints.add(f"{self.receiver.url}/{name}", tenant=tenant, **fields)["id"]

    def answer(self, name, status, *headers):
        self.answers[name] = lambda _: reply(status, *headers)

    def send(self, *payloads, topic="test", key=None, **headers):
        self.project.db.execute(
            "INSERT INTO relay.outbox (topic, key, headers, payload)"
            " SELECT %s, %s, %s, payload FROM json_array_elements(%s::json) payload",
            [topic, key, json.dumps(headers) if headers else None, json.dumps(payloads)],
        )

    def requests(self, name):
        return [request for request in self.receiver.requests if request.path == f"/{name}"]

    def got(self, name):
        return [json.loads(request.body) for request in self.requests(name)]

    def wait_for(self, name, count):
        self.project.wait_until(lambda: len(self.requests(name)) >= count)

    def wait_for_state(self, id, state):
        self.project.wait_until(lambda: self.endpoints.get(id)["state"] == state)

    def wait_for_attempts(self, id, count):
        self.project.wait_until(lambda: len(self.endpoints.attempts(id)) >= count)
        return self.endpoints.attempts(id)

    def send_each(self, payloads, **headers):
        """Each with a key of its own."""
        self.project.db.execute(
            "INSERT INTO relay.outbox (topic, key, headers, payload)"
            " SELECT 'test', payload::text, %s, payload FROM json_array_elements(%s::json) payload",
            [json.dumps(headers), json.dumps(list(payloads))],
        )

    def fan_out(self, step=4000):
        """Does for the newest messages, with no host, what a worker does."""
        db = self.project.db
        [(before,)] = db.execute("SELECT coalesce(max(seq), 0) FROM relay.message")
        db.execute("SELECT relay.intake(10000, 60)")
        new = db.execute("SELECT seq FROM relay.message WHERE seq > %s AND NOT is_copy ORDER BY 1", [before])
        fan_out(db, "customers", [seq for (seq,) in new], step)
        db.execute(
            "DELETE FROM relay.run WHERE route = (SELECT id FROM relay.route WHERE name = 'customers')"
        )
        db.execute("SELECT relay.intake(10000, 60)")


@pytest.fixture
def customers(project, database_url, monkeypatch):
    def getaddrinfo(host, port, *_, real=socket.getaddrinfo, **options):
        if host == "localhost":
            return real(host, port, *_, **options)
        options["flags"] = socket.AI_NUMERICHOST
        return real(NAMES.get(host, host), port, *_[:3], **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    with Receiver() as receiver:
        made = Customers(project, database_url, receiver)
        made.configure()
        yield made
