import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OFF_THE_PATH = ["/usr/lib/rabbitmq/bin", "/usr/sbin", "/usr/lib/systemd"]


def validator(program):
    """The path of an optional program. RELAY_TEST_PROGRAMS names the only folders to look in."""
    usual = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], *OFF_THE_PATH])
    path = shutil.which(program, path=os.environ.get("RELAY_TEST_PROGRAMS", usual))
    return path or go_without(f"{program} is not installed")


def fetched(name):
    """A file or folder that tests/deploy/install-validators fetches."""
    path = ROOT / ".validators_cache" / name
    return path if path.exists() else go_without(f"{name} is missing: run tests/deploy/install-validators")


def go_without(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
