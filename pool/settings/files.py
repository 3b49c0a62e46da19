"""Reads the files that settings come from, and notices when one of them changes."""

import threading
from concurrent.futures import Future
from pathlib import Path

from pool.errors import SettingsError

MAX_FILE_BYTES = 1 << 20
PIPE_PATIENCE = 30.0
"""A password manager may first ask its user to unlock it."""

piped: dict[Path, bytes] = {}
"""What named pipes held. Two readers would each get a part, so a host reads once and tells its children."""


class Files:
    def __init__(self) -> None:
        self._versions: dict[Path, object] = {}

    def exists(self, path: Path) -> bool:
        """A folder does not count: a virtual environment is often called .env too."""
        self._follow(path)
        return path.absolute() in piped or (path.exists() and not path.is_dir())

    def read(self, path: Path) -> str:
        self._follow(path)
        try:
            is_pipe = path.absolute() in piped or path.is_fifo()
            content = _read_pipe(path.absolute()) if is_pipe else _read_bytes(path)
        except OSError as error:
            raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
        if len(content) > MAX_FILE_BYTES:
            raise SettingsError(f"{path} is over 1 MB, which is too large for a settings file.")
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = None
        if text is None or "\0" in text:
            raise SettingsError(f"{path} is not UTF-8 text. Save it as UTF-8.")
        return text

    def changed(self) -> bool:
        """Whether any has been written, replaced, made or removed since it was read or last asked about."""
        now = {path: _version(path) for path in list(self._versions)}
        changed = not now.items() <= self._versions.items()
        self._versions |= now
        return changed

    def _follow(self, path: Path) -> None:
        self._versions.setdefault(path.absolute(), _version(path))


def _version(path: Path) -> object:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return None if path.is_fifo() else (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_FILE_BYTES + 1)


def _read_pipe(path: Path) -> bytes:
    """Opening a pipe waits for a writer, so a thread does it."""
    content: Future[bytes] = Future()

    def read() -> None:
        try:
            content.set_result(_read_bytes(path))
        except OSError as error:
            content.set_exception(error)

    if path not in piped:
        threading.Thread(target=read, name="settings pipe", daemon=True).start()
        try:
            piped[path] = content.result(PIPE_PATIENCE)
        except TimeoutError:
            raise SettingsError(
                f"{path} is a named pipe, and nothing wrote to it in {PIPE_PATIENCE:g} s. "
                "Start or unlock the program that serves it."
            ) from None
    return piped[path]
