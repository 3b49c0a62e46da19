"""What the pages ask for. Each function takes the path's and the query's parameters, as text."""

from collections.abc import Callable, Mapping
from itertools import islice

from pool import mask
from relay.admin import Admin, NotFound, Which, findings
from relay.admin.session import Row
from relay.endpoints import Endpoints
from relay.errors import RelayError

Given = Mapping[str, str]
Answer = Callable[[Admin, Given], object]
ROWS = 50
PAYLOAD_SHOWN = 64 * 1024


def status(admin: Admin, given: Given) -> Row:
    now = admin.status()
    return now | {"findings": findings.in_status(now)}


def traffic(admin: Admin, given: Given) -> list[Row]:
    return admin.traffic(_number(given, "seconds", 86_400) or 900, given.get("route"))


def search(admin: Admin, given: Given) -> Row:
    return admin.messages.search(
        topic=given.get("topic"),
        key=given.get("key"),
        since=given.get("since"),
        until=given.get("until"),
        cursor=_number(given, "cursor", 2**62),
        limit=ROWS,
    )


def message(admin: Admin, given: Given) -> Row:
    """The payload goes as text, since a browser would round its numbers."""
    found = admin.messages.show(given["id"])
    binary = found.pop("payload_bytes")
    body = found["payload"].encode() if binary is None else binary
    start = body[:PAYLOAD_SHOWN]
    text = start.decode(errors="ignore") if binary is None else start.hex(" ")
    return found | {
        "payload": text,
        "size": len(body),
        "is_binary": binary is not None,
        "is_cut": start != body,
    }


def dead_letters(admin: Admin, given: Given) -> Row:
    which = admin.dead.as_of_now(_which(given))
    return {
        "until": which.until,
        "count": admin.dead.count(which),
        "groups": admin.dead.groups(which)[:8],
        "letters": list(islice(admin.dead.find(which), ROWS)),
    }


def resolve_dead(admin: Admin, given: Given) -> Row:
    which = _which(given)
    if which.ids is None and which.until is None:
        raise RelayError("Give an id, or until: the time of the list that you saw.")
    act = _choose(given["action"], {"retry": admin.dead.retry, "discard": admin.dead.discard})
    return {"count": act(which)}


def steer_route(admin: Admin, given: Given) -> Row:
    routes = admin.routes
    act = _choose(
        given["action"], {"pause": routes.pause, "resume": routes.resume, "retry-now": routes.retry_now}
    )
    return {"count": act(given["name"])}


def endpoints(admin: Admin, given: Given) -> list[Row]:
    offset = _number(given, "offset", 10**9) or 0
    return _endpoints(admin).all(
        tenant=given.get("tenant"), state=given.get("state"), limit=ROWS, offset=offset
    )


def endpoint(admin: Admin, given: Given) -> Row:
    found = _endpoints(admin).get(given["id"])
    return found | {"url": mask(found["url"])}


def steer_endpoint(admin: Admin, given: Given) -> Row:
    act = _choose(given["action"], {"enable": _endpoints(admin).enable, "disable": _endpoints(admin).disable})
    return {"count": act(given["id"])}


READS: dict[str, Answer] = {
    "status": status,
    "traffic": traffic,
    "routes": lambda admin, _: admin.routes.all(),
    "schedules": lambda admin, _: admin.schedules(),
    "messages": search,
    "messages/{id}": message,
    "dead": dead_letters,
    "endpoints": endpoints,
    "endpoints/{id}": endpoint,
}
CHANGES: dict[str, Answer] = {
    "dead/{action}": resolve_dead,
    "routes/{name}/{action}": steer_route,
    "endpoints/{id}/{action}": steer_endpoint,
}


def _endpoints(admin: Admin) -> Endpoints:
    """Without the encryption key, so it can neither read nor make a secret."""
    return Endpoints(admin.url, admin.schema)


def _which(given: Given) -> Which:
    filters = {name: given.get(name) for name in ("route", "topic", "key", "error", "since", "until")}
    return Which([given["id"]] if "id" in given else None, **filters)


def _choose(action: str, actions: Mapping[str, Callable[..., int | None]]) -> Callable[..., int | None]:
    if action not in actions:
        raise NotFound(f"The actions are {', '.join(actions)}.")
    return actions[action]


def _number(given: Given, name: str, most: int) -> int | None:
    if (text := given.get(name)) is None:
        return None
    if not (text.isdecimal() and len(text) < 20 and int(text) <= most):
        raise RelayError(f"{name} must be a whole number from 0 to {most}.")
    return int(text)
