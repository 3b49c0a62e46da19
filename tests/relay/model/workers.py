"""Workers made of the real claims, ledgers and verdicts, which move only when a test says so."""

import orjson

from relay.store.claimed_runs import ClaimedRuns
from relay.store.claims import Ask, Claims
from relay.store.connection import Unavailable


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
            {"name": name, "topics": route.topics, "ordered": route.ordered, "dead_holds_key": route.holds}
            for name, route in routes.items()
        ]
    )


class SteppedWorker:
    def __init__(self, name, link, routes):
        self.name = name
        self.link = link
        self.claims = Claims(link, name, definitions(routes), heartbeat_timeout=15)
        self.ledgers = {route: ClaimedRuns() for route in routes}
        self.lapsed = False
        """Its lease ran out, so it starts nothing until it has joined again."""
        self.finished = set()
        """Deliveries that succeeded and that it has not tried to record."""

    async def settle(self, progress):
        await self.claims.settle(list(self.ledgers.values()), progress=progress)

    async def join(self):
        if self.claims.unsent:
            await self.settle(progress=False)
        await self.claims.join(list(self.ledgers.values()))
        for route, ledger in self.ledgers.items():
            ledger.route = self.claims.route_ids[route]
        self.lapsed = False

    async def claim(self, wanted, slots, intake, *, suspects=False):
        if self.claims.unsent:
            await self.settle(progress=False)
        if not self.claims.joined or self.lapsed:
            fault, self.link.fault = self.link.fault, None
            await self.join()
            self.link.fault = fault
        routes, suspicion = [ledger.route for ledger in self.ledgers.values()], None
        if suspects and (found := await self.claims.next_suspects(routes)):
            routes, suspicion = [found[0]], found[1]
        got = await self.claims.exchange(
            [Ask(route, wanted, slots) for route in routes], intake, 60, suspicion
        )
        for ledger in self.ledgers.values():
            ledger.add(got.runs.get(ledger.route, []))
        return bool(got.runs or got.taken or got.more or not self.claims.joined)

    def flying(self):
        return [(route, message) for route, ledger in self.ledgers.items() for message in ledger.flying]
