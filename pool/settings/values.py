"""Converts one raw value to the type that its setting declares. A ValueError says what it must be."""

import json
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time
from enum import Enum
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pool.redaction import Secret

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def convert(kind: Any, value: object) -> object:
    if get_origin(kind) is Literal:
        return _choice(value, ((choice, choice) for choice in get_args(kind)))
    if isinstance(kind, type) and issubclass(kind, Enum):
        return value if isinstance(value, kind) else _choice(value, ((each.value, each) for each in kind))
    if kind in _CONVERTERS:
        return _CONVERTERS[kind](value)
    if kind in (datetime, date, time) and isinstance(value, str):
        with suppress(ValueError):
            return kind.fromisoformat(value)
    expected = get_origin(kind) or kind
    if not isinstance(value, expected):
        raise ValueError(f"must be a {expected.__name__}")
    return value


def items_of(value: object, *, variable: bool) -> list[object]:
    """A list's items. A lone value is a list of one; a variable holds JSON, commas or lines."""
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if not (variable and isinstance(value, str)):
        return [value]
    if not value.lstrip().startswith("["):
        return [item.strip() for item in re.split("[,\r\n]", value) if item.strip()]
    try:
        return list(json.loads(value))
    except (ValueError, RecursionError):
        raise ValueError('must be a JSON list such as ["a", "b"], or items between commas') from None


def _choice(value: object, choices: Iterable[tuple[object, object]]) -> object:
    by_name = {str(name).lower(): choice for name, choice in choices}
    try:
        return by_name[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"must be one of {', '.join(by_name)}") from None


def _text(value: object) -> str:
    if isinstance(value, str | int | Path) and not isinstance(value, bool):
        return str(value)
    raise ValueError("must be text in quotes")


def _integer(value: object) -> int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str | int) and not isinstance(value, bool):
        with suppress(ValueError):
            return int(value)
    raise ValueError("must be a whole number")


def _number(value: object) -> float:
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if not math.isnan(number := float(value)):
                return number
    raise ValueError("must be a number")


def _boolean(value: object) -> bool:
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise ValueError("must be true or false") from None


def _path(value: object) -> Path:
    try:
        return Path(_text(value)).expanduser()
    except RuntimeError:
        raise ValueError("must not start with the ~ of an unknown home") from None


_CONVERTERS: dict[object, Callable[[object], object]] = {
    str: _text,
    Secret: lambda value: Secret(_text(value)),
    int: _integer,
    float: _number,
    bool: _boolean,
    Path: _path,
}
