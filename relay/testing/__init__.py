"""Tools for testing applications and destinations. `docs/testing.md` describes them.

Every pytest run imports this package for its plugin, so names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relay.testing.databases import throwaway_database as throwaway_database
    from relay.testing.outbox import DeadLetter as DeadLetter
    from relay.testing.outbox import Outbox as Outbox
    from relay.testing.replay import check_replay as check_replay
    from relay.testing.worker import Attempt as Attempt

_HOMES = {
    "Attempt": "worker",
    "DeadLetter": "outbox",
    "Outbox": "outbox",
    "check_replay": "replay",
    "throwaway_database": "databases",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'relay.testing' has no attribute {name!r}")
    return getattr(import_module(f"relay.testing.{_HOMES[name]}"), name)
