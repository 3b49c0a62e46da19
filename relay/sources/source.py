"""All that a broker's source implements. Storing, back-off and back-pressure are the reader's work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pool import current
from relay.destinations.addresses import canonical
from relay.sources.rows import Incoming, RowMaker
from relay.store.database import Database

FETCH_SECONDS = 0.25
CONNECT_SECONDS = 10.0
BYTES_IN_HAND = 16_000_000
"""About the most that one `fetch` returns, and the most that a source reads ahead."""


@dataclass(frozen=True)
class SourceOptions:
    enabled: bool = True
    topic: str | None = None
    key: str = "{key}"
    dedupe: bool = True
    max_backlog: int = 100_000


class Source:
    """Any exception closes the source, and it is opened again after a back-off."""

    Options: ClassVar[type[Any]] = SourceOptions
    kind: ClassVar[str]
    has_secret_address: ClassVar[bool] = False
    takes_requests: ClassVar[bool] = False

    one_reader = False
    """Whether order needs one host to read it while the others stand by."""
    usurped_at: float | None = None
    """When this reader took over from one that never let go, and that may still hold messages."""
    counts_returns = False
    """Whether the sender may drop a message that is handed back often, as a quorum queue does."""
    trouble: str | None = None
    """Why nothing can be read, where the client goes on trying by itself and so nothing is raised."""

    def __init__(self, name: str, address: str, options: Any) -> None:
        """Check the settings, raising ValueError. Runs in every process, so connect in `open`."""
        if not 0 < options.max_backlog <= 1_000_000_000:
            raise ValueError("max_backlog must be 1 to 1,000,000,000")
        self.name, self.address, self.options = name, address, options
        topic = name if options.topic is None else options.topic
        self.rows = RowMaker(name, topic, options.key, dedupe=options.dedupe)
        self.losses: list[str] = []
        """What the broker has deleted before it was read. The reader reports each, and removes it."""

    def settings_now(self) -> tuple[str, Any]:
        """The address and the options as their files have them now, for a new connection."""
        return canonical(current(self.address)), current(self.options)

    async def open(self, database: Database) -> None:
        raise NotImplementedError

    async def fetch(self, most: int) -> list[Incoming]:
        """The next messages in order, or none after a short wait."""
        raise NotImplementedError

    async def fetch_last(self) -> list[Incoming]:
        """Before a rest: asks for no more, and returns what should be stored rather than handed back."""
        return []

    async def acknowledge(self, messages: Sequence[Incoming]) -> None:
        """Called with what `fetch` returned, once all of it is committed."""

    async def waiting(self) -> int | None:
        """About how many messages the broker still has, if it will say. Asked every few seconds."""
        return None

    async def close(self) -> None:
        """Hands back whatever was not acknowledged. Also called when `open` has failed."""
