"""A `Stage` that can also use the outbox's other columns, and take messages one at a time."""

import json

from tests.support.stage import Stage


class Desk(Stage):
    def put(self, *payloads, topic="test", tenant=None, intake=True, conn=None, **columns):
        """Returns the ids. `expires_in` and `delay` are seconds."""
        columns["headers"] = tenant and json.dumps({"tenant": tenant})
        for name, column in {"expires_in": "expires_at", "delay": "deliver_at"}.items():
            if name in columns:
                columns[column] = self.one("SELECT now() + %s * interval '1 s'", columns.pop(name))
        ids = []
        with (conn or self.db).cursor() as cursor:
            cursor.executemany(
                f"INSERT INTO relay.outbox (topic, payload, {', '.join(columns)})"
                f" VALUES (%s, %s{', %s' * len(columns)}) RETURNING id",
                [[topic, json.dumps(payload), *columns.values()] for payload in payloads],
                returning=True,
            )
            ids = [result.fetchone()[0] for result in cursor.results()]
        if intake:
            self.intake()
        return ids

    def define(self, **definition):
        self._routes[-1].update(definition)
        self.db.execute("SELECT relay.register(%s)", [json.dumps(self._routes)])

    def take(self, count, route="jobs"):
        """Delivers up to `count` messages as a worker with one slot would."""
        return [p for _ in range(count) for claim in self.claim(route, 1) for p in self.settle(claim)]

    def seq(self, payload):
        return self.one("SELECT max(seq) FROM relay.message WHERE payload::text = %s", json.dumps(payload))

    def fate(self, payload, route=1):
        return self.one("SELECT relay.fate(%s, %s)", route, self.seq(payload))

    def counts(self):
        return dict(self.db.execute("SELECT how, sum(messages) FROM relay.drop_count GROUP BY how"))

    def sweep(self):
        for _ in range(100):
            if not self.one("SELECT relay.sweep_unwanted(1000)"):
                return
        raise AssertionError("the sweep does not end")

    def buffers(self, call):
        """How many pages a statement touches, once its plans are made. It is rolled back."""
        for _ in range(2):
            with self.db.transaction(force_rollback=True):
                [plan] = self.one(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {call}")
        return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]


def payloads(claims):
    return [payload for claim in claims for _, payload in claim.messages]
