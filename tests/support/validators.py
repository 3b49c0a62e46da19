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
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{program} is not installed")
