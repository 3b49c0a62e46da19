"""Sets an app up for the handlers that ask for a transaction."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from pool import StartError
from relay.options import RelayOptions
from relay.routing.features import Setup
from relay.routing.handlers import Handler, Layer
from relay.routing.routes import Route, Routing
from relay.transactions.connection_pool import ConnectionPool
from relay.transactions.connections import AsyncTransaction, Transaction
from relay.transactions.once import Once, current
from relay.transactions.pruning import with_pruning


def plug_in(setup: Setup, routing: Routing) -> Routing:
    host, options = setup.host, setup.options
    needs = {route.name: setup.asked_by(route) for route in routing.routes}
    changed = {
        route.name: _transactional(route, route.target, needs[route.name], options)
        for route in routing.routes
        if isinstance(route.target, Handler) and {Transaction, AsyncTransaction} & needs[route.name]
    }
    if not changed:
        return routing
    slots = sum(route.options.concurrency for route in changed.values())
    most_open = min(slots, options.transactions + len(changed) - 1)

    def connections() -> Iterator[ConnectionPool]:
        made = ConnectionPool(options.transactions, most_open)
        yield made
        made.close_idle()

    host.singleton(ConnectionPool, connections)
    host.scoped(Transaction, current)
    host.scoped(AsyncTransaction, current)
    return replace(
        routing,
        routes=[changed.get(route.name, route) for route in routing.routes],
        shared_connections=most_open,
        duties=with_pruning(routing.duties),
    )


def _transactional(route: Route, handler: Handler, needs: Collection[object], options: RelayOptions) -> Route:
    right, wrong = (AsyncTransaction, Transaction) if handler.is_async else (Transaction, AsyncTransaction)
    if wrong in needs:
        raise StartError(
            f"The handler {route.name} is {'async' if handler.is_async else 'a plain def'}, so it takes "
            f"relay.{right.__name__} in place of relay.{wrong.__name__}."
        )
    once = Once(route.name, route.options.timeout, options)
    # More would only queue for a connection, with their timeouts running.
    concurrency = min(route.options.concurrency, options.transactions * (handler.batch or 1))
    return replace(
        route,
        options=replace(route.options, concurrency=concurrency),
        target=handler.wrapped(Layer.TRANSACTION, once),
    )
