import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pydantic
import pytest

from relay import Message, Reject, RelayError
from relay.payloads import encode
from relay.routing.annotations import payload_reader


@dataclass
class Line:
    price: Decimal
    count: int


@dataclass
class Order:
    id: UUID
    at: datetime
    lines: list[Line]


class Payment(pydantic.BaseModel, strict=True, extra="forbid"):
    card_id: UUID = pydantic.Field(alias="cardId")
    amount: Decimal
    fees: dict[str, int] = {}
    note: str = ""

    @pydantic.field_validator("note")
    @classmethod
    def no_note(cls, note):
        if note:
            raise ValueError(f"{note} is not allowed")
        return note


def read(kind, payload):
    return payload_reader(kind)(Message("t", encode(payload)))


@pytest.mark.parametrize("price", ["19.99", "0.123456789012345678901234567890", "1e400", "1e-400"])
def test_dataclasses_and_models_come_out_as_they_went_in(price):
    order = Order(UUID(int=1), datetime(2027, 1, 3, tzinfo=UTC), [Line(Decimal(price), 10**30)])
    payment = Payment(cardId=UUID(int=2), amount=Decimal(price))
    assert read(Order, order) == order
    assert read(Payment, payment) == payment
    assert read(Payment, {"cardId": payment.card_id, "amount": Decimal(price)}) == payment


def test_a_rejection_says_where_and_why_without_values():
    with pytest.raises(Reject, match=r"not a valid Order: id: Field required.*lines\.0\.count: .*integer"):
        read(Order, {"lines": [{"price": 1, "count": "many"}]})
    with pytest.raises(Reject) as rejection:
        read(Payment, {"cardId": "§", "amount": "§", "fees": {"§": "§"}, "note": "§", "§": 1})
    reason = str(rejection.value)
    assert "§" not in reason
    assert all(place in reason for place in ("cardId: ", "amount: ", "fees.*: ", "note: "))
    assert rejection.value.__suppress_context__


def test_a_binary_payload_is_rejected():
    with pytest.raises(Reject, match="binary"):
        payload_reader(Line)(Message("t", b'{"price": 1, "count": 1}', binary=True))


@pytest.mark.parametrize("annotation", [Message, dict, list[Line], None, "Line"])
def test_other_annotations_have_no_reader(annotation):
    assert payload_reader(annotation) is None


def test_a_type_that_cannot_be_validated_fails_at_once(monkeypatch):
    @dataclass
    class Dangling:
        part: "Missing"  # noqa: F821

    with pytest.raises(RelayError, match=r"Dangling.*Missing"):
        payload_reader(Dangling)
    monkeypatch.setitem(sys.modules, "pydantic", None)
    with pytest.raises(RelayError, match=r"\[pydantic\]"):
        payload_reader(Line)
