"""Numbers and states as people say them."""

from datetime import UTC, datetime

from relay.admin.session import Row

_STATES = {
    "in_outbox": "Waits for a host to take it in.",
    "delayed": "Waits in the outbox.",
    "unrouted": "Waits for a route that matches its topic.",
    "pending": "Waits for a worker.",
    "in_flight": "A worker has it.",
    "retrying": "Waits for a retry.",
    "held": "A dead letter holds its key.",
    "dead": "A dead letter, to be retried or discarded.",
    "delivered": "Acknowledged by the destination.",
    "dropped": "Purged, discarded, or retried as a copy.",
}
_FACTS = {
    "behind": "It is behind message {}.",
    "worker": "Worker: {}.",
    "due_at": "Due at {}.",
    "attempts": "Failed attempts: {}.",
    "died_at": "Died at {}.",
    "error": "Error: {}",
}


def delivery_detail(delivery: Row) -> str:
    facts = {
        name: timestamp(value) if isinstance(value, datetime) else value for name, value in delivery.items()
    }
    told = [_STATES[facts["state"]]]
    if facts["taken_at"]:
        told.insert(0, f"{'Copy taken' if facts['is_copy'] else 'Taken'} in at {facts['taken_at']}.")
    if (facts["key"] or "").startswith("endpoint:"):
        told.insert(0, f"For {facts['key'].replace(':', ' ', 1)}.")
    if facts["paused"] and facts["state"] in ("pending", "retrying"):
        told.append("The route is paused.")
    return " ".join(told + [words.format(facts[name]) for name, words in _FACTS.items() if facts[name]])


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
