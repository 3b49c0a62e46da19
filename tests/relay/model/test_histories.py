"""A failure here prints its shrunk history as Python that replays it. RELAY_TEST_HISTORIES sets how many."""

import asyncio
import os
from types import SimpleNamespace

import psycopg
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from relay.store.connection import Unavailable
from relay.store.database import Database
from relay.store.sql_files import fill, functions
from tests.relay.model.machine import Relay

HISTORIES = int(os.environ.get("RELAY_TEST_HISTORIES", "150"))


@pytest.fixture
def machine(database_url, db):
    with asyncio.Runner() as loop, psycopg.connect(database_url) as one, psycopg.connect(database_url) as two:
        database = Database(database_url, "relay", timeout=60)
        run = loop.get_loop().run_until_complete
        Relay.rig = SimpleNamespace(run=run, db=db, database=database, producers=[one, two])
        yield Relay
        database.close()


def search(machine, histories, **options):
    options = settings(
        max_examples=histories, stateful_step_count=40, suppress_health_check=list(HealthCheck), **options
    )
    run_state_machine_as_test(machine, settings=options)


@pytest.mark.timeout(120 + HISTORIES)
def test_promises_one_to_five_hold_through_any_history(machine):
    search(machine, HISTORIES)


PLANTED = {
    "fence": ("AND worker = me AND token = s.token FOR UPDATE", "FOR UPDATE"),
    "order": ("SELECT base + n, lane_for", "SELECT base + cardinality(places) + 1 - n, lane_for"),
    "second lone message": (
        "OR EXISTS (SELECT FROM lone_before(",
        "OR false AND EXISTS (SELECT FROM lone_before(",
    ),
    "run ahead of a lone message": ("IF lone_range IS NOT NULL THEN", "IF false THEN"),
    "reaper": ("PERFORM release(who, '{}');", "NULL;"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(machine, db, fault):
    sound, broken = PLANTED[fault]
    [text] = [text for text in functions() if sound in text]
    db.execute(fill(text.replace(sound, broken), "relay"))
    # A settle that is applied twice may run into a primary key before the model sees it.
    with pytest.raises((AssertionError, Unavailable), match=r"Promise \d|duplicate key") as caught:
        search(machine, 1000, phases=[Phase.generate], report_multiple_bugs=False)
    print(fault, "was caught by", caught.value)
