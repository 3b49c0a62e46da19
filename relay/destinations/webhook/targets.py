"""A URL whose path or query has fields, such as /orders/{key}."""

from functools import partial
from urllib.parse import quote

from relay.destinations.http import Url
from relay.destinations.template import Template, template
from relay.errors import Reject
from relay.message import Message

_escape = partial(quote, safe="")


def target_template(url: Url) -> Template | None:
    """None for a URL with no braces."""
    if "{" not in url.target and "}" not in url.target:
        return None
    path, mark, query = url.target.partition("?")
    try:
        fill_path, fill_query = template("to", path, _in_path), template("to", mark + query, _escape)
    except ValueError:  # its text quotes the path, which may be a credential
        raise ValueError(
            "the address may use only {topic}, {key}, {id} and {headers.NAME}. For a brace, write %7B or %7D"
        ) from None

    def fill(message: Message) -> str:
        return fill_path(message) + fill_query(message)

    return fill


def _in_path(value: str) -> str:
    if value in ("", ".", ".."):  # servers read these as another resource, escaped or not
        raise Reject(f"to cannot take {value!r} as a part of its path")
    return _escape(value)
