"""Imports a broker's code only when a setting names it."""

from pkgutil import resolve_name
from typing import Any


def load(path: str, scheme: str, extra: str | None) -> Any:
    """What `MODULE:NAME` names. A missing client raises ValueError, with the command that installs it."""
    try:
        return resolve_name(path)
    except ModuleNotFoundError as error:
        if extra is None:
            raise
        raise ValueError(
            f"{scheme}:// needs the package {error.name}. Run: pip install 'outbox-relay[{extra}]'"
        ) from None
