"""Validates a payload against the Pydantic model or dataclass that a handler asks for."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, get_args

from pool.extras import how_to_install
from relay.errors import Reject, RelayError
from relay.message import Message
from relay.payloads import holds_decimal

if TYPE_CHECKING:
    from pydantic import ValidationError

_SHOWN = 5  # faults in one reason


def payload_reader(annotation: Any) -> Callable[[Message], object] | None:
    """None unless the annotation is a model or a dataclass. The reader rejects what does not fit."""
    if not isinstance(annotation, type):
        return None
    if not (dataclasses.is_dataclass(annotation) or hasattr(annotation, "__pydantic_validator__")):
        return None
    name = annotation.__name__
    try:
        import pydantic
    except ImportError:
        raise RelayError(
            f"Validating payloads as {name} needs Pydantic. {how_to_install('pydantic')}"
        ) from None
    try:
        adapter: pydantic.TypeAdapter[object] = pydantic.TypeAdapter(annotation)
        adapter.rebuild()
    except (pydantic.PydanticUserError, NameError) as error:
        raise RelayError(f"Payloads cannot be validated as {name}: {str(error).splitlines()[0]}") from None
    fields = _field_names(adapter.core_schema)

    def read(message: Message) -> object:
        if message.binary:
            raise Reject(f"The payload is binary, and the handler wants a {name}.")
        try:
            if holds_decimal(message.body):
                # Pydantic would read the fraction as a float first.
                return adapter.validate_python(message.payload, strict=False, by_name=True)
            return adapter.validate_json(message.body, by_name=True)
        except pydantic.ValidationError as error:
            raise Reject(f"The payload is not a valid {name}: {_faults(error, fields)}") from None

    return read


def _children(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def _field_names(schema: object) -> set[str]:
    """Every word of the type's own description, and so none that came from a payload."""
    names: set[str] = set()
    level, seen = [schema], set()
    while level:
        value = level.pop()
        if isinstance(value, str):
            names.add(value)
        elif id(value) not in seen:
            seen.add(id(value))
            level += [*_children(value), *(value if isinstance(value, dict) else ())]
    return names


def _faults(error: "ValidationError", fields: set[str]) -> str:
    """Where and what, without values: the reason is stored and logged."""
    faults = []
    for fault in error.errors(include_url=False, include_input=False)[:_SHOWN]:
        place = ".".join(
            str(step) if isinstance(step, int) or step in fields else "*" for step in fault["loc"]
        )
        # A validator's own text, a parser's complaint and a union's tag can each quote the value.
        quotes = {"error", "tag", "reason", "tz_actual"} & fault.get("ctx", {}).keys()
        known = fault["type"] in _built_in_faults()
        what = fault["msg"] if known and not quotes else f"refused ({fault['type']})"
        faults.append(f"{place}: {what}" if place else what)
    more = error.error_count() - _SHOWN
    return "; ".join(faults) + (f"; and {more} more" if more > 0 else "")


def _built_in_faults() -> tuple[str, ...]:
    from pydantic_core.core_schema import ErrorType

    return get_args(ErrorType)
