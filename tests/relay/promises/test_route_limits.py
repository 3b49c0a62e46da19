"""A limited route claims ahead of its slots, and still keeps to its limits."""

from itertools import accumulate

import pytest


@pytest.mark.parametrize("key", ["NULL", "n % 50", "n"])
def test_max_in_flight_holds_over_workers_that_claim_many_messages_for_each_slot(project, db, key):
    project.app("""
    @app.handler("*", max_in_flight=5, backoff=0.01)
    async def quick_as_a_rule(message):
        note(change=1, n=message.payload)
        await asyncio.sleep(0.1 if message.payload % 200 == 0 else 0)
        note(change=-1)
        if message.payload % 97 == 0 and message.attempt == 1:
            raise ValueError
    """)
    project.start(workers=2)
    db.execute(
        f"INSERT INTO relay.outbox (topic, key, payload)"
        f" SELECT 't', {key}, to_json(n) FROM generate_series(1, 2000) n"
    )
    project.wait_until_settled()
    assert 1 < max(accumulate(note["change"] for note in project.notes())) <= 5
    assert len(project.notes(change=1)) == 2000 + 2000 // 97
