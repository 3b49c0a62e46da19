"""Workers made of the real planning, claims and verdicts, which move only when a test says so."""

import orjson

from relay.store.claimed_runs import ClaimedRuns
from relay.store.claims import Claims
from relay.store.connection import Unavailable
from relay.worker.planning import OutboxState, RouteState, next_claim


class Link:
    """A connection that can lose a reply, or hold a call back until after its caller has given up."""

    def __init__(self, database, late_calls):
        self.database = database
        self.late_calls = late_calls
        self.fault = None
        self._applied = None

    def was_applied(self, settlement):
        return settlement is not None and settlement.token == self._applied

    async def one(self, *call):
        fault, self.fault = self.fault, None
        if fault == "late":
            self.late_calls.append(call)
        else:
            row = await self.database.one(*call)
            self._applied = call[2] if call[0] == "settle" else self._applied
        if fault:
            raise Unavailable(fault)
        return row


def definitions(routes):
    return orjson.dumps(
        [
            {"name": name, "topics": r.topics, "ordered": r.ordered, "dead_holds_key": r.holds, **r.limits}
            for name, r in routes.items()
        ]
    )


class SteppedWorker:
    def __init__(self, name, link, routes):
        self.name = name
        self.link = link
        self.claims = Claims(link, name, definitions(routes), heartbeat_timeout=15)
        self.in_hand = {route: ClaimedRuns() for route in routes}
        self.lapsed = False
        """Its lease ran out, so it starts nothing until it has joined again."""
        self.finished = set()
        """Deliveries that succeeded and that it has not tried to record."""

    async def settle(self, progress):
        await self.claims.settle(list(self.in_hand.values()), progress=progress)

    async def join(self):
        if self.claims.unsent:
            await self.settle(progress=False)
        await self.claims.join(list(self.in_hand.values()))
        for route, claimed in self.in_hand.items():
            claimed.route = self.claims.route_ids[route]
        self.lapsed = False

    async def claim(self, slots, ahead, intake, *, suspects=False):
        """Asks for what the real worker would, with `slots` to fill and a pace that takes it `ahead`."""
        if self.claims.unsent:
            await self.settle(progress=False)
        if not self.claims.joined or self.lapsed:
            fault, self.link.fault = self.link.fault, None
            await self.join()
            self.link.fault = fault
        states = [_state(claimed, slots, ahead) for claimed in self.in_hand.values()]
        asks, intake, patient = next_claim(states, OutboxState(intake), horizon=1)
        suspicion = None
        if suspects and (found := await self.claims.next_suspects([ask.route for ask in asks])):
            asks, suspicion = [ask for ask in asks if ask.route == found[0]], found[1]
        got = await self.claims.exchange(asks, intake, 60, suspicion, patient=patient)
        assert not got.intake_error, got.intake_error
        for claimed in self.in_hand.values():
            claimed.add(got.runs.get(claimed.route, []))
        return bool(got.runs or got.taken or got.more or not self.claims.joined)

    def flying(self):
        return [(route, message) for route, claimed in self.in_hand.items() for message in claimed.flying]

    def unstarted(self):
        return [message for claimed in self.in_hand.values() for run in claimed.runs for message in run.todo]

    def owns(self, route, message):
        claimed = self.in_hand[route]
        return not self.lapsed and claimed.flying[message] in claimed.runs


def _state(claimed, slots, ahead):
    return RouteState(
        claimed.route,
        slots,
        free_slots=max(slots - len(claimed.flying), 0),
        holding=bool(claimed.runs),
        in_flight=len(claimed.flying),
        startable=claimed.startable(),
        rate=ahead,
    )
