"""Plays a worker by hand through the real SQL, to put a database in an exact state."""

import json
from dataclasses import dataclass
from itertools import count

from relay.admin import Admin


@dataclass
class Claim:
    route: int
    lane: int
    token: int
    messages: list  # of (seq, payload), as the worker has them in memory


class Stage:
    def __init__(self, db, url):
        self.db, self.url, self.admin = db, url, Admin(url)
        self._tokens = count(1)
        self._routes = []
        self._sessions = count(1)

    def one(self, sql, *arguments):
        return self.db.execute(sql, arguments or None).fetchone()[0]

    def route(self, name, topics=("*",), ordered=True, holds=True):
        self._routes.append({"name": name, "topics": topics, "ordered": ordered, "dead_holds_key": holds})
        self.db.execute(
            "SELECT relay.join_relay('w', %s, 'box', 41, 3600, %s, '{}')",
            [next(self._sessions), json.dumps(self._routes)],
        )
        self.db.execute("UPDATE relay.heartbeat SET routes = routes || %s", [json.dumps({name: topics})])

    def leave(self):
        self.db.execute("SELECT relay.evict('w', NULL, '{}', '{}', '')")

    def send(self, *payloads, topic="test", key=None, intake=True):
        rows = self.db.execute(
            "INSERT INTO relay.outbox (topic, key, payload)"
            " SELECT %s, %s, payload FROM json_array_elements(%s::json) payload RETURNING id::text",
            [topic, key, json.dumps(payloads)],
        ).fetchall()
        if intake:
            self.intake()
        return [id for (id,) in rows]

    def fill(self, messages, topic="test"):
        self.db.execute(
            "INSERT INTO relay.outbox (topic, payload) SELECT %s, to_json(n) FROM generate_series(1, %s) n",
            [topic, messages],
        )
        self.intake()

    def intake(self):
        while self.one("SELECT more FROM relay.intake(10000, 60)"):
            pass

    def claim(self, route, wanted=1000, slots=1):
        token = next(self._tokens)
        claims = self.one(
            "SELECT relay.claim('w', h.session, %s, ARRAY[r.id], ARRAY[%s::int], ARRAY[%s::int], NULL)::text"
            " FROM (SELECT * FROM relay.route WHERE name = %s OFFSET 0) r, relay.heartbeat h",
            *(token, wanted, slots, route),
        )
        runs = self.db.execute(
            "SELECT c.route, c.lane, ARRAY(SELECT json_build_array(seq, payload)"
            "  FROM relay.messages_of(c.route, c.lane, c.first_seq, c.last_seq) LIMIT c.claimed)"
            " FROM unnest(%s::relay.run[]) c",
            [claims],
        )
        return [Claim(route_id, lane, token, messages) for route_id, lane, messages in runs]

    def settle(self, claim, done=None, error=None, dead=False):
        """Acknowledges `done` messages, by default all. With `error`, the next one fails."""
        done = len(claim.messages) if done is None else done
        left, outcomes = done, None
        if error is not None:
            failure = {
                "nth": 1,
                "seq": claim.messages[done][0],
                "running": False,
                "dead": dead,
                "delay": 3600,
            }
            outcomes = json.dumps([failure | {"attempts": 1, "crashes": 0, "suspicion": 0, "error": error}])
            left += claim.lane >= 0
        through = claim.messages[left - 1][0] if left else 0
        self.db.execute(
            "SELECT relay.settle('w', 0, %s::int[], %s::int8[], %s::int8[], %s::int8[], %s, '{0}', %s)",
            [[claim.route], [claim.lane], [claim.token], [through], [left], outcomes],
        )
        return [payload for _, payload in claim.messages[:done]]

    def deliver(self, route):
        """All that is due, as payloads."""
        self.intake()
        delivered = []
        while claims := self.claim(route):
            for claim in claims:
                delivered += self.settle(claim)
        return delivered

    def bury(self, route, error="refused"):
        """Makes dead letters of all that is due."""
        while claims := self.claim(route):
            for claim in claims:
                self.settle(claim, 0, error, dead=True)

    def wrong_runs(self):
        return self.db.execute(
            "SELECT run, actual FROM relay.run, LATERAL (SELECT count(*) AS size, min(seq) AS first_seq"
            "  FROM relay.messages_of(route, lane, first_seq, last_seq)) actual"
            " WHERE (run.size, run.first_seq) IS DISTINCT FROM (actual.size, actual.first_seq)"
            "  OR (due = 'infinity') <> EXISTS (SELECT FROM relay.dead_letter d"
            "   WHERE (d.route, d.seq, d.held_lane) = (run.route, run.first_seq, run.lane))"
        ).fetchall()
