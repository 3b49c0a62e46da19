"""When a worker asks the database about an endpoint."""

import asyncio

from relay.endpoints import directory
from relay.endpoints.link import Link
from relay.message import Message
from relay.options import RelayOptions


class CountingLink(Link):
    statements = 0

    async def run(self, *arguments, **options):
        self.statements += 1
        return await super().run(*arguments, **options)


async def test_one_look_up_serves_a_claim_s_copies_but_no_retry_and_no_later_copy(customers, monkeypatch):
    monkeypatch.setattr(directory, "FRESH_FOR", 600)
    id = str(customers.add("a"))
    customers.send(1, 2)
    customers.fan_out()
    [(last,)] = customers.project.db.execute("SELECT max(seq) FROM relay.message")
    known = directory.Directory(link := CountingLink(RelayOptions(database_url=customers.url), "customers"))
    known.expect(id, Message("test", b"1", seq=last - 1))
    await asyncio.sleep(0)  # so that it is under way
    counts = []
    for seq, attempt in (last - 1, 1), (last, 1), (last, 2), (last + 1, 1):
        assert (await known.look_up(id, Message("test", b"1", seq=seq, attempt=attempt))).id == id
        counts.append(link.statements)
    known.close()
    assert counts == [1, 1, 2, 3]
