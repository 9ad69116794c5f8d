"""The pieces that all terminal output is made of. Users' text enters only through `text`."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from stoker._history.summary import Summary
from stoker._history.text import printable

SEVERITY_STYLES = {"error": "red", "warning": "yellow", "note": "cyan"}
_STATE_STYLES = {"running": "cyan", "finished": "green", "interrupted": "yellow", "new": "dim"}
_GAP = 2


class Column(NamedTuple):
    """A column of a table. Its heading may have several lines."""

    heading: str
    cells: Sequence[Text]
    right: bool = False

    @property
    def width(self) -> int:
        headings = [text(line) for line in self.heading.split("\n")]
        return max(cell.cell_len for cell in [*headings, *self.cells])


def make_console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    print(printable(message), flush=True)


def glyph(fancy: str, plain: str) -> str:
    """`fancy` if the output's encoding has it."""
    return fancy if (sys.stdout.encoding or "").lower().startswith("utf") else plain


def text(value: object, style: str = "", *, limit: int | None = None) -> Text:
    """`value` as it is written: neither markup nor control codes have any effect."""
    shown = printable(value)
    if limit and cell_len(shown) > limit:
        shown = shown[: limit - 1] + glyph("…", "~")
    return Text(shown, style)


def state_text(summary: Summary) -> Text:
    return text(summary["state"], _STATE_STYLES.get(summary["state"], "red"))


def score_heading(key: str) -> str:
    """`valid/metric/accuracy` as `valid` over `accuracy`."""
    source, _, name = printable(key).partition("/")
    return f"{source}\n{name.removeprefix('metric/')}" if name else source


def table_width(columns: Sequence[Column]) -> int:
    return sum(column.width + _GAP for column in columns) - _GAP


def print_table(console: Console, columns: Sequence[Column], *, repeat: int = 1) -> None:
    """Print aligned columns, and never cut a cell.

    What does not fit the terminal goes into further tables, each led by the first `repeat`
    columns. In a pipe every row is one line. (Rich's own tables take seconds for 1,000 rows.)
    """
    lead, tables = list(columns[:repeat]), [list(columns[:repeat])]
    for column in columns[repeat:]:
        too_wide = console.is_terminal and table_width([*tables[-1], column]) > console.width
        if too_wide and len(tables[-1]) > repeat:
            tables.append(lead.copy())
        tables[-1].append(column)
    for number, table in enumerate(tables):
        lines = _lines(table)
        console.print(Text("\n" if number else "") + Text("\n").join(lines), soft_wrap=True)


def _lines(columns: Sequence[Column]) -> list[Text]:
    depth = max(column.heading.count("\n") + 1 if column.heading else 0 for column in columns)
    lines = [Text() for _ in range(depth + len(columns[0].cells))]
    for place, column in enumerate(columns):
        headings = ([""] * depth + column.heading.split("\n"))[-depth:] if depth else []
        width = column.width
        cells = [*(text(heading, "bold") for heading in headings), *column.cells]
        for line, cell in zip(lines, cells, strict=True):
            padding = " " * (width - cell.cell_len)
            line.append(" " * _GAP * bool(place) + padding * column.right)
            line.append_text(cell)
            line.append(padding * (not column.right))
    for line in lines:
        line.rstrip()
    return lines
