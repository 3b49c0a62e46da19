"""All that a destination implements. Order, retries, deadlines and back-off are the relay's work."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from relay.message import Message
from relay.options import RouteOptions


@dataclass(frozen=True)
class NoOptions:
    pass


class Destination:
    """Implement `send`, or set `batch_size` and implement `send_batch`.

    Return only on the destination's own acknowledgement. Any exception fails the attempt;
    those in `relay.errors` say more. A call past the route's `timeout` is
    cancelled, and must then leave nothing behind that could still overtake a later message.
    """

    Options: ClassVar[type[Any]] = NoOptions
    """A frozen dataclass of the further settings that a route to this destination takes."""

    concurrency: ClassVar[int] = RouteOptions.concurrency
    """The route's default for messages in flight in each worker."""

    batch_size: int = 1
    """The most messages that one `send_batch` is given. Calls overlap, up to the route's concurrency."""

    keeps_order: bool = False
    """Whether a batch may hold several messages of a key: none ever arrives after an earlier one failed."""

    reports_early: bool = False
    """Whether `send_batch` calls `report`, so that a slow message holds up no other of its batch."""

    report: Callable[[Message, BaseException | None], None] = staticmethod(lambda message, result: None)
    """Settles one message of a running `send_batch` now, and frees its slot. Call it on the event loop.

    The relay sets this. `send_batch` still returns every result, and the first for each message stands.
    """

    fails_as_a_whole: ClassVar[bool] = True
    """False where messages go to independent receivers: the route then never backs off for their failures."""

    def __init__(self, name: str, route: RouteOptions, options: Any) -> None:
        """Check the settings, raising ValueError. Runs in every process, so connect on first use."""
        self.name = name
        self.route = route
        self.options = options

    def expect(self, messages: Iterable[Message]) -> None:
        """Is shown the first message of each run just claimed, to begin fetching what it will need."""

    async def send(self, message: Message) -> object:
        raise NotImplementedError

    async def send_batch(self, messages: Sequence[Message]) -> Sequence[BaseException | None]:
        """One result for each message, None where it was acknowledged. Raising fails them all."""
        raise NotImplementedError

    async def close(self) -> None:
        """Release connections. Called once, whether or not anything was sent."""
