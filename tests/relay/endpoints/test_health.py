from relay.destinations.http import HttpError
from relay.endpoints.health import LONGEST_BACKOFF, STRIKES, Health
from relay.errors import SlowDown, Unreachable
from relay.options import RouteOptions


def fail(health, error=None, *, attempt=1, now=0.0):
    health.fail(error or HttpError(), attempt, RouteOptions(), now, chance=0)
    return health.held_until - now


def test_only_many_first_attempts_in_a_row_back_an_endpoint_off():
    health = Health()
    for _ in range(3):
        assert not any(fail(health) for _ in range(STRIKES - 1))
        assert not any(fail(health, attempt=2) for _ in range(100))
        health.succeed()
    assert [fail(health) for _ in range(STRIKES)][-2:] == [0, 1]


def test_failed_probes_double_the_wait_and_requests_in_flight_together_count_once():
    health = Health()
    assert [fail(health, Unreachable()) for _ in range(8)] == [1] * 8
    assert [fail(health, now=health.held_until) for _ in range(3)] == [2, 4, 8]
    assert fail(health, attempt=5, now=health.held_until) == 8
    assert [fail(health, now=health.held_until) for _ in range(20)][-1] == LONGEST_BACKOFF


def test_retry_after_is_obeyed_whatever_else_comes_back():
    health = Health()
    assert fail(health, SlowDown(after=600)) == fail(health, SlowDown(after=1)) == 600
    health.succeed()
    assert health.held_until == 600
    assert fail(health, SlowDown(), now=600) == 1
