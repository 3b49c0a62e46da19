"""What became of a message on each of its routes."""

from collections import defaultdict
from collections.abc import Iterable
from uuid import UUID

from relay.admin.session import NotFound, Row, Session
from relay.admin.wording import delivery_detail

RECENT = 150_000
"""How far back in the log a list looks for endpoints' copies. A story finds them all."""
MOST_COPIES_LISTED = 2000
MOST_TIMED = 200
"""Deliveries of one message whose time is looked up. One that has none costs a long search."""
_FIELDS = (
    "route state how key seq taken_at is_copy paused endpoint attempts error died_at due_at delivered_at "
    "ended_at worker behind repeated job"
)
_BLANK = dict.fromkeys(_FIELDS.split())


def tell(session: Session, id: UUID) -> Row:
    seqs = session.value("log_seqs_of", id)
    found = session.rows("story_message", id, min(seqs, default=None))
    if not found:
        raise NotFound(
            f"No message has the id {id}. It is past retention or was erased, or its transaction has not "
            "committed."
        )
    logged = [each for entry in _entries(session, seqs) for each in entry["deliveries"]]
    deliveries = [_BLANK | each for each in [*logged, *session.rows("story_elsewhere", [id], seqs)]]
    deliveries.sort(key=lambda each: (each["route"] or "", each["seq"] is None, each["seq"] or 0))
    swept = session.value("log_swept_seq")
    for each in deliveries:
        if _is_fan_out(each):
            _follow(each, deliveries, knows_all_copies=each["seq"] > swept)
    _add_records(session, id, deliveries)
    told = [_public(each) | {"detail": delivery_detail(each)} for each in deliveries]
    return found[0] | {"deliveries": told}


def listed(session: Session, seqs: list[int]) -> list[Row]:
    """Messages of the log, newest first. One that went to endpoints also shows its copies' states."""
    entries = _entries(session, seqs)
    fan_outs = [(entry, each) for entry in entries for each in entry["deliveries"] if _is_fan_out(each)]
    if fan_outs:
        ids, oldest = [entry["id"] for entry, _ in fan_outs], min(entry["seq"] for entry, _ in fan_outs)
        recent = session.row("log_recent_copies", ids, oldest, RECENT, MOST_COPIES_LISTED)
        elsewhere = session.rows("story_elsewhere", ids, recent["seqs"])
        copies = _by("id", [*session.rows("log_deliveries", recent["seqs"]), *elsewhere])
        known_after = max(recent["known_after"], session.value("log_swept_seq"))
        for entry, each in fan_outs:
            knows_all = entry["seq"] > known_after and len(recent["seqs"]) < MOST_COPIES_LISTED
            its_copies = _follow(each, copies[entry["id"]], knows_all_copies=knows_all)
            entry["deliveries"] += {copy["state"]: copy for copy in its_copies}.values()
    return [entry | {"deliveries": list(map(_public, entry["deliveries"]))} for entry in entries]


def outbox_entry(row: Row) -> Row:
    """As `listed` gives them."""
    route, due_at = row.pop("route"), row.pop("due_at")
    delivery = {"route": route, "state": "delayed" if due_at else "in_outbox", "due_at": due_at}
    return row | {"deliveries": [_BLANK | delivery]}


def _entries(session: Session, seqs: list[int]) -> list[Row]:
    deliveries = _by("seq", session.rows("log_deliveries", seqs))
    entries = session.rows("log_entries", seqs)
    for entry in entries:
        entry["deliveries"] = deliveries[entry["seq"]]
        if entry.pop("unrouted"):
            unrouted = {"state": "unrouted", "seq": entry["seq"], "taken_at": entry["taken_at"]}
            entry["deliveries"].append(unrouted)
    return entries


def _is_fan_out(delivery: Row) -> bool:
    return delivery["state"] == "delivered" and bool(delivery.get("fans_out_to"))


def _follow(fan_out: Row, others: list[Row], *, knows_all_copies: bool) -> list[Row]:
    """A route to endpoints only makes copies, so for it "delivered" would mislead. Returns the copies."""
    copies = [each for each in others if each["route"] == fan_out["fans_out_to"]]
    fan_out["state"] = "sent_to_nobody" if knows_all_copies and not copies else "fanned_out"
    return copies


def _add_records(session: Session, id: UUID, deliveries: list[Row]) -> None:
    """When each was delivered, its failed attempts, and its job."""
    delivered = [each for each in deliveries if each["state"] == "delivered"][:MOST_TIMED]
    places = [each["route"] for each in delivered], [each["seq"] for each in delivered]
    times = {(row["route"], row["seq"]): row["at"] for row in session.rows("story_delivery_times", *places)}
    failures = defaultdict(list)
    for failure in session.rows("story_failures", id):
        failures[failure.pop("route"), failure.pop("seq")].append(failure)
    jobs = {job.pop("route"): job for job in session.rows("story_jobs", id)}
    for each in reversed(deliveries):  # a job is that of the route's newest copy
        place = each["route"], each["seq"]
        each["job"] = jobs.pop(each["route"], None)
        each["delivered_at"], each["failures"] = times.get(place), failures[place]


def _public(delivery: Row) -> Row:
    return _BLANK | {name: value for name, value in delivery.items() if name not in ("id", "fans_out_to")}


def _by(field: str, rows: Iterable[Row]) -> defaultdict[object, list[Row]]:
    grouped: defaultdict[object, list[Row]] = defaultdict(list)
    for row in rows:
        grouped[row[field]].append(row)
    return grouped
