"""A transactional outbox for PostgreSQL. Names load on first use, so a producer imports no worker code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relay.app import App as App
    from relay.destination import Destination as Destination
    from relay.errors import Cancelled as Cancelled
    from relay.errors import InvalidMessage as InvalidMessage
    from relay.errors import Pause as Pause
    from relay.errors import Reject as Reject
    from relay.errors import RelayError as RelayError
    from relay.errors import Retry as Retry
    from relay.errors import SlowDown as SlowDown
    from relay.errors import Snooze as Snooze
    from relay.errors import Unreachable as Unreachable
    from relay.jobs.job import Job as Job
    from relay.jobs.results import Outcome as Outcome
    from relay.jobs.results import UnknownMessage as UnknownMessage
    from relay.jobs.results import aresult as aresult
    from relay.jobs.results import result as result
    from relay.message import Message as Message
    from relay.options import RouteOptions as RouteOptions
    from relay.payloads import RawJSON as RawJSON
    from relay.producer import Outgoing as Outgoing
    from relay.producer import acancel as acancel
    from relay.producer import aenqueue as aenqueue
    from relay.producer import aenqueue_many as aenqueue_many
    from relay.producer import areplace as areplace
    from relay.producer import cancel as cancel
    from relay.producer import enqueue as enqueue
    from relay.producer import enqueue_many as enqueue_many
    from relay.producer import on_enqueue as on_enqueue
    from relay.producer import replace as replace
    from relay.transactions import AsyncTransaction as AsyncTransaction
    from relay.transactions import Transaction as Transaction

_MODULES = {
    "app": ["App"],
    "destination": ["Destination"],
    "errors": [
        "Cancelled",
        "InvalidMessage",
        "Pause",
        "Reject",
        "RelayError",
        "Retry",
        "SlowDown",
        "Snooze",
        "Unreachable",
    ],
    "jobs.job": ["Job"],
    "jobs.results": ["Outcome", "UnknownMessage", "aresult", "result"],
    "message": ["Message"],
    "options": ["RouteOptions"],
    "payloads": ["RawJSON"],
    "producer": [
        "Outgoing",
        "acancel",
        "aenqueue",
        "aenqueue_many",
        "areplace",
        "cancel",
        "enqueue",
        "enqueue_many",
        "on_enqueue",
        "replace",
    ],
    "transactions": ["AsyncTransaction", "Transaction"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "schedules":
        return import_module("relay.schedules")
    if name not in _HOMES:
        raise AttributeError(f"module 'relay' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"relay.{_HOMES[name]}"), name)
    return value
