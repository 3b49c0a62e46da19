"""The releases that users have, taken from git."""

import io
import os
import subprocess
import tarfile

from tests.support.validators import ROOT, go_without, validator

COMMITS = {1: "1ebabb9253b153be72e2ad7e0dfd46bb8b386dda"}
"""By schema version."""


def install(version, folder):
    """Lays a release out as its wheel does, and returns the variables that make Python import it."""
    command = [
        validator("git"),
        "-c",
        f"safe.directory={ROOT}",
        "archive",
        COMMITS[version],
        "relay",
        "pool",
        "sql",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    if done.returncode:
        go_without(f"git has no history back to version {version} here: {done.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    (folder / "sql").rename(folder / "relay" / "sql")
    return {"PYTHONPATH": os.fspath(folder)}
