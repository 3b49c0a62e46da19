"""All that a source implements. Storing, back-off and back-pressure are the reader's work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar
from uuid import UUID

from relay.store.database import Database

FETCH_SECONDS = 0.25


@dataclass(slots=True)
class Incoming:
    """A message as its sender wrote it. Its text may be anything, since `rows.py` makes it fit to store."""

    topic: str | bytes | None
    body: bytes
    key: str | bytes | None = None
    headers: Mapping[Any, object] = field(default_factory=dict)
    upstream_id: str | bytes | None = None
    identity: object = None
    """What a repeat has too, where that is more than `upstream_id`."""
    id: UUID | None = None
    """Where the message is to keep an id that it has."""
    binary: bool = False
    """Whether the body is known not to be JSON."""
    fault: str | None = None
    """Why it must be kept among the refused."""
    receipt: Any = None
    """Whatever the source needs in order to acknowledge it."""


@dataclass(frozen=True)
class SourceOptions:
    enabled: bool = True


class Source:
    """Any exception closes the source, and it is opened again after a back-off."""

    Options: ClassVar[type[Any]] = SourceOptions
    has_secret_address: ClassVar[bool] = False
    takes_requests: ClassVar[bool] = False

    one_reader = False
    """Whether order needs one host to read it while the others stand by."""
    usurped_at: float | None = None
    """When this reader took over from one that never let go, and that may still hold messages."""
    counts_returns = False
    """Whether the sender may drop a message that is handed back often, as a quorum queue does."""
    max_backlog: int | None = None
    fixed_topic: str | None = None
    """The topic of all its messages, if they have the same."""

    def __init__(self, name: str, address: str, options: Any) -> None:
        """Check the settings, raising ValueError. Runs in every process, so connect in `open`."""
        self.name = name
        self.options = options

    async def is_empty(self, database: Database) -> bool:
        """For `--until-empty`, which waits only for a source that can tell."""
        return True

    async def check(self, database: Database) -> None:
        """Raise RelayError for what should keep the host from starting."""

    async def open(self, database: Database) -> None:
        raise NotImplementedError

    async def fetch(self, most: int) -> list[Incoming]:
        """The next messages in order, or none after a short wait."""
        raise NotImplementedError

    async def fetch_last(self) -> list[Incoming]:
        """Before a rest: asks for no more, and returns what should be stored rather than handed back."""
        return []

    def row(self, message: Incoming) -> dict[str, Any]:
        """The message as `receive` in `sql/functions` takes it."""
        raise NotImplementedError

    async def store(self, database: Database, messages: Sequence[Incoming], rows: bytes) -> list[str]:
        """Commits the rows, and returns the reason for each that was refused."""
        reasons: list[str] = (await database.one("receive", self.name, rows))[0]
        return reasons

    async def acknowledge(self, messages: Sequence[Incoming]) -> None:
        """Called with what `fetch` returned, once all of it is committed."""

    async def close(self) -> None:
        """Hands back whatever was not acknowledged. Also called when `open` has failed."""
