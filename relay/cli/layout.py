"""Tables and records for a terminal. Whatever users wrote is escaped here."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple
from unicodedata import east_asian_width

import click

from pool import printable
from relay.admin.encoding import as_text, to_json
from relay.admin.findings import Finding
from relay.admin.session import Row
from relay.admin.wording import timestamp

WIDEST_CELL = 40
NARROWEST_LAST_CELL = 40
_COLOURS = {
    **dict.fromkeys(["ok", "running", "delivered"], "green"),
    **dict.fromkeys(["down", "failing", "no_host", "stale", "stuck", "dead", "held"], "red"),
    **dict.fromkeys(["paused", "held_back", "draining", "retrying", "unrouted", "sent_to_nobody"], "yellow"),
}


class Coloured(NamedTuple):
    value: object
    colour: str | None


def state(name: str) -> Coloured:
    return Coloured(name.replace("_", " "), _COLOURS.get(name))


def percent(share: float | None) -> str | None:
    return None if share is None else f"{int(100 * share + 1e-9)}%"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Numbers stand to the right. The last column takes what is left of the terminal's width."""
    cells = [[cell if isinstance(cell, Coloured) else Coloured(cell, None) for cell in row] for row in rows]
    columns = []
    room = shutil.get_terminal_size((160, 24)).columns
    for place, heading in enumerate(headings):
        most = max(room, NARROWEST_LAST_CELL) if place == len(headings) - 1 else WIDEST_CELL
        column = _column(heading.upper().replace("_", " "), [row[place] for row in cells], most)
        room -= _width(click.unstyle(column[0])) + 2
        columns.append(column)
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def record(fields: Mapping[str, object]) -> str:
    width = max(map(len, fields))
    shown = {name: value for name, value in fields.items() if value is not None}
    return "\n".join(f"{click.style(name.ljust(width), dim=True)}  {text(shown[name])}" for name in shown)


def findings(found: Sequence[Finding]) -> str:
    labels = {
        "problem": click.style("PROBLEM", fg="red", bold=True),
        "note": click.style("NOTE   ", fg="yellow"),
    }
    told = [f"{labels[each.level]}  {text(each.cause)}\n    Fix  {text(each.fix)}" for each in found]
    return "\n\n".join(told) or "Nothing is wrong."


def contents(message: Row) -> dict[str, object]:
    return {"headers": message["headers"] and to_json(message["headers"]), "payload": payload(message)}


def failures(attempts: Sequence[Row]) -> str:
    """Each on its own lines, indented. A traceback that repeats the one before it is left out."""
    lines, shown = [], None
    for each in attempts:
        took = "" if each["seconds"] is None else f", after {each['seconds']:.3g} s"
        host = f" on {each['host']}" if each["host"] else ""
        when = timestamp(each["at"])
        lines.append(f"Attempt {each['number']} failed at {when}{host}{took}: {each['error']}")
        if each["traceback"] and each["traceback"] != shown:
            shown = each["traceback"]
            lines += [f"  {line}" for line in shown.rstrip().split("\n")]
    return "".join(f"\n  {text(line)}" for line in lines)


def payload(message: Row) -> str:
    if (binary := message["payload_bytes"]) is not None:
        if (words := as_text(binary)) is None:
            return f"{len(binary):,} bytes, starting {binary[:32].hex(' ')}"
        return f"{len(binary):,} bytes of UTF-8: {words}"
    if message["payload"] is None:
        return "not kept"
    return " ".join(line.strip(" \t\r") for line in message["payload"].split("\n"))


def text(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 10 or value == 0 else f"{value:.1f}"
    if isinstance(value, datetime):
        return timestamp(value)
    return printable(", ".join(value) if isinstance(value, list) else str(value))


def _column(heading: str, cells: list[Coloured], most: int) -> list[str]:
    texts = [heading, *(_clip(text(cell.value), most) for cell in cells)]
    width = max(map(_width, texts))
    is_numeric = any(type(cell.value) in (int, float) for cell in cells)
    styled = [click.style(heading, dim=True)]
    styled += [click.style(t, fg=c.colour) if c.colour else t for t, c in zip(texts[1:], cells, strict=True)]
    gaps = [" " * (width - _width(plain)) for plain in texts]
    return [gap + cell if is_numeric else cell + gap for gap, cell in zip(gaps, styled, strict=True)]


def _clip(words: str, most: int) -> str:
    return words if len(words) <= most else f"{words[: most - 3]}..."


def _width(words: str) -> int:
    return sum(2 if east_asian_width(letter) in "WF" else 1 for letter in words)
