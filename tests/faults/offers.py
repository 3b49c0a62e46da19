"""A producer of groups, whose parts have priorities and tenants, and may expire or be cancelled."""

import random
import threading
import time
from itertools import count
from uuid import uuid4

import psycopg

import relay


class Offers:
    def __init__(self, world, url, seed):
        self._world, self._url, self._chance = world, url, random.Random(seed)
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._produce)
        self._thread.start()

    def close(self):
        self._ending.set()
        self._thread.join()

    def _produce(self):
        for number in count(-1, -1):  # the other producers count upwards
            if self._ending.wait(self._chance.uniform(0.1, 0.6)):
                return
            parts, then = [self._part() for _ in range(self._chance.randint(1, 8))], str(uuid4())
            messages = [relay.Outgoing("offer", 0, **part) for part in parts]
            try:
                with psycopg.connect(self._url, application_name="producer") as conn:
                    conn.execute("INSERT INTO business VALUES (%s)", [number])
                    relay.enqueue_many(conn, messages, then=relay.Outgoing("offers.ended", 0, id=then))
            except psycopg.Error:
                pass  # the table `business` says whether it was committed
            ended = time.monotonic()
            cancelled = [part["id"] for part in parts if part["delay"] or self._chance.random() < 0.1]
            for id in cancelled:
                self._cancel(id)
            self._world.note(
                "offers", number=number, ended=ended, parts=parts, then=then, cancelled=cancelled
            )

    def _part(self):
        chance = self._chance
        return {
            "id": str(uuid4()),
            "key": chance.choice([None, "a", "b", "c"]),
            "priority": chance.choice([None, -5, 5]),
            "tenant": chance.choice([None, "acme", "zenith"]),
            "expires_in": (expiry := chance.choice([None, None, 0.002, 0.05, 1])),
            "delay": 3600 if expiry is None and chance.random() < 0.2 else None,
        }

    def _cancel(self, id):
        for _ in range(1200):
            try:
                with self._world.lock("reindexing"), psycopg.connect(self._url) as conn:
                    relay.cancel(conn, id=id)
                return
            except psycopg.errors.DeadlockDetected:
                self._world.note_harm("a cancel was ended by a deadlock")
            except psycopg.Error:
                time.sleep(0.1)
