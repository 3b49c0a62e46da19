"""Durations and sizes, as people write them."""

import math
import re
from datetime import timedelta
from typing import Annotated

_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})"
_DURATION_PART = re.compile(_NUMBER + r"\s*([a-zA-Z]+)\s*")
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgt])i?)?b?")
_SECONDS = {
    name: seconds
    for names, seconds in {
        "ms millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 7 * 86400,
    }.items()
    for name in names.split()
}
_LONGEST = 100 * 366 * 86400


def parse_duration(value: object) -> float:
    """Seconds, from a number, a timedelta or text such as "250ms", "5m" or "1h30m"."""
    seconds: float = math.nan
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str):
        seconds = _seconds_in(value.strip())
    if seconds > _LONGEST:
        raise ValueError("must be at most 100 years")
    if not seconds >= 0:
        raise ValueError('must be a duration: seconds, or text such as "250ms", "5m", "1h30m" or "7d"')
    return float(seconds)


def parse_size(value: object) -> int:
    """Bytes, from a number or text such as "512MB". As in PostgreSQL, a kB is 1,024 bytes."""
    if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
        return value
    if isinstance(value, str) and (size := _SIZE.fullmatch(value.strip().lower())):
        number, prefix = size.groups()
        if prefix:
            return round(float(number) * (1024 << 10 * "kmgt".index(prefix)))
        if number.isdigit():
            return int(number)
    raise ValueError('must be a size: bytes, or text such as "64kB", "512MB" or "2GB"')


def _seconds_in(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not 0 < len(text) < 100 or _DURATION_PART.sub("", text):
        return math.nan
    parts = _DURATION_PART.findall(text)
    # A capital M often means months, and reading it as minutes would cut a retention short.
    return sum(float(n) * (math.nan if u == "M" else _SECONDS.get(u.lower(), math.nan)) for n, u in parts)


Duration = Annotated[float, parse_duration]
Size = Annotated[int, parse_size]
