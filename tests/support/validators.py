import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def validator(program):
    """The path of a program that checks a file. CI may not go without one."""
    if path := shutil.which(program, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"):
        return path
    return go_without(f"{program} is not installed")


def fetched(name):
    """A file or folder that tests/deploy/install-validators fetches."""
    path = ROOT / ".validators_cache" / name
    return path if path.exists() else go_without(f"{name} is missing: run tests/deploy/install-validators")


def go_without(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
