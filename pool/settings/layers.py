"""Reads each layer of settings: TOML files, `.env`, variables and flags."""

import io
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

from pool.errors import SettingsError
from pool.settings.tree import Node, nest

MAX_FILE_BYTES = 1 << 20


def read_toml(path: Path, label: str) -> Node:
    try:
        return Node.of(tomllib.loads(_read(path)), label)
    except ValueError as error:
        raise SettingsError(f"{label} is not valid TOML: {error}") from None


def read_dotenv(path: Path) -> dict[str, str]:
    if not path.is_file():  # a virtual environment is often called .env too
        return {}
    from dotenv import dotenv_values
    from dotenv.parser import parse_stream

    text = _read(path)
    for line in parse_stream(io.StringIO(text)):
        if line.error or (line.key and line.value is None and not line.key.isidentifier()):
            source = line.original.string
            number = line.original.line + source[: -len(source.lstrip())].count("\n")
            raise SettingsError(f"Line {number} of {path} is not NAME=value. Check its quotes.")
    return {name: value for name, value in dotenv_values(stream=io.StringIO(text)).items() if value}


class Variables:
    """The variables of one source. An empty one counts as not set, as Compose and CI files intend."""

    def __init__(self, values: Mapping[str, str], source: str = "") -> None:
        self._values = {name.upper(): value for name, value in sorted(values.items(), reverse=True) if value}
        self._suffix = f" in {source}" if source else ""

    def get(self, name: str) -> str | None:
        return self._values.get(name.upper())

    def fallbacks(self, names: Mapping[str, str]) -> Iterator[Node]:
        for path, name in names.items():
            if self.get(name):
                yield nest(path.split("."), self._node(name))

    def prefixed(self, prefix: str) -> Iterator[Node]:
        for name in sorted(self._values):  # a whole table comes before the values inside it
            if name.startswith(prefix):
                yield nest(name.removeprefix(prefix).lower().split("__"), self._node(name), spelt=False)

    def _node(self, name: str) -> Node:
        return Node.of(self.get(name), name + self._suffix, variable=True)


def flags(overrides: Mapping[str, object]) -> Iterator[Node]:
    for path, value in overrides.items():
        if value is not None:
            yield nest(path.split("."), Node.of(value, "command line"))


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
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
