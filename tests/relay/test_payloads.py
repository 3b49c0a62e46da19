import enum
import json
from collections import namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay import InvalidMessage, RawJSON, Reject
from relay.payloads import MAX_BYTES, decode, encode

NAN = float("nan")


@dataclass
class Line:
    price: Any
    _note: str = "kept"

    @cached_property
    def doubled(self):
        return self.price * 2


class Reading(pydantic.BaseModel):
    value: Any = pydantic.Field(alias="Value")
    scale: float = 1.0


class Colour(enum.StrEnum):
    RED = "red"


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_python_values_keep_their_value():
    line = Line(Decimal("0.100000000000000000000000000001"))
    assert line.doubled
    payload = {
        "line": line,
        "id": UUID(int=7),
        "day": date(2027, 1, 3),
        "at": datetime(2027, 1, 3, tzinfo=UTC),
        "pair": namedtuple("Pair", "a b")(1, None),
        Colour.RED: Colour.RED,
        "big": -(10**5000),
        "model": Reading(Value=None),
        "raw": RawJSON("1e400"),
    }
    assert decode(encode(payload)) == {
        "line": {"price": line.price, "_note": "kept"},
        "id": "00000000-0000-0000-0000-000000000007",
        "day": "2027-01-03",
        "at": "2027-01-03T00:00:00+00:00",
        "pair": [1, None],
        "red": "red",
        "big": -(10**5000),
        "model": {"Value": None, "scale": 1.0},
        "raw": Decimal("1e400"),
    }


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.text(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
        max_leaves=8,
    )
)
def test_plain_values_come_back_with_their_types(value):
    assert repr(decode(encode(value))) == repr(value)


@given(st.from_regex(r"-?(0|[1-9][0-9]{0,22})(\.[0-9]{1,22})?([eE][+-]?[0-9]{1,4})?", fullmatch=True))
def test_no_number_changes(text):
    assert Decimal(str(decode(f'{{"n":[{text}]}}'.encode())["n"][0])) == Decimal(text)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-9223372036854775809", -(2**63) - 1),
        ("18446744073709551616", 2**64),
        ("0.30000000000000004", 0.1 + 0.2),
        ("19.99", 19.99),
        ("9007199254740993.0", Decimal("9007199254740993.0")),
        ("1.23456789012345678901234567890", Decimal("1.23456789012345678901234567890")),
        ("1e400", Decimal("1e400")),
        ("1E-400", Decimal("1e-400")),
        ("1.2345e-320", Decimal("1.2345e-320")),
        pytest.param("9" * 5000, 10**5000 - 1, id="5,000 digits"),
        pytest.param("9" * 2_000_000, Decimal("9" * 2_000_000), id="2,000,000 digits"),
        ('"\\ud800\\u0000"', "\ud800\0"),
    ],
)
def test_json_that_postgresql_stores_is_read_exactly(text, value):
    decoded = decode(RawJSON(text).body)
    assert type(decoded) is type(value)
    assert decoded == value


@pytest.mark.parametrize(
    ("body", "reason"),
    [(b"[" * 100_000 + b"]" * 100_000, "nested too deeply"), (b"1e" + b"9" * 30, "exponent is too large")],
    ids=["deep", "huge exponent"],
)
def test_json_that_python_cannot_hold_is_rejected_with_the_reason(body, reason):
    with pytest.raises(Reject, match=reason):
        decode(body)


@pytest.mark.parametrize(
    ("payload", "complaint"),
    [
        (NAN, "payload is nan"),
        ({"a": [None, -float("inf")]}, "payload['a'][1] is -inf"),
        ([Line(NAN)], "payload[0]['price'] is nan"),
        ([Decimal("NaN")], "payload[0] is NaN"),
        (Reading(Value=[NAN]), "holds nan"),
        (Reading(Value=1, scale=NAN), "holds nan"),
        (Reading(Value=object()), "Pydantic cannot write"),
        ({"tags": {1}}, "payload['tags'] is of type set"),
        ({"blob": b"x"}, "is of type bytes"),
        (Line, "is of type type"),
        ({1: "a"}, "has a key of type int"),
        ("\ud800", "surrogates"),
        (nested(300), "nested more than 250 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_what_json_cannot_hold_is_refused_by_its_place(payload, complaint):
    with pytest.raises(InvalidMessage) as refusal:
        encode(payload)
    assert complaint in str(refusal.value)


def test_a_payload_that_contains_itself_is_refused():
    loop = {}
    loop["a"] = loop["b"] = loop
    with pytest.raises(InvalidMessage, match="contains itself"):
        encode(loop)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "not JSON"),
        ('{"a": 1,}', "not JSON"),
        ("[NaN]", "NaN is not a JSON value"),
        ('"a\0"', "control character"),
        ("1 2", "character 3"),
        (b'"\xe9"', "not UTF-8"),
        ('"\ud800"', "not UTF-8"),
        (7, "takes str or bytes"),
        ("[1e400," + "[" * 5000 + "]" * 5001, "nested too deeply"),
        (json.dumps("x" * MAX_BYTES), "limit is 16 MB"),
    ],
    ids=range(10),
)
def test_raw_json_is_checked(text, complaint):
    with pytest.raises(InvalidMessage, match=complaint):
        RawJSON(text)
