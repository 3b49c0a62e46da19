"""Reads each layer of settings, and merges them: TOML files, `.env`, variables and flags."""

import io
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

from pool.errors import SettingsError
from pool.redaction import printable
from pool.settings.files import Files
from pool.settings.tree import DEFAULT, Layer, Node, join, nest

_REFERENCE = re.compile(r"\$(\$)?\{(?:([A-Za-z_]\w*)(?::-([^}]*))?\})?")
_EXPANDED = (Layer.PLATFORM, Layer.TOML, Layer.ENVIRONMENT_TOML, Layer.VARIABLES)


@dataclass(frozen=True)
class Sources:
    """Where a host's settings are."""

    prefix: str
    root: Path
    toml: Path
    toml_is_required: bool
    variables: Mapping[str, str]
    overrides: Mapping[str, object]
    fallbacks: Mapping[str, str]

    def merge(self, files: Files) -> tuple[str, Node, list[Path]]:
        """The environment's name, the tree, and the files that were read."""
        dotenv_file = self.root / ".env"
        has_dotenv = files.exists(dotenv_file)
        in_dotenv = self._read_dotenv(files.read(dotenv_file), dotenv_file) if has_dotenv else {}
        dotenv, process = _Variables(in_dotenv, " in .env"), _Variables(self.variables)
        read = [self.toml] if files.exists(self.toml) or self.toml_is_required else []
        lower = [
            *_at(Layer.PLATFORM_DOTENV, dotenv.fallbacks(self.fallbacks)),
            *_at(Layer.PLATFORM, process.fallbacks(self.fallbacks)),
            *_at(Layer.TOML, (_read_toml(files, file) for file in read)),
        ]
        upper = [
            *_at(Layer.DOTENV, dotenv.prefixed(self.prefix)),
            *_at(Layer.VARIABLES, process.prefixed(self.prefix)),
            *_at(Layer.FLAGS, _flags(self.overrides)),
        ]
        environment = _environment([*lower, *upper])
        overlay = self.toml.with_name(f"{self.toml.stem}.{environment}{self.toml.suffix}")
        if files.exists(overlay):
            read.append(overlay)
            lower += _at(Layer.ENVIRONMENT_TOML, [_read_toml(files, overlay)])
        tree = reduce(Node.under, [*lower, *upper], Node(DEFAULT))
        _expand(tree, "", lambda name: self.variables.get(name) or in_dotenv.get(name))
        return environment, tree, [*read, dotenv_file] if has_dotenv else read

    def _read_dotenv(self, text: str, path: Path) -> dict[str, str]:
        from dotenv import dotenv_values
        from dotenv.parser import parse_stream

        above = {name for name, value in os.environ.items() if value}
        for line in parse_stream(io.StringIO(text)):
            source = line.original.string
            number = line.original.line + source[: -len(source.lstrip())].count("\n")
            if line.error or (line.key and line.value is None and not line.key.isidentifier()):
                raise SettingsError(f"Line {number} of {path} is not NAME=value. Check its quotes.")
            is_ours = (line.key or "").upper().startswith((self.prefix, *self.fallbacks.values()))
            for found in _REFERENCE.finditer(line.value or "") if is_ours else ():
                if found[2] and found[3] is None and found[2] not in above:  # dotenv would put in nothing
                    raise SettingsError(
                        f"Line {number} of {path} uses {found[0]}, which is not set above it."
                    )
            if line.key and line.value:
                above.add(line.key)
        return {name: value for name, value in dotenv_values(stream=io.StringIO(text)).items() if value}


class _Variables:
    """The variables of one source. An empty one counts as not set, as Compose and CI files intend."""

    def __init__(self, values: Mapping[str, str], suffix: str = "") -> None:
        self._values = {name.upper(): value for name, value in sorted(values.items(), reverse=True) if value}
        self._suffix = suffix

    def fallbacks(self, names: Mapping[str, str]) -> Iterator[Node]:
        for path, name in names.items():
            for ending in ("", "_file"):
                if (variable := (name + ending).upper()) in self._values:
                    yield nest((path + ending).split("."), self._node(variable))

    def prefixed(self, prefix: str) -> Iterator[Node]:
        for name in sorted(self._values):  # a whole table comes before the values inside it
            if name.startswith(prefix):
                yield nest(name.removeprefix(prefix).lower().split("__"), self._node(name), spelt=False)

    def _node(self, name: str) -> Node:
        return Node.of(self._values[name], name + self._suffix, variable=True)


def _at(layer: Layer, trees: Iterable[Node]) -> Iterator[Node]:
    for tree in trees:
        tree.place_in(layer)
        yield tree


def _read_toml(files: Files, path: Path) -> Node:
    try:
        return Node.of(tomllib.loads(files.read(path)), path.name)
    except ValueError as error:
        raise SettingsError(f"{path.name} is not valid TOML: {error}") from None


def _flags(overrides: Mapping[str, object]) -> Iterator[Node]:
    for path, value in overrides.items():
        if value is not None:
            yield nest(path.split("."), Node.of(value, "command line"))


def _environment(layers: list[Node]) -> str:
    for layer in reversed(layers):
        if node := layer.child("environment"):
            if not (isinstance(node.value, str) and re.fullmatch(r"[\w-]{1,64}", node.value.strip())):
                raise SettingsError(printable(f"environment must be a name such as staging ({node.origin})."))
            return node.value.strip().lower()
    return "production"


def _expand(node: Node, path: str, look_up: Callable[[str], str | None]) -> None:
    """Puts variables in place of `${NAME}`. It follows the merge, so an overruled value needs none."""

    def substitute(found: re.Match[str]) -> str:
        escaped, name, default = found.groups()
        if escaped:
            return found[0][1:]
        if name and (value := look_up(name) or default) is not None:
            return value
        if not name and node.variable:  # a generated password may hold ${
            return found[0]
        problem = f"uses ${{{name}}}, which is not set" if name else "has a ${ that is not ${NAME}"
        raise SettingsError(printable(f"{path} {problem} ({node.origin}). For a literal ${{, write $${{."))

    def expanded(value: object) -> object:
        if isinstance(value, list):
            return [expanded(item) for item in value]
        if isinstance(value, dict):
            return {name: expanded(item) for name, item in value.items()}
        return _REFERENCE.sub(substitute, value) if isinstance(value, str) else value

    if node.layer in _EXPANDED:
        node.value = expanded(node.value)
    for name, child in (node.children or {}).items():
        _expand(child, join(path, name), look_up)
