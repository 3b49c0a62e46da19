"""Answers requests from a RabbitMQ queue. `ask.py` is a client.

With DATABASE_URL set, run in this folder: relay migrate && relay run
"""

from dataclasses import dataclass

import relay

app = relay.App()


@dataclass(frozen=True)
class Parcel:
    grams: int


@app.handler("quote.asked")
async def quote(parcel: Parcel) -> dict[str, int]:
    return {"cents": 500 + parcel.grams // 10}
