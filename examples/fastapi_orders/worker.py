from collections.abc import AsyncIterator

from orders import Invoice, OrderPlaced, sessions
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncSession

import relay

app = relay.App()


async def open_session() -> AsyncIterator[AsyncSession]:
    async with sessions() as session:
        yield session


app.scoped(AsyncSession, open_session)  # one for each message


@app.handler("order.placed", concurrency=5)  # as many as the engine's pool holds
async def write_invoice(placed: OrderPlaced, session: AsyncSession) -> None:
    # A message can come twice, so a second run has to change nothing.
    await session.execute(insert(Invoice).values(placed.model_dump()).on_conflict_do_nothing())
    await session.commit()
