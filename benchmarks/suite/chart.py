"""The comparisons as one SVG: a panel of bars for each scenario."""

from collections.abc import Iterator
from html import escape
from typing import Any

from benchmarks.suite.ours import Relay
from benchmarks.suite.report import Summary, number

PANEL, LABEL, LONGEST_BAR, ROW, HEAD, MARGIN = 430, 115, 225, 22, 44, 20
UNITS = {"per_second": "per second; more is better", "p99_ms": "p99 in ms; less is better"}
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } .paper { fill: #fff }
.title, .ours text { font-weight: 600 } .note { font-size: 12px; fill: #59636e }
.theirs rect { fill: #afb8c1 } .ours rect { fill: #0969da }"""

Panel = tuple[str, str, list[tuple[str, float]]]


def svg(summary: Summary, machine: str) -> str:
    panels, parts, top = list(_panels(summary)), [], MARGIN
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, panel in enumerate(pair):
            parts += [f'<g transform="translate({MARGIN + column * PANEL} {top})">', *_draw(*panel), "</g>"]
        top += HEAD + ROW * max(len(bars) for *_, bars in pair) + MARGIN
    width, height = 2 * PANEL + MARGIN, top + 28
    size = f'width="{width}" height="{height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {size}>',
            f"<title>{Relay.name} beside its peers</title><style>{STYLE}</style>",
            f'<rect class="paper" width="{width}" height="{height}" rx="6"/>',
            *parts,
            f'<text class="note" x="{MARGIN}" y="{top + 8}">Medians of one run. {escape(machine)}</text>',
            "</svg>\n",
        ]
    )


def _panels(summary: Summary) -> Iterator[Panel]:
    for result in summary.values():
        for figure, unit in UNITS.items():
            ratios: list[dict[str, Any]] = [ratio for ratio in result["ratios"] if ratio["figure"] == figure]
            if ratios:
                ours = Relay.name, result["medians"][Relay.name][figure]
                yield result["title"], unit, [ours, *((ratio["to"], ratio["theirs"]) for ratio in ratios)]


def _draw(title: str, unit: str, bars: list[tuple[str, float]]) -> Iterator[str]:
    yield f'<text class="title" y="13">{escape(title)}</text><text class="note" y="30">{unit}</text>'
    longest = max(value for _, value in bars)
    for row, (who, value) in enumerate(bars):
        y, length = HEAD + row * ROW, max(LONGEST_BAR * value / longest, 1)
        yield (
            f'<g class="{"ours" if who == Relay.name else "theirs"}"><text y="{y + 12}">{escape(who)}</text>'
            f'<rect x="{LABEL}" y="{y}" width="{length:.1f}" height="15" rx="2"/>'
            f'<text x="{LABEL + length + 6:.1f}" y="{y + 12}">{number(value)}</text></g>'
        )
