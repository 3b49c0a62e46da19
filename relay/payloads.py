"""JSON payloads that keep their value. orjson does the work, except where it would change a number."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from datetime import date, time
from decimal import Context, Decimal, InvalidOperation
from enum import Enum
from typing import Any, NoReturn
from uuid import UUID

import orjson

from relay.errors import InvalidMessage, Reject

MAX_BYTES = 16 * 1024 * 1024
_DEEPEST_WRITTEN = 250
_DEEPEST_RAW = 1024  # orjson's limit, and far inside PostgreSQL's
_LONGEST_INT = 10_000  # digits; converting a longer one takes quadratic time, so it stays a Decimal

# Digits and points become "0". A float holds any 15 digits, unless a three-digit exponent shrinks them.
_SHAPES = bytes.maketrans(b"123456789.E", b"0000000000e")
_LONG_NUMBER = b"0" * 16
_TINY_NUMBER = b"0e-000"
_HUGE_NUMBER = re.compile(rb"[eE]\+?[0-9]{3}")
_TRAPPING = Context(traps=[InvalidOperation])
_PASS_THROUGH = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME


class RawJSON:
    """JSON text to be enqueued as it is. It is checked here, and never rewritten."""

    __slots__ = ("body",)

    def __init__(self, text: str | bytes) -> None:
        if not isinstance(text, str | bytes):
            raise InvalidMessage(f"RawJSON takes str or bytes, not {type(text).__name__}.")
        self.body = text.encode(errors="surrogatepass") if isinstance(text, str) else text
        check_size(self.body)
        try:
            orjson.loads(self.body)
        except orjson.JSONDecodeError:
            _check_json(self.body)

    def __repr__(self) -> str:
        return f"RawJSON({len(self.body)} bytes)"


def check_size(body: bytes) -> None:
    if len(body) > MAX_BYTES:
        raise InvalidMessage(
            f"The payload is {len(body):,} bytes, and the limit is 16 MB. "
            "Store it elsewhere and enqueue a reference to it."
        )


def encode(payload: object) -> bytes:
    """The payload as JSON, or InvalidMessage saying which part of it JSON cannot hold."""
    if type(payload) is RawJSON:
        return payload.body
    try:
        body = orjson.dumps(payload, _convert, _PASS_THROUGH)
    except TypeError:  # a big integer, or a fault that the walk will name
        body = _encode_exactly(payload)
    else:
        # orjson writes NaN and the infinities as null.
        if body.partition(b"null")[1] and not _reads_back(body, payload):
            body = _encode_exactly(payload)
    if len(body) > MAX_BYTES:
        check_size(body)
    return body


def decode(body: bytes) -> Any:
    """The value of any JSON text. A number that neither int nor float can hold becomes a Decimal."""
    try:
        value = orjson.loads(body)
        if not _may_lose_digits(body):
            return value
        # Long numbers, such as a time in seconds, are mostly exact. They are if they print as they came.
        printed = orjson.dumps(value)
        if printed == body or printed.replace(b" ", b"") == body.replace(b" ", b""):
            return value
    except (orjson.JSONDecodeError, TypeError):  # 1e400, half a surrogate pair, deep nesting
        pass
    return _decode_exactly(body)


def holds_decimal(body: bytes) -> bool:
    """Whether `decode` would make a Decimal of any number."""
    if not _may_lose_digits(body) and not _HUGE_NUMBER.search(body):
        return False
    level = [decode(body)]
    while level and not any(isinstance(value, Decimal) for value in level):
        containers = [value for value in level if isinstance(value, dict | list)]
        level = [
            item for value in containers for item in (value.values() if isinstance(value, dict) else value)
        ]
    return bool(level)


def _may_lose_digits(body: bytes) -> bytes:
    """Truthy if the text may hold a number that a float would round."""
    shape = body.translate(_SHAPES)
    # For bytes, partition is quicker than both `find` and `in`.
    return shape.partition(_LONG_NUMBER)[1] or shape.partition(_TINY_NUMBER)[1]


def _reads_back(body: bytes, payload: object) -> bool:
    try:
        return bool(orjson.loads(body) == payload)
    except orjson.JSONDecodeError:
        return False


def _convert(value: Any) -> object:
    """What stands in JSON for a value that orjson does not write itself."""
    match value:
        case Decimal() if value.is_finite():
            return orjson.Fragment(str(value))
        case date() | time():
            return value.isoformat()
        case RawJSON():
            return orjson.Fragment(value.body)
        case UUID():
            return str(value)
        case float():
            return float(value)
        case tuple():
            return list(value)
        case Mapping():
            return dict(value)
        case Decimal():
            raise _Unwritable(f"is {value}, which JSON cannot hold. Send null or a string instead")
        case type():
            pass
        case _ if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        case _ if hasattr(value, "__pydantic_serializer__"):
            return _dump_model(value)
    raise _Unwritable(
        f"is of type {type(value).__name__}, which JSON cannot hold. "
        "Convert it to a dict, list, string or number"
    )


def _dump_model(model: Any) -> object:
    try:
        text = model.model_dump_json(by_alias=True, round_trip=True).encode()
    except ValueError as error:
        raise _Unwritable(f"is a {type(model).__name__} that Pydantic cannot write: {error}") from error
    if re.search(b"null|NaN|Infinity", text):
        _refuse_non_finite(model.model_dump(by_alias=True, round_trip=True))
    return orjson.Fragment(text)


def _refuse_non_finite(dumped: object) -> None:
    if isinstance(dumped, float) and not math.isfinite(dumped):
        raise _Unwritable(f"holds {dumped}, which JSON cannot hold. Send null or a string instead")
    if isinstance(dumped, dict | list | tuple | set | frozenset):
        for item in dumped.values() if isinstance(dumped, dict) else dumped:
            _refuse_non_finite(item)


class _Unwritable(Exception):
    path = ""


def _encode_exactly(payload: object) -> bytes:
    try:
        return orjson.dumps(_plain(payload, 0))
    except _Unwritable as fault:
        path = fault.path if len(fault.path) < 100 else fault.path[:100] + "..."
        raise InvalidMessage(f"payload{path} {fault}.") from fault.__cause__
    except TypeError as error:
        raise InvalidMessage(f"The payload cannot be written as JSON: {error}.") from None


def _plain(value: object, depth: int) -> object:
    """The value in terms that orjson writes exactly."""
    if value is None or isinstance(value, str | bool | orjson.Fragment):
        return value
    if isinstance(value, Enum):
        return _plain(value.value, depth)
    if isinstance(value, int):
        return value if value.bit_length() < 64 else orjson.Fragment(str(Decimal(value)))
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _Unwritable(f"is {value}, which JSON cannot hold. Send null or a string instead")
        return float(value)
    if not isinstance(value, dict | list):
        value = _convert(value)
        if not isinstance(value, dict | list):
            return value
    if depth >= _DEEPEST_WRITTEN:
        raise _Unwritable(f"is nested more than {_DEEPEST_WRITTEN} deep, or contains itself")
    items = {}
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(value, dict):
            if not isinstance(name, str):
                raise _Unwritable(f"has a key of type {type(name).__name__}. JSON's keys must be strings")
            name = str.__str__(name)  # orjson refuses a subclass, such as a StrEnum
        try:
            items[name] = _plain(item, depth + 1)
        except _Unwritable as fault:
            fault.path = f"[{name!r}]{fault.path}"
            raise
    return items if isinstance(value, dict) else list(items.values())


def _integer(text: str) -> int | Decimal:
    if len(text) <= 600:  # int() may be set to refuse more
        return int(text)
    return int(Decimal(text)) if len(text) <= _LONGEST_INT else Decimal(text)


def _fraction(text: str) -> float | Decimal:
    number = float(text)
    if repr(number) == text:
        return number
    exact = Decimal(text, _TRAPPING)
    return number if Decimal(repr(number)) == exact else exact


def _constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


_EXACT = json.JSONDecoder(parse_int=_integer, parse_float=_fraction, parse_constant=_constant)
_SYNTAX = json.JSONDecoder(parse_int=len, parse_float=len, parse_constant=_constant, object_pairs_hook=list)


def _decode_exactly(body: bytes) -> Any:
    try:
        return _EXACT.decode(body.decode())
    except RecursionError:
        fault = "is nested too deeply for Python"
    except InvalidOperation:
        fault = "has a number whose exponent is too large for a Decimal"
    except ValueError as error:
        fault = f"is not JSON in UTF-8 ({error})"
    raise Reject(f"The payload {fault}. A handler can still read message.body.")


def _check_json(body: bytes) -> None:
    """A second opinion: orjson refuses some JSON that PostgreSQL stores, such as 1e400."""
    try:
        level = [_SYNTAX.decode(body.decode())]
        for _ in range(_DEEPEST_RAW + 1):
            level = [item for value in level if isinstance(value, list | tuple) for item in value]
            if not level:
                return
    except RecursionError:
        pass
    except json.JSONDecodeError as error:
        raise InvalidMessage(f"The payload is not JSON: {error.msg} (character {error.pos + 1}).") from None
    except UnicodeDecodeError as error:
        raise InvalidMessage(
            f"The payload is not UTF-8 (byte {error.start + 1}). Save it as UTF-8."
        ) from None
    except ValueError as error:
        raise InvalidMessage(f"The payload is not JSON: {error}. Send null or a string instead.") from None
    raise InvalidMessage(f"The payload is nested too deeply. The limit is about {_DEEPEST_RAW} levels.")
