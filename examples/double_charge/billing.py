"""Two handlers for the same job. One charges twice when a message is repeated."""

import relay


class Gateway:
    """Stands for a payment provider, which ignores a request whose idempotency key it has seen."""

    def __init__(self) -> None:
        self.charged: dict[str, int] = {}
        self._seen: set[str] = set()

    def charge(self, customer: str, cents: int, idempotency_key: str | None = None) -> None:
        if idempotency_key in self._seen:
            return
        if idempotency_key:
            self._seen.add(idempotency_key)
        self.charged[customer] = self.charged.get(customer, 0) + cents

    def clear(self) -> None:
        self.charged.clear()
        self._seen.clear()


careless, mended = relay.App(), relay.App()
careless.singleton(Gateway)
mended.singleton(Gateway)


@careless.handler("order.placed")
def charge(message: relay.Message, gateway: Gateway) -> None:
    gateway.charge(message.payload["customer"], message.payload["cents"])


@mended.handler("order.placed")
def charge_once(message: relay.Message, gateway: Gateway) -> None:
    # A message's id is the same on every repeat.
    gateway.charge(message.payload["customer"], message.payload["cents"], idempotency_key=str(message.id))
