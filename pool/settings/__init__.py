"""Layered settings, bound to dataclasses. `docs/settings.md` describes them."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from pool.errors import SettingsError
from pool.redaction import Secret
from pool.settings.binding import Binder, Setting, masked
from pool.settings.files import Files
from pool.settings.layers import Sources
from pool.settings.rereading import Followed, Rereader
from pool.settings.tree import DEFAULT, Node, fold, join
from pool.settings.units import Duration, Size, parse_duration, parse_size
from pool.settings.unknown import find_unknown, is_meant_as_a_setting

__all__ = ["Duration", "Secret", "Setting", "Settings", "Size", "parse_duration", "parse_size"]

T = TypeVar("T")
log = logging.getLogger("pool.settings")


class Settings:
    """The merged layers. Each value knows where it came from."""

    def __init__(self, name: str, sources: Sources, files: Files) -> None:
        try:
            environment, tree, read = sources.merge(files)
        except RecursionError:
            raise SettingsError(f"The settings of {name} are nested too deeply to read.") from None
        self.name = name
        self.environment = environment
        self.root = sources.root
        self.files = tuple(read)  # those that were read
        self._tree = tree
        self._from_code: dict[str, Node] = {}
        self._rereader: Rereader[Settings] = Rereader(files, lambda: Settings(name, sources, files))
        self._binder = Binder(self.root, files)
        self._binder.know("", "environment")
        self._binder.note("environment", environment, (tree.child("environment") or Node(DEFAULT)).origin)

    @classmethod
    def load(
        cls,
        name: str,
        *,
        config: Path | None = None,
        root: Path | None = None,
        overrides: Mapping[str, object] = {},
        fallbacks: Mapping[str, str] = {},
    ) -> "Settings":
        """Reads, later winning: fallbacks, NAME.toml, NAME.ENVIRONMENT.toml, .env, variables, overrides."""
        prefix = _prefix(name)
        locators = (prefix + "CONFIG", prefix + "ROOT")
        named_config, named_root = map(os.environ.get, locators)
        config = config or (Path(named_config) if named_config else None)
        root = Path(named_root or root or (config.parent if config else "")).absolute()
        if not root.is_dir() and (named_root or not config):
            raise SettingsError(f"The content root {root} is not a folder. Set {prefix}ROOT to one.")
        toml = (config or root / f"{name}.toml").absolute()
        variables = {key: value for key, value in os.environ.items() if key not in locators}
        sources = Sources(prefix, root, toml, bool(config), variables, dict(overrides), fallbacks)
        return cls(name, sources, Files())

    def names(self, path: str, *, known: Iterable[str] = ()) -> list[str]:
        """The children of a table. One that means a `known` name, such as a handler's, is spelt so."""
        node = self._find(path) or Node(DEFAULT)
        self._binder.expect_table(node, path)
        spellings = {node.spelling(name): name for name in known}
        return [spellings.get(name, name) for name in node.children or ()]

    def get(self, path: str) -> object | None:
        """One value as it was written, or None."""
        node = self._find(path)
        table_path, _, name = path.rpartition(".")
        if (table := self._find(table_path)) and table.child(f"{name}_file"):
            node = self._binder.setting(table, table_path, name)
        return node and node.plain()

    def bind(self, cls: type[T], path: str = "", *, defaults: Mapping[str, object] = {}) -> T:
        """A dataclass from the table at `path`. `defaults` come from code and lose to every layer."""
        options = self._bind(cls, path, defaults)
        Followed(self._rereader, lambda later: later._bind(cls, path, defaults), options)
        return options

    def _bind(self, cls: type[T], path: str, defaults: Mapping[str, object]) -> T:
        node = self._find(path)
        if defaults:
            code = Node.of(defaults, "code")
            self._from_code[path] = self._from_code.get(path, code).under(code)
            node = code.under(node) if node else code
        return self._binder.options(cls, node or Node(DEFAULT), path)

    def allow_other_tables(self) -> None:
        """After its binds, lets a tool that has not loaded the app pass over the app's own tables."""
        known = set(map(fold, self._binder.known[""]))
        for name, node in (self._tree.children or {}).items():
            if node.children is not None and fold(name) not in known:
                self._binder.know("", name)
                self._binder.whole.add(fold(name))

    def check_unknown(self, *, quiet: bool = False) -> None:
        """After all binds, refuses a name that no class knew. A stray variable is logged, unless `quiet`."""
        for path, tree in [("", self._tree), *self._from_code.items()]:
            for node, inner, line in find_unknown(tree, path, self._binder.known, self._binder.whole):
                if not node.variable or is_meant_as_a_setting(node, inner, self._binder.known):
                    raise SettingsError(line)
                if not quiet and node.origin.startswith(_prefix(self.name)):  # not a fallback
                    log.warning("%s", line, extra={"event": "settings.unknown"})

    def report(self) -> list[Setting]:
        """Every bound setting, defaults too, with its origin. Secrets are masked."""
        return [Setting(s.path, masked(s.value, s.path), s.origin) for s in self._binder.met.values()]

    def _find(self, path: str) -> Node | None:
        """The node at a path, whose names count as known from now on."""
        parts = path.split(".") if path else []
        node: Node | None = self._tree
        table = ""
        for name in self._tree.trail(parts) or parts:
            self._binder.know(table, name)
            node, table = node and node.child(name), join(table, name)
        return node


def _prefix(name: str) -> str:
    return re.sub(r"\W", "_", name).upper() + "_"
