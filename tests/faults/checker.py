"""Judges the folder that a fault run leaves. It imports nothing of the relay's, and opens no database.

    run.json         the settings, the transactions that PostgreSQL kept, dead letters and effects
    produced         each transaction that a producer tried, with its messages
    arrived.ROUTE    each message that a destination accepted, in order
    offers, groups   each group that was tried, and the counts that followed it
    started          each start of a slow job
    faults, events   what was done to the system, and what its hosts logged
    connections      how many each host had, a few times a second
    harm             what the application suffered, such as a deadlock

All times are on the machine's monotonic clock.
"""

import json
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import NamedTuple

PROMISES = ["No loss", "No silent drop", "Order per key", "Isolation"]
PROMISES += ["Few duplicates", "Drain", "Recovery", "Exact bytes", "Never silently stopped", "A good guest"]
REPORTED_WITHIN = 30
RECORDED_WITHIN = 0.1
RECONNECTED_WITHIN = 1.25
EXITS_WITHIN = 3.0
"""After `shutdown_timeout`."""
CAUSE_NO_REPEAT = {"sigterm_storm", "rolling_deploy", "step_clock", "poison_message", "deploy_and_roll_back"}


class Sent(NamedTuple):
    topic: str
    key: str
    checksum: int
    delay: float
    transaction: int
    place: int
    began: float
    committed_by: float
    """Infinite where the producer never heard."""


class Arrival(NamedTuple):
    id: str
    key: str
    checksum: int
    host: str
    pid: int
    at: float


class Checker:
    """`slack` is added to each bound on time, for a machine that everything shares."""

    def __init__(self, folder, slack):
        self.broken = {promise: [] for promise in PROMISES}
        self.counts = Counter()
        self.repeats = Counter()
        """By the kind of fault that explains them."""
        self.seconds = defaultdict(list)
        self._folder, self._slack = folder, slack
        self.run = json.loads((folder / "run.json").read_text())
        self.faults = sorted(map(json.loads, self._lines("faults")), key=lambda fault: fault["began"])
        self._events = list(map(json.loads, self._lines("events")))
        self._harms = [fault for fault in self.faults if fault["kind"] not in CAUSE_NO_REPEAT] + [
            {"kind": "poison_message", "scope": event["host"], "began": event["at"], "ended": event["at"]}
            for event in self._events
            if event["event"] == "poisoned"
        ]
        # Stopping the only new host, beside an old one that has restarted, is a rollback.
        stops = [fault["ended"] for fault in self.faults if fault["kind"] == "sigterm_storm"]
        self._deploys = [
            fault
            for fault in self.faults
            if "deployed" in fault and not any(fault["began"] < at < fault["rolled_back"] for at in stops)
        ]
        self._sent = self._read_produced()
        for route in self.run["routes"].keys() - {"once"}:
            self._judge_route(route)
        self._judge_effects()
        self._judge_offers()
        self._judge_reports()
        self._judge_guest()
        self._judge_unrouted()
        self._judge_endings()
        self._judge_deaths()
        self._time_interrupted_jobs()

    @property
    def passed(self):
        return not any(self.broken.values())

    def _lines(self, name):
        path = self._folder / name
        return path.read_text().splitlines() if path.exists() else []

    def _arrivals(self, name):
        for line in self._lines(name):
            id, key, checksum, host, pid, at = line.split(" ")
            yield Arrival(id, key, int(checksum), host, int(pid), float(at))

    def _break(self, promise, count, text):
        self.counts[count] += 1
        self.broken[promise].append(text)

    def _time(self, what, seconds, promise=None, bound=math.inf):
        self.seconds[what].append(seconds)
        if seconds > bound + self._slack:
            self._break(promise, "late", f"{what} after {seconds:.2f} s, and the bound is {bound:g} s")

    def _read_produced(self):
        kept, sent = set(self.run["committed"]), {}
        for tried in map(json.loads, self._lines("produced")):
            number, outcome = tried["number"], tried["outcome"]
            if outcome != "in doubt" and (outcome == "committed") != (number in kept):
                raise ValueError(
                    f"The run is void: transaction {number} was {outcome}, says its producer alone."
                )
            self.counts["committed" if number in kept else "rolled back"] += len(tried["messages"])
            self.counts["in doubt"] += outcome == "in doubt"
            times = tried["began"], tried["ended"] if outcome == "committed" else math.inf
            for place, (id, *fields) in enumerate(tried["messages"] if number in kept else ()):
                sent[id] = Sent(*fields, number, place, *times)
        return sent

    def _judge_route(self, route):
        topics = {sent.topic for sent in self._sent.values()}
        topics = {topic for topic in topics if any(fnmatchcase(topic, p) for p in self.run["routes"][route])}
        may_come = topics | {"refund"} if route == "deployed" else topics
        first, latest = {}, {}
        for arrival in self._arrivals(f"arrived.{route}"):
            sent, name = self._sent.get(arrival.id), f"{route}: {arrival.id}"
            if sent is None or sent.topic not in may_come:
                self._break(
                    "No loss", "uncommitted", f"{name} arrived, and was never committed for this route"
                )
                continue
            if (arrival.checksum, arrival.key) != (sent.checksum, sent.key):
                self._break("Exact bytes", "altered", f"{name} arrived with other bytes, or another key")
            if sent.delay and arrival.at < sent.began + sent.delay - 0.01:
                self._break("Order per key", "early", f"{name} arrived before it was due")
            if arrival.id in first:
                self._judge_repeat(route, latest.get(arrival.id, first[arrival.id]), arrival)
                latest[arrival.id] = arrival
            else:
                first[arrival.id] = arrival
        self.counts["deliveries"] += len(first)

        dead = {id for its_route, id in self.run["dead"] if its_route == route}
        self.counts["dead"] += len(dead)
        for id, sent in self._sent.items():
            is_owed = sent.topic in topics or (sent.topic in may_come and self._is_during_a_deploy(sent))
            if is_owed and id not in first and id not in dead:
                promise = "No silent drop" if route == "late" else "No loss"
                self._break(promise, "lost", f"{route}: {id} was committed, and never arrived")
        for id in dead if route != "poison" else ():
            self._break("Recovery", "wrongly dead", f"{route}: {id} is a dead letter, and did no harm")
        self._judge_order(route, first)
        if route == "coroutine":
            self._time_flow(first)

    def _is_during_a_deploy(self, sent):
        return not sent.delay and any(
            deploy["deployed"] < sent.began and sent.committed_by < deploy["rolled_back"]
            for deploy in self._deploys
        )

    def _judge_effects(self):
        effects = Counter(self.run["effects"])
        owed = {id for id, sent in self._sent.items() if sent.topic in self.run["routes"]["once"]}
        for id in owed | effects.keys():
            if effects[id] != (id in owed):
                promise, count = (
                    ("Few duplicates", "repeated effects") if effects[id] > 1 else ("No loss", "lost")
                )
                self._break(promise, count, f"once: {id} took effect {effects[id]} times")

    def _judge_offers(self):
        first, kept, sent_order = {}, set(self.run["committed"]), defaultdict(list)
        for arrival in self._arrivals("arrived.offers"):
            first.setdefault(arrival.id, arrival)
        counts = {id: (int(good), int(bad)) for id, good, bad in map(str.split, self._lines("groups"))}
        for group in map(json.loads, self._lines("offers")):
            if group["number"] in kept:
                self._judge_group(group, first, counts)
                for part in group["parts"]:
                    sent_order[part["key"]].append(part["id"])
            elif first.keys() & {group["then"], *(part["id"] for part in group["parts"])}:
                self._break(
                    "No loss", "uncommitted", f"group {group['number']} arrived, and was never committed"
                )
        for key in sent_order.keys() - {None}:
            if [id for id in sent_order[key] if id in first] != [id for id in first if first[id].key == key]:
                self._break("Order per key", "out of order", f"offers: key {key} came out of order")

    def _judge_group(self, group, first, counts):
        certain, then = 0, first.get(group["then"])
        for part in group["parts"]:
            id, arrival = part["id"], first.get(part["id"])
            reasons = {"expired": part["expires_in"], "cancelled": id in group["cancelled"]}
            self.counts[how := self.run["dropped"].get(id, "offered")] += 1
            if arrival is None:
                if not reasons.get(how):
                    self._break(
                        "No silent drop", "lost", f"offers: {id} never arrived, and is recorded as {how}"
                    )
            elif part["delay"]:
                self._break("Order per key", "early", f"offers: {id} was cancelled long before it was due")
            elif part["expires_in"]:
                late = arrival.at - group["ended"] - part["expires_in"]
                if late > 0.25 + self._slack and not self._harm_near([arrival.host], arrival.at, 0, 1):
                    self._break(
                        "No silent drop", "late", f"offers: {id} started {late:.2f} s after it expired"
                    )
            elif not reasons["cancelled"]:
                certain += 1
                if then and then.at < arrival.at:
                    self._break("Order per key", "early", f"offers: {then.id} came before its part {id}")
        if then is None:
            self._break("No loss", "lost", f"offers: nothing followed group {group['number']}")
            return
        (good, bad), arrived = counts[then.id], sum(part["id"] in first for part in group["parts"])
        if not (certain <= good <= arrived and good + bad == len(group["parts"])):
            self._break("No silent drop", "miscounted", f"offers: {then.id} counts {good} and {bad}")

    def _judge_reports(self):
        for fault in self.faults:
            for asker, seconds in fault.get("reported", {}).items():
                if seconds is None:
                    self._break("Never silently stopped", "silent", f"{asker} did not report {fault['kind']}")
                else:
                    self._time(f"{asker} reports a stop", seconds, "Never silently stopped", REPORTED_WITHIN)

    def _judge_guest(self):
        """Around a fault of its own a host may run twice, or its proxy may keep a dead link's backend."""
        for harm in map(json.loads, self._lines("harm")):
            self._break("A good guest", "harm", harm["text"])
        budgets = {event["host"]: event["budget"] for event in self._events if "budget" in event}
        for sample in map(json.loads, self._lines("connections")):
            near = {f["scope"] for f in self.faults if f["began"] - 1 <= sample["at"] <= f["ended"] + 1}
            for host, count in sample["counts"].items():
                if host in budgets and not near & {host, "every host"}:
                    self.counts["connection counts"] += 1
                    if count > budgets[host]:
                        text = f"{host} had {count} connections, and its budget is {budgets[host]}"
                        self._break("A good guest", "over budget", text)

    def _judge_order(self, route, first):
        newest, last_place = {}, {}
        for id in first:
            sent = self._sent[id]
            if sent.key == "-":
                continue
            if sent.committed_by < newest.get(sent.key, 0) or sent.place < last_place.get(
                (sent.key, sent.transaction), 0
            ):
                self._break("Order per key", "out of order", f"{route}: {id} was overtaken on key {sent.key}")
            newest[sent.key] = max(sent.began, newest.get(sent.key, 0))
            last_place[sent.key, sent.transaction] = sent.place

    def _harm_near(self, scopes, at, before, after):
        """The faults from `after` seconds before `at` until `before` seconds after it, nearest first."""
        near = [
            harm
            for harm in self._harms
            if harm["began"] - before - self._slack <= at <= harm["ended"] + after + self._slack
            and harm["scope"] in scopes
        ]
        return sorted(near, key=lambda harm: abs(harm["began"] - at))

    def _judge_repeat(self, route, earlier, later):
        """One of the two must have arrived just before a fault that stops recording, or during it."""
        self.counts["repeats"] += 1
        for arrival in (earlier, later):
            scopes = (arrival.host, "database", route)
            if harms := self._harm_near(scopes, arrival.at, RECORDED_WITHIN, RECONNECTED_WITHIN):
                self.repeats[harms[0]["kind"]] += 1
                return
        text = f"{route}: {later.id} arrived at {earlier.at} and at {later.at}, with no fault to explain it"
        self._break("Few duplicates", "unexplained repeats", text)

    def _time_flow(self, first):
        times = sorted(arrival.at for arrival in first.values())
        waits = [
            (sent.committed_by, arrival.at - sent.committed_by)
            for id, arrival in first.items()
            if not (sent := self._sent[id]).delay and sent.committed_by < math.inf
        ]
        self.seconds["From commit to handler"] = [max(wait, 0) for _, wait in waits]
        for fault in self.faults:
            if fault["scope"] == "database" and (after := bisect_right(times, fault["ended"])) < len(times):
                self._time("Deliveries resume once the database is back", times[after] - fault["ended"])
            if fault["scope"] == "webhook" and fault["alone"]:
                during = [wait for at, wait in waits if fault["began"] < at < fault["ended"]]
                self._time(
                    "Other routes deliver while a webhook hangs", max(during, default=0), "Isolation", 1
                )

    def _judge_unrouted(self):
        waiting = sum(sent.topic == "unrouted" for sent in self._sent.values())
        if waiting != self.run["unrouted"]:
            text = f"{waiting} messages had no route, and relay status showed {self.run['unrouted']}"
            self._break("No silent drop", "miscounted", text)
        if not self.run["finished"]:
            self._break("Recovery", "stalled", "work was still owed long after the last fault")

    def _judge_endings(self):
        for ending in [*(e for fault in self.faults for e in fault.get("endings", ())), *self.run["endings"]]:
            if ending["survivors"]:
                self._break("Drain", "orphans", f"{ending['survivors']} processes outlived their parent")
            if ending["how"] == "by itself":
                self._break("Recovery", "bad exits", f"a host ended by itself, with {ending['code']}")
            elif ending["how"] == "drained":
                bound = self.run["shutdown_timeout"] + EXITS_WITHIN
                self._time("A drained host exits", ending["seconds"], "Drain", bound)
                if ending["code"] != 0:
                    self._break("Drain", "bad exits", f"a drained host exited with {ending['code']}")

    def _judge_deaths(self):
        causes = {"worker.crashed": {"kill_worker", "poison_message"}, "worker.stuck": {"freeze_worker"}}
        for event in self._events:
            if event["event"] in causes:
                near = {harm["kind"] for harm in self._harm_near([event["host"]], event["at"], 0, 1)}
                if not near & causes[event["event"]]:
                    self._break("Recovery", "healthy workers lost", f"{event['host']}: {event['text']}")

    def _time_interrupted_jobs(self):
        starts = defaultdict(list)
        for start in self._arrivals("started"):
            starts[start.id].append(start)
        finished = {(arrival.id, arrival.pid) for arrival in self._arrivals("arrived.job")}
        kills = defaultdict(list)
        for fault in self.faults:
            for pid in fault.get("pids", ()) if fault["kind"].startswith("kill_") else ():
                kills[pid].append(fault)
        slowest = {}
        for id, its_starts in starts.items():
            for start, again in pairwise(its_starts):
                for fault in kills[start.pid] if (id, start.pid) not in finished else ():
                    if start.at - 1 < fault["began"] < again.at:
                        slowest[fault["began"]] = max(again.at, slowest.get(fault["began"], 0))
        for fault in self.faults:
            if fault["began"] in slowest:
                crashed = fault["kind"] == "kill_worker"
                what = f"A {'killed worker' if crashed else 'vanished host'}'s messages move on"
                seconds = slowest[fault["began"]] - fault["began"]
                if fault["alone"]:
                    self._time(what, seconds, "Recovery", 1 if crashed else self.run["heartbeat_timeout"] + 2)
                else:
                    self._time(f"{what}, amid other faults", seconds)
