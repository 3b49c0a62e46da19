"""Drives the real SQL and the real dispatch logic through any history, against `model.Model`."""

import sys

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from relay.errors import Reject, Retry, Unreachable
from relay.options import RouteOptions
from relay.store.connection import Unavailable
from relay.worker.verdict import judge
from tests.relay.model.model import Model, RouteModel
from tests.relay.model.workers import Link, SteppedWorker, definitions

OPTIONS = RouteOptions(max_attempts=3, backoff=0)
ERRORS = {"error": ValueError(), "later": Retry(after="1h"), "reject": Reject(), "unreachable": Unreachable()}
STORED = "run", "dead_letter"
TABLES = "relay.outbox, relay.message, relay.run, relay.heartbeat, relay.route"

producers = workers = st.integers(0, 1)
picks = st.integers(0, 3)
faults = st.sampled_from([None, None, None, "lost", "late"])
results = st.sampled_from([None, None, None, *ERRORS])
topics = st.sampled_from(["a", "a", "a", "b", "c"])
messages = st.one_of(
    st.lists(st.tuples(topics, st.sampled_from(["k", "k", "j", None, None])), min_size=1, max_size=5),
    # Enough different keys for intake to put them in a range.
    st.lists(st.tuples(topics, st.sampled_from("kjihg")), min_size=4, max_size=5, unique_by=lambda m: m[1]),
)


class Relay(RuleBasedStateMachine):
    rig = None
    """Its connections and event loop, which the test sets."""

    def __init__(self):
        super().__init__()
        self.run, self.db, self.database = self.rig.run, self.rig.db, self.rig.database
        if not self.database.connected:
            self.run(self.database.connect())
        for producer in self.rig.producers:
            producer.rollback()
        self.db.execute(f"TRUNCATE {TABLES} RESTART IDENTITY CASCADE")
        self.db.execute("DELETE FROM relay.outbox_floor; INSERT INTO relay.outbox_floor DEFAULT VALUES")
        self.model = Model()
        self.model.routes["first"] = RouteModel(["a"], holds=True)
        self.transactions = [[], []]
        self.late_calls = []
        self.vanished = []
        self.dead = []
        self.spawned = 0
        self.workers = [self.spawn(), self.spawn()]

    def spawn(self):
        self.spawned += 1
        worker = SteppedWorker(f"w{self.spawned}", Link(self.database, self.late_calls), self.model.routes)
        self.run(worker.join())
        return worker

    def attempt(self, worker, fault, call):
        worker.link.fault = fault
        try:
            self.run(call)
        except Unavailable as error:
            if str(error) != fault:
                raise
            worker.claims.joined = False
        worker.link.fault = None
        self.notice_dead_letters()

    def stored(self):
        return [
            self.db.execute(f"SELECT t::text FROM relay.{name} t ORDER BY 1").fetchall() for name in STORED
        ]

    def notice_dead_letters(self):
        self.dead = self.db.execute(
            "SELECT name, payload::text::int, route, seq FROM relay.dead_letter"
            " JOIN relay.route r ON r.id = route ORDER BY 1, 2"
        ).fetchall()
        self.model.ever_dead |= {(name, number) for name, number, *_ in self.dead}

    # Producers

    @initialize(batch=messages)
    def begin_with_a_backlog(self, batch):
        self.enqueue(0, batch, commit=True)

    @rule(producer=producers, batch=messages, commit=st.sampled_from([True, True, False]))
    def enqueue(self, producer, batch, commit):
        for topic, key in batch:
            message = self.model.enqueue(topic, key, self.transactions[producer])
            self.transactions[producer].append(message)
            self.rig.producers[producer].execute(
                "INSERT INTO relay.outbox (topic, key, payload) VALUES (%s, %s, %s)",
                [topic, key, str(message.number)],
            )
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

    @rule(who=workers, wanted=st.sampled_from([8, 1, 3]), slots=st.integers(1, 3), fault=faults, starts=picks)
    def claim(self, who, wanted, slots, fault, starts):
        worker = self.workers[who]
        self.attempt(worker, fault, worker.claim(wanted, slots, wanted, suspects=wanted == 3))
        self.start(who, starts)

    @rule(who=workers, count=st.integers(1, 3))
    def start(self, who, count):
        worker = self.workers[who]
        for route, ledger in worker.ledgers.items():
            for _ in range(count):
                if ledger.ready and not worker.lapsed:
                    self.begin(worker, route, ledger.take())

    def begin(self, worker, route, message):
        for other in self.workers:
            for its_route, ledger in other.ledgers.items():
                for flying, hold in ledger.flying.items():
                    if (
                        its_route == route
                        and flying is not message
                        and hold in ledger.runs
                        and not other.lapsed
                    ):
                        assert flying.seq != message.seq, "Promise 5: two workers have the same message"
        self.model.start(route, message.payload, message.attempt)

    @precondition(lambda self: any(worker.flying() for worker in self.workers))
    @rule(who=workers, pick=picks, result=results, go_on=st.booleans())
    def finish(self, who, pick, result, go_on):
        who = who if self.workers[who].flying() else 1 - who
        flying = self.workers[who].flying()
        self.end(self.workers[who], *flying[pick % len(flying)], result)
        self.start(who, go_on)

    def end(self, worker, route, message, result):
        ledger, delivery = worker.ledgers[route], (route, message.payload)
        is_stale = worker.lapsed or ledger.flying[message] not in ledger.runs
        if result is None:
            ledger.acknowledge(message)
            self.model.succeeded.add(delivery)
            (self.model.may_repeat if is_stale else worker.finished).add(delivery)
        else:
            ledger.fail(message, judge(ERRORS[result], message.attempt, OPTIONS, draining=False, chance=0))
            self.model.charges[delivery] += result != "unreachable"

    @rule(who=workers, progress=st.booleans(), hand_back=st.booleans(), fault=faults)
    def settle(self, who, progress, hand_back, fault):
        worker = self.workers[who]
        for ledger in worker.ledgers.values() if hand_back else ():
            ledger.hand_back()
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
        self.claim(who, wanted=8, slots=2, fault=None, starts=2)
        for result in outcomes:
            if self.workers[who].flying():
                self.finish(who, 0, result, go_on=True)
        self.settle(who, progress=True, hand_back=hand_back, fault=fault)
        if fault == "lost" and hand_back:
            self.settle(who, progress=True, hand_back=False, fault=None)

    @rule(who=workers, fault=faults)
    def reconnect(self, who, fault):
        self.attempt(self.workers[who], fault, self.workers[who].join())

    @precondition(lambda self: self.late_calls)
    @rule(pick=picks)
    def abandoned_call_arrives(self, pick):
        self.run(self.database.one(*self.late_calls.pop(pick % len(self.late_calls))))
        self.notice_dead_letters()

    # Failures

    def evict(self, name, marks):
        routes, seqs = (None, None) if marks is None else ([m[0] for m in marks], [m[1] for m in marks])
        self.run(self.database.one("evict", name, None, routes, seqs, "crashed"))
        self.notice_dead_letters()

    def lose_unrecorded_work(self, worker):
        self.model.may_repeat |= worker.finished
        worker.finished = set()
        held = worker.flying()
        for route, message in held:
            self.model.charges[route, message.payload] += len(held) == 1

    @rule(who=workers, with_its_host=st.booleans())
    def crash(self, who, with_its_host):
        worker = self.workers[who]
        self.lose_unrecorded_work(worker)
        if with_its_host:
            self.vanished.append(worker.name)
        else:
            self.evict(worker.name, sorted((worker.ledgers[r].route, m.seq) for r, m in worker.flying()))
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

    # Operators

    @rule(change=st.sampled_from(["add", "widen", "flip"]), who=workers)
    def deploy(self, change, who):
        """One worker drains and is replaced by one with other routes, while the other carries on."""
        routes, first = self.model.routes, self.model.routes["first"]
        if change == "add":
            routes.setdefault("second", RouteModel(["[ab]"], holds=False))
        else:
            first.order_from = len(self.model.messages)
            first.topics = ["a", "c*"] if change == "widen" else first.topics
            first.ordered ^= change == "flip"
        self.late_calls[:] = [call for call in self.late_calls if call[0] != "join"]
        self.run(self.database.all("register", definitions(routes)))
        self.drain(who)

    def drain(self, who):
        worker = self.workers[who]
        for route, message in worker.flying():
            self.end(worker, route, message, None)
        for _ in range(2):
            self.settle(who, progress=True, hand_back=True, fault=None)
        self.evict(worker.name, [])
        self.workers[who] = self.spawn()

    @precondition(lambda self: self.dead)
    @rule(pick=picks, retry=st.booleans())
    def resolve_dead_letter(self, pick, retry):
        name, number, route, seq = self.dead[pick % len(self.dead)]
        self.db.execute("SELECT relay.resolve_dead(%s::int[], %s::bigint[], %s)", [[route], [seq], retry])
        if not retry:
            self.model.discarded.add((name, number))
        self.notice_dead_letters()

    @rule()
    def an_hour_passes_and_retention_keeps_nothing(self):
        self.db.execute("UPDATE relay.run SET due = now() WHERE due > now() AND isfinite(due)")
        for _ in range(2):
            self.run(self.database.one("prune", 0, 0, 0, 100))

    @rule()
    def tidy(self):
        self.run(self.database.one("tidy", 0))

    # Promises

    @invariant()
    def each_run_counts_its_messages(self):
        wrong = self.db.execute(
            "SELECT run.* FROM relay.run, LATERAL (SELECT count(*), min(seq)"
            " FROM relay.messages_of(route, lane, first_seq, last_seq)) log"
            " WHERE (size, first_seq) IS DISTINCT FROM (count, min)"
        ).fetchall()
        assert not wrong, "Promise 1: a run does not match the log"

    @invariant()
    def a_run_waits_for_ever_only_for_its_dead_letter(self):
        held = "SELECT route, first_seq, lane FROM relay.run WHERE due = 'infinity'"
        holding = "SELECT route, seq, held_lane FROM relay.dead_letter WHERE held_lane IS NOT NULL"
        assert set(self.db.execute(held)) == set(self.db.execute(holding)), "Promise 3: a key is held wrongly"

    def deliver_all_that_may_go(self):
        worker = self.spawn()
        self.workers.append(worker)
        self.db.execute("UPDATE relay.run SET due = now() WHERE due BETWEEN now() AND now() + interval '1 s'")
        while self.run(worker.claim(50, 5, 50, suspects=True)):
            for route, ledger in worker.ledgers.items():
                while ledger.ready:
                    self.begin(worker, route, message := ledger.take())
                    self.end(worker, route, message, None)
            self.settle(2, progress=True, hand_back=False, fault=None)
        self.evict(self.workers.pop().name, [])

    @rule()
    def only_its_own_key_waits_for_a_slow_or_failed_message(self):
        while self.vanished:
            self.reap()
        for who, worker in enumerate(self.workers):
            self.reconnect(who, None)
            self.settle(who, progress=True, hand_back=True, fault=None)
            assert not worker.claims.unsent
        self.deliver_all_that_may_go()
        done = self.model.succeeded | self.model.discarded
        in_trouble = (self.model.started | self.model.ever_dead) - self.model.recorded
        for message in self.model.messages:
            for route in message.owed_to:
                kin = [m for m in self.model.messages if m is message or (m.key and m.key == message.key)]
                excused = any((route, m.number) in in_trouble for m in kin)
                assert (route, message.number) in done or excused, (
                    f"Promise 4: {message.number} was kept waiting"
                )

    def teardown(self):
        if sys.exc_info()[1] is None:
            self.everything_heals()

    def everything_heals(self):
        while self.late_calls:
            self.abandoned_call_arrives(0)
        while self.vanished:
            self.reap()
        for who in range(2):
            self.drain(who)
        while self.dead:
            self.resolve_dead_letter(0, retry=True)
        self.an_hour_passes_and_retention_keeps_nothing()
        self.deliver_all_that_may_go()
        unrouted = self.db.execute("SELECT payload::text::int FROM relay.message WHERE routes = '{}'")
        self.model.check_end({number for (number,) in unrouted})
