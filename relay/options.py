"""The relay's settings. `docs/routes.md` describes each."""

import pkgutil
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from pool import Duration, Secret, Size, parse_duration
from relay.address import Address
from relay.errors import RelayError

MAX_CONCURRENCY = 10_000
LONGEST_PATTERN = 1000
_SET = re.compile(r"\[(!.[^]]*|[^!][^]]*)\]", re.DOTALL)


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


def per_second(rate: str) -> float:
    """From "100/s", "30/m" or "5/10s". A bare number counts seconds."""
    count, _, period = (part.strip() for part in rate.partition("/"))
    try:
        value = float(count) / parse_duration(period if period[:1].isdigit() else f"1{period or 's'}")
    except (ValueError, ZeroDivisionError):
        value = 0.0
    _require(1e-7 <= value <= 1e7, f'rate_limit must be like "100/s" or "5/10m", not {rate!r}')
    return value


def moment_or_age(text: str) -> datetime | float:
    """A time such as 2027-01-03T09:00Z, which is UTC unless it says otherwise, or the seconds in "2h"."""
    try:
        return parse_duration(text)
    except ValueError:
        try:
            moment = datetime.fromisoformat(text.upper())
        except ValueError:
            raise ValueError(f"{text!r} is neither a time (2027-01-03T09:00Z) nor a duration (2h)") from None
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _exception_class(setting: str, given: object) -> object:
    found = given
    if isinstance(given, str):
        try:
            found = pkgutil.resolve_name(given if {".", ":"} & {*given} else f"builtins.{given}")
        except (ValueError, ImportError, AttributeError):
            found = None
    _require(
        isinstance(found, type) and issubclass(found, BaseException),
        f'{setting} must list exception classes, such as "KeyError" or "shop.errors.Declined", not {given!r}',
    )
    return found


@dataclass(frozen=True)
class RelayOptions:
    app: str | None = None
    database_url: Secret | None = None
    schema: str = "relay"
    retention: Duration = 7 * 86_400.0
    retention_size: Size = 512 * 1024 * 1024
    dedupe_window: Duration = 86_400.0
    database_timeout: Duration = 10.0
    threads: int = 4
    transactions: int = 4
    notify: bool = True
    until_empty: bool = False
    database_password_from: str | None = None

    def __post_init__(self) -> None:
        _require(0 < len(self.schema.encode()) <= 63, "schema must be 1 to 63 bytes long")
        _require(self.schema.isprintable() and "$" not in self.schema, "schema must be printable, with no $")
        _require(self.retention_size < 2**63, "retention_size must be under 8,388,608 TB")
        _require(self.threads > 0, "threads must be at least 1")
        _require(self.transactions > 0, "transactions must be at least 1")
        _require(self.database_timeout > 0, "database_timeout must be more than 0")

    @property
    def url(self) -> str:
        if not self.database_url:
            raise RelayError(
                "No database is set. Set DATABASE_URL to postgresql://user:password@host/database"
            )
        return Address(self.database_url, self.database_password_from)


@dataclass(frozen=True)
class RouteOptions:
    """What every route takes. A destination adds its own options to the same table."""

    topics: tuple[str, ...] = ("*",)
    to: Secret | None = None
    timeout: Duration = 30.0
    concurrency: int = 64
    max_attempts: int = 35
    backoff: Duration = 1.0
    backoff_max: Duration = 3600.0
    ordered: bool = True
    on_dead: Literal["hold", "skip"] = "hold"
    start_from: str | None = None
    rate_limit: str | None = None
    max_in_flight: int | None = None
    formerly: tuple[str, ...] = ()
    soft_timeout: Duration | None = None
    tenant_max_in_flight: int | None = None
    retry_on: tuple[object, ...] = ()
    reject_on: tuple[object, ...] = ()
    """Exception classes. Settings name them, and they are classes here."""

    def __post_init__(self) -> None:
        _require(bool(self.topics) and all(self.topics), 'topics needs a pattern, such as "order.*"')
        _require(
            all(len(t) <= LONGEST_PATTERN and t.isprintable() for t in self.topics),
            f"a pattern in topics must be at most {LONGEST_PATTERN} printable characters",
        )
        sets = [inside.removeprefix("!") for t in self.topics for inside in _SET.findall(t)]
        ranges = [span for inside in sets for span in re.findall("(.)-(.)", inside)]
        _require(
            all(low <= high for low, high in ranges), "topics has a range that runs backwards: write [a-z]"
        )
        _require(self.timeout > 0, "timeout must be more than 0")
        _require(0 < self.stop_after <= self.timeout, "soft_timeout must be more than 0, and at most timeout")
        _require(0 < self.concurrency <= MAX_CONCURRENCY, f"concurrency must be 1 to {MAX_CONCURRENCY}")
        _require(self.max_attempts > 0, "max_attempts must be at least 1")
        for name in ("max_in_flight", "tenant_max_in_flight"):
            most = getattr(self, name)
            _require(most is None or 0 < most < 2**31, f"{name} must be 1 to 2,147,483,647")
        for name in ("retry_on", "reject_on"):
            object.__setattr__(
                self, name, tuple(_exception_class(name, each) for each in getattr(self, name))
            )
        _require(
            not {*self.retry_on} & {*self.reject_on}, "retry_on and reject_on must not name the same class"
        )
        if self.rate_limit is not None:
            per_second(self.rate_limit)
        if self.start_from is not None:
            moment_or_age(self.start_from)

    @property
    def stop_after(self) -> float:
        """The seconds into an attempt at which its handler's `Stopping` is set."""
        return self.timeout - min(self.timeout / 10, 10) if self.soft_timeout is None else self.soft_timeout


@dataclass(frozen=True)
class DashboardOptions:
    token: Secret | None = None
    host: str = "127.0.0.1"
    port: int = 8765

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ValueError(f"port must be from 0 to 65535, not {self.port}")
