"""The moves of operators, of the parent's duties, and of time."""

from uuid import UUID

from hypothesis import strategies as st
from hypothesis.stateful import rule

from tests.relay.model.delivering import Delivering, picks, workers
from tests.relay.model.model import RouteModel
from tests.relay.model.workers import definitions

EVERYTHING = 2**62
TWO_HOURS_PASS = ";".join(
    f"UPDATE relay.{table} SET expires_at = expires_at - interval '2 hours' WHERE expires_at IS NOT NULL"
    for table in ("outbox", "message", "run", "dead_letter")
)


class Operating(Delivering):
    def one(self, sql, *arguments):
        return self.db.execute(sql, arguments).fetchone()

    def pick_route(self, pick):
        name = list(self.model.routes)[pick % len(self.model.routes)]
        return name, self.one("SELECT id FROM relay.route WHERE name = %s", name)[0]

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
        self.one("SELECT relay.register(%s)", definitions(routes).decode())
        self.drain(who)

    @rule(pick=picks, retry=st.booleans())
    def resolve_dead_letter(self, pick, retry):
        if self.dead:
            route, seq = self.dead[pick % len(self.dead)]
            self.one("SELECT relay.resolve_dead(%s::int[], %s::bigint[], %s)", [route], [seq], retry)
            self.notice_endings("retried" if retry else "discarded")

    @rule(pick=picks, step=st.sampled_from([1, 100]))
    def purge(self, pick, step):
        """With a step of 1 it is cut short."""
        route = self.pick_route(pick)[1]
        self.one("SELECT relay.purge_short_runs(%s, %s, %s, %s)", route, EVERYTHING, step, -(2**63))
        self.one("SELECT relay.purge_step(%s, %s, %s, %s, 0)", route, EVERYTHING, step, -(2**63))
        self.notice_endings("purged")

    @rule(key=st.sampled_from("kj"))
    def erase(self, key):
        logged = "SELECT seq, id FROM relay.message"
        before = set(self.db.execute(logged))
        self.one("SELECT relay.erase_step(%s, 100, false, 0)", key)
        in_use = {
            message.seq for worker in self.workers if not worker.lapsed for message in worker.unstarted()
        }
        for seq, id in before - set(self.db.execute(logged)):
            assert self.model.messages[id.int].draft.key == key, "Erasing: another key's message was erased"
            assert seq not in in_use, "Erasing: a message that a worker is about to start was erased"
            self.model.messages[id.int].vanished = True
        self.notice_endings()

    @rule(pick=picks)
    def replay(self, pick):
        """Each copy is given a number of its own, since it is owed and ordered as a new message is."""
        name, route = self.pick_route(pick)
        [last] = self.one("SELECT relay.last_position()")
        self.one("SELECT relay.replay_step(%s, 0, %s, 0, NULL, NULL, NULL, 3)", route, EVERYTHING)
        copies = self.db.execute(
            "SELECT position, id FROM relay.outbox WHERE position > %s ORDER BY 1", [last]
        )
        for position, id in copies.fetchall():
            original = self.model.messages[id.int]
            copy = self.model.enqueue(original.draft._replace(expiring=False), only_route=name)
            self.model.commit([copy])
            self.db.execute(
                "UPDATE relay.outbox SET id = %s, payload = %s WHERE position = %s",
                [UUID(int=copy.number), str(copy.number), position],
            )

    @rule(pick=picks)
    def cancel(self, pick):
        open_messages = [message for message in self.model.messages if message.committed]
        message = open_messages[-1 - pick % len(open_messages)]
        is_retried = any(number == message.number for _, number in self.model.ever_dead)
        if not is_retried and self.one("SELECT relay.cancel(%s)", UUID(int=message.number))[0]:
            message.cancelled = True
            unstarted = [m for worker in self.workers for m in worker.unstarted()]
            self.held_when_cancelled.update(m for m in unstarted if m.payload == message.number)
            self.notice_endings()

    @rule()
    def messages_expire(self):
        self.db.execute(TWO_HOURS_PASS)
        for message in self.model.messages:
            message.expired |= message.committed and message.draft.expiring
        for worker in self.workers:
            for held in worker.unstarted():
                held.expires -= 7200

    @rule()
    def duties_run(self):
        self.one("SELECT relay.sweep_unwanted(1000)")
        self.notice_endings()
        self.one("SELECT relay.tidy(0)")
        [last] = self.one("SELECT relay.last_position()")
        self.one("SELECT relay.advance_groups(NULL, 100)")
        for id, headers in self.db.execute(
            "SELECT id, headers FROM relay.outbox WHERE position > %s", [last]
        ):
            [group] = [group for group in self.model.groups if group.then.number == id.int]
            self.model.end_group(group, int(headers["group-succeeded"]), int(headers["group-failed"]))

    @rule()
    def retries_come_due_and_retention_keeps_nothing(self):
        self.db.execute("UPDATE relay.run SET due = now() WHERE due > now() AND isfinite(due)")
        for _ in range(2):
            self.one("SELECT relay.prune(0, 0, 0, 100), relay.prune_records(0, 100)")
