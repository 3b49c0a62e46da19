"""Lines that stay, above a panel that a terminal redraws. Anywhere else, only the lines."""

import os
import shutil
import sys
import textwrap
import time
from typing import Literal

import click

Tone = Literal["good", "bad", "note"]

_COLOURS = {"good": "green", "bad": "red", "note": "yellow"}
_FANCY = {"good": "✓", "bad": "✗", "note": "•", "full": "━", "empty": "─", "worker": "●"}
_PLAIN = {"good": "+", "bad": "!", "note": "*", "full": "#", "empty": ".", "worker": "o"}
_INDENT = 10


class Screen:
    def __init__(self) -> None:
        self.live = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._colour = self.live and not os.environ.get("NO_COLOR")
        self._marks = _FANCY if self.live and sys.stdout.encoding.lower() == "utf-8" else _PLAIN
        self._began = time.monotonic()
        self._panel: list[str] = []
        self._drawn = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def paint(self, text: str, colour: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
        return click.style(text, fg=colour, bold=bold or None, dim=dim or None) if self._colour else text

    def say(self, text: str = "", *, bold: bool = False, dim: bool = False) -> None:
        self._draw([self.paint(line, bold=bold, dim=dim) for line in self._wrap(text, 0)])

    def event(self, tone: Tone, text: str) -> None:
        clock = self.paint(f"{self.elapsed:5.1f} s", dim=True)
        first, *rest = self._wrap(text, _INDENT)
        self._draw([f"{clock} {self._mark(tone)} {first}", *(" " * _INDENT + line for line in rest)])

    def verdict(self, holds: bool, text: str) -> None:
        mark = self._mark("good" if holds else "bad") if self.live else "ok  " if holds else "FAIL"
        first, *rest = self._wrap(text, 7)
        self._draw([f"  {mark} {first}", *(" " * (3 + len(click.unstyle(mark))) + line for line in rest)])

    def detail(self, text: str) -> None:
        self._draw([" " * _INDENT + self.paint(line, dim=True) for line in self._wrap(text, _INDENT)])

    def bar(self, label: str, done: int, total: int, remark: str) -> str:
        width = min(max(self._columns() - 50, 8), 30)
        full = width * min(done, total) // total
        bar = self.paint(self._marks["full"] * full, "green" if done >= total else "cyan")
        bar += self.paint(self._marks["empty"] * (width - full), dim=True)
        remark = remark if self._columns() >= 58 else ""
        return self.row(label, f"{bar} {done:>5,}/{total:,}  {self.paint(remark, dim=True)}")

    def row(self, label: str, text: str) -> str:
        return f"  {label:<15} {text}"

    def worker(self, pid: int, trouble: str | None) -> str:
        if trouble:
            return self.paint(f"{self._marks['worker']} {pid} {trouble}", "red")
        return f"{self.paint(self._marks['worker'], 'green')} {pid}"

    def show(self, panel: list[str]) -> None:
        if self.live and panel != self._panel:
            self._panel = panel
            self._draw([])

    def freeze(self) -> None:
        """Leaves the panel as it is, and goes on below it."""
        self._panel, self._drawn = [], 0

    def _mark(self, tone: Tone) -> str:
        return self.paint(self._marks[tone], _COLOURS[tone], bold=True)

    def _columns(self) -> int:
        return shutil.get_terminal_size().columns

    def _wrap(self, text: str, indent: int) -> list[str]:
        width = max(self._columns() - indent - 1, 10)
        return textwrap.wrap(text, width, break_on_hyphens=False) if self.live and text else [text]

    def _draw(self, lines: list[str]) -> None:
        if not self.live:
            click.echo("\n".join(lines))
            return
        # Each line overwrites its forerunner, so nothing flickers. The panel is cut off, never wrapped.
        text = f"\r\x1b[{self._drawn}A" if self._drawn else "\r"
        text += "".join(f"\x1b[K{line}\n" for line in lines)
        text += "\x1b[?7l" + "".join(f"\x1b[K{line}\n" for line in self._panel) + "\x1b[?7h\x1b[J"
        self._drawn = len(self._panel)
        click.echo(text, nl=False)
