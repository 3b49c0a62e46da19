"""The tree that the layers of settings are merged into."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Any

from pool.errors import SettingsError

DEFAULT = "default"


class Layer(IntEnum):
    """Later wins."""

    CODE = auto()
    PLATFORM_DOTENV = auto()
    PLATFORM = auto()
    TOML = auto()
    ENVIRONMENT_TOML = auto()
    DOTENV = auto()
    VARIABLES = auto()
    FLAGS = auto()


def fold(name: str) -> str:
    """A name as a variable can spell it: one letter case, and `_` for `-` and `.`."""
    return name.lower().replace("-", "_").replace(".", "_")


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


@dataclass(slots=True)
class Node:
    """A value, a table, or both: whether a variable's JSON is text or a table shows only when it is bound."""

    origin: str
    value: object = None
    children: dict[str, "Node"] | None = None
    variable: bool = False  # its value came from a variable
    spelt: bool = True  # False while only variables have named it, so that its case and hyphens are unknown
    layer: Layer = Layer.CODE

    _folded: dict[str, list[str]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, value: object, origin: str, *, variable: bool = False) -> "Node":
        node = cls(origin, None if isinstance(value, Mapping) else value, variable=variable)
        table = value if isinstance(value, Mapping) else json_table(value) if variable else None
        if table is not None:
            node.children = {}
            for name, child in table.items():
                node.add(str(name), cls.of(child, origin, variable=variable))
        return node

    def add(self, name: str, child: "Node") -> None:
        if self.children is None:
            self.children = {}
        if name not in self.children:
            self._folded.setdefault(fold(name), []).append(name)
        self.children[name] = child

    def place_in(self, layer: Layer) -> None:
        self.layer = layer
        for child in (self.children or {}).values():
            child.place_in(layer)

    def spelling(self, name: str) -> str | None:
        """The name of the child that `name` means."""
        return name if name in (self.children or ()) else next(iter(self._folded.get(fold(name), ())), None)

    def child(self, name: str) -> "Node | None":
        spelling = self.spelling(name)
        return self.children[spelling] if self.children and spelling is not None else None

    def trail(self, parts: list[str], *, top: bool = True) -> list[str] | None:
        """The names that lead along a dotted path. One below the top, such as a route's, may hold dots."""
        if not parts:
            return []
        for length in range(1, 2 if top else len(parts) + 1):
            name = ".".join(parts[:length])
            if (child := self.child(name)) and (rest := child.trail(parts[length:], top=False)) is not None:
                return [name, *rest]
        return None

    def under(self, upper: "Node") -> "Node":
        """This node with a later layer laid over it. Neither is changed."""
        merged = replace(
            self if upper.value is None else upper, children=None, spelt=self.spelt or upper.spelt
        )
        if self.children is None and upper.children is None:
            return merged
        merged.children = {}
        for name, child in (self.children or {}).items():
            merged.add(name, child)
        for name, child in (upper.children or {}).items():
            alike = self._folded.get(fold(name), [])
            if len(alike) > 1 and not child.spelt:
                raise SettingsError(f"{child.origin} could mean {' or '.join(alike)}. Rename one of them.")
            spelling = self.spelling(name)
            if spelling is None or (spelling != name and spelling in (upper.children or ())):
                merged.add(name, child)
            else:
                merged.add(spelling, merged.children[spelling].under(child))
        return merged

    def plain(self) -> object:
        """The value as plain Python, for a setting that takes anything."""
        if self.children is None:
            return self.value
        table = json_table(self.value) if self.variable else None
        return table if table is not None else {name: child.plain() for name, child in self.children.items()}


def json_table(value: object) -> dict[str, Any] | None:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError):
            return dict(json.loads(value))
    return None


def nest(names: list[str], node: Node, *, spelt: bool = True) -> Node:
    """A tree that holds only `node`, at `names`."""
    for name in reversed(names):
        node.spelt = spelt
        parent = Node(node.origin, variable=node.variable)
        parent.add(name, node)
        node = parent
    return node
