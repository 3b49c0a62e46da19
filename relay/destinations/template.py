"""A broker's target or a URL's path, such as "events.{topic}", filled in from each message."""

from collections.abc import Callable
from operator import attrgetter
from string import Formatter

from relay.errors import Reject
from relay.message import Message

Template = Callable[[Message], str]
_Field = Callable[[Message], str | None]
_FIELDS: dict[str, _Field] = {
    "topic": attrgetter("topic"),
    "key": attrgetter("key"),
    "id": attrgetter("id_text"),
}


def template(setting: str, text: str, escape: Callable[[str], str] | None = None) -> Template:
    """Raises ValueError for a bad template. The result raises `Reject` for a message that lacks a field."""
    if text == "{topic}" and escape is None:
        return attrgetter("topic")
    try:
        parts = [
            (literal, name, None if name is None else _field(name + (spec or "") + (conversion or "")))
            for literal, name, spec, conversion in Formatter().parse(text)
        ]
    except (KeyError, ValueError):
        raise ValueError(
            f"{setting} = {text!r} may use only {{topic}}, {{key}}, {{id}} and {{headers.NAME}}"
        ) from None

    def fill(message: Message) -> str:
        result = ""
        for literal, name, field in parts:
            value = field(message) if field else ""
            if value is None:
                raise Reject(f"{setting} needs {{{name}}}, which this message does not have")
            result += literal + (escape(value) if escape and field else value)
        return result

    return fill


def _field(name: str) -> _Field:
    header = name.removeprefix("headers.")
    if header and header != name:
        return lambda message: message.headers.get(header)
    return _FIELDS[name]
