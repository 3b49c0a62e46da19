"""Imports a broker's code only when a setting names it."""

from pkgutil import resolve_name
from typing import Any

from pool.extras import how_to_install


def load(path: str, scheme: str, extra: str | None) -> Any:
    """What `MODULE:NAME` names. A missing client raises ValueError, with the command that installs it."""
    try:
        return resolve_name(path)
    except ModuleNotFoundError as error:
        if extra is None:
            raise
        raise ValueError(f"{scheme}:// needs the package {error.name}. {how_to_install(extra)}") from None
