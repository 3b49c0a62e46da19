"""Run with: pytest examples/double_charge"""

import pytest
from billing import Gateway, careless, mended

import relay
from relay.testing import check_replay

ORDERS = [
    relay.Outgoing("order.placed", {"customer": "ada", "cents": 1200}, key="ada"),
    relay.Outgoing("order.placed", {"customer": "bo", "cents": 500}, key="bo"),
    relay.Outgoing("order.placed", {"customer": "ada", "cents": 300}, key="ada"),
]


def check(app):
    gateway = Gateway()
    with app.override(Gateway, gateway):
        check_replay(app, ORDERS, reset=gateway.clear, state=lambda: gateway.charged)


def test_the_careless_handler_charges_twice():
    with pytest.raises(AssertionError, match="again") as finding:
        check(careless)
    print(finding.value)


def test_the_mended_handler_charges_once():
    check(mended)
