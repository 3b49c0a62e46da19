from decimal import Decimal

from fastapi import FastAPI, HTTPException
from orders import Invoice, Order, OrderPlaced, sessions
from pydantic import BaseModel, Field

import relay

api = FastAPI()


class NewOrder(BaseModel):
    total: Decimal = Field(gt=0, max_digits=12, decimal_places=2)


@api.post("/orders", status_code=201)
async def place(new: NewOrder) -> dict[str, int]:
    async with sessions.begin() as session:
        order = Order(total=new.total)
        session.add(order)
        await session.flush()  # gives the order its id
        await relay.aenqueue(
            session, "order.placed", OrderPlaced(order_id=order.id, total=order.total), key=order.id
        )
    return {"id": order.id}


@api.get("/orders/{order_id}/invoice")
async def invoice(order_id: int) -> dict[str, Decimal]:
    async with sessions() as session:
        if found := await session.get(Invoice, order_id):
            return {"total": found.total}
    raise HTTPException(404, "No invoice yet")
