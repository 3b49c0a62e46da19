"""Builds typed options from the tree, and notes each setting that it meets."""

import dataclasses
import keyword
import os
import re
from collections import abc
from dataclasses import MISSING, dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from pool.errors import SettingsError
from pool.redaction import MASK, Secret, mask, printable, redact, register_secret
from pool.settings import values
from pool.settings.files import Files
from pool.settings.tree import DEFAULT, Node, fold, join, json_table
from pool.settings.unknown import closest, not_a_setting

T = TypeVar("T")

_SECRET_NAME = re.compile(r"(password|passwd|secret|token|(api|access|private|secret)_?key|authorization)s?$")
_LISTS = {tuple: tuple, list: list, set: set, frozenset: frozenset, abc.Sequence: tuple}
_TABLES = (dict, abc.Mapping)


@dataclass(frozen=True, slots=True)
class Setting:
    """A line of `Settings.report`. Its value is plain JSON, with secrets masked."""

    path: str
    value: object
    origin: str


class Binder:
    def __init__(self, root: Path, files: Files) -> None:
        self.root = root
        self._files = files
        self.met: dict[str, Setting] = {}  # by path; values not yet masked
        self.known: dict[str, set[str]] = {}  # the names in each table, by its folded path
        self.whole: set[str] = set()  # folded paths whose value takes in all that is under it

    def know(self, table: str, name: str) -> None:
        self.known.setdefault(fold(table), set()).add(name)

    def setting(self, table: Node, table_path: str, name: str) -> Node | None:
        """The child called `name`, or the content of the file that `name_file` names: the later layer's."""
        node, pointer = table.child(name), table.child(f"{name}_file")
        if pointer is None or pointer.value is None:
            return node
        self.know(table_path, f"{name}_file")
        path = join(table_path, name)
        if node and node.layer > pointer.layer:
            return node
        if node and node.layer == pointer.layer:
            origins = " and ".join(dict.fromkeys([node.origin, pointer.origin]))
            raise SettingsError(printable(f"Set {path} or {path}_file, not both ({origins})."))
        file = self.root / str(pointer.value)
        try:
            if not (text := self._files.read(file).strip()):
                raise SettingsError(f"{file} is empty.")
        except SettingsError as error:
            # Not quoted, in case the secret itself was given in place of its path.
            reason = error if os.access(file, os.F_OK) else "There is no such file."
            raise SettingsError(printable(f"{path} cannot be read ({pointer.origin}). {reason}")) from None
        return Node.of(text, pointer.origin, variable=True)

    def options(self, cls: type[T], node: Node, path: str) -> T:
        if not dataclasses.is_dataclass(cls):
            raise SettingsError(f"{cls.__name__} must be a dataclass to hold settings.")
        try:
            kinds = get_type_hints(cls, include_extras=True)
        except NameError as error:
            raise SettingsError(f"Cannot read the types of {cls.__name__}: {error}.") from None
        if type(node.value) is cls:  # an instance from code, perhaps with later layers over it
            node = Node.of(_fields_of(node.value), node.origin).under(dataclasses.replace(node, value=None))
        self.expect_table(node, path)
        fields = {_setting_name(field.name): field for field in dataclasses.fields(cls) if field.init}
        for name in fields:
            self.know(path, name)
        # A field that is itself called `key_file` keeps that name from meaning "`key`, in a file".
        given = {
            name: node.child(name) if f"{name}_file" in fields else self.setting(node, path, name)
            for name in fields
        }
        arguments = {
            f.name: self._field(f, kinds[f.name], given[name], node, path) for name, f in fields.items()
        }
        try:
            return cls(**arguments)
        except ValueError as error:
            raise _refusal(str(error), arguments, given, path) from None

    def _field(
        self, field: dataclasses.Field[Any], kind: Any, node: Node | None, table: Node, table_path: str
    ) -> object:
        path = join(table_path, _setting_name(field.name))
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if node and node.value is None and node.children is None and NoneType not in get_args(kind):
            node = None  # None from code means "not given"
        if dataclasses.is_dataclass(default):
            base = Node(DEFAULT, default)
            return self._value(kind, base.under(node) if node else base, path)
        if node is not None:
            return self._value(kind, node, path)
        if dataclasses.is_dataclass(kind):
            return self._value(kind, Node(DEFAULT), path)
        if default is MISSING:
            strangers = [n for n in table.children or () if fold(n) not in self.known[fold(table_path)]]
            if misspelt := closest(field.name, strangers):
                stranger = table.child(misspelt) or table
                raise SettingsError(not_a_setting(join(table_path, misspelt), stranger, [field.name]))
            raise SettingsError(printable(f"{path} is required, and is not set in any file or variable."))
        if isinstance(default, str | Path | tuple | abc.Mapping):
            return self._value(kind, Node.of(default, DEFAULT), path)
        self.met.setdefault(path, Setting(path, default, DEFAULT))
        return default

    def _value(self, kind: Any, node: Node, path: str) -> object:
        try:
            value = self._convert(kind, node, path)
        except ValueError as error:
            shown = "" if _may_be_secret(kind, path) else _quote(node)
            raise SettingsError(printable(redact(f"{path} {error}{shown} ({node.origin})."))) from None
        has_own_lines = dataclasses.is_dataclass(value) or (isinstance(value, dict) and value)
        if not has_own_lines or fold(path) in self.whole:
            self.note(path, value, node.origin)
        return value

    def note(self, path: str, value: object, origin: str) -> None:
        if _SECRET_NAME.search(fold(path)) and isinstance(value, str):
            value = Secret(value)
            register_secret(value)
        self.met[path] = Setting(path, value, origin)

    def _convert(self, kind: Any, node: Node, path: str) -> object:
        origin, arguments = get_origin(kind) or kind, get_args(kind)
        if origin in (Union, UnionType):
            return self._either(arguments, node, path)
        if origin is Annotated and not callable(arguments[-1]):
            return self._convert(arguments[0], node, path)
        if kind in (Any, object):
            self.whole.add(fold(path))
            return node.plain()
        if dataclasses.is_dataclass(kind) and isinstance(kind, type):
            return self.options(kind, node, path)
        if origin in _TABLES:
            return self._table(arguments[1] if arguments else Any, node, path)
        if node.value is None:
            raise ValueError("must be a value, not a table")
        if node.variable and json_table(node.value) is not None:
            self.whole.add(fold(path))
        if origin in _LISTS:
            return _LISTS[origin](self._items(origin, arguments, node, path))
        value = arguments[-1](node.value) if origin is Annotated else values.convert(kind, node.value)
        for text in (value, node.value):
            if isinstance(text, Secret):
                register_secret(text)
        return self.root / value if isinstance(value, Path) else value

    def _either(self, kinds: tuple[Any, ...], node: Node, path: str) -> object:
        if NoneType in kinds and node.value is None and node.children is None:
            return None
        refusals = []
        # A value that already has one of the types keeps it: 5 stays a number under `str | int`.
        for kind in sorted(kinds, key=lambda kind: node.variable or kind is not type(node.value)):
            if kind is not NoneType:
                try:
                    return self._convert(kind, node, path)
                except ValueError as error:
                    refusals.append(str(error))
        raise ValueError(", or ".join(dict.fromkeys(refusals)).replace("or must be ", "or "))

    def _items(self, origin: Any, kinds: tuple[Any, ...], node: Node, path: str) -> list[object]:
        items = values.items_of(node.value, variable=node.variable)
        if origin is not tuple or not kinds or kinds[-1] is ...:
            kinds = (kinds[0] if kinds else Any,) * len(items)
        elif len(kinds) != len(items):
            raise ValueError(f"must have {len(kinds)} items")
        converted = []
        inner = Binder(self.root, self._files)  # a list is reported as one setting
        for index, (kind, item) in enumerate(zip(kinds, items, strict=True)):
            child, child_path = Node.of(item, node.origin), f"{path}[{index}]"
            converted.append(inner._convert(kind, child, child_path))
            names = inner.known.get(fold(child_path), set())
            for name in (child.children or ()) if dataclasses.is_dataclass(kind) else ():
                if fold(name) not in names:
                    raise SettingsError(not_a_setting(join(child_path, name), child, names))
        return converted

    def _table(self, kind: Any, node: Node, path: str) -> dict[str, object]:
        self.expect_table(node, path)
        table: dict[str, object] = {}
        for name, child in (node.children or {}).items():
            spelt = child.spelt
            if kind in (str, Secret) and (pointer := _pointer(node, name)):
                self.know(path, name)
                name = pointer.removesuffix("_file")
                name = node.spelling(name) or name
                spelt, child = (node.child(name) or child).spelt, self.setting(node, path, name) or child
            if not spelt and fold(path).endswith("headers"):
                name = name.replace("_", "-")  # which a variable's name cannot hold
            inner = join(path, name)
            self.know(path, name)
            if child.children and not _takes_tables(kind):  # TOML reads the key a.b as a table
                dotted = self._table(kind, dataclasses.replace(child, value=None), inner)
                if child.value is None or json_table(child.value) is None:
                    table |= {f"{name}.{rest}": value for rest, value in dotted.items()}
                if child.value is None:
                    continue
            table[name] = self._value(kind, child, inner)
        return table

    def expect_table(self, node: Node, path: str) -> None:
        if node.value is not None and not (node.variable and json_table(node.value) is not None):
            example = (
                'a JSON object such as {"name": "value"}' if node.variable else f"a table, as in [{path}]"
            )
            raise SettingsError(printable(f"{path} must be {example} ({node.origin})."))


def masked(value: object, name: str = "") -> object:
    """A bound value as JSON that is safe to show."""
    if isinstance(value, str):
        is_secret = isinstance(value, Secret) or _SECRET_NAME.search(fold(name))
        return mask(value) if is_secret and value else redact(str(value))
    if dataclasses.is_dataclass(value):
        value = _fields_of(value)
    if isinstance(value, abc.Mapping):
        return {str(key): masked(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [masked(item, name) for item in value]
    return value if value is None or isinstance(value, int | float) else redact(str(value))


def _setting_name(field: str) -> str:
    """A field called `from_` holds the setting `from`."""
    return field[:-1] if field.endswith("_") and keyword.iskeyword(field[:-1]) else field


def _pointer(table: Node, name: str) -> str | None:
    """In a table with free names, the `NAME_file` that goes with this one. `X-File` is just a header."""
    pointer = name if name.endswith("_file") else table.spelling(f"{name}_file")
    return pointer if pointer and pointer.endswith("_file") else None


def _fields_of(options: Any) -> dict[str, object]:
    return {
        _setting_name(field.name): getattr(options, field.name)
        for field in dataclasses.fields(options)
        if field.init
    }


def _takes_tables(kind: Any) -> bool:
    if (get_origin(kind) or kind) in (*_TABLES, Any, object) or dataclasses.is_dataclass(kind):
        return True
    return get_origin(kind) in (Union, UnionType) and any(map(_takes_tables, get_args(kind)))


def _may_be_secret(kind: Any, path: str) -> bool:
    inside = any(_may_be_secret(each, "") for each in get_args(kind))
    return kind is Secret or inside or bool(_SECRET_NAME.search(fold(path)))


def _quote(node: Node) -> str:
    """The refused value, if it is too short and plain to be a secret that landed in the wrong setting."""
    value = node.value
    plain = isinstance(value, str) and re.fullmatch(r"[\w .,+%-]{0,15}", value)
    return f", not {value!r}" if plain or isinstance(value, bool | float) or _is_small(value) else ""


def _is_small(value: object) -> bool:
    return isinstance(value, int) and abs(value) < 10**15


def _refusal(
    reason: str, arguments: dict[str, object], nodes: dict[str, Node | None], path: str
) -> SettingsError:
    """What a class's own check said, with the place where the settings that it names were set."""
    reason = redact(reason).rstrip(".")
    for secret in _secrets_in(list(arguments.values())):  # even those too short to hide from a whole log
        if mask(secret) == MASK:
            reason = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, reason)
    words = re.findall(r"\w+", reason)
    given = {name: child for name, child in nodes.items() if child}
    named = [child for name, child in given.items() if name in words] or given.values()
    origins = ", ".join(dict.fromkeys(child.origin for child in named)) or DEFAULT
    if path and not reason.startswith(path):
        reason = join(path, reason) if words and reason.split()[0] in arguments else f"{path}: {reason}"
    return SettingsError(printable(f"{reason} ({origins})."))


def _secrets_in(value: object) -> abc.Iterator[Secret]:
    if isinstance(value, Secret) and value:
        yield value
    elif isinstance(value, dict | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _secrets_in(item)
