"""What a worker claims next, for any state that it can be in."""

from hypothesis import given
from hypothesis import strategies as st

from relay.store.claimed_runs import BYTES_A_READ
from relay.worker.planning import MOST_BYTES_HELD, OWN_BYTES, OutboxState, Plan, RouteState, next_claim


@st.composite
def route_states(draw, route):
    slots, holding = draw(st.integers(1, 10_000)), draw(st.booleans())
    in_flight = draw(st.integers(0, slots * holding))
    return RouteState(
        route,
        slots,
        free_slots=draw(st.integers(0, slots - in_flight)),
        may_have_work=draw(st.booleans()),
        holding=holding,
        in_flight=in_flight,
        startable=draw(st.integers(0, 20_000 * holding)),
        rate=draw(st.floats(0, 1e7)),
        most_ahead=draw(st.integers(0, 8192)),
        message_bytes=draw(st.integers(0, 17 << 20)),
        bytes_held=draw(st.sampled_from([0, OWN_BYTES - 1, OWN_BYTES, MOST_BYTES_HELD])) * holding,
        allowed=draw(st.sampled_from([None, None, 0, 1])),
    )


workers = st.tuples(route_states(0), route_states(1), route_states(2))
outboxes = st.builds(OutboxState, st.integers(64, 16384), *[st.booleans()] * 4)
horizons = st.floats(0.08, 0.5)
QUIET = OutboxState(1024, may_have_work=False)


def test_a_limited_tenant_gives_several_rounds_only_if_they_will_start_in_time():
    def rounds(in_flight, seconds_each):
        route = RouteState(
            1, 5000, 256, in_flight=in_flight, rate=in_flight / seconds_each, limits_tenants=True
        )
        [ask] = next_claim([route], OutboxState(64), 0.08).asks
        return max(ask.wanted // ask.slots, 1)

    assert [rounds(200, seconds) for seconds in (0.001, 0.05, 0.3)] == [8, 3, 1]


@given(workers, outboxes, horizons)
def test_a_claim_is_no_more_than_can_start_soon_and_fits_in_memory(routes, outbox, horizon):
    for ask in (next_claim(routes, outbox, horizon) or Plan([])).asks:
        route = routes[ask.route]
        assert ask.wanted > 0
        assert 0 < ask.slots <= route.slots
        if route.allowed is not None:
            assert ask.wanted <= min(route.allowed, route.free_slots)
            continue
        assert ask.wanted + route.startable <= route.free_slots + min(route.rate * horizon, route.most_ahead)
        assert ask.wanted == 1 or ask.wanted * route.message_bytes <= BYTES_A_READ
        assert route.bytes_held < OWN_BYTES or sum(each.bytes_held for each in routes) < MOST_BYTES_HELD


@given(workers, outboxes, horizons)
def test_a_free_slot_is_filled_whatever_the_other_routes_and_the_outbox_do(routes, outbox, horizon):
    hungry = RouteState(0, slots=4, free_slots=1, holding=routes[0].holding)
    assert next_claim([hungry, *routes[1:]], outbox, horizon).asks[0].route == 0


@given(workers, outboxes, horizons)
def test_a_failing_intake_is_left_alone_while_it_backs_off(routes, outbox, horizon):
    assert not (next_claim(routes, outbox._replace(is_backing_off=True), horizon) or Plan([])).intake_size


@given(workers, outboxes, horizons)
def test_new_messages_are_taken_in_even_while_every_route_is_full(routes, outbox, horizon):
    outbox = outbox._replace(may_have_work=True, was_just_empty=False, is_backing_off=False)
    assert 0 < next_claim(routes, outbox, horizon).intake_size <= outbox.intake_size


@given(workers, horizons)
def test_a_worker_that_expects_nothing_asks_nothing(routes, horizon):
    assert next_claim([route._replace(may_have_work=False) for route in routes], QUIET, horizon) is None


@given(workers, outboxes, horizons)
def test_only_a_worker_with_nothing_else_to_do_waits_for_anothers_intake(routes, outbox, horizon):
    if any(route.holding or route.may_have_work for route in routes):
        assert not (next_claim(routes, outbox, horizon) or Plan([])).patient
    idle = [route._replace(holding=False, may_have_work=False) for route in routes]
    assert next_claim(idle, QUIET._replace(was_busy=True), horizon).patient


@given(workers, horizons)
def test_a_claim_that_is_granted_is_not_asked_for_twice(routes, horizon):
    route, claims = routes[0]._replace(may_have_work=True, allowed=None, message_bytes=250, bytes_held=0), 0
    while claims < 5 and (plan := next_claim([route], QUIET, horizon)):
        route, claims = route._replace(startable=route.startable + plan.asks[0].wanted), claims + 1
    assert claims <= 1
