"""Numbers and states as people say them."""

from datetime import UTC, datetime

from relay.admin.session import Row

_STATES = {
    "in_outbox": "Waits for a host to take it in.",
    "delayed": "Waits in the outbox.",
    "after_group": "Waits for the parts of its group to end.",
    "unrouted": "Waits for a route that matches its topic.",
    "pending": "Waits for a worker.",
    "in_flight": "A worker has it.",
    "retrying": "Waits for a retry.",
    "held": "A dead letter holds its key.",
    "dead": "A dead letter, to be retried or discarded.",
    "delivered": "Acknowledged by the destination.",
    "fanned_out": "Passed on to the endpoints of its tenant.",
    "sent_to_nobody": "No endpoint has a copy: none was enabled for its tenant and topic, or it was removed.",
    "dropped": "Purged, discarded, or retried as a copy.",  # before version 2 recorded which
    "purged": "Purged from the route.",
    "discarded": "Discarded as a dead letter.",
    "retried": "A dead letter that was retried as a copy.",
    "expired": "Expired before it could start.",
    "cancelled": "Cancelled.",
    "duplicate": "Dropped as a duplicate.",
    "replaced": "Replaced by a later message with its debounce name.",
}
_FACTS = {
    "repeated": "It repeated message {}.",
    "behind": "It is behind message {}.",
    "worker": "Worker: {}.",
    "due_at": "Due at {}.",
    "delivered_at": "Delivered at {}.",
    "ended_at": "Ended at {}.",
    "attempts": "Failed attempts: {}.",
    "died_at": "Died at {}.",
    "error": "Error: {}",
}


def delivery_detail(delivery: Row) -> str:
    facts = {
        name: timestamp(value) if isinstance(value, datetime) else value for name, value in delivery.items()
    }
    told = [_STATES[facts["how"] or facts["state"]]]
    if facts["taken_at"]:
        told.insert(0, f"{'Copy taken' if facts['is_copy'] else 'Taken'} in at {facts['taken_at']}.")
    if facts["endpoint"]:
        told.insert(0, f"For endpoint {facts['endpoint']}.")
    if facts["paused"] and facts["state"] in ("pending", "retrying"):
        told.append("The route is paused.")
    return " ".join(told + [words.format(facts[name]) for name, words in _FACTS.items() if facts[name]])


def activity(by_route: Row) -> str:
    """What a worker has in flight."""
    return "; ".join(
        f"{route}: {doing['in_flight']:,} in flight, longest {age(doing['oldest_seconds'])}"
        + (f" (message {doing['message_id']})" if doing["message_id"] else "")
        for route, doing in by_route.items()
    )


def in_hand(ended: Row) -> str:
    """What a worker had started when it ended."""
    named = [f"message {each['id']} of {each['route']}" for each in ended["first_in_hand"] if each["id"]]
    if others := ended["in_hand"] - len(named):
        named.append(f"{others:,} more" if named else counted(others, "message"))
    return ", ".join(named) or "nothing"


def timestamp(moment: datetime) -> str:
    """As `--since` takes it."""
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def age(seconds: float) -> str:
    """Two units at most: 45s, 3m20s, 2h5m, 3d4h."""
    minutes, rest = divmod(int(max(seconds, 0)), 60)
    parts = [(minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "m"), (rest, "s")]
    first = next((place for place, (amount, _) in enumerate(parts) if amount), None)
    if first is None:
        return "0s"
    return "".join(f"{amount}{unit}" for amount, unit in parts[first : first + 2] if amount)
