"""Carries what a call returned or raised to another process, whether or not it can be pickled."""

import pickle
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Any

_DEEPEST_CAUSE = 5


@dataclass(frozen=True)
class _Error:
    pickled: bytes | None
    bases: list[bytes]
    """Its class and their ancestors, for one that pickle cannot make again."""
    name: tuple[str, str]
    text: str
    attributes: dict[str, bytes]
    frames: list[tuple[str, str, int, str]]
    cause: "_Error | None"


def pack(value: object) -> object:
    """Something that can surely be pickled. A list is packed item by item, since it may hold errors."""
    if isinstance(value, BaseException):
        return _pack_error(value, _DEEPEST_CAUSE)
    if type(value) is list:
        return [pack(item) for item in value]
    return _dumps(value) or _dumps(f"<{type(value).__name__}, which cannot be pickled>")


def unpack(packed: Any) -> Any:
    if isinstance(packed, _Error):
        return _unpack_error(packed)
    return [unpack(item) for item in packed] if isinstance(packed, list) else pickle.loads(packed)


def _dumps(value: object) -> bytes | None:
    with suppress(Exception):
        pickle.loads(pickled := pickle.dumps(value))
        return pickled
    return None


def _pack_error(error: BaseException, depth: int) -> _Error:
    text, kind = "<its text cannot be made>", type(error)
    pickled = _dumps(error)
    with suppress(Exception):
        text = str(error)
        if pickled and str(pickle.loads(pickled)) != text:  # its constructor takes something else
            pickled = None
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return _Error(
        pickled,
        [each for base in kind.__mro__ if issubclass(base, BaseException) and (each := _dumps(base))],
        (kind.__module__, kind.__qualname__),
        text,
        {name: each for name, value in vars(error).items() if (each := _dumps(value))},
        [
            (str(f.f_globals.get("__name__")), f.f_code.co_filename, line or 1, f.f_code.co_name)
            for f, line in traceback.walk_tb(error.__traceback__)
        ],
        _pack_error(cause, depth - 1) if cause and depth else None,
    )


def _unpack_error(packed: _Error) -> BaseException:
    error: BaseException = pickle.loads(packed.pickled) if packed.pickled else _stand_in(packed)
    error.__cause__ = _unpack_error(packed.cause) if packed.cause else None
    trace = None
    for module, file, line, function in reversed(packed.frames):
        code = compile("here()", file, "eval").replace(co_name=function)
        trace = TracebackType(trace, eval(code, {"__name__": module, "here": sys._getframe}), -1, line)
    return error.with_traceback(trace)


def _stand_in(packed: _Error) -> BaseException:
    """An error that reads the same, and that the same `except` clauses catch."""
    module, name = packed.name
    body = {"__module__": module, "__qualname__": name, "__str__": lambda _: packed.text}
    for base in packed.bases:
        with suppress(Exception):
            kind: Any = type(name.rpartition(".")[2], (pickle.loads(base),), body)
            error: BaseException = kind.__new__(kind, packed.text)
            vars(error).update({name: pickle.loads(value) for name, value in packed.attributes.items()})
            return error
    return RuntimeError(packed.text)
