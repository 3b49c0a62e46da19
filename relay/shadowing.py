"""Explains a clash that Python would report as a puzzling ImportError. It cannot import `pool`."""

from importlib.util import find_spec
from pathlib import Path

from relay.errors import RelayError


def refuse_another_pool() -> None:
    """For the ways in that have the project's folder first on the path, where its own `pool.py` wins."""
    spec = find_spec("pool")
    if spec and spec.origin and not Path(spec.origin).with_name("plan.py").exists():
        place = spec.origin.removesuffix("__init__.py")
        raise RelayError(
            f"{place} hides the package pool, which the host needs. Rename it, or move it into a package."
        )
