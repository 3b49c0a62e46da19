"""A failure here prints its shrunk history as Python that replays it.

RELAY_TEST_HISTORIES sets how many are tried. With RELAY_TEST_UNSEEDED=1 they are new ones each time.
"""

import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

HISTORIES = int(os.environ.get("RELAY_TEST_HISTORIES", "120"))


@pytest.mark.timeout(300 + 2 * HISTORIES)
def test_promises_one_to_five_hold_through_any_history(machine):
    options = settings(
        max_examples=HISTORIES,
        stateful_step_count=40,
        suppress_health_check=list(HealthCheck),
        derandomize=not os.environ.get("RELAY_TEST_UNSEEDED"),
        report_multiple_bugs=False,
        phases=[Phase.generate, Phase.shrink],
    )
    run_state_machine_as_test(machine, settings=options)
