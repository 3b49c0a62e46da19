"""Drives the real SQL and the real worker's decisions through any history, against `model.Model`."""

import sys
import time

from hypothesis.stateful import invariant, rule

from tests.relay.model.operating import Operating

FAULTS = {
    "Promise 1: a run does not match the log": """
        SELECT FROM relay.run, LATERAL (
            SELECT count(*), min(seq) FROM relay.messages_of(route, lane, first_seq, last_seq)) log
        WHERE (size, first_seq) IS DISTINCT FROM (count, min)""",
    "Promise 3: a key is held wrongly": """
        SELECT FROM (SELECT * FROM relay.run WHERE due = relay.held()) r
        FULL JOIN (SELECT * FROM relay.dead_letter WHERE held_lane IS NOT NULL) d
            ON (r.route, r.first_seq, r.lane) = (d.route, d.seq, d.held_lane)
        WHERE r.route IS NULL OR d.route IS NULL""",
    "Turns: a range mixes priorities or tenants": """
        SELECT FROM relay.run r, relay.messages_of(r.route, r.lane, first_seq, last_seq) m
        WHERE relay.is_range(r.lane)
            AND (r.priority, r.tenant) <> (m.priority, relay.tenant_in(m.headers))""",
    "Turns: a line has work and no ticket": """
        SELECT FROM relay.run r WHERE relay.needs_ticket(priority, tenant) AND worker IS NULL
            AND due < relay.held() AND NOT relay.is_suspect(suspicion) AND NOT EXISTS (
                SELECT FROM relay.ticket t WHERE t.due <= greatest(r.due, now() + '2 s')
                    AND (t.route, t.epoch, t.priority, t.tenant)
                        = (r.route, r.epoch, r.priority, r.tenant))""",
}
ANY_FAULT = " UNION ALL ".join(f"SELECT '{fault}' WHERE EXISTS ({sql})" for fault, sql in FAULTS.items())
STARVED_AFTER = 10


class Relay(Operating):
    @invariant()
    def the_tables_agree(self):
        faults = self.db.execute(ANY_FAULT, prepare=True).fetchall()
        assert not faults, faults

    def deliver_all_that_may_go(self):
        """Returns the deliveries that had never been started, in the order that they now were."""
        self.workers.append(worker := self.spawn())
        for _ in range(100):
            if not self.one("SELECT more FROM relay.intake(50, 60)")[0]:
                break
        self.db.execute("UPDATE relay.run SET due = now() WHERE due < now() + '1 s' AND worker IS NULL")
        fresh, idle_rounds = [], 0
        for _ in range(1000):
            # A claim that only drops or regroups messages leaves its findings to the next.
            idle_rounds = (
                0 if self.attempt(worker, None, worker.claim(2, 1, 50, suspects=True)) else idle_rounds + 1
            )
            if idle_rounds and (idle_rounds == 8 or not self.is_anything_due()):
                break
            for route, claimed in worker.in_hand.items():
                while batch := claimed.take_batch(1, several_of_a_key=False, now=time.monotonic()):
                    [message] = batch
                    if (route, message.payload) not in self.model.started and not claimed.flying[
                        message
                    ].suspicion:
                        fresh.append((route, message))
                    self.begin(route, message)
                    self.end(worker, route, message, None)
            self.settle(2, progress=True, hand_back=False, fault=None)
        self.evict(self.workers.pop().name, [])
        return fresh

    def is_anything_due(self):
        return (
            self.one("SELECT FROM relay.route, relay.next_due(id, epoch) due WHERE due <= now()") is not None
        )

    @rule()
    def only_its_own_key_waits_for_a_slow_or_failed_message(self):
        while self.vanished:
            self.reap()
        for who, worker in enumerate(self.workers):
            self.reconnect(who, None)
            self.settle(who, progress=True, hand_back=True, fault=None)
            assert not worker.claims.unsent
        self.check_priorities(time.monotonic(), self.deliver_all_that_may_go())
        in_trouble = (self.model.started | self.model.ever_dead) - self.model.recorded
        busy = {route for worker in self.workers for route, _ in worker.flying()}
        for message in self.model.messages:
            key = message.draft.key
            kin = [m for m in self.model.messages if m is message or (key and m.draft.key == key)]
            for route in message.owed_to:
                is_full = route in busy and self.model.routes[route].limits
                excused = is_full or any((route, m.number) in in_trouble for m in kin)
                assert self.model.is_over(route, message) or excused, (
                    f"Promise 4: {message.number} was kept waiting"
                )

    def check_priorities(self, began, deliveries):
        for name, route in self.model.routes.items():
            priorities = [m.priority for its_route, m in deliveries if its_route == name and not m.key]
            if "tenant_max_in_flight" not in route.limits and time.monotonic() - began < STARVED_AFTER:
                assert priorities == sorted(priorities, reverse=True), "Turns: a lower priority started first"

    def teardown(self):
        if sys.exc_info()[1] is None and self.workers:
            self.everything_heals()

    def everything_heals(self):
        for _ in range(len(self.late_calls)):
            self.abandoned_call_arrives(0)
        while self.vanished:
            self.reap()
        for who in range(2):
            self.drain(who)
        for _ in range(len(self.dead)):
            self.resolve_dead_letter(0, retry=True)
        self.retries_come_due_and_retention_keeps_nothing()
        self.check_priorities(time.monotonic(), self.deliver_all_that_may_go())
        self.duties_run()
        if self.model.groups:
            self.deliver_all_that_may_go()
            self.duties_run()
        unrouted = self.db.execute("SELECT payload::text::int FROM relay.message WHERE routes = '{}'")
        self.model.check_end({number for (number,) in unrouted})
