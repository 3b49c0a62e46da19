"""The producers of a fault run. They share their keys, commit late, roll back and write it all down."""

import json
import random
import threading
import time
import zlib
from itertools import count
from uuid import UUID

import psycopg

PRODUCERS = 4
PAUSE = 0.1
"""The mean time between one producer's transactions."""
TOPICS = {"order.placed": 45, "order.paid": 35, "refund": 19, "unrouted": 1}
ODD_JSON = ["1e400", "0.10", '"\\u0000 \\ud800 é😀"', '{"a":1,\n "a" : 2}', "123456789012345678901234567890"]

INSERT = """
INSERT INTO relay.outbox (id, topic, key, payload, payload_bytes, deliver_at, priority, headers)
SELECT id, topic, key, text::json, decode(hex, 'hex'),
    clock_timestamp() + make_interval(secs => nullif(delay, 0)), priority, headers
FROM json_to_recordset(%s::json)
    AS (id uuid, topic text, key text, text text, hex text, delay float8, priority smallint, headers jsonb)
"""


class Producers:
    """`seconds_left()` sets their pace, so that messages flow for as long as faults do."""

    def __init__(self, url, path, seed, messages, seconds_left, note_harm):
        self._note_harm = note_harm
        self.left = messages
        self._url = url
        self._seed = seed
        self._seconds_left = seconds_left
        self._record = path.open("ab", buffering=0)
        self._numbers, self._ids = count(1), count(1)
        self._lock = threading.Lock()
        self._ending = threading.Event()
        self._threads = [threading.Thread(target=self._produce, args=[n]) for n in range(PRODUCERS)]
        for thread in self._threads:
            thread.start()

    def is_done(self):
        return not any(thread.is_alive() for thread in self._threads)

    def close(self):
        self._ending.set()
        for thread in self._threads:
            thread.join()
        self._record.close()

    def send(self, topic):
        """Commits one message, and returns its id."""
        while not self._ending.is_set():
            message = self._message(random.Random(0), topic, keyed=False)
            try:
                with self._connect() as conn:
                    self._transact(conn, [message], linger=0, roll_back=False)
                return message["id"]
            except psycopg.Error:
                time.sleep(0.1)
        return None

    def _connect(self):
        return psycopg.connect(self._url, application_name="producer", client_encoding="utf8")

    def _goes_on(self):
        return self.left > 0 or self._seconds_left() > 0

    def _produce(self, number):
        chance = random.Random(f"{self._seed} {number}")
        while self._goes_on() and not self._ending.wait(0.05):
            try:
                with self._connect() as conn:
                    while self._goes_on() and not self._ending.wait(chance.uniform(0, 2 * PAUSE)):
                        linger = chance.uniform(0.1, 1.5) if chance.random() < 0.03 else 0
                        self._transact(conn, self._batch(chance), linger, roll_back=chance.random() < 0.05)
            except psycopg.errors.DeadlockDetected:
                self._note_harm("a producer was ended by a deadlock")
            except psycopg.Error:
                continue

    def _batch(self, chance):
        mean = 1.5 * self.left / max(self._seconds_left(), 1) * PAUSE / PRODUCERS
        size = min(round(chance.expovariate(1 / max(mean, 3))), 5000)
        topics = chance.choices(list(TOPICS), list(TOPICS.values()), k=size)
        batch = [self._message(chance, topic, keyed=chance.random() < 0.8) for topic in topics]
        return [*batch, self._message(chance, "job", keyed=False)]

    def _message(self, chance, topic, keyed):
        number = next(self._ids)
        message = {"id": str(UUID(int=number)), "topic": topic, "key": None, "delay": 0}
        if keyed:  # a few keys are busy, and most are seen now and then
            message["key"] = f"k{int(10 * 500 ** chance.random())}"
        elif chance.random() < 0.02:
            message["delay"] = chance.randint(1, 3)
        if topic != "job" and chance.random() < 0.1:  # neither may reorder a key
            message |= {"priority": chance.randint(-2, 2), "headers": {"tenant": chance.choice("xyz")}}
        if chance.random() < 0.1:
            body = chance.randbytes(chance.randrange(100) + 1500 * (chance.random() < 0.1))
            message["hex"] = body.hex()
        else:
            padding = "x" * (50_000 if chance.random() < 0.0005 else chance.randrange(150))
            padding += "y" * 1500 * (chance.random() < 0.1)  # enough to be stored apart
            message["text"] = f'{{ "n":{number}, "odd": {chance.choice(ODD_JSON)},"padding":"{padding}" }}'
            body = message["text"].encode()
        return message | {"checksum": zlib.crc32(body)}

    def _transact(self, conn, messages, linger, roll_back):
        number, began, outcome = next(self._numbers), time.monotonic(), "rolled back"
        try:
            conn.execute("INSERT INTO business VALUES (%s)", [number])
            conn.execute(INSERT, [json.dumps(messages)])
            self._ending.wait(linger)
            if roll_back:
                conn.rollback()
                return
            outcome = "in doubt"
            conn.commit()
            outcome = "committed"
            with self._lock:
                self.left -= len(messages)
        finally:
            record = {"number": number, "began": began, "ended": time.monotonic(), "outcome": outcome}
            rows = [[m["id"], m["topic"], m["key"] or "-", m["checksum"], m["delay"]] for m in messages]
            self._record.write(json.dumps(record | {"messages": rows}).encode() + b"\n")
