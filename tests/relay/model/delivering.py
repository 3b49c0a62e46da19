"""The moves of producers and workers, and of what befalls them. `machine.py` puts them together.

A move that has nothing to act on does nothing. A precondition could depend on the database's timing, and
then the same seed would not give the same histories.
"""

import json
import time
from uuid import UUID

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from relay.errors import Reject, Retry, Unreachable
from relay.options import RouteOptions
from relay.store.connection import Unavailable
from relay.worker.verdict import judge
from tests.relay.model.model import Draft, Group, Model, RouteModel
from tests.relay.model.workers import Link, SteppedWorker

OPTIONS = RouteOptions(max_attempts=3, backoff=0)
ERRORS = {"error": ValueError(), "later": Retry(after="1h"), "reject": Reject(), "unreachable": Unreachable()}
RESET = """
DELETE FROM relay.dead_letter; DELETE FROM relay.route; DELETE FROM relay.run; DELETE FROM relay.message;
DELETE FROM relay.outbox; DELETE FROM relay.heartbeat; DELETE FROM relay.dropped; DELETE FROM relay.watched;
DELETE FROM relay.cancellation; DELETE FROM relay.message_group;
SELECT relay.drop_floors(), setval('relay.last_seq', 0)
"""
ENQUEUE = """
INSERT INTO relay.outbox (id, payload, topic, key, priority, headers, expires_at, watch)
VALUES (%s, %s, %s, %s, %s, %s, CASE WHEN %s THEN now() + interval '1 hour' END, %s)
"""


def drafts(keys, *, plain):
    topics = st.sampled_from(["a", "a", "a", "b", "c"])
    if plain:
        return st.builds(Draft, topics, keys, st.just(0), st.none(), st.just(False))
    priorities, tenants = st.sampled_from([0, 0, 5, -5]), st.sampled_from([None, "s", "t"])
    return st.builds(Draft, topics, keys, priorities, tenants, st.sampled_from([False, False, True]))


def batches(*, plain):
    few_keys = drafts(st.sampled_from(["k", "k", "j", None, None]), plain=plain)
    # Enough different keys for intake to put them in a range.
    many_keys = drafts(st.sampled_from("kjihg"), plain=plain)
    return st.lists(few_keys, min_size=1, max_size=5) | st.lists(
        many_keys, min_size=4, max_size=5, unique_by=lambda draft: draft.key
    )


producers = workers = st.integers(0, 1)
picks = st.integers(0, 7)
faults = st.sampled_from([None, None, None, "lost", "late"])
results = st.sampled_from([None, None, None, *ERRORS])
messages = batches(plain=True) | batches(plain=False)
limits = st.sampled_from([{}, {}, {"max_in_flight": 2}, {"tenant_max_in_flight": 1}])


class Delivering(RuleBasedStateMachine):
    rig = None
    """Its connections and event loop, which the test sets."""

    def __init__(self):
        super().__init__()
        self.run, self.db, self.database = self.rig.run, self.rig.db, self.rig.database
        if not self.database.connected:
            self.run(self.database.connect())
        for producer in self.rig.producers:
            producer.rollback()
        self.db.execute(RESET)
        self.model = Model()
        self.transactions = [[], []]
        self.late_calls = []
        self.vanished = []
        self.workers = []
        self.spawned = 0
        self.dead = []
        self.drops_seen = set()
        self.held_when_cancelled = set()

    @initialize(limits=limits, batch=messages, as_group=st.booleans())
    def begin_with_a_backlog(self, limits, batch, as_group):
        self.model.routes["first"] = RouteModel(["a"], holds=True, limits=limits)
        self.workers += [self.spawn(), self.spawn()]
        self.enqueue(0, batch, as_group, commit=True)

    def spawn(self):
        self.spawned += 1
        worker = SteppedWorker(f"w{self.spawned}", Link(self.database, self.late_calls), self.model.routes)
        self.run(worker.join())
        return worker

    def attempt(self, worker, fault, call):
        worker.link.fault, result = fault, None
        try:
            result = self.run(call)
        except Unavailable as error:
            if str(error) != fault:
                raise
            worker.claims.joined = False
        worker.link.fault = None
        self.notice_endings()
        return result

    def stored(self):
        return self.db.execute(
            "SELECT t::text FROM relay.run t UNION ALL SELECT t::text FROM relay.dead_letter t ORDER BY 1"
        ).fetchall()

    def notice_endings(self, allowed=None):
        endings = self.db.execute(
            "SELECT name, e.id, route, seq, how FROM (SELECT id, route, seq, how FROM relay.dropped UNION ALL"
            " SELECT id, route, seq, 'dead' FROM relay.dead_letter) e LEFT JOIN relay.route r ON r.id = route"
            " ORDER BY 1, 2"
        ).fetchall()
        self.dead = [(route, seq) for *_, route, seq, how in endings if how == "dead"]
        for name, id, _, _, how in set(endings) - self.drops_seen:
            if how == "dead":
                self.model.ever_dead.add((name, id.int))
            else:
                self.model.drop(name, id.int, how, allowed)
        self.drops_seen.update(endings)

    # Producers

    @rule(producer=producers, batch=messages, as_group=st.booleans(), commit=st.sampled_from([1, 1, 0]))
    def enqueue(self, producer, batch, as_group, commit):
        conn, transaction, watch = self.rig.producers[producer], self.transactions[producer], None
        if as_group:
            then = self.model.enqueue(Draft("a"))
            watch = UUID(int=then.number)
            conn.execute(
                "INSERT INTO relay.message_group (watch, size, id, topic, payload)"
                " VALUES (%s, %s, %s, 'a', %s)",
                [watch, len(batch), watch, str(then.number)],
            )
        for draft in batch:
            transaction.append(message := self.model.enqueue(draft, transaction))
            headers = draft.tenant and json.dumps({"tenant": draft.tenant})
            numbered = UUID(int=message.number), str(message.number)
            conn.execute(ENQUEUE, [*numbered, *draft[:3], headers, draft.expiring, watch])
        if as_group:
            self.model.groups.append(Group(transaction[-len(batch) :], then))
        if commit:
            self.end_transaction(producer, commit=True)

    @precondition(lambda self: any(self.transactions))
    @rule(producer=producers, commit=st.booleans())
    def end_transaction(self, producer, commit):
        if commit:
            self.rig.producers[producer].commit()
            self.model.commit(self.transactions[producer])
        self.rig.producers[producer].rollback()
        self.transactions[producer] = []

    # Workers

    @rule(who=workers, slots=st.integers(1, 3), ahead=st.sampled_from([6, 0, 2]), fault=faults, starts=picks)
    def claim(self, who, slots, ahead, fault, starts):
        worker = self.workers[who]
        self.attempt(worker, fault, worker.claim(slots, ahead, slots + ahead, suspects=ahead == 2))
        self.start(who, starts % 4)

    @rule(who=workers, count=st.integers(1, 3))
    def start(self, who, count):
        worker = self.workers[who]
        for route, claimed in worker.in_hand.items() if not worker.lapsed else ():
            for message in claimed.take_batch(count, several_of_a_key=False, now=time.monotonic()):
                self.begin(route, message)

    def begin(self, route, message):
        flying = [(m, w) for w in self.workers for r, m in w.flying() if r == route and w.owns(r, m)]
        assert len({m.seq for m, _ in flying}) == len(flying), "Promise 5: two workers have the same message"
        limits = self.model.routes[route].limits
        assert len(flying) <= limits.get("max_in_flight", len(flying)), "Limits: too many are in flight"
        # A key counts against the tenant of its first message, and a spare worker has a limit of its own.
        counted = [m for m, w in flying if not m.key and w.in_hand[route].flying[m].suspicion < 2]
        assert sum(m.tenant == message.tenant for m in counted) <= limits.get("tenant_max_in_flight", 1e9), (
            "Limits: a tenant has too many in flight"
        )
        draft = self.model.messages[message.payload].draft
        assert (message.topic, message.key, message.priority, message.tenant) == draft[:4], (
            "Promise 8: a message was changed"
        )
        was_held = message in self.held_when_cancelled
        self.model.start(route, message.payload, message.attempt, held_when_cancelled=was_held)

    @rule(who=workers, pick=picks, result=results, go_on=st.booleans())
    def finish(self, who, pick, result, go_on):
        who = who if self.workers[who].flying() else 1 - who
        if flying := self.workers[who].flying():
            self.end(self.workers[who], *flying[pick % len(flying)], result)
            self.start(who, go_on)

    def end(self, worker, route, message, result):
        claimed, delivery = worker.in_hand[route], (route, message.payload)
        if result is None:
            (worker.finished if worker.owns(route, message) else self.model.may_repeat).add(delivery)
            claimed.acknowledge(message)
            self.model.succeeded.add(delivery)
        else:
            claimed.fail(message, judge(ERRORS[result], message.attempt, OPTIONS, draining=False, chance=0))
            self.model.charges[delivery] += result != "unreachable"

    @rule(who=workers, progress=st.booleans(), hand_back=st.booleans(), fault=faults)
    def settle(self, who, progress, hand_back, fault):
        worker = self.workers[who]
        for claimed in worker.in_hand.values() if hand_back else ():
            claimed.hand_back()
        is_whole = progress and not fault and not worker.claims.unsent and not worker.lapsed
        before = self.stored() if worker.lapsed or worker.link.was_applied(worker.claims.unsent) else None
        self.attempt(worker, fault, worker.settle(progress))
        assert before is None or before == self.stored(), (
            "Promise 5: a stale or repeated settle changed something"
        )
        if is_whole:
            self.model.recorded |= worker.finished - self.model.may_repeat
            worker.finished = set()

    @rule(who=workers, outcomes=st.lists(results, max_size=3), hand_back=st.booleans(), fault=faults)
    def work(self, who, outcomes, hand_back, fault):
        """The usual round in one step, so that short histories get far."""
        self.claim(who, slots=4, ahead=4, fault=None, starts=2)
        for result in outcomes:
            if self.workers[who].flying():
                self.finish(who, 0, result, go_on=True)
        self.settle(who, progress=True, hand_back=hand_back, fault=fault)
        if fault == "lost" and hand_back:
            self.settle(who, progress=True, hand_back=False, fault=None)

    @rule(who=workers, fault=faults)
    def reconnect(self, who, fault):
        self.attempt(self.workers[who], fault, self.workers[who].join())

    @rule(pick=picks)
    def abandoned_call_arrives(self, pick):
        if self.late_calls:
            self.run(self.database.one(*self.late_calls.pop(pick % len(self.late_calls))))
            self.notice_endings()

    # Failures

    def evict(self, name, marks):
        routes, seqs = (None, None) if marks is None else ([m[0] for m in marks], [m[1] for m in marks])
        self.db.execute(
            "SELECT relay.evict(%s, NULL, %s::int[], %s::int8[], 'crashed')", [name, routes, seqs]
        )
        self.notice_endings()

    @rule(who=workers, with_its_host=st.booleans())
    def crash(self, who, with_its_host):
        worker = self.workers[who]
        self.model.may_repeat |= worker.finished
        flying = worker.flying()
        for route, message in flying:
            self.model.charges[route, message.payload] += len(flying) == 1
        if with_its_host:
            self.vanished.append(worker.name)
        else:
            self.evict(worker.name, sorted((worker.in_hand[r].route, m.seq) for r, m in flying))
        self.workers[who] = self.spawn()

    def evict_unseen(self, name):
        # With no marks to go by, a suspect that was claimed alone is charged.
        alone = self.db.execute(
            "SELECT name, payload::text::int FROM relay.run JOIN relay.route r ON r.id = route"
            " JOIN relay.message ON seq = first_seq WHERE worker = %s AND suspicion >= 2",
            [name],
        ).fetchall()
        self.model.charges.update(alone if len(alone) == 1 else [])
        self.evict(name, None)

    @precondition(lambda self: self.vanished)
    @rule()
    def reap(self):
        self.evict_unseen(self.vanished.pop(0))

    @rule(who=workers)
    def reap_a_worker_that_is_only_frozen(self, who):
        worker = self.workers[who]
        self.model.may_repeat |= worker.finished
        worker.finished, worker.lapsed = set(), True
        self.evict_unseen(worker.name)

    def drain(self, who):
        worker = self.workers[who]
        for route, message in worker.flying():
            self.end(worker, route, message, None)
        for _ in range(2):
            self.settle(who, progress=True, hand_back=True, fault=None)
        self.evict(worker.name, [])
        self.workers[who] = self.spawn()
