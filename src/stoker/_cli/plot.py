"""Curves drawn in Braille dots."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from rich.text import Text

from stoker._cli.terminal import glyph, text
from stoker._run.reader import Point

# These are the bits of a Braille character, by row and column.
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_AXIS_WIDTH = 10


class Trace(NamedTuple):
    label: str
    style: str
    plain: str  # This character is drawn where there is no Braille.
    points: Sequence[Point]


class Mark(NamedTuple):
    step: int
    symbol: str
    style: str
    label: str


def plot(
    traces: Sequence[Trace], marks: Sequence[Mark], width: int, height: int = 12
) -> list[Text]:
    """Lines of text. Later traces and marks are drawn over earlier ones."""
    points = [point for trace in traces for point in trace.points]
    bad = [Mark(step, "x", "red", "NaN or inf") for step, y in points if not math.isfinite(y)]
    marks = [*bad, *marks]
    finite = [value for _, value in points if math.isfinite(value)] or [0.0]
    low, high = min(finite), max(finite)
    usual = [value for _, value in traces[-1].points if math.isfinite(value)] if traces else []
    logarithmic = low > 0 and high > 10 * median(usual or finite)  # The top trace would lie flat.
    scale = math.log if logarithmic else lambda value: value / 2  # Halving avoids overflow.
    bottom, span = scale(low), scale(high) - scale(low)
    end = max(1, *(step for step, _ in points), *(mark.step for mark in marks))
    columns = max(10, width - _AXIS_WIDTH - 1)

    def dot(step: int, value: float) -> tuple[int, int]:
        fraction = (scale(value) - bottom) / span if span else 0.5
        return round(step / end * (2 * columns - 1)), round((1 - fraction) * (4 * height - 1))

    cells: dict[tuple[int, int], tuple[Trace, int]] = {}
    for trace in traces:
        dots = [dot(*point) if math.isfinite(point[1]) else None for point in trace.points]
        for start, stop in pairwise([*dots, None]):
            if start is None:
                continue
            for x, y in _segment(start, stop or start):
                owner, bits = cells.get((x // 2, y // 4), (trace, 0))
                kept = bits if owner is trace else 0
                cells[x // 2, y // 4] = (trace, kept | _DOTS[y % 4][x % 2])

    lines = []
    for row in range(height):
        level = bottom + span * (1 - row / (height - 1))
        value = high if row == 0 else math.exp(level) if logarithmic else level * 2
        labelled = row in (0, height // 2, height - 1)
        axis = f"{value:.3g} {glyph('┤', '|')}" if labelled else glyph("│", "|")
        lines.append(Text().append(axis.rjust(_AXIS_WIDTH + 1), "dim"))
        for column in range(columns):
            if cell := cells.get((column, row)):
                lines[-1].append(glyph(chr(0x2800 + cell[1]), cell[0].plain), cell[0].style)
            else:
                lines[-1].append(" ")
        lines[-1].rstrip()

    ruler = [Text(glyph("─", "-"), "dim")] * columns
    for mark in marks:
        ruler[dot(mark.step, low)[0] // 2] = Text(mark.symbol, mark.style)
    lines.append(Text().append(glyph("└", "+").rjust(_AXIS_WIDTH + 1), "dim") + Text().join(ruler))
    lines.append(Text("0".rjust(_AXIS_WIDTH + 2) + f"step {end:,}".rjust(columns - 1), "dim"))
    legend = [text(f"{glyph('━', trace.plain)} {trace.label}", trace.style) for trace in traces]
    legend += {m.label: Text(f"{m.symbol} {m.label}", m.style) for m in marks}.values()
    if logarithmic:
        legend.append(Text("log scale", "dim"))
    return [*lines, Text(" " * (_AXIS_WIDTH + 1)) + Text("  ").join(legend)]


def _segment(start: tuple[int, int], stop: tuple[int, int]) -> list[tuple[int, int]]:
    across, down = stop[0] - start[0], stop[1] - start[1]
    length = max(abs(across), abs(down), 1)
    return [
        (start[0] + round(across * n / length), start[1] + round(down * n / length))
        for n in range(length + 1)
    ]
