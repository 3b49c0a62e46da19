"""What the portal's pages ask. Each answer has only a view of `Endpoints` that is bound to one tenant."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from relay.admin.session import Row
from relay.dashboard.site import Answer, Given
from relay.endpoints import Endpoints
from relay.errors import RelayError

PAGE = 50
FIELDS: dict[str, Callable[[Any], bool]] = {
    "url": lambda value: isinstance(value, str),
    "description": lambda value: isinstance(value, str),
    "topics": lambda value: isinstance(value, list) and all(isinstance(each, str) for each in value),
    "headers": lambda value: (
        isinstance(value, dict) and all(isinstance(v, str | None) for v in value.values())
    ),
    "max_in_flight": lambda value: type(value) is int,
    "rate_limit": lambda value: type(value) in (str, int, float),
    "serial": lambda value: isinstance(value, bool),
}

_adding = threading.Lock()


@dataclass(frozen=True)
class Customer:
    endpoints: Endpoints
    route: str | None
    most_endpoints: int
    most_in_flight: int


def offer(customer: Customer, given: Given) -> Row:
    return {"topics": customer.endpoints.topics(customer.route), "most_in_flight": customer.most_in_flight}


def endpoints(customer: Customer, given: Given) -> list[Row]:
    return customer.endpoints.all(route=customer.route)


def endpoint(customer: Customer, given: Given) -> Row:
    return customer.endpoints.get(given["id"])


def attempts(customer: Customer, given: Given) -> Row:
    rows = customer.endpoints.attempts(
        given["id"],
        message=given.get("message") or None,
        failed=bool(given.get("failed")),
        before=given.get("before") or None,
        limit=PAGE + 1,
    )
    return {"rows": rows[:PAGE], "next": rows[PAGE - 1]["at"].isoformat() if len(rows) > PAGE else None}


def add(customer: Customer, given: Given) -> Row:
    fields = _fields(customer, given)
    with _adding:
        if len(customer.endpoints.all(limit=customer.most_endpoints)) >= customer.most_endpoints:
            raise RelayError(f"You can have {customer.most_endpoints} endpoints. Remove one first.")
        return customer.endpoints.add(fields.pop("url", ""), route=customer.route, **fields)


def update(customer: Customer, given: Given) -> Row:
    customer.endpoints.update(given["id"], **_fields(customer, given))
    return {"id": given["id"]}


def rotate(customer: Customer, given: Given) -> Row:
    return {"secret": customer.endpoints.rotate(given["id"], overlap=0 if given.get("at_once") else "1d")}


def _fields(customer: Customer, given: Given) -> dict[str, Any]:
    fields = {name: given[name] for name in FIELDS if name in given}
    for name, value in fields.items():
        if not FIELDS[name](value):
            raise RelayError(f"{name} has a value of the wrong kind.")
    if fields.get("max_in_flight", 0) > customer.most_in_flight:
        raise RelayError(f"An endpoint can have at most {customer.most_in_flight} requests at once.")
    return fields


def _calling(method: Callable[..., object], *names: str, result: str = "result") -> Answer:
    return lambda customer, given: {result: method(customer.endpoints, *(given[name] for name in names))}


READS: dict[str, Answer] = {
    "offer": offer,
    "endpoints": endpoints,
    "endpoints/{id}": endpoint,
    "endpoints/{id}/attempts": attempts,
}
CHANGES: dict[str, Answer] = {
    "endpoints": add,
    "endpoints/{id}": update,
    "endpoints/{id}/rotate": rotate,
    "endpoints/{id}/secret": _calling(Endpoints.secret, "id", result="secret"),
    "endpoints/{id}/test": _calling(Endpoints.test, "id", result="message_id"),
    "endpoints/{id}/enable": _calling(Endpoints.enable, "id"),
    "endpoints/{id}/disable": _calling(Endpoints.disable, "id"),
    "endpoints/{id}/remove": _calling(Endpoints.remove, "id"),
    "endpoints/{id}/messages/{message}/resend": _calling(Endpoints.resend, "id", "message"),
    "endpoints/{id}/messages/{message}/skip": _calling(Endpoints.skip, "id", "message"),
}
