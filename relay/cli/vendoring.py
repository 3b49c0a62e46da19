"""Packs the running copy of outbox-relay as a wheel, for a new project to install.

The package is not on PyPI, and the folder or private repository that it came from is out of reach
of a Docker build or a Heroku push.
"""

import base64
import hashlib
import zipfile
from collections.abc import Iterator
from importlib import metadata, resources
from pathlib import Path

_WHEEL = "Wheel-Version: 1.0\nGenerator: relay new\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheel(folder: Path) -> Path:
    distribution = metadata.distribution("outbox-relay")
    stem = f"outbox_relay-{distribution.version}"
    described = {
        "METADATA": distribution.read_text("METADATA") or distribution.read_text("PKG-INFO"),
        "entry_points.txt": distribution.read_text("entry_points.txt"),
        "licenses/LICENSE": distribution.read_text("licenses/LICENSE"),
        "WHEEL": _WHEEL,
    }
    files = dict(_package_files())
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in described.items() if text}
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[record] = "".join([*lines, f"{record},,\n"]).encode()
    wheel = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return wheel


def _package_files() -> Iterator[tuple[str, bytes]]:
    for package in ("pool", "relay", "relay.sql"):  # in a checkout, the last lies outside relay/
        folder = Path(str(resources.files(package)))
        for file in sorted(folder.rglob("*")):
            parts = file.relative_to(folder).parts
            if file.is_file() and not any(part.startswith((".", "__pycache__")) for part in parts):
                yield "/".join((*package.split("."), *parts)), file.read_bytes()


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
